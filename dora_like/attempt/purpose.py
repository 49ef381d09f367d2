"""Whether an attempt outside a job trains its XP, evaluates it, or must not start.

A result that a job made, or that is tagged, is replaced only if the user says so.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.earlier_work import is_requeued
from dora_like.registry import changes, files, labels, records
from dora_like.registry.attempts import (
    deciding,
    own_attempt,
    read_attempts,
    same_excluded,
)
from dora_like.registry.by_tickets import read_or_recover_job
from dora_like.registry.progress import progress_as_known, read_progress
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP

_UNDER_WAY = State.PENDING, State.RUNNING


@dataclass
class PriorWork:
    """What an XP holds already. `excluded` has the excluded arguments that it was made with."""

    excluded: dict[str, Any]
    is_complete: bool = False
    by_a_job: bool = False
    tags: Sequence[str] = ()


def decide(registry: Registry, xp: XP, replace_done: bool = False) -> bool:
    """Return True if an attempt that starts now evaluates the XP. It may raise instead."""
    if own_attempt(registry, xp.sig):
        return False  # An ancestor of this process has decided.
    prior = prior_work(registry, xp.sig)
    _refuse_beside_an_old_job(registry, xp.sig)
    return is_evaluation(xp, prior, replace_done)


def _refuse_beside_an_old_job(registry: Registry, sig: str) -> None:
    """Such a job may run its own release, which writes no log. Its rows would then not be seen."""
    job = read_or_recover_job(registry, sig)
    if job and job.writer < files.FORMAT and read_progress(registry, sig).of_job in _UNDER_WAY:
        raise XPError(
            f"XP {sig} has a job that an earlier release sent, and that has not ended.\n"
            f"Wait for it, or end it with `xp cancel {sig}`."
        )


def is_evaluation(xp: XP, prior: PriorWork | None, replace_done: bool) -> bool:
    """Decide what the attempt is for, and raise if it would overwrite a result unasked."""
    if xp.is_borrowed:
        return not (replace_done and prior and prior.is_complete)
    if prior is None or replace_done or not (prior.is_complete or prior.tags):
        return False
    if not same_excluded(prior.excluded, xp.excluded, xp.delta):
        return True
    if prior.by_a_job or prior.tags:
        why = f"is tagged {', '.join(prior.tags)}" if prior.tags else "was completed by a job"
        raise XPError(
            f"XP {xp.sig} {why}, and running it again would overwrite its work.\n"
            "`xp run --rerun` starts from nothing, and keeps the old work aside.\n"
            "`xp run --replace_done` goes on from the old work, in place."
        )
    return False


def prior_work(registry: Registry, sig: str) -> PriorWork | None:
    """Read it from the files alone, so that every rank gets the same answer."""
    registry.refresh(sig)
    job, attempts = read_or_recover_job(registry, sig), read_attempts(registry, sig)
    since = [one for one in attempts if one.number > (job.attempts_before if job else 0)]
    trainings = [one for one in attempts if not one.start.evaluates]
    if is_requeued(attempts):
        return None
    tags = labels.read(registry).tags.get(sig, [])
    by_a_job = progress_as_known(registry, sig, job, attempts).of_job is State.COMPLETED
    last = deciding(since, None)
    is_complete = last.completes(None) if last else by_a_job
    by_a_job &= is_complete
    if not (by_a_job or ((is_complete or tags) and changes.stamps(registry, sig))):
        return None
    makers = [one for one in trainings if one.has_trained]
    maker = last if last and is_complete and last.has_trained else next(reversed(makers), None)
    record = None if maker else records.read_record(registry, sig)
    excluded = maker.start.excluded if maker else record.excluded if record else {}
    return PriorWork(excluded, is_complete, by_a_job, tags)
