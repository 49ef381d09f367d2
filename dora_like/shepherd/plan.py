"""The plan says what to do about each XP and why, and which XPs share a ticket. It does no I/O."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from graphlib import CycleError
from typing import Any, Protocol

from dora_like.conf import SlurmConfig, SubmitRules
from dora_like.errors import UsageError, XPError
from dora_like.graphs import all_parents, once_each, parents_before_children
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
    CLEAR = "clear"  # The XP's work is deleted. A second action says what comes next.
    SET_ASIDE = "set aside"  # This is like CLEAR, but the work is kept as an earlier run.


SENDS = (Verb.SUBMIT, Verb.REPLACE, Verb.REPLACE_PENDING)
CLEARS = (Verb.CLEAR, Verb.SET_ASIDE)


class StoppingRule(Protocol):
    """A rule of early stopping. Its text names it in the record of an XP that it has stopped."""

    @property
    def metric(self) -> str: ...

    @property
    def mode(self) -> str: ...


@dataclass(eq=False)
class EntryPoint:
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
    stop_rule: StoppingRule | None = None
    from_a_grid: bool = True  # Otherwise it is not known whether a grid wants it stopped.
    entry: EntryPoint | None = None
    pack: Pack | None = None
    feed: Feed | None = None


@dataclass(frozen=True)
class Goal:
    """What a command is asked to do with its XPs."""

    rules: SubmitRules = field(default_factory=SubmitRules)
    cancels: bool = False  # The jobs end, and none is sent.
    clearing: Verb | None = None  # One of CLEARS, if the XPs start again from nothing.
    not_cleared: Mapping[str, str] = field(default_factory=dict)  # Why each of these is skipped.
    may_end: Container[str] = ()  # The dropped XPs that the user has given up.
    asks: bool = True  # Otherwise the answer to every question is yes.
    max_gpu_hours: float | None = None

    @property
    def only_submits(self) -> bool:
        return not (self.cancels or self.clearing)


def clearing_of(args: Any) -> Verb | None:
    """Return what the flags say becomes of the XPs' work before anything else."""
    if args.clear and args.rerun:
        raise UsageError("--clear deletes the old work, and --rerun keeps it. Give one.")
    if args.clear:
        return Verb.CLEAR
    return Verb.SET_ASIDE if args.rerun else None


@dataclass(frozen=True)
class Action:
    verb: Verb
    sheep: Sheep  # As it was when the plan was made.
    reason: str
    wanted: Wanted | None = None  # None for an XP that the grid dropped.
    differs: bool = False  # It is kept, with another Slurm config than the one asked for.

    @property
    def sig(self) -> str:
        return self.sheep.xp.sig


def wanted_of(action: Action) -> Wanted:
    assert action.wanted
    return action.wanted


def coming(actions: Iterable[Action]) -> list[Action]:
    """Return the actions whose XP gets a job, now or once it is no longer held."""
    return [action for action in actions if action.verb in (*SENDS, Verb.HOLD)]


def plan(
    wanted: Sequence[Wanted],
    observed: Mapping[str, Sheep],
    goal: Goal,
    dropped: Iterable[str] = (),
    backend: str = "",
    now: float = 0.0,
    not_ours: Mapping[str, str] | None = None,
) -> list[Action]:
    """Return the clearings, then one action for each wanted XP, then one for each live dropped XP.

    Parents come before their children. `observed` covers all these XPs, and their parents.
    `dropped` XPs are in no grid any more. `not_ours` says why we cannot end a colleague's jobs.
    """
    clearings: list[Action] = []
    actions: dict[str, Action] = {}
    pipeline = _Pipeline(actions, observed, backend)
    for one in parents_first(wanted):
        sig, sheep = one.xp.sig, observed[one.xp.sig]
        if goal.clearing and sig not in goal.not_cleared:
            fate = "deleted" if goal.clearing is Verb.CLEAR else "set aside"
            clearings.append(Action(goal.clearing, sheep, f"its work is {fate} first", one))
            sends = Verb.REPLACE if sheep.live_ids else Verb.SUBMIT
            action = replace(clearings[-1], verb=_ending(sheep) if goal.cancels else sends)
        elif goal.cancels:
            action = Action(_ending(sheep), sheep, sheep.status.lower(), one)
        else:
            freed = pipeline.freed(sheep.job.parents, one.parents) if sheep.job else ""
            action = pipeline.adjusted(decide(sheep, one, goal.rules, now, freed), one)
        if why := goal.not_cleared.get(sig):
            action = replace(action, reason=f"it is not cleared: {why}")
        actions[sig] = action
    for sig in dropped:
        if sig not in actions and can_cancel(observed[sig]):
            actions[sig] = _for_dropped(observed[sig], goal)
    for sig, why in (not_ours or {}).items():
        if sig in actions and actions[sig].verb is not Verb.KEEP:
            actions[sig] = replace(actions[sig], verb=Verb.KEEP, reason=why)
    return [*clearings, *actions.values()]


