"""The fold, which decides what an XP's logs show. It is pure: outlines go in, a sieve comes out.

| a part of a log                            | does this to the earlier rows                      |
| ------------------------------------------ | -------------------------------------------------- |
| reports a metric at step s                 | hides that metric's values from s on               |
| does so at or before the metric's first    | adds or replaces that one value, as a baseline     |
| has a step that goes back, and rises again | treats that metric's rows as having no step        |
| resumed from one of our checkpoints        | keeps the stepless rows from before the checkpoint |
| loaded nothing, but its steps go on        | keeps the stepless rows from before those steps    |
| loaded nothing, but read earlier work      | keeps them                                         |
| loaded nothing, and has a row with no step | starts again                                       |
| is an evaluation's                         | only adds                                          |
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dora_like.history import restored
from dora_like.history.log import log_number, position
from dora_like.history.outline import Course, Outline, Part
from dora_like.history.sieve import Range, Rule, Sieve

EVALUATION = "evaluation"  # The group for an evaluation's values of the training's metrics.
_MOST_BASELINES = 2  # More values than this at one step are training, as with `step=epoch`.


def fold(outlines: Sequence[Outline]) -> Sieve:
    shown = _shown(outlines)
    trainings = [one for one in shown if not one.evaluates]
    drops = [drop for one in trainings for drop in one.drops]
    # An evaluation can take back rows of its own, and no others.
    for one in (one for one in shown if one.evaluates):
        drops += [(at, max(a, position(one.log.number)), b) for at, a, b in one.drops]
    dropped = _joined((start, end) for _, start, end in drops)
    parts = [part for one in trainings for part in one.parts]
    folding = _Folding(parts, dropped)
    for part in parts:
        folding.add(part)
    rules = folding.rules
    void, restart = _void(parts, folding.restarts, drops)
    void = _joined([*void, *restored.never_pushed(parts)])
    _hide_unreported(rules, shown, parts, restart)
    _name(rules, shown)
    restored.give_steps(rules, parts, void)
    starts = [part.start for one in shown for part in one.parts]
    rules = {start: rule for start, rule in rules.items() if rule != Rule()}
    ends = dict(zip(starts, [*starts[1:], math.inf], strict=True)) if starts else {}
    hidden = {one.log for one in outlines} - {one.log for one in shown}
    return Sieve(hidden, [(at, ends[at], rules[at]) for at in sorted(rules)], dropped, void)


def _shown(outlines: Sequence[Outline]) -> list[Outline]:
    """Rows that were read count only if none was pushed, and until they are read again."""
    gone = {drop[1:] for one in outlines if one.log.is_read for drop in one.drops}
    outlines = [
        one
        for one in outlines
        if (position(one.log.number), position(one.log.number + 1)) not in gone
    ]
    pushers = {one.log.writer: one for one in outlines if one.has_rows and not one.log.is_read}
    if any(not one.evaluates for one in pushers.values()):
        return [one for one in outlines if not one.log.is_read]
    return [one for one in outlines if (one.log.writer in pushers) != one.log.is_read]


@dataclass
class _Curve:
    """What the parts so far show of one metric that has steps."""

    anchor: int  # The position of its first row. Later baselines are shown there.
    baselines: dict[float, Any]  # By step. The rule of the anchor's part holds this same dict.
    lowest: list[float]  # Its two lowest steps.
    second_at: int
    holders: list[tuple[Rule, float]] = field(default_factory=list)  # With their highest steps.


class _Folding:
    """Applies the rules for steps to the parts of the trainings, oldest first."""

    def __init__(self, parts: list[Part], dropped: list[Range]) -> None:
        self.rules: dict[int, Rule] = {}
        self.restarts: set[int] = set()  # The parts that start again.
        self._dropped = dropped
        self._curves: dict[str, _Curve] = {}
        self._older: list[Part] = []
        self._going_back: set[str] = set()  # In the parts since the last that started again.
        self._firsts: dict[str, Any] = {}  # Each metric's first value in those parts.
        resumed = (one for one in parts if one.begin.how == "resumed")
        self._marks = {log_number(one.start): one.begin.mark for one in resumed}
        self._going_back_later = _going_back_from(parts)

    def add(self, part: Part) -> None:
        rule, begin = self.rules.setdefault(part.start, Rule()), part.begin
        for name, step in begin.hides.items():
            self._hide_all(name) if step is None else self._hide_from(name, step)
        own = self._going_back_later[part.start] & part.courses.keys()
        own |= {name for name in part.courses if self._counts_again(part, name)}
        stepless = own | (self._going_back & part.courses.keys())
        stepped = {name: one for name, one in part.courses.items() if name not in stepless}
        going_on = {name for name, one in stepped.items() if self._goes_on(part, name, one)}
        # A step that goes back cannot show a fresh start, but the same first values can.
        firsts = {name: part.courses[name].first_value for name in stepless}
        is_repeated = bool(firsts) and all(self._firsts.get(k) == v for k, v in firsts.items())
        is_alone = begin.how == "unloaded" and not part.continues and (is_repeated or part.stepless)
        if (is_alone or begin.how == "anew") and not going_on:
            self.restarts.add(part.start)
            self._going_back, self._firsts, stepless = set(), {}, own
        self._firsts = {name: one.first_value for name, one in part.courses.items()} | self._firsts
        self._going_back |= own
        rule.stepless |= stepless
        for older in self._older if stepless else ():
            self.rules[older.start].stepless |= stepless & older.courses.keys()
        earliest = min((self._curves[name].lowest[0] for name in going_on), default=-math.inf)
        for name, course in part.courses.items():
            if name not in stepless:
                self._report(part, name, course, name in going_on, earliest)
        self._older.append(part)

    def _counts_again(self, part: Part, name: str) -> bool:
        """Return True if it repeats steps that its checkpoint covers, as a batch count does."""
        curve, course = self._curves.get(name), part.courses[name]
        if part.begin.how != "resumed" or not curve or course.second is None:
            return False
        return curve.lowest == [course.first, course.second] and curve.second_at < part.begin.mark

    def _is_baseline(self, part: Part, curve: _Curve, course: Course) -> bool:
        is_redone = part.begin.how == "anew" or (
            part.begin.how == "resumed" and curve.anchor >= part.begin.mark
        )
        is_early = course.first <= curve.lowest[0] and course.repeats <= _MOST_BASELINES
        return is_early and not is_redone

    def _goes_on(self, part: Part, name: str, course: Course) -> bool:
        """Return True if some of the metric's earlier values stay."""
        if not (curve := self._curves.get(name)):
            return False
        if not self._is_baseline(part, curve, course):
            return curve.lowest[0] < course.first
        following = math.inf if course.second is None else course.second
        return any(course.first < step < following for step in curve.lowest)

    def _report(
        self, part: Part, name: str, course: Course, goes_on: bool, earliest: float
    ) -> None:
        rule, curve = self.rules[part.start], self._curves.get(name)
        redone_by = part.start if goes_on and part.begin.how == "unloaded" else 0
        # With nothing to keep, the value stays where it is, and so is known to be this attempt's.
        mark = self._marks.get(log_number(part.start), 0)
        is_before_kept = goes_on or course.first <= earliest or (curve and curve.anchor < mark)
        if curve and is_before_kept and self._is_baseline(part, curve, course):
            if course.second is not None:
                self._hide_from(name, course.second, redone_by)
            curve = self._curves.get(name)
            if (
                curve
                and course.repeats == 1
                and not self._is_dropped(curve.anchor, course.first_at)
            ):
                # It takes the earlier value's place, or it would pass for the metric's last.
                curve.baselines[course.first], rule.after[name] = course.first_value, course.first
                self._rule_at(curve.anchor).baselines.setdefault(curve.anchor, {})[name] = (
                    curve.baselines
                )
            elif curve:
                curve.baselines.pop(course.first, None)
                for holder, _ in curve.holders:
                    holder.after[name] = max(course.first, holder.after.get(name, -math.inf))
        elif curve:
            self._hide_from(name, course.first, redone_by)
        steps = [course.first] if course.second is None else [course.first, course.second]
        fresh = _Curve(course.first_at, {}, [], course.second_at)
        curve = self._curves.setdefault(name, fresh)
        curve.second_at = curve.second_at if len(curve.lowest) > 1 else _next_at(curve, course)
        curve.lowest = sorted({*curve.lowest, *steps})[:2]
        curve.holders.append((rule, course.highest))

    def _hide_from(self, name: str, step: float, redone_by: int = 0) -> None:
        if not (curve := self._curves.get(name)):
            return
        for number in reversed(range(len(curve.holders))):
            rule, highest = curve.holders[number]
            if highest < step:
                continue
            rule.before[name] = step
            if redone_by:
                rule.redone[name] = redone_by
            curve.holders[number] = rule, math.nextafter(step, -math.inf)
        for later in [one for one in curve.baselines if one >= step]:
            del curve.baselines[later]
        curve.lowest = [one for one in curve.lowest if one < step]
        if not curve.lowest:
            del self._curves[name]

    def _hide_all(self, name: str) -> None:
        self._hide_from(name, -math.inf)
        for older in self._older:
            if name in older.courses or name in older.stepless:
                self.rules[older.start].gone.add(name)

    def _rule_at(self, at: int) -> Rule:
        return self.rules[next(one.start for one in reversed(self._older) if one.start <= at)]

    def _is_dropped(self, *positions: int) -> bool:
        return any(start <= at < end for at in positions for start, end in self._dropped)


