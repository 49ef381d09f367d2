"""`--clear` and `--rerun`: which XPs start again, what the user must agree to, and clearing."""

from collections.abc import Iterable, Sequence

from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.registry.copies import shared_with_original
from dora_like.registry.states import SUCCEEDED, State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd import cancel, consent
from dora_like.shepherd.earlier import clear_all
from dora_like.shepherd.plan import Verb
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.stale import causes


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


def refuse_to_go_on(flock: Sequence[Sheep], grid: str = "") -> None:
    """`--replace_done` would resume a stale result, which would then pass for a new one."""
    if not (stale := [one for one in flock if one.is_stale and one.status in SUCCEEDED]):
        return
    marks, it = [one.freshness for one in stale], "them" if stale[1:] else "it"
    rerun = f"`xp grid {grid} --where stale=true --rerun`" if grid else "--rerun"
    accept = f"`xp accept {grid if grid and stale[1:] else stale[0].xp.sig}`"
    raise XPError(
        f"{named(stale)} {'are' if stale[1:] else 'is'} stale: "
        f"{causes(marks, {one.xp.sig for one in stale})}.\n"
        "--replace_done would go on from the old work, so nothing was started.\n"
        f"{rerun} starts {it} from nothing, and keeps the old work aside.\n"
        f"If the change is harmless, say so first with {accept}."
    )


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


def clear(registry: Registry, observe: cancel.Observe, xps: Sequence[XP], verb: Verb) -> None:
    """Cancel, wait until no process is left, then delete the XPs' work or set it aside."""
    _refuse_to_clear(registry, observe(xps).values())
    with registry.lock():  # If nothing can be written, nothing is cancelled either.
        reason = "ended by --rerun" if verb is Verb.SET_ASIDE else "cleared"
        cancel.cancel(registry, xps, reason).check()
    cancel.await_end(observe, xps)
    with registry.lock():
        flock = observe(xps).values()
        _refuse_to_clear(registry, flock)
        if live := list(filter(cancel.is_live, flock)):
            raise XPError(f"XP {live[0].xp.sig} has a job again. Nothing was deleted.")
        clear_all(registry, flock, keep=verb is Verb.SET_ASIDE)


def _refuse_to_clear(registry: Registry, flock: Iterable[Sheep]) -> None:
    for sheep in flock:
        sig, recorded = sheep.xp.sig, sheep.job.registry if sheep.job else ""
        if why := _obstacle(sheep):
            raise XPError(f"XP {sig} may be running ({why}). Nothing was deleted.")
        if why := shared_with_original(registry, sig, recorded):
            raise XPError(f"XP {sig} cannot be cleared: {why}. Nothing was deleted.")


def _obstacle(sheep: Sheep) -> str:
    """Return why the XP may be running, with no way for us to end it."""
    if sheep.in_foreground or sheep.status is State.UNKNOWN:
        return sheep.reason or "`xp run` may hold it"
    return cancel.owners_only(sheep)
