"""One rank of a job. The program runs in a child, so that a crash, a kill or a hang in native
code still leaves a process to report it, and to leave before the time limit."""

import json
import os
import select
import signal
import time
from contextlib import suppress
from typing import Any

from dora_like import console, env
from dora_like.backends.protocol import signal_lead
from dora_like.backends.shell import RESTART
from dora_like.distrib import stop
from dora_like.distrib.spec import get_distrib_spec
from dora_like.errors import XPError
from dora_like.registry import files, processes
from dora_like.registry.attempts import Attempt, Outcome, Report
from dora_like.worker import children, claim, verdict
from dora_like.worker.job import Here
from dora_like.worker.program import run_program

_SAVING_SHARE = 2 / 3  # Of the warning's lead. The rest is for requeueing.
_EXIT_WAIT = 5  # Seconds for a program that has raised to run its exit handlers.
_CULPRIT_WAIT = 3  # Seconds for the rank that really failed to report first.
_SIGNAL_WAIT = 1  # Seconds for a signal that is sent to every process to reach us too.
_EARLY_STOP_WAIT = 60  # Seconds for a stopped program to save.
_START_SLACK = 120  # Seconds that rank 0 may start after the others.


def run_rank(here: Here) -> int:
    spec = get_distrib_spec()
    attempt = _claim(here, spec.world_size) if spec.rank == 0 else _join(here)
    if attempt is None:
        console.say(f"xp: {here.sig} has completed already.")
        return 0
    _link_log(here, spec.rank)
    if here.restart:
        console.say(f"{attempt.number} on {processes.hostname()}.", RESTART)
    stop.flag()
    children.adopt_orphans()
    readable, writable = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(readable)
        children.die_with_parent()
        # Leaves through the interpreter's own exit, so that the program's exit handlers run.
        raise SystemExit(run_program(here, lambda **news: _tell(writable, news)))
    os.close(writable)
    return Supervisor(here, attempt, spec.rank, pid).watch(readable)


def _tell(descriptor: int, news: dict[str, Any]) -> None:
    os.write(descriptor, json.dumps(news).encode() + b"\n")


def _claim(here: Here, world_size: int) -> Attempt | None:
    if not here.may_start():
        return None
    ticket = here.ticket
    # With `--clusters`, that is not the one that it was submitted from.
    cluster = os.environ.get("SLURM_CLUSTER_NAME", "").lower() or ticket.cluster
    start = claim.start_here(
        here.argv, here.excluded, world_size=world_size, gpus=here.slurm.gpus, git=ticket.git,
        log=ticket.log_pattern(here.job_id), token=ticket.token,
        job_id=here.job_id, restart=here.restart, backend=ticket.backend, user=ticket.user,
        cluster=cluster, launch=here.launch,
    )  # fmt: skip
    if ticket.backend == "local":  # Its claim must outlast rank 0: see local_job.py.
        start.pid = os.getppid()
        start.process_started = processes.process_started(start.pid)
    earlier = [attempt for attempt in here.attempts() if attempt.start.token == ticket.token]
    for attempt in earlier:
        if attempt.outcome is None and attempt.all_ranks_succeeded():  # Its last step was lost.
            done = Outcome("completed", ended=attempt.reports()[0].time)
            claim.release(here.registry, here.sig, attempt, done)
            return None
        if attempt.outcome is None and attempt.start.job_id == here.job_id:
            evidence = verdict.Evidence(attempt.start.world_size, attempt.reports(), 1)
            attempt.end(verdict.vanished(evidence, attempt.last_sign_of_life(here.registry)))
    if verdict.over_budget(earlier, here.slurm):
        raise XPError(f"it was interrupted, and max_failures={here.slurm.max_failures} is used up.")
    return claim.take_when_free(here.registry, here.sig, start, here.may_start)


def _join(here: Here) -> Attempt | None:
    deadline = time.monotonic() + env.CLAIM_WAIT.get() + _START_SLACK
    while here.may_start():
        try:
            return claim.wait_for(here.registry, here.sig, here.launch, timeout=2)
        except XPError:
            if time.monotonic() > deadline:
                raise
    return None


def _link_log(here: Here, rank: int) -> None:
    """Show the log in the XP's folder too, where Dora's users look for it."""
    shep, folder = here.registry.dora.shep, here.registry.folder(here.sig)
    log, logs = here.ticket.log(here.job_id, rank), f"{folder}/{shep.submitit_folder}"
    with suppress(OSError):
        os.makedirs(logs, exist_ok=True)
        os.symlink(os.path.relpath(log, logs), f"{logs}/{os.path.basename(log)}")
    if rank == 0:
        claim.link_latest(here.registry, here.sig)