def _next_at(curve: _Curve, course: Course) -> int:
    """Return where the metric's second step is, once `course` joins a curve that has none."""
    return course.first_at if curve.lowest and course.first > curve.lowest[0] else course.second_at


def _going_back_from(parts: list[Part]) -> dict[int, set[str]]:
    """Return, for each part, the metrics whose step goes back in it or in a later one."""
    found, names = {}, set[str]()
    for part in reversed(parts):
        names = names | {name for name, course in part.courses.items() if course.goes_back}
        found[part.start] = names
    return found


def _void(
    parts: list[Part], restarts: set[int], drops: list[tuple[int, int, int]]
) -> tuple[list[Range], int]:
    """Return where the rows with no step are hidden, and the position of the last fresh start.

    A resume brings back the rows as they were at its checkpoint, so it also undoes the drops and
    the fresh starts that came after that.
    """
    events = [(at, start, end, "drop") for at, start, end in drops]
    for part in parts:
        if part.begin.how == "resumed":
            events.append((part.start, part.begin.mark, part.start, "resume"))
        elif part.start in restarts or part.begin.how == "anew":
            kind = "restart" if part.start in restarts else "drop"
            events.append((part.start, 0, part.begin.mark or part.start, kind))
    void, restart, undone_from = [], 0, math.inf
    for at, start, end, kind in sorted(events, reverse=True):
        if at < undone_from:
            void.append((start, end))
            undone_from = start if kind == "resume" else undone_from
            restart = max(restart, end if kind == "restart" else 0)
    return _joined(void), restart


