"""What an XP holds already, as far as that decides whether a change needs a question."""

import os
from collections.abc import Sequence

from dora_like.backends import allocation
from dora_like.registry import files
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.progress import read_progress
from dora_like.registry.states import RETRYABLE, State
from dora_like.registry.store import Registry
from dora_like.registry.work import program_names


def can_resume(registry: Registry, sig: str) -> bool:
    """Return True if the XP has anything that a program could go on from, other than logs."""
    folder = registry.folder(sig)
    return any(_holds_work(f"{folder}/{name}") for name in program_names(registry, sig))


def _holds_work(path: str) -> bool:
    if not os.path.isdir(path):
        return not path.endswith(".log")
    return os.path.islink(path) or any(
        not name.endswith(".log") for _, _, names in os.walk(path) for name in names
    )


def is_blank(registry: Registry, sig: str) -> bool:
    """Return True if the XP has no result and no work, and nothing is about to give it any."""
    try:
        endings = [one.outcome for one in read_attempts(registry, sig)]
        state = read_progress(registry, sig).state
    except files.DamagedFile:
        return False
    has_ended = all(ending and not ending.is_success for ending in endings)
    return has_ended and state in (State.NEW, *RETRYABLE) and not can_resume(registry, sig)


def is_requeued(attempts: Sequence[Attempt]) -> bool:
    """Return True in a hand-written batch job that goes on with its own unfinished attempt."""
    trainings = [one for one in attempts if not one.start.evaluates]
    if not trainings or trainings[-1].completes(None) or not (job := allocation()):
        return False
    last = trainings[-1].start
    return (last.cluster, last.job_id) == (job.cluster, job.job_id) and last.restart < job.restart
