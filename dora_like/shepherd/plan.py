"""The submit rules, as a pure function: what to do about each XP, and why."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from graphlib import CycleError, TopologicalSorter

from dora_like.conf import SlurmConfig, SubmitRules
from dora_like.errors import XPError
from dora_like.registry.rungs import StopRule
from dora_like.registry.states import LIVE, RETRYABLE, State
from dora_like.registry.xp import XP
from dora_like.shepherd.sheep import Sheep

_DEFAULTS = vars(SlurmConfig())
_NOT_IN_THE_JOB = ("max_pending",)


class Verb(str, Enum):
    SUBMIT = "submit"
    REPLACE = "replace"
    REPLACE_PENDING = "replace if pending"
    HOLD = "hold"
    CANCEL = "cancel"
    KEEP = "keep"


SENDS = (Verb.SUBMIT, Verb.REPLACE, Verb.REPLACE_PENDING)


@dataclass
class Wanted:
    xp: XP
    slurm: SlurmConfig
    parents: tuple[str, ...] = ()
    stop_rule: StopRule | None = None
    in_full: bool = True  # False where it is not known whether a grid wants it stopped.


@dataclass
class Action:
    verb: Verb
    sheep: Sheep
    reason: str
    wanted: Wanted | None = None  # None for an XP that the grid dropped.
    differs: bool = False  # It is kept, with another Slurm config than the one asked for.


def plan(
    wanted: Sequence[Wanted],
    observed: Mapping[str, Sheep],
    rules: SubmitRules,
    dropped: Iterable[str] = (),
    backend: str = "",
    now: float = 0.0,
) -> list[Action]:
    """One action for each wanted XP, parents first, then one for each dropped XP to cancel.

    `observed` covers them all, and their parents. `dropped` XPs are in no grid any more.
    """
    actions: dict[str, Action] = {}
    for one in parents_first(wanted):
        action = decide(observed[one.xp.sig], one, rules, now)
        actions[one.xp.sig] = _with_parents(action, one, actions, observed, backend)
    leaving = (observed[sig] for sig in dropped if sig not in actions)
    return [
        *actions.values(),
        *(Action(Verb.CANCEL, s, "dropped from the grid") for s in leaving if can_cancel(s)),
    ]


def can_cancel(sheep: Sheep) -> bool:
    return bool(sheep.live_ids) or (sheep.status is State.WAITING and sheep.job is not None)


def decide(sheep: Sheep, wanted: Wanted, rules: SubmitRules, now: float = 0.0) -> Action:
    """Choose what to do about one XP that a grid asks for."""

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
        if state is State.STOPPED and wanted.in_full and str(wanted.stop_rule) not in sheep.reason:
            return act(Verb.SUBMIT, "stopped by a rule that this grid does not have")
        return act(Verb.KEEP, state.lower())
    changes = differences(sheep, wanted)
    if rules.replace:
        return act(Verb.REPLACE, "--replace")
    if rules.retry and sheep.job and sheep.job.cancelled and not sheep.job.resubmit:
        return act(Verb.REPLACE, "being cancelled, and --retry")
    if changes and rules.update:
        return act(Verb.REPLACE, changes)
    if changes and rules.update_pending and state is State.PENDING:
        return act(Verb.REPLACE_PENDING, changes)
    limit = wanted.slurm.max_pending
    is_queued = state is State.PENDING and sheep.reason != "Dependency"
    if limit is not None and is_queued and now - sheep.pending_since > limit * 60:
        return act(Verb.CANCEL, f"pending for over max_pending={limit:g} min")
    return replace(act(Verb.KEEP, changes or state.lower()), differs=bool(changes))


def differences(sheep: Sheep, wanted: Wanted) -> str:
    """Between the values that were asked for then and now, not the fitted ones."""
    if sheep.job is None:
        return ""
    # Dora recorded every value that it knew, and a partition of its own by default.
    before = {**_DEFAULTS, **sheep.job.slurm} if sheep.job.token else sheep.job.slurm
    changes = [
        f"{key}: {before[key]} -> {value}"
        for key, value in vars(wanted.slurm).items()
        if key in before and before[key] != value and key not in _NOT_IN_THE_JOB
        if sheep.job.token or value not in (None, "", [])
    ]
    # Not replaced unasked: a grid that only lists the XP must not start it before its parents.
    if sheep.reason == "Dependency" and (freed := sheep.job.parents.keys() - set(wanted.parents)):
        changes.append(f"after: {' '.join(sorted(freed))} -> None")
    return ", ".join(changes)


def _with_parents(
    action: Action,
    wanted: Wanted,
    planned: Mapping[str, Action],
    observed: Mapping[str, Sheep],
    backend: str,
) -> Action:
    sheep, verbs = action.sheep, {p: planned[p].verb for p in wanted.parents if p in planned}
    if action.verb is Verb.KEEP and sheep.status is State.PENDING and not sheep.ran and sheep.job:
        # Slurm may take a minute to kill a job that waits for its parent's old one.
        waited = sheep.job.parents
        resent = [sig for sig, verb in verbs.items() if verb in SENDS]
        resent += [p for p in wanted.parents if p in waited and waited[p] != observed[p].version]
        if resent:
            action = Action(Verb.REPLACE, sheep, f"parent {resent[0]} is submitted again", wanted)
        elif sheep.job.token and waited.keys() < {*waited, *wanted.parents}:
            action = Action(Verb.REPLACE_PENDING, sheep, "it has a new parent", wanted)
    for sig in wanted.parents if action.verb in SENDS else ():
        parent, verb = observed[sig], verbs.get(sig, Verb.KEEP)
        can_wait_for = parent.live_ids and parent.job and parent.job.backend == backend
        if verb in SENDS or (
            verb is Verb.KEEP and (parent.status is State.COMPLETED or can_wait_for)
        ):
            continue
        state = {Verb.HOLD: State.WAITING, Verb.CANCEL: State.CANCELLED}.get(verb, parent.status)
        verb = Verb.HOLD if sheep.status in (State.NEW, State.WAITING) else Verb.KEEP
        return Action(verb, sheep, f"parent {sig} is {state}", wanted)
    return action


def parents_first(wanted: Sequence[Wanted]) -> Sequence[Wanted]:
    if not any(one.parents for one in wanted):
        return wanted
    by_sig = {one.xp.sig: one for one in wanted}
    graph: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(by_sig, ()))
    for one in wanted:
        graph.add(one.xp.sig, *one.parents)
    try:
        return [by_sig[sig] for sig in graph.static_order() if sig in by_sig]
    except CycleError as error:
        raise XPError(
            f"these XPs wait for each other: {' -> '.join(error.args[1])}.\n"
            "A child needs an argument of its own, or it is the same XP as its parent."
        ) from None


def most_gpu_hours(slurm: SlurmConfig, minutes: int | None) -> tuple[float, float]:
    """For one run to the time limit, and with every requeue and retry that the config allows."""
    if not slurm.gpus:
        return 0.0, 0.0
    once = slurm.gpus * minutes / 60 if minutes else float("inf")
    retries = slurm.max_failures if slurm.max_failures >= 0 else float("inf")
    return once, once * (1 + (slurm.dependents or slurm.max_num_timeout) + retries)
