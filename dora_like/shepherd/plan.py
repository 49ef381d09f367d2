"""The submit rules, as a pure function: what to do about each XP, and why."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from graphlib import CycleError
from typing import Any

from dora_like.conf import SlurmConfig, SubmitRules
from dora_like.early_stop.rungs import StopRule
from dora_like.errors import XPError
from dora_like.graphs import once_each, parents_before_children
from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Intent, SentBy
from dora_like.registry.packs import Pack
from dora_like.registry.states import LIVE, RETRYABLE, State
from dora_like.runtime.xp import XP
from dora_like.shepherd.sheep import Sheep

_DEFAULTS = vars(SlurmConfig())
DROPPED = "dropped from the grid"
_NOT_IN_THE_JOB = ("max_pending",)


class Verb(str, Enum):
    SUBMIT = "submit"
    REPLACE = "replace"
    REPLACE_PENDING = "replace if pending"
    HOLD = "hold"
    CANCEL = "cancel"
    KEEP = "keep"


SENDS = (Verb.SUBMIT, Verb.REPLACE, Verb.REPLACE_PENDING)


@dataclass(eq=False)
class Entry:
    """A program other than the project's `main`, and the settings in which it differs."""

    main: str
    defaults: str
    settings: dict[str, Any]


@dataclass(eq=False)
class Feed:
    """The search from which a pack takes more XPs, and how many."""

    search: str
    left: int = 0


@dataclass
class Wanted:
    xp: XP
    slurm: SlurmConfig
    parents: tuple[str, ...] = ()
    stop_rule: StopRule | None = None
    from_a_grid: bool = True  # Otherwise it is not known whether a grid wants it stopped.
    entry: Entry | None = None
    pack: Pack | None = None
    feed: Feed | None = None


@dataclass
class Action:
    verb: Verb
    sheep: Sheep
    reason: str
    wanted: Wanted | None = None  # None for an XP that the grid dropped.
    differs: bool = False  # It is kept, with another Slurm config than the one asked for.
    restarts: bool = False  # Its work is deleted or set aside first.


def wanted_of(action: Action) -> Wanted:
    assert action.wanted
    return action.wanted


def coming(actions: Iterable[Action]) -> list[Action]:
    """Those whose XP gets a job, now or once it is no longer held."""
    return [action for action in actions if action.verb in (*SENDS, Verb.HOLD)]


def plan(
    wanted: Sequence[Wanted],
    observed: Mapping[str, Sheep],
    rules: SubmitRules,
    dropped: Iterable[str] = (),
    backend: str = "",
    now: float = 0.0,
    may_end: Container[str] = (),
) -> list[Action]:
    """Return one action for each wanted XP, parents first, then one for each live dropped XP.

    `observed` covers them all, and their parents. `dropped` XPs are in no grid any more. One that
    is under way goes on, unless it is in `may_end`.
    """
    actions: dict[str, Action] = {}
    pipeline = _Pipeline(actions, observed, backend)
    for one in parents_first(wanted):
        sheep = observed[one.xp.sig]
        freed = pipeline.freed(sheep.job.parents, one.parents) if sheep.job else ""
        actions[one.xp.sig] = pipeline.adjusted(decide(sheep, one, rules, now, freed), one)
    leaving = (observed[sig] for sig in dropped if sig not in actions)
    return [
        *actions.values(),
        *(_for_dropped(sheep, may_end) for sheep in leaving if can_cancel(sheep)),
    ]


def _for_dropped(sheep: Sheep, may_end: Container[str]) -> Action:
    if sheep.is_under_way and sheep.xp.sig not in may_end:
        return Action(Verb.KEEP, sheep, f"{DROPPED}, and goes on unless you agree to cancel it")
    return Action(Verb.CANCEL, sheep, DROPPED)


def can_cancel(sheep: Sheep) -> bool:
    return bool(sheep.live_ids) or (sheep.status is State.WAITING and sheep.job is not None)


def decide(
    sheep: Sheep, wanted: Wanted, rules: SubmitRules, now: float = 0.0, freed: str = ""
) -> Action:
    """Choose what to do about one XP that a grid asks for. Its job waits for `freed` needlessly."""

    def act(verb: Verb, reason: str) -> Action:
        return Action(verb, sheep, reason, wanted)

    state = sheep.status
    if state is State.UNKNOWN or sheep.in_foreground:
        return act(Verb.KEEP, sheep.reason or "`xp run` may hold it")
    if state in (State.NEW, State.WAITING):
        return act(Verb.SUBMIT, state.lower())
    if state in RETRYABLE:
        if rules.retry:
            return act(Verb.SUBMIT, f"{state.lower()}, and --retry")
        return act(Verb.KEEP, f"{state.lower()}; --retry submits it again")
    if state not in LIVE:
        if rules.replace_done:
            return act(Verb.SUBMIT, f"{state.lower()}, and --replace_done")
        has_its_rule = str(wanted.stop_rule) in sheep.stopped_by
        if state is State.STOPPED and wanted.from_a_grid and not has_its_rule:
            return act(Verb.SUBMIT, "stopped by a rule that this grid does not have")
        return act(Verb.KEEP, state.lower())
    changes = differences(sheep, wanted, freed)
    if rules.replace:
        return act(Verb.REPLACE, "--replace")
    if rules.retry and sheep.job and sheep.job.intent is Intent.CANCEL:
        return act(Verb.REPLACE, "being cancelled, and --retry")
    if changes and rules.update:
        return act(Verb.REPLACE, changes)
    if changes and rules.update_pending and state is State.PENDING:
        return act(Verb.REPLACE_PENDING, changes)
    if state is State.PENDING and sheep.job and sheep.job.intent is Intent.REPLACE:
        return act(Verb.REPLACE_PENDING, sheep.job.why_cancelled)  # A command died half way.
    limit = wanted.slurm.max_pending
    is_queued = state is State.PENDING and sheep.cause not in (Cause.DEPENDENCY, Cause.SLOT)
    if limit is not None and is_queued and now - sheep.pending_since > limit * 60:
        return act(Verb.CANCEL, f"pending for over max_pending={limit:g} min")
    return replace(act(Verb.KEEP, changes or state.lower()), differs=bool(changes))