class Supervisor:
    def __init__(self, here: Here, attempt: Attempt, rank: int, pid: int) -> None:
        self.here, self.attempt, self.rank = here, attempt, rank
        self.pid = pid  # The program's, and 0 once it has ended.
        self.news: dict[str, Any] = {}  # What the program has told us: see program.py.
        self.signal = ""
        self.aborted = False
        self.deadline = float("inf")

    def watch(self, readable: int) -> int:
        """Returns our exit status. Any but 0 makes the backend end the other ranks."""
        wake_up, wakes = os.pipe()
        os.set_blocking(wakes, False)
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wakes)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in stop.SIGNALS:
            signal.signal(number, lambda *_: None)  # The loop reads their numbers from the pipe.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop.SIGNALS)
        status, watched = None, [readable, wake_up]
        while True:
            ready = select.select(watched, [], [], 1 if status is None else 0)[0]
            if wake_up in ready:
                self._take_signals(wake_up)
            if readable in ready:
                lines = os.read(readable, 1 << 16).splitlines()
                for line in lines:
                    self._hear(json.loads(line))
                if not lines:
                    watched.remove(readable)
            elif status is not None:
                break
            status = self._reap() if status is None else status
            if time.monotonic() >= self.deadline:
                self._send(signal.SIGKILL)
        if status == -signal.SIGTERM and not self.signal:
            time.sleep(_SIGNAL_WAIT)
            self._take_signals(wake_up)
        report = self._report(status)
        self.attempt.report(report)
        children.kill_descendants()
        if report.result == "stopped":
            self._wait_for_other_ranks()
        elif report.result == "error":
            time.sleep(_CULPRIT_WAIT if verdict.is_echo(report.error) else 0)
            self.attempt.mark_failed()
        # A rank that had to be killed cannot expect the others to leave by themselves.
        hung = status == -signal.SIGKILL and not self.news
        return 0 if report.result == "ok" or (report.result == "interrupted" and not hung) else 1

    def _reap(self) -> int | None:
        """The program's exit status, once it has one. Orphans that we adopted are reaped too."""
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self.pid:
                self.pid = 0
                return os.waitstatus_to_exitcode(ended[1])
        return None

    def _take_signals(self, wake_up: int) -> None:
        with suppress(BlockingIOError):
            for number in os.read(wake_up, 1024):
                if number in stop.SIGNALS:
                    self._on_signal(number)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTERM and self.attempt.is_marked_failed():
            self.aborted = True
            self._leave_within(0)
            return
        first, self.signal = not self.signal, self.signal or signal.Signals(number).name
        stop.request_stop()
        self._leave_within(signal_lead(self.here.slurm, self.here.slurm.time) * _SAVING_SHARE)
        self._send(number)
        if first:
            with suppress(files.CannotWrite):  # In case the backend kills us before our deadline.
                self.attempt.report(self._report(-signal.SIGKILL))

    def _send(self, number: int) -> None:
        if self.pid:
            os.kill(self.pid, number)

    def _hear(self, news: dict[str, Any]) -> None:
        self.news.update(news)
        if "error" in news:
            self.attempt.report(self._report(1))  # Now, before another rank's failure kills us.
            self._leave_within(_EXIT_WAIT)
        if "stopped" in news:
            self._leave_within(_EARLY_STOP_WAIT)

    def _leave_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def _report(self, status: int) -> Report:
        news = self.news
        report = Report(self.rank, processes.hostname(), "error", news.get("error", ""))
        report.time = news.get("time", report.time)
        if news.get("returned") and not news["heeded"]:
            report.result = "ok"
        elif "stopped" in news:
            report.result, report.error = "stopped", news["stopped"]
        elif "error" in news and not news["interrupted"]:
            return report
        elif self.signal or news.get("heeded") or news.get("interrupted"):
            report.result, report.signal = "interrupted", self.signal
        elif self.aborted:
            report.result = "aborted"
        elif status == 0:
            report.result = "ok"  # It left through os._exit(0), or replaced itself.
        else:
            report.error = verdict.describe_status(status)
        return report

    def _wait_for_other_ranks(self) -> None:
        """They are saving too, if the program uses `should_stop`."""
        while self.news.get("heeded") and time.monotonic() < self.deadline:
            if len(self.attempt.reports()) == self.attempt.start.world_size:
                return
            time.sleep(0.1)
