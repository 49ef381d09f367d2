"""What the jobs of a pack mean for one of its members. No I/O."""

from collections.abc import Sequence

from dora_like.backends.protocol import JobStatus
from dora_like.registry.attempts import Attempt
from dora_like.registry.causes import Cause
from dora_like.registry.states import LIVE, State


def running_it(attempts: Sequence[Attempt], token: str, listed: list[JobStatus]) -> list[JobStatus]:
    """The job in which it has an attempt now, if any."""
    ids = {one.start.job_id for one in attempts if one.start.token == token and not one.outcome}
    return [one for one in listed if one.job_id in ids and one.state in LIVE - {State.PENDING}]


def awaiting(listed: list[JobStatus]) -> list[JobStatus]:
    """For a member that is still to run: it is pending for as long as any job lives."""
    live = [one for one in listed if one.state in LIVE]
    for one in live:
        if one.state is State.RUNNING:
            return [JobStatus(one.job_id, State.PENDING, "waiting for a slot", cause=Cause.SLOT)]
    return [one._replace(state=State.PENDING) for one in live[:1]]
