"""Cancelling jobs, under the registry's lock. The record comes first: a cancelled array member
that was pending leaves no trace in Slurm, and a running job must know not to requeue itself."""

from collections.abc import Sequence
from dataclasses import replace

from dora_like.backends import get_backend
from dora_like.errors import XPError
from dora_like.registry import files, jobs
from dora_like.registry.store import Registry
from dora_like.shepherd.sheep import Sheep


def cancel_jobs(registry: Registry, live: Sequence[jobs.Job], only_pending: bool = False) -> None:
    for name in {job.backend for job in live}:
        theirs = [job for job in live if job.backend == name]
        get_backend(name, registry).cancel(theirs, only_pending)


def cancel(
    registry: Registry, reasons: Sequence[tuple[Sheep, str]], to_replace: bool = False
) -> None:
    """With `to_replace`, a job that has started is spared, and one that has not is WAITING."""
    pairs = [(sheep, sheep.job, reason) for sheep, reason in reasons if sheep.job]
    live = [replace(job, ids=sheep.live_ids) for sheep, job, _ in pairs if sheep.live_ids]
    live += [orphan for sheep, _, _ in pairs for orphan in sheep.orphans]

    def mark(pair: tuple[Sheep, jobs.Job, str]) -> None:
        sheep, job, reason = pair
        jobs.write_job(registry, sheep.xp.sig, replace(job, cancelled=reason, resubmit=to_replace))

    try:
        files.overlapped(mark, pairs)
    except files.CannotWrite:
        if not to_replace:  # A full disk must not keep anyone from stopping a job.
            cancel_jobs(registry, live)
        raise
    try:
        cancel_jobs(registry, live, only_pending=to_replace)
    except XPError:
        unmark(registry, [sheep for sheep, _, _ in pairs])
        raise


def unmark(registry: Registry, spared: Sequence[Sheep]) -> None:
    for sheep in spared:
        if sheep.job:
            jobs.write_job(registry, sheep.xp.sig, replace(sheep.job, cancelled="", resubmit=False))