def _ending(sheep: Sheep) -> Verb:
    return Verb.CANCEL if can_cancel(sheep) else Verb.KEEP


def _for_dropped(sheep: Sheep, goal: Goal) -> Action:
    is_given_up = goal.cancels or not goal.asks or sheep.xp.sig in goal.may_end
    if sheep.is_under_way and not is_given_up:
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
    return Action(Verb.KEEP, sheep, changes or state.lower(), wanted, differs=bool(changes))


def differences(sheep: Sheep, wanted: Wanted, freed: str = "") -> str:
    """Compare the values that were asked for then and now, and not the fitted ones."""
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
        """Return a parent whose job is newer than the one waited for, and whether any is new."""
        resent = [sig for sig in parents if self._verb(sig) in SENDS]
        resent += [p for p in parents if p in waited and waited[p] != self._observed[p].work_token]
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


def batches(
    actions: Sequence[Action], kind_of: Callable[[Wanted], Hashable], largest: int
) -> list[list[Action]]:
    """Divide the actions among tickets. Both they and the result have parents first.

    An array's members have the same parents. A pack's need not, and may be each other's, but two
    tickets must never wait for each other: so an XP lies deeper than its parents in other tickets.
    """
    groups: dict[tuple[int, Hashable], list[Action]] = {}
    places: dict[str, tuple[int, Hashable]] = {}
    families: dict[tuple[str, ...], int] = {}
    family_of = once_each(lambda parents: families.setdefault(parents, len(families)))
    above = once_each(lambda parents: {places.get(sig, (0, None)) for sig in parents})
    for action in actions:
        one = wanted_of(action)
        key = kind_of(one), one.entry, one.feed, None if one.pack else family_of(one.parents)
        depth = max((deep + (theirs != key) for deep, theirs in above(one.parents)), default=0)
        places[one.xp.sig] = depth, key
        groups.setdefault((depth, key), []).append(action)
    found = []
    for place in sorted(groups, key=lambda place: place[0]):
        group, first = groups[place], wanted_of(groups[place][0])
        largest_array = 1 if first.slurm.dependents else largest
        size = len(group) if first.pack else largest_array
        found += [group[start : start + size] for start in range(0, len(group), size)]
    return found


def parents_of(batch: Sequence[Action]) -> list[str]:
    """Return the parents that are not themselves in the batch."""
    if len(batch) == 1 or not batch or not wanted_of(batch[0]).pack:
        return [sig for action in batch[:1] for sig in wanted_of(action).parents]
    inside = {action.sig for action in batch}
    return [sig for sig in all_parents(wanted_of(a).parents for a in batch) if sig not in inside]


def check_waits(batches: list[list[Action]], observed: Mapping[str, Sheep], most: int) -> None:
    """Refuse a child that would have to wait for more jobs than the backend allows."""
    jobs_of: dict[str, Sequence[object]] = {
        sig: [job_id.partition("_")[0] for job_id in sheep.live_ids]
        for sig, sheep in observed.items()
    }
    for number, batch in enumerate(batches):
        first = wanted_of(batch[0])
        count = len({one for sig in parents_of(batch) for one in jobs_of[sig]})
        if count > most:
            raise XPError(
                f"XP {first.xp.sig} would wait for {count:,} jobs or arrays, and Slurm takes "
                f"{most:,}. Nothing was submitted.\nGive its parents the same Slurm settings, "
                "so that they share arrays, or list it once most of them have completed."
            )
        coming = [(number, n) for n in range(1 + first.slurm.dependents)]
        jobs_of.update({action.sig: coming for action in batch})
