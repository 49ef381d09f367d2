"""Cancelling jobs, under the registry's lock. The record comes first: a cancelled array member
that was pending leaves no trace in Slurm, and a running job must know not to requeue itself."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dora_like.backends import get_backend
from dora_like.errors import XPError
from dora_like.registry import files, jobs
from dora_like.registry.processes import username
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep


def is_ours(job: jobs.Job) -> bool:
    return os.getuid() == 0 or job.user in ("", username())


def owners_only(sheep: Sheep) -> str:
    """Why this user must leave the XP's live job alone, or an empty string."""
    if not (sheep.job and sheep.live_ids) or is_ours(sheep.job):
        return ""
    return f"job {sheep.current_job_id} is {sheep.job.user}'s, and only {sheep.job.user} can end it"


def live_jobs(flock: Iterable[Sheep]) -> list[jobs.Job]:
    found = []
    for sheep in flock:
        found += [replace(sheep.job, ids=sheep.live_ids)] if sheep.job and sheep.live_ids else []
        found += sheep.orphans
    return found


def cancel_jobs(registry: Registry, live: Sequence[jobs.Job], only_pending: bool = False) -> None:
    """A colleague's orphan is left: it refuses to start, or holds the claim until it ends."""
    ours = list(filter(is_ours, live))
    for name in {job.backend for job in ours}:
        get_backend(name, registry).cancel([j for j in ours if j.backend == name], only_pending)


@contextmanager
def locked_to_cancel(registry: Registry, xps: Sequence[XP]) -> Iterator[None]:
    """The registry's lock. A full disk must not keep anyone from ending their jobs."""
    try:
        with registry.lock():
            yield
    except files.CannotWrite as error:
        cancel_jobs(registry, live_jobs(Observer(registry).observe(xps)))
        raise XPError(f"{error}\nYour live jobs were cancelled all the same.") from None


def cancel(
    registry: Registry, reasons: Sequence[tuple[Sheep, str]], to_replace: bool = False
) -> None:
    """With `to_replace`, a job that has started is spared, and one that has not is WAITING."""
    if not reasons:
        return
    from dora_like.registry.lock import check_still_held

    def mark(pair: tuple[Sheep, str]) -> None:
        sheep, reason = pair
        if sheep.job:
            marked = replace(sheep.job, cancelled=reason, resubmit=to_replace)
            jobs.write_job(registry, sheep.xp.sig, marked)

    flock = [sheep for sheep, _ in reasons]
    check_still_held(registry.dir)
    files.overlapped(mark, reasons)
    try:
        cancel_jobs(registry, live_jobs(flock), only_pending=to_replace)
    except XPError:
        unmark(registry, flock)
        raise


def unmark(registry: Registry, spared: Sequence[Sheep]) -> None:
    for sheep in spared:
        if sheep.job:
            jobs.write_job(registry, sheep.xp.sig, replace(sheep.job, cancelled="", resubmit=False))
