"""Filling in a Sheep, once the files and the backend have said what they know."""

from dataclasses import replace

from dora_like.backends.protocol import Seen
from dora_like.registry import files, jobs
from dora_like.registry.attempts import UNKNOWN_TOKEN, Outcome
from dora_like.registry.dora_jobs import dora_end_state
from dora_like.registry.states import RETRYABLE, State
from dora_like.registry.store import Registry
from dora_like.shepherd import diagnosis, overlays, status
from dora_like.shepherd.look import Look
from dora_like.worker import claim


def settle(registry: Registry, look: Look) -> None:
    sheep, job, ours = look.sheep, look.job, look.ours
    live, last = status.current(look.seen), ours[-1] if ours else None
    sheep.ran, sheep.adopted = bool(ours), bool(look.seen) and not job.ids
    job.ids = job.ids or [one.job_id for one in look.seen]
    sheep.live_ids = status.live_ids(look.seen)
    ran_as = last.start.job_id if last else None
    sheep.current_job_id = live.job_id if live else ran_as or job.job_id
    sheep.log_pattern = job.log
    if not job.log and (job_id := ran_as or sheep.current_job_id):
        sheep.log_pattern = jobs.log_pattern(registry.dora.shep.arrays, job.token, job_id)
    if live:
        _settle_live(registry, look, live)
    elif last and not last.outcome and job.backend == "local" and claim.is_alive(registry, last):
        sheep.status, sheep.reason = State.RUNNING, "stopping, since its queue has died"
    else:
        _settle_ended(registry, look)


def _settle_live(registry: Registry, look: Look, live: Seen) -> None:
    sheep, job, outcome = look.sheep, look.job, look.outcome
    sheep.status, sheep.reason = live.state, live.reason
    sheep.pending_since = outcome.ended if outcome else job.created
    if job.cancelled and not job.resubmit:
        sheep.reason = "being cancelled"
        if live.reason != "COMPLETING":  # The command may have died before it told the backend.
            sheep.orphans.append(replace(job, ids=sheep.live_ids))
    elif sheep.ran and outcome is None and live.state is State.RUNNING:
        sheep.reason = sheep.reason or overlays.silence(sheep, look.ours[-1], registry)


def _settle_ended(registry: Registry, look: Look) -> None:
    sheep, job, outcome = look.sheep, look.job, _outcome(look)
    if sheep.ran and (last := look.ours[-1]).start.token == UNKNOWN_TOKEN and not outcome:
        raise files.DamagedFile(f"{last.damage} `xp cancel --force` gives up that attempt.")
    said = [one for one in look.seen if one.job_id == sheep.current_job_id] or look.seen
    if not job.token:  # Dora's follow-ups leave no attempts to tell them by.
        said = [one for one in look.seen if one.state is not State.CANCELLED] or said
    was_sent = look.was_sent or sheep.ran or bool(look.seen)
    sheep.status, sheep.reason = status.ended(job, said[-1] if said else None, outcome, was_sent)
    sheep.rank = (outcome.rank or 0) if outcome else 0
    if sheep.status is State.LOST and not job.token and (state := dora_end_state(registry, job)):
        sheep.status, sheep.reason = state, ""
    if sheep.status in (State.FAILED, State.LOST) and not outcome and files.is_full(registry.dir):
        sheep.reason += f". No space left in {registry.dir}"  # The job could not say so.
    if sheep.status in RETRYABLE:
        diagnosis.diagnose(sheep)


def _outcome(look: Look) -> Outcome | None:
    """Also for a job that found its work done, and one that died in its last step."""
    for attempt in look.since:
        if attempt.outcome and attempt.outcome.end in ("completed", "stopped"):
            return attempt.outcome
    if look.ours and look.outcome is None and look.ours[-1].all_ranks_succeeded():
        return Outcome("completed")
    return look.outcome
