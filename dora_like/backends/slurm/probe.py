"""`xp doctor --job`: a tiny job, sent with a real job's script, that tries what a real job needs.

Its ticket names a scratch folder as its registry. Each rank runs this module, and reports there.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from dora_like import console
from dora_like.backends import shell
from dora_like.backends.protocol import Order, Unreachable
from dora_like.backends.slurm.backend import SlurmBackend
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.registry import files, jobs
from dora_like.registry.states import LIVE

STEPS = ("shared folder", "environment", "all-reduce")
_MEETING_TIMEOUT = 120
_LOG_LINES = 8
_NFS_DELAY = 5  # Seconds in which a report may still appear after the job has ended.


def run(order: Order, timeout: float) -> list[tuple[str, bool, str]]:
    """Send the job and wait for it. Returns each step that was reached, and how it went."""
    from dora_like.backends.slurm.script import Executor

    ticket, backend = order.ticket, SlurmBackend()

    class Probe(Executor):
        def _commands(self) -> str:
            rank = shell.worker_command("rank", ticket, self._slurm.python)
            python = self._slurm.python or shlex.quote(sys.executable)
            [srun] = [line for line in super()._commands().split("\n") if line.endswith(rank)]
            return f"{srun.removesuffix(rank)}{python} -u -m {__name__} {shlex.quote(ticket.path)}"

    ticket.write()
    job = jobs.job_of(ticket, 0)
    try:
        job.received(Probe(order).send())
        console.say(f"Sent job {job.job_id}. Waiting up to {timeout / 60:g} min for it.")
        _wait(backend, job, timeout)
    finally:
        with suppress(Unreachable):
            job.ids = [seen.job_id for seen in backend.queue([job])[0] if seen.state in LIVE]
        if job.ids:
            backend.cancel([job])
    return _verdicts(ticket, order.shape.nodes)


def _wait(backend: SlurmBackend, job: jobs.Job, timeout: float) -> None:
    deadline, pause = time.monotonic() + timeout, 0.5
    while live := [seen for seen in backend.queue([job])[0] if seen.state in LIVE]:
        if time.monotonic() > deadline:
            why = f" ({live[0].reason})" if live[0].reason else ""
            raise XPError(
                f"job {job.job_id} was still {live[0].state}{why}, and is cancelled. "
                "Try another --partition, or a longer --wait."
            )
        time.sleep(pause)
        pause = min(pause * 1.2, 10)


def _verdicts(ticket: jobs.Ticket, ranks: int) -> list[tuple[str, bool, str]]:
    deadline = time.monotonic() + _NFS_DELAY
    while len(files.list_folder(ticket.folder)) <= ranks and time.monotonic() < deadline:
        time.sleep(0.5)
    reports = [
        files.read_record(f"{ticket.folder}/rank-{rank}.json") or {} for rank in range(ranks)
    ]
    verdicts: list[tuple[str, bool, str]] = []
    for step in STEPS:
        said = [report[step] for report in reports if step in report]
        errors = [text for passed, text in said if not passed]
        if errors or len(said) < ranks:
            # A rank that fails ends the others, wherever they are: its own words come first.
            own = [(s, False, r[s][1]) for r in reports for s in STEPS if s in r and not r[s][0]]
            return [*verdicts, own[0] if own else _silence(ticket, step)]
        verdicts.append((step, True, "\n".join(dict.fromkeys(text for _, text in said))))
    return verdicts


def _silence(ticket: jobs.Ticket, step: str) -> tuple[str, bool, str]:
    logs = [files.read_bytes(f"{ticket.logs}/{name}") for name in files.list_folder(ticket.logs)]
    if not logs:
        advice = "Put `dir` and the project on a disk that the nodes share."
        return STEPS[0], False, f"the job left no log in {ticket.logs}.\n{advice}"
    text = max(filter(None, logs), key=len, default=b"").decode(errors="replace")
    end = "\n".join(text.splitlines()[-_LOG_LINES:])
    if step == STEPS[0] and "cannot see" not in text:
        step = STEPS[1]  # It wrote a log, so it was Python that did not start.
    return step, False, f"a rank did not report. Its log ends:\n{end}"


def _check_environment(ticket: jobs.Ticket) -> str:
    os.chdir(ticket.root)
    import_module(ticket.main.partition(":")[0])
    import torch

    gpus = console.plural(torch.cuda.device_count(), "CUDA device")
    return f"Python {sys.version.split()[0]} ({sys.executable}), torch {torch.__version__}, {gpus}"


def _check_all_reduce(ticket: jobs.Ticket) -> str:
    import torch

    from dora_like import distrib, env
    from dora_like.registry.xp import XP

    dora = DoraConfig().update(ticket.dora)
    dora.elastic.rdzv_timeout = _MEETING_TIMEOUT
    env.FORCE_DISTRIB.set(1)
    xp = XP(dora, "doctor", [], [])
    xp.folder.mkdir(parents=True, exist_ok=True)
    with xp.enter():
        distrib.init()
    ranks, backend = distrib.world_size(), torch.distributed.get_backend()
    total = torch.tensor([distrib.rank() + 1], device="cuda" if backend == "nccl" else "cpu")
    torch.distributed.all_reduce(total)
    if total.item() != ranks * (ranks + 1) // 2:
        raise XPError(f"the sum of 1 to {ranks} came out as {total.item()}")
    distrib.shutdown()
    return f"{console.plural(ranks, 'rank')} agreed, over {backend}"


def _as_rank(ticket_path: str) -> int:
    host, ticket = os.uname().nodename, files.read_as(jobs.Ticket, ticket_path)
    if ticket is None:
        sys.exit(f"{host} cannot see the output folder: no {ticket_path}.")
    checks: list[Callable[[jobs.Ticket], str]] = [
        lambda _: f"{host} reads and writes it", _check_environment, _check_all_reduce,
    ]  # fmt: skip
    report = {}
    for step, check in zip(STEPS, checks, strict=True):
        try:
            report[step] = True, check(ticket)
        except Exception as error:
            report[step] = False, f"on {host}: {type(error).__name__}: {error}"
        files.write_record(f"{ticket.folder}/rank-{os.environ['SLURM_PROCID']}.json", report)
        if not report[step][0]:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(_as_rank(sys.argv[1]))
