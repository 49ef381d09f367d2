"""A local job: does what `srun --kill-on-bad-exit` would, then the job's last step."""

import os
import signal
from contextlib import suppress

from dora_like import env
from dora_like.backends.local import REQUEUE_STATUS
from dora_like.backends.slurm.inside import Situation
from dora_like.distrib import stop
from dora_like.worker import children
from dora_like.worker.finish import conclude
from dora_like.worker.job import Here
from dora_like.worker.supervisor import run_rank

_KILL_WAIT = 5  # Seconds for the other ranks to report, once one has failed.


def run_local_job(here: Here, world_size: int) -> int:
    runner = int(env.LOCAL_JOB.get().rpartition(",")[2])
    if os.getppid() == runner:  # A job whose queue has died could no longer be cancelled.
        children.die_with_parent(signal.SIGTERM)
    children.adopt_orphans()
    ranks: set[int] = set()
    for rank in range(world_size):
        if pid := os.fork():
            ranks.add(pid)
        else:
            _become_rank(here, rank, world_size)
            return run_rank(here)

    received: set[int] = set()

    def send(number: int) -> None:
        for pid in ranks:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def forward(number: int, _frame: object) -> None:
        received.add(number)
        send(number)

    for number in stop.SIGNALS:
        signal.signal(number, forward)
    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop.SIGNALS)
    status = 0
    while ranks:
        pid, ended = os.wait()
        if pid in ranks:
            ranks.remove(pid)
            if ended and not status:
                code = os.waitstatus_to_exitcode(ended)
                status = code if code > 0 else 128 - code
                send(signal.SIGTERM)
                signal.alarm(_KILL_WAIT)
    signal.alarm(0)
    children.kill_descendants()
    now = Situation(running=signal.SIGTERM not in received)
    outcome = conclude(here, status, signal.SIGUSR2 in received, lambda _: now)
    return REQUEUE_STATUS if outcome.requeued else int(outcome.end != "completed")


def _become_rank(here: Here, rank: int, world_size: int) -> None:
    children.die_with_parent()
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(world_size)
    log = os.open(here.ticket.log(here.job_id, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
