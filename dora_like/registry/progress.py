"""Whether an XP has finished, as far as its records say.

`progress` is the one answer. The table refines it with the queue. Packs, searches and children take
it as it is, since a job may have no way to ask the backend.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dora_like.registry import jobs
from dora_like.registry.attempts import (
    UNKNOWN_TOKEN,
    Attempt,
    Delta,
    Outcome,
    deciding,
    read_attempts,
)
from dora_like.registry.by_tickets import read_or_recover_job
from dora_like.registry.dora_jobs import dora_end_state, read_dora_job
from dora_like.registry.jobs import Intent, Job, SentBy
from dora_like.registry.states import SUCCEEDED, State
from dora_like.registry.store import Registry

_STATE_OF_END = {
    "completed": State.COMPLETED, "stopped": State.STOPPED, "timeout": State.TIMEOUT,
    "cancelled": State.CANCELLED,
}  # fmt: skip


class Standing(NamedTuple):
    """How far an XP has come.

    PENDING means that its job is still to start an attempt, and RUNNING that an attempt has no
    outcome. Only the backend knows whether such a job is still there.
    """

    state: State
    of_job: State  # The state before any `xp run` is counted.
    job: Job | None = None
    outcome: Outcome | None = None  # That of the job, or of `run` if there is one.
    run: Attempt | None = None  # The attempt that overrules the job, or stands in for one.
    is_presumed: bool = False  # Its ranks have succeeded, and the job's last step has not said so.

    @property
    def reason(self) -> str:
        return self.outcome.reason if self.outcome else ""


def progress(
    job: Job | None,
    attempts: Sequence[Attempt],
    excluded: dict[str, Any] | None = None,
    delta: Delta = (),
    ended_as: State | None = None,
) -> Standing:
    """Conclude how far an XP has come from its current job and all its attempts. It has no I/O.

    An `xp run` completes the XP only with the job's excluded arguments. If we sent no job, it needs
    `excluded`, and None accepts any. `ended_as` is the job's state, if more is known of that.
    """
    outcome = outcome_of_job(job, attempts)
    of_job = ended_as or _state_of_job(job, attempts, outcome)
    if job and job.sent_by is SentBy.XP:
        excluded = job.excluded
    since = [one for one in attempts if one.number > (job.attempts_before if job else 0)]
    decided = deciding(since, excluded, delta)
    run = decided if decided and not (job and decided.start.token) else None
    if run and run.completes(None):
        if of_job is not State.COMPLETED:
            return Standing(State.COMPLETED, of_job, job, run.ending, run)
        run = None
    elif job is None and excluded is None:
        runs = (one for one in reversed(since) if not one.start.token)
        run = next((one for one in runs if not one.start.evaluates or one is decided), None)
    elif of_job is not State.COMPLETED:
        run = None  # A run that has half changed the work can only take a completion back.
    if run and run.outcome and of_job is not State.UNKNOWN:
        state = State.CANCELLED if run.outcome.end == "cancelled" else State.FAILED
        return Standing(state, of_job, job, run.outcome, run)
    is_presumed = any(one.presumed and not one.outcome for one in since)
    return Standing(of_job, of_job, job, outcome, is_presumed=is_presumed)


def _state_of_job(job: Job | None, attempts: Sequence[Attempt], outcome: Outcome | None) -> State:
    if job is None:
        is_unknown = attempts and attempts[-1].outcome and attempts[-1].end_is_unknown
        return State.UNKNOWN if is_unknown else State.NEW
    last = last_attempt_of(job, attempts)
    if outcome and outcome.is_success:
        return _STATE_OF_END[outcome.end]
    if last and last.end_is_unknown:
        return State.UNKNOWN
    if job.intent is Intent.CANCEL:
        return State.CANCELLED
    if outcome and not outcome.requeued:
        return _STATE_OF_END.get(outcome.end, State.FAILED)
    if last and not outcome:
        return State.RUNNING
    return State.WAITING if job.hold or job.intent is Intent.REPLACE else State.PENDING


def attempts_since(job: Job | None, attempts: Sequence[Attempt]) -> list[Attempt]:
    """Return the attempts of this job, and of the jobs that it took the place of."""
    before = job.attempts_before if job else 0
    return [one for one in attempts if one.start.token and one.number > before]


def last_attempt_of(job: Job | None, attempts: Sequence[Attempt]) -> Attempt | None:
    if job is None or job.sent_by is not SentBy.XP:
        return None
    for one in reversed(attempts):
        if one.start.token in (job.token, UNKNOWN_TOKEN) and one.number > job.attempts_before:
            return one
    return None


def outcome_of_job(job: Job | None, attempts: Sequence[Attempt]) -> Outcome | None:
    """Return that of its last attempt, unless an earlier one or a replaced job did the work."""
    for one in attempts_since(job, attempts) if job else ():
        if (ending := one.ending) and ending.is_success:
            return ending
    return last.outcome if (last := last_attempt_of(job, attempts)) else None


def final_key(job: Job) -> str:
    """Return what a cached end must name, if it is to hold for this job."""
    return f"{job.token or job.job_id}{'' if job.intent is Intent.RUN else ' cancelled'}"


def read_progress(registry: Registry, sig: str, excluded: dict[str, Any] | None = None) -> Standing:
    """Read an XP's records, and return their `progress`."""
    job, attempts = read_or_recover_job(registry, sig), read_attempts(registry, sig)
    return progress_as_known(registry, sig, job, attempts, excluded)


def progress_as_known(
    registry: Registry, sig: str, job: Job | None, attempts: list[Attempt],
    excluded: dict[str, Any] | None = None,
) -> Standing:  # fmt: skip
    """Add to `progress` a job of Dora's, and an end that the attempts do not show."""
    job = job or read_dora_job(registry, sig)
    standing = progress(job, attempts, excluded)
    if job is None or standing.of_job in SUCCEEDED:
        return standing
    return progress(job, attempts, excluded, ended_as=_known_end(registry, sig, job, attempts))


def _known_end(registry: Registry, sig: str, job: Job, attempts: list[Attempt]) -> State | None:
    """Return the end that a command learnt from the backend, or that Dora's logs show."""
    final, since = jobs.read_final(registry, sig), attempts_since(job, attempts)
    if final is None and job.token and len(attempts) == 1 and attempts[0].outcome:
        final = jobs.read_final(registry, sig, jobs.final_in_ticket(registry, sig, job))
    is_current = final and all(one.number <= final.last_attempt for one in since)
    if final and is_current and final.token == final_key(job):
        return final.state
    if job.sent_by is SentBy.DORA:
        return dora_end_state(registry, job) or State.UNKNOWN
    return None