def _hide_unreported(
    rules: dict[int, Rule], shown: list[Outline], trainings: list[Part], restart: int
) -> None:
    """After a fresh start, an earlier metric stays only if its steps can say what is replaced."""
    reported = {name for part in trainings if part.start >= restart for name in part.courses}
    for part in (part for one in shown for part in one.parts if part.start < restart):
        rules.setdefault(part.start, Rule()).gone |= part.courses.keys() - reported


def _name(rules: dict[int, Rule], shown: list[Outline]) -> None:
    """An evaluation's value never takes the place of the training's."""
    trainings = {key: name for one in shown if not one.evaluates for key, name in one.names.items()}
    taken: set[str] = set()
    for one in shown if trainings or any(one.evaluates for one in shown) else ():
        labels = trainings | one.names if one.evaluates else trainings
        for part in one.parts:
            names = {key: labels.get(key, key) if one.log.is_read else key for key in part.names}
            if one.evaluates:
                names |= {
                    key: f"{EVALUATION}.{name}" for key, name in names.items() if name in taken
                }
            else:
                taken.update(name for name in names.values() if not name.startswith("xp."))
            renamed = {key: name for key, name in names.items() if key != name}
            rules.setdefault(part.start, Rule()).names = renamed


def _joined(ranges: Iterable[Range]) -> list[Range]:
    """Sort the ranges, and join those that touch."""
    found: list[Range] = []
    for start, end in sorted(one for one in ranges if one[0] < one[1]):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(found[-1][1], end)
        else:
            found.append((start, end))
    return found
