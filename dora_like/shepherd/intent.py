"""Intent comes first: a ticket and each XP's record are on disk before the backend hears of them,
so that any later command can find the job."""

from collections.abc import Sequence
from dataclasses import replace

from dora_like.backends.protocol import QueueFull
from dora_like.errors import XPError
from dora_like.registry import files, jobs
from dora_like.registry.causes import Cause
from dora_like.registry.codes import link_code
from dora_like.registry.lock import check_still_held
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.search.jobs import hand_over
from dora_like.shepherd.cancel import cancel_jobs
from dora_like.shepherd.plan import Action
from dora_like.shepherd.sheep import Sheep

QUEUE_FULL = "the queue takes no more of your jobs"


def write(registry: Registry, ticket: jobs.Ticket, batch: Sequence[Action]) -> None:
    check_still_held(registry.dir)
    ticket.write()

    def write_one(position: int) -> None:
        supersede(registry, batch[position].sheep, jobs.job_of(ticket, position))
        if ticket.code:
            link_code(registry, batch[position].sheep.xp.sig, ticket.code)

    files.overlapped(write_one, range(len(batch)))
    if ticket.search:
        hand_over(registry, ticket)


def supersede(registry: Registry, sheep: Sheep, job: jobs.Job) -> None:
    """A job that is live, or may yet appear, stays on record until it is seen to be gone."""
    old = sheep.job
    if old and sheep.live_ids:
        sheep.orphans.append(replace(old, ids=sheep.live_ids))
    job.earlier = [orphan.reference() for orphan in sheep.orphans]
    if old and not old.ids:
        unsure = [*old.earlier, *([] if old.held else [old.reference()])]
        known = {orphan.token for orphan in sheep.orphans}
        job.earlier += [one for one in unsure if one["token"] not in known]
    # If the old job turns out to have finished the work, the new one must not do it again.
    has_ended = sheep.is_done() and sheep.status is not State.LOST
    job.attempts_before = old.attempts_before if old and not has_ended else sheep.last_attempt
    jobs.write_job(registry, sheep.xp.sig, job)
    sheep.job, sheep.live_ids, sheep.status = job, [], State.WAITING
    sheep.done_by_hand = False


def cancel_replaced(registry: Registry, batch: Sequence[Action]) -> None:
    if replaced := [job for action in batch for job in action.sheep.orphans]:
        cancel_jobs(registry, replaced)


def withdraw(
    registry: Registry, ticket: jobs.Ticket, batch: Sequence[Action], error: XPError
) -> None:
    if isinstance(error, QueueFull):
        held = QUEUE_FULL, Cause.QUEUE_FULL, str(error)
    else:
        held = str(error).partition("\n")[0], Cause.OTHER, ""

    def mark(action: Action) -> None:
        job = action.sheep.job
        assert job
        job.held, job.held_for, job.refusal = held
        jobs.write_job(registry, action.sheep.xp.sig, job)

    check_still_held(registry.dir)
    files.overlapped(mark, batch)
    jobs.withdraw(ticket)
