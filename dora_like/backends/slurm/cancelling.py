"""scancel, in as few requests as it takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from dora_like.backends import patiently
from dora_like.backends.protocol import JobStatus
from dora_like.backends.slurm import commands
from dora_like.backends.slurm.commands import Address
from dora_like.registry.jobs import Job
from dora_like.registry.states import State

Queue = Callable[[Sequence[Job]], list[list[JobStatus]]]


def cancel(at: Address, jobs: list[Job], *flags: str) -> None:
    for ids in _folded(jobs):
        try:
            patiently(partial(commands.repeatable, "scancel", *flags, *ids, at=at))
        except commands.Refused as error:
            if not any(words in str(error) for words in ("already complet", "Invalid job id")):
                raise


def cancel_pending(at: Address, jobs: list[Job], queue: Queue) -> None:
    _cancel_pending_members(at, [job for job in jobs if "_" in job.ids[0]], queue)
    cancel(at, [job for job in jobs if "_" not in job.ids[0]], "--state=PENDING")


def _cancel_pending_members(at: Address, members: list[Job], queue: Queue) -> None:
    """Before 24.05, `scancel --state=PENDING` takes a member's whole array. So the members are
    held, which keeps them from starting, and those that are then pending are cancelled."""

    def scontrol(verb: str, jobs: list[Job]) -> None:
        for folded in (word for words in _folded(jobs) for word in words):
            with suppress(commands.Refused):  # One has ended, or the site forbids holding.
                patiently(partial(commands.repeatable, "scontrol", verb, folded, at=at))

    scontrol("uhold", members)
    spared = members
    try:
        rows = patiently(lambda: queue(members))
        pending = {seen.job_id for row in rows for seen in row if seen.state is State.PENDING}
        cancel(at, [job for job in members if job.ids[0] in pending])
        spared = [job for job in members if job.ids[0] not in pending]
    finally:
        scontrol("release", spared)


def _folded(jobs: list[Job]) -> Iterator[list[str]]:
    """Their ids, as many as one command takes. `12_[3,4]` is one request to the controller."""
    # Follow-ups go first, or each would start as the one before it is cancelled.
    ids = list(dict.fromkeys(job_id for job in jobs for job_id in reversed(job.ids)))
    for first in range(0, len(ids), commands.IDS_PER_COMMAND):
        members: dict[str, list[str]] = {}
        for job_id in ids[first : first + commands.IDS_PER_COMMAND]:
            base, _, index = job_id.partition("_")
            members.setdefault(base, []).append(index)
        yield [
            f"{base}_[{','.join(sorted(found, key=int))}]" if all(found) else base
            for base, found in members.items()
        ]
