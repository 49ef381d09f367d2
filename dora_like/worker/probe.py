"""`xp doctor --job`: a tiny job, sent with a real job's script, that tries what a real job needs.

Its ticket names a scratch folder as its registry. Each rank runs `check_rank`, and reports there.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

from dora_like import console
from dora_like.backends.protocol import Backend, JobRequest, Unreachable
from dora_like.errors import XPError
from dora_like.process.ranks import get_distrib_spec
from dora_like.registry import files, jobs
from dora_like.registry.causes import Cause, cause_in
from dora_like.registry.states import LIVE

STEPS = ("shared folder", "environment", "all-reduce")
_MEETING_TIMEOUT = 120
_LOG_LINES = 8


def run(backend: Backend, request: JobRequest, timeout: float) -> list[tuple[str, bool, str]]:
    """Send the job and wait for it. Returns each step that was reached, and how it went."""
    ticket = request.ticket
    ticket.write()
    job = jobs.job_of(ticket, 0)
    try:
        job.received(backend.submit(replace(request, is_probe=True)))
        console.say(f"Sent job {job.job_id}. Waiting up to {timeout / 60:g} min for it.")
        _wait(backend, job, timeout)
    finally:
        with suppress(Unreachable):
            job.ids = [seen.job_id for seen in backend.queue([job])[0] if seen.state in LIVE]
        if job.ids:
            backend.cancel([job])
    return _verdicts(ticket, request.shape.nodes)


def _wait(backend: Backend, job: jobs.Job, timeout: float) -> None:
    deadline, pause = time.monotonic() + timeout, 0.5
    while live := [seen for seen in backend.queue([job])[0] if seen.state in LIVE]:
        if time.monotonic() > deadline:
            why = f" ({live[0].reason})" if live[0].reason else ""
            raise XPError(
                f"job {job.job_id} was still {live[0].state}{why}, and is cancelled. "
                "Try another --partition, or a longer --wait."
            )
        with console.Progress(f"Job {job.job_id} is {live[0].state}"):
            time.sleep(pause)
        pause = min(pause * 1.2, 10)


def _verdicts(ticket: jobs.Ticket, ranks: int) -> list[tuple[str, bool, str]]:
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
    text = max(filter(None, logs), key=len, default=b"").decode(errors="replace")
    if not logs or cause_in(text) is Cause.UNSEEN_FOLDER:  # A newer Slurm makes the log's folder.
        advice = "Put `dir` and the project on a disk that the nodes share."
        return STEPS[0], False, f"a node cannot see {ticket.folder}.\n{advice}"
    end = "\n".join(text.splitlines()[-_LOG_LINES:])
    step = STEPS[1] if step == STEPS[0] else step  # It wrote a log, so Python did not start.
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
    from dora_like.runtime.xp import XP

    dora = ticket.dora_config()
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


def check_rank(ticket: jobs.Ticket) -> int:
    host, rank = os.uname().nodename, get_distrib_spec().rank
    checks: list[Callable[[jobs.Ticket], str]] = [
        lambda _: f"{host} reads and writes it", _check_environment, _check_all_reduce,
    ]  # fmt: skip
    report = {}
    for step, check in zip(STEPS, checks, strict=True):
        try:
            report[step] = True, check(ticket)
        except Exception as error:
            report[step] = False, f"on {host}: {type(error).__name__}: {error}"
        files.write_record(f"{ticket.folder}/rank-{rank}.json", report)
        if not report[step][0]:
            return 1
    return 0
