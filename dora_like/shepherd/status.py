"""From what the queue, the attempts and the accounts say, to one state. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from dora_like.backends.protocol import Seen
from dora_like.registry.attempts import Outcome
from dora_like.registry.jobs import Job
from dora_like.registry.states import ENDED, LIVE, State

_STATE_OF_END = {
    "completed": State.COMPLETED,
    "stopped": State.STOPPED,
    "timeout": State.TIMEOUT,
    "cancelled": State.CANCELLED,
}
_REFINED = {State.TIMEOUT: "reached its time limit", State.OUT_OF_MEMORY: "ran out of host memory"}


class Status(NamedTuple):
    state: State
    reason: str = ""


def current(seen: Sequence[Seen]) -> Seen | None:
    """Of a job and its follow-ups: the first that is live."""
    return next((one for one in seen if one.state in LIVE), None)


def live_ids(seen: Sequence[Seen]) -> list[str]:
    return [one.job_id for one in seen if one.state in LIVE]


def needs_accounts(outcome: Outcome | None) -> bool:
    """Whether `sacct` could add anything about a job that has left the queue."""
    return outcome is None or outcome.requeued or outcome.end == "failed"


def ended(job: Job, seen: Seen | None, outcome: Outcome | None, was_sent: bool) -> Status:
    """For a job that is not live. `outcome` is that of its last attempt, and `seen` is the
    backend's last word on it."""
    said = seen.state if seen and seen.state in ENDED else None
    if outcome and outcome.end in ("completed", "stopped"):
        return Status(_STATE_OF_END[outcome.end], outcome.reason)
    if job.resubmit and (outcome is None or outcome.requeued):
        return Status(State.WAITING, "its job was cancelled in order to be replaced")
    if job.cancelled and not job.resubmit:
        return Status(State.CANCELLED, job.cancelled)
    if outcome and not outcome.requeued:
        state = _STATE_OF_END.get(outcome.end, State.FAILED)
        if said in _REFINED and outcome.end in ("failed", "cancelled"):
            return Status(said, outcome.reason if outcome.end == "failed" else _REFINED[said])
        return Status(state, outcome.reason)
    if not was_sent:
        return Status(State.WAITING, job.held or "its submission was cut short")
    before = f"{outcome.reason}, then " if outcome else ""
    if said is State.COMPLETED and job.token:
        return Status(State.LOST, before + "its job ended, and left no outcome")
    if seen and said:
        plain = {State.CANCELLED: "cancelled from outside xp", State.COMPLETED: "", **_REFINED}
        return Status(said, before + plain.get(said, seen.reason or "its job failed"))
    return Status(State.LOST, before + "its job is gone, and left no outcome")
