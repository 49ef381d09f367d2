"""`--clear` and `--rerun`: which XPs start again, and what the user must agree to first."""

from collections.abc import Sequence
from typing import Any, Literal

from dora_like.console import plural
from dora_like.errors import UsageError, XPError
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.shepherd import consent
from dora_like.shepherd.sheep import Sheep

Restart = Literal["", "deleted", "set aside"]


def restart_of(args: Any) -> Restart:
    """Return what these flags say becomes of the XPs' work before anything else."""
    if args.clear and args.rerun:
        raise UsageError("--clear deletes the old work, and --rerun keeps it. Give one.")
    if args.clear:
        return "deleted"
    return "set aside" if args.rerun else ""


def kept_from_clear(registry: Registry, sigs: Sequence[str], grid: str = "") -> dict[str, str]:
    """Return why each of a grid's XPs is skipped, as `xp rm GRID` would skip it.

    With no grid the user has named the XP. It is then refused only if a running XP needs it.
    """
    from dora_like.shepherd.cleanup import Survey  # Few commands need all that.

    survey, chosen = Survey(registry), set(sigs)
    readers = {
        sig: why
        for sig, why in survey.busy.items()
        if sig not in chosen and _may_be_reading(survey.flock[sig])
    }
    kept = survey.with_needs({**(survey.listed(but=[grid]) if grid else {}), **readers})
    if not grid and (held := [sig for sig in sigs if sig in kept]):
        raise XPError(f"cannot clear {held[0]}: {kept[held[0]]}. Nothing was deleted.")
    return survey.deleting(chosen & survey.flock.keys(), kept, () if grid else chosen).kept


def _may_be_reading(sheep: Sheep) -> bool:
    """A child that has yet to start waits for its parent's new work."""
    is_a_child = sheep.job and sheep.job.parents
    has_yet_to_start = sheep.status in (State.WAITING, State.PENDING) and not sheep.ran
    return not (is_a_child and has_yet_to_start)


def named(flock: Sequence[Sheep]) -> str:
    return f"XP {flock[0].xp.sig}" if len(flock) == 1 else plural(len(flock), "XP")


def confirm_clear(registry: Registry, flock: Sequence[Sheep], then: str, grid: str = "") -> None:
    question = f"Delete the checkpoints and metrics of {named(flock)}, and {then}?"
    at_stake = [one for one in flock if one.attempts or one.status is not State.NEW]
    if not consent.ask(registry, at_stake, question, grid):
        raise XPError("nothing was cleared.")


def confirm_rerun(registry: Registry, flock: Sequence[Sheep], grid: str = "") -> None:
    """Ask only if a job is under way, since all other work is kept aside."""
    if running := [one for one in flock if one.is_under_way]:
        question = f"Cancel the running job of {named(running)}, and start again from nothing?"
        if not consent.ask(registry, running, question, grid):
            raise XPError("nothing was cancelled or started again.")
