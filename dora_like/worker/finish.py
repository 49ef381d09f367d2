"""A job's last step, once every rank has ended: record the outcome, and requeue if it says so."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress

from dora_like import console
from dora_like.backends.slurm import inside
from dora_like.errors import XPError
from dora_like.registry.attempts import Attempt, Outcome
from dora_like.registry.files import DamagedFile
from dora_like.worker import claim, verdict
from dora_like.worker.job import Here

_REPORT_WAIT = 60  # Seconds that NFS may hide a file that another node wrote.
_SRUN_GAVE_UP = (b"Unable to confirm allocation", b"Unable to contact slurm", b"Socket timed out")
_MOST_BLIND_RESTARTS = 20  # A job that never reaches its claim has no attempts to count.


def finish_slurm_job(here: Here, status: int) -> int:
    never_launched = status != 0 and _srun_met_an_outage(here)
    # srun passes on the signal that killed a rank before Python had installed its handlers.
    outcome = conclude(here, status, status == 128 + signal.SIGUSR2, _ask_slurm)
    outcome.requeued |= never_launched and here.restart < _MOST_BLIND_RESTARTS
    if outcome.requeued:
        try:
            inside.requeue()
        except XPError as error:
            outcome.requeued = False
            outcome.reason += f", and could not be requeued: {error}"
            console.say(f"xp: {outcome.reason}")
            if attempt := _split_attempts(here)[0]:
                attempt.end(outcome)
    return 0 if outcome.end == "completed" else 1


def _srun_met_an_outage(here: Here) -> bool:
    """srun gives up on a controller that is down as the job starts, and says so only in the log."""
    if _split_attempts(here)[0]:
        return False
    with suppress(OSError), open(here.ticket.log(here.job_id, 0), "rb") as log:
        log.seek(max(log.seek(0, 2) - 1024, 0))
        return any(words in line for line in log.readlines()[-2:] for words in _SRUN_GAVE_UP)
    return False


def _ask_slurm(evidence: verdict.Evidence) -> inside.Situation:
    try:
        now = inside.situation()
        if now.running and not now.preempted and evidence.suggests_lost_node:
            evidence.lost_node = not inside.nodes_answer()
            now = inside.situation()
    except XPError as error:
        console.say(f"xp: judging by the ranks alone, since {error}")
        return inside.Situation()
    return now


def _split_attempts(here: Here) -> tuple[Attempt | None, list[Attempt]]:
    """This start's attempt, if it came to one, and the job's earlier ones."""
    ours = [attempt for attempt in here.attempts() if attempt.start.token == here.ticket.token]
    return ours.pop() if ours and ours[-1].start.launch == here.launch else None, ours


def conclude(
    here: Here, status: int, signalled: bool, ask: Callable[[verdict.Evidence], inside.Situation]
) -> Outcome:
    """`ask` is called only if the ranks' reports leave the cause open."""
    attempt, earlier = _split_attempts(here)
    if attempt is None and status == 0:
        return Outcome("completed")  # The ranks found the work done.
    evidence = _gather(here, attempt, status, signalled)
    now = inside.Situation() if evidence.is_clear else ask(evidence)
    outcome = verdict.judge(evidence, now, here.slurm, earlier)
    if attempt is None:
        outcome.requeued &= outcome.end != "failed" and here.restart < _MOST_BLIND_RESTARTS
    else:
        claim.release(here.registry, here.sig, attempt, outcome)
        then = " It goes back in the queue." if outcome.requeued else ""
        console.say(f"xp: attempt {attempt.number}: {outcome.reason or outcome.end}.{then}")
    return outcome


def _gather(here: Here, attempt: Attempt | None, status: int, signalled: bool) -> verdict.Evidence:
    evidence = verdict.Evidence(attempt.start.world_size if attempt else 1, [], status, signalled)
    deadline = time.monotonic() + (_REPORT_WAIT if status == 0 else 0)
    while attempt:
        evidence.reports = attempt.reports()
        if len(evidence.reports) == evidence.world_size or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    with suppress(DamagedFile):
        job = here.current_job()
        if job is None:
            evidence.cancelled = "replaced by a newer job"
        elif not job.resubmit:
            evidence.cancelled = job.cancelled
    return evidence