def differences(sheep: Sheep, wanted: Wanted, freed: str = "") -> str:
    """Between the values that were asked for then and now, not the fitted ones."""
    if sheep.job is None:
        return ""
    # Dora recorded every value that it knew, and a partition of its own by default.
    is_ours = sheep.job.sent_by is SentBy.XP
    before = {**_DEFAULTS, **sheep.job.slurm} if is_ours else sheep.job.slurm
    changes = [
        f"{key}: {before[key]} -> {value}"
        for key, value in vars(wanted.slurm).items()
        if key in before and before[key] != value and key not in _NOT_IN_THE_JOB
        if is_ours or value not in (None, "", [])
    ]
    if (pack := vars(wanted.pack) if wanted.pack else {}) != sheep.job.pack:
        changes.append(f"pack: {sheep.job.pack or None} -> {pack or None}")
    # Not replaced unasked: a grid that only lists the XP must not start it before its parents.
    if sheep.cause is Cause.DEPENDENCY and freed:
        changes.append(f"after: {freed} -> None")
    return ", ".join(changes)


class _Pipeline:
    """What an XP's parents mean for it. They have been planned by the time that it is."""

    def __init__(
        self, planned: Mapping[str, Action], observed: Mapping[str, Sheep], backend: str
    ) -> None:
        self._planned, self._observed, self._backend = planned, observed, backend
        self.freed = once_each(lambda waited, now: " ".join(sorted(waited.keys() - set(now))))
        self._outdated_by = once_each(self._find_outdated)
        self._held_by = once_each(self._find_holder)

    def adjusted(self, action: Action, wanted: Wanted) -> Action:
        sheep, job = action.sheep, action.sheep.job
        if not wanted.parents:
            return action
        if action.verb is Verb.KEEP and sheep.status is State.PENDING and not sheep.ran and job:
            resent, has_new = self._outdated_by(job.parents, wanted.parents)
            if resent:  # Slurm may take a minute to kill a job that waits for the old one.
                action = Action(Verb.REPLACE, sheep, f"parent {resent} is submitted again", wanted)
            elif has_new and job.sent_by is SentBy.XP:
                action = Action(Verb.REPLACE_PENDING, sheep, "it has a new parent", wanted)
        if action.verb in SENDS and (reason := self._held_by(wanted.parents)):
            verb = Verb.HOLD if sheep.status in (State.NEW, State.WAITING) else Verb.KEEP
            return Action(verb, sheep, reason, wanted)
        return action

    def _verb(self, sig: str) -> Verb:
        return self._planned[sig].verb if sig in self._planned else Verb.KEEP

    def _find_outdated(self, waited: Mapping[str, str], parents: Sequence[str]) -> tuple[str, bool]:
        """A parent that has a newer job than the one waited for, and whether a parent is new."""
        resent = [sig for sig in parents if self._verb(sig) in SENDS]
        resent += [p for p in parents if p in waited and waited[p] != self._observed[p].version]
        return resent[0] if resent else "", any(sig not in waited for sig in parents)

    def _find_holder(self, parents: Sequence[str]) -> str:
        for sig in parents:
            parent, verb = self._observed[sig], self._verb(sig)
            can_wait_for = parent.live_ids and parent.job and parent.job.backend == self._backend
            is_fine = parent.status is State.COMPLETED or can_wait_for
            if verb not in SENDS and not (verb is Verb.KEEP and is_fine):
                states = {Verb.HOLD: State.WAITING, Verb.CANCEL: State.CANCELLED}
                return f"parent {sig} is {states.get(verb, parent.status)}"
        return ""


def parents_first(wanted: Sequence[Wanted]) -> Sequence[Wanted]:
    if not any(one.parents for one in wanted):
        return wanted
    by_sig = {one.xp.sig: one for one in wanted}
    try:
        order = parents_before_children({one.xp.sig: one.parents for one in wanted})
    except CycleError as error:
        cycle = [node for node in error.args[1][1:] if node in by_sig]
        raise XPError(
            f"these XPs wait for each other: {' -> '.join([*cycle, cycle[0]])}.\n"
            "A child needs an argument of its own, or it is the same XP as its parent."
        ) from None
    return [by_sig[sig] for sig in order]
