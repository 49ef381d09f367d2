"""A job's last step, once every rank has ended: record the outcome, and requeue if it says so."""

import signal
import time
from collections.abc import Container, Sequence
from contextlib import suppress

from dora_like import console, hooks
from dora_like.attempt import claim, verdict
from dora_like.backends.protocol import Change, Situation
from dora_like.errors import XPError
from dora_like.registry import disk
from dora_like.registry.attempts import Attempt, Outcome
from dora_like.registry.causes import Cause
from dora_like.registry.files import DamagedFile
from dora_like.registry.jobs import Intent
from dora_like.registry.store import Registry
from dora_like.worker.job import RunningJob, remedies

_REPORT_WAIT = 60  # Seconds that NFS may hide a file that another node wrote.
_MOST_BLIND_RESTARTS = 20  # A job that never reaches its claim has no attempts to count.


def finish_job(job: RunningJob, status: int, signals: Container[int] = ()) -> int:
    """`status` is that of the step that ran the ranks, and `signals` are those that it got."""
    earlier = job.own_attempts()
    attempt = earlier.pop() if earlier and earlier[-1].start.launch == job.launch else None
    if attempt is None and status == 0:
        return 0  # The ranks found the work done.
    # srun passes on the signal that killed a rank before Python had installed its handlers.
    warned = signal.SIGUSR2 in signals or status == 128 + signal.SIGUSR2
    log = job.ticket.log(job.job_id, 0)
    never_launched = attempt is None and job.inside.start_met_outage(log)
    evidence = gather(job, attempt, status, warned)
    now = Situation() if evidence.is_clear else _ask_backend(job, evidence)
    now.running &= signal.SIGTERM not in signals
    outcome = verdict.judge(evidence, now, job.slurm, earlier)
    change = remedies().remedy(job, outcome, earlier) if attempt else None
    if attempt is None:
        change = remedies().before_any_attempt(job) if outcome.end == "failed" else None
        deserves_another = never_launched or (outcome.requeued and outcome.end != "failed")
        outcome.requeued = bool(deserves_another or change) and job.restart < _MOST_BLIND_RESTARTS
    else:
        claim.release(job.registry, attempt, outcome)
        then = " It goes back in the queue." if outcome.requeued else ""
        console.say(f"xp: attempt {attempt.number}: {outcome.reason or outcome.end}.{then}")
    if outcome.requeued:
        _requeue(job, attempt, outcome, change)
    elif evidence.signals or any(one.outcome and one.outcome.end == "preempted" for one in earlier):
        job.inside.forbid_requeue()
    if not outcome.requeued:
        tell_grids(job.registry, [job.sig], job.job_id)
    return 0 if outcome.end == "completed" else 1


def _ask_backend(job: RunningJob, evidence: verdict.Evidence) -> Situation:
    try:
        now = job.inside.situation()
        if now.running and not now.preempted and evidence.suggests_lost_node:
            evidence.lost_node = not job.inside.nodes_answer()
            now = job.inside.situation()
    except XPError as error:
        console.say(f"xp: judging by the ranks alone, since {error}")
        return Situation()
    return now


def _requeue(
    job: RunningJob, attempt: Attempt | None, outcome: Outcome, change: Change | None
) -> None:
    try:
        job.inside.requeue(change)
    except XPError as error:
        outcome.requeued, outcome.cause = False, Cause.NOT_REQUEUED
        outcome.reason += f", and could not be requeued: {error}"
        console.say(f"xp: {outcome.reason}")
        if attempt:
            attempt.end(outcome)


def gather(
    job: RunningJob, attempt: Attempt | None, status: int, signalled: bool
) -> verdict.Evidence:
    evidence = verdict.Evidence(attempt.start.world_size if attempt else 1, [], status, signalled)
    deadline = time.monotonic() + (_REPORT_WAIT if status == 0 else 0)
    while attempt:
        evidence.reports = attempt.reports()
        if len(evidence.reports) == evidence.world_size or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    results = {report.result for report in evidence.reports}
    if attempt and results & {"hung", "error"}:
        occasion = "silence" if "hung" in results else "timeout"
        evidence.late = hooks.load("recovery", "findings").read_finding(attempt, occasion)
    with suppress(DamagedFile):
        record = job.current_job()
        if record is None:
            evidence.cancelled = "replaced by a newer job"
        elif record.intent is Intent.CANCEL:
            evidence.cancelled = record.why_cancelled
    return evidence


def tell_grids(registry: Registry, sigs: Sequence[str], job_id: str) -> None:
    """A job that ends for good may be the last of a grid that has called `on_done_`."""
    if disk.refresh(f"{registry.dir}/on_done"):
        hooks.load("on_done", "after a job").from_a_job(registry, sigs, job_id)
