"""Intent comes first: a ticket and each XP's record are on disk before the backend hears of them,
so that any later command can find the job."""

from collections.abc import Sequence
from dataclasses import replace

from dora_like.backends.protocol import QueueFull
from dora_like.errors import XPError
from dora_like.registry import files, jobs
from dora_like.registry.causes import Cause
from dora_like.registry.codes import link_code
from dora_like.registry.jobs import Hold
from dora_like.registry.lock import check_still_held
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.search.jobs import hand_over
from dora_like.shepherd.cancel import cancel_jobs
from dora_like.shepherd.plan import Action
from dora_like.shepherd.sheep import Sheep

QUEUE_FULL = "the queue takes no more of your jobs"


def write(registry: Registry, ticket: jobs.Ticket, flock: dict[str, Sheep]) -> None:
    check_still_held(registry.dir)
    ticket.write()

    def write_one(position: int) -> None:
        sig = ticket.members[position]["sig"]
        flock[sig] = supersede(registry, flock[sig], jobs.job_of(ticket, position))
        if ticket.code:
            link_code(registry, sig, ticket.code)

    files.overlapped(write_one, range(len(ticket.members)))
    if ticket.search:
        hand_over(registry, ticket)


def supersede(registry: Registry, sheep: Sheep, job: jobs.Job) -> Sheep:
    """A job that is live, or may yet appear, stays on record until it is seen to be gone."""
    old, orphans = sheep.job, list(sheep.orphans)
    if old and sheep.live_ids:
        orphans.append(replace(old, ids=sheep.live_ids))
    job.earlier = [orphan.reference() for orphan in orphans]
    if old and not old.ids:
        unsure = [*old.earlier, *([] if old.hold else [old.reference()])]
        known = {orphan.token for orphan in orphans}
        job.earlier += [one for one in unsure if one["token"] not in known]
    # If the old job turns out to have finished the work, the new one must not do it again.
    has_ended = sheep.is_done() and sheep.status is not State.LOST
    job.attempts_before = old.attempts_before if old and not has_ended else sheep.last_attempt
    jobs.write_job(registry, sheep.xp.sig, job)
    return replace(
        sheep, job=job, live_ids=[], status=State.WAITING, orphans=orphans, done_by_hand=False
    )


def cancel_replaced(registry: Registry, batch: Sequence[Action], flock: dict[str, Sheep]) -> None:
    if replaced := [job for action in batch for job in flock[action.sheep.xp.sig].orphans]:
        cancel_jobs(registry, replaced)


def withdraw(
    registry: Registry, ticket: jobs.Ticket, batch: Sequence[Sheep], error: XPError
) -> None:
    if isinstance(error, QueueFull):
        held = Hold(QUEUE_FULL, Cause.QUEUE_FULL, str(error))
    else:
        held = Hold(str(error).partition("\n")[0], Cause.OTHER)

    def mark(sheep: Sheep) -> None:
        job = sheep.job
        assert job
        job.hold = held
        jobs.write_job(registry, sheep.xp.sig, job)

    check_still_held(registry.dir)
    files.overlapped(mark, batch)
    jobs.withdraw(ticket)
