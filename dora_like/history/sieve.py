"""Applying what the fold has decided to the rows of the logs, as they stream past."""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dora_like.history.log import Run
from dora_like.history.rows import Row, edited, nested
from dora_like.history.zones import Zone
from dora_like.registry.history_files import LogName
from dora_like.registry.records import flatten

Range = tuple[int, int]  # The positions from the first up to the second.
Steps = tuple[float, float] | None  # The lowest and the highest of some values, if they have steps.
RunsIn = Callable[[Zone], Iterable[Run]]


@dataclass
class Rule:
    """What the history shows of one part of a log. An empty rule shows all of it."""

    before: dict[str, float] = field(default_factory=dict)  # A metric shows below this step.
    after: dict[str, float] = field(default_factory=dict)  # A metric shows above this step.
    gone: set[str] = field(default_factory=set)
    stepless: set[str] = field(default_factory=set)  # Their steps do not count.
    # Once such a metric reaches `before`, the stepless rows up to this position were done again.
    redone: dict[str, int] = field(default_factory=dict)
    # The values that later parts show at a row of this one: by position, metric and step.
    baselines: dict[int, dict[str, dict[float, Any]]] = field(default_factory=dict)
    steps: dict[int, float] = field(default_factory=dict)  # Of restored rows, by position.
    names: dict[str, str] = field(default_factory=dict)


_SHOWS_ALL = Rule()


@dataclass
class Sieve:
    hidden: set[LogName] = field(default_factory=set)
    rules: list[tuple[int, float, Rule]] = field(default_factory=list)  # With each part's range.
    dropped: list[Range] = field(default_factory=list)
    void: list[Range] = field(default_factory=list)  # Here the values with no step are hidden.

    def fingerprint(self) -> str:
        """Return a text that is the same for two sieves only if they show the same rows."""

        def plain(value: Any) -> Any:
            return sorted(value) if isinstance(value, set) else vars(value)

        text = json.dumps(self, default=plain, sort_keys=True)
        return hashlib.blake2s(text.encode(), digest_size=12).hexdigest()

    def sift(self, items: Iterable[Run | Zone], runs_in: RunsIn) -> Iterator[Run | Zone]:
        """Yield what the history shows of these. None may reach into a second part of its log."""
        return _Sifting(self, runs_in).of(items)


class _Sifting:
    def __init__(self, sieve: Sieve, runs_in: RunsIn) -> None:
        self._sieve, self._runs_in = sieve, runs_in
        self._starts = [start for start, _, _ in sieve.rules]
        self._redone_until = 0

    def of(self, items: Iterable[Run | Zone]) -> Iterator[Run | Zone]:
        rules = self._sieve.rules
        for item in items:
            first, end = (item.start, item.end) if isinstance(item, Zone) else item.span
            found = rules[bisect_right(self._starts, first) - 1] if rules else None
            rule = found[2] if found and found[0] <= first < found[1] else _SHOWS_ALL
            is_void = first < self._redone_until or _touches(self._sieve.void, first, end)
            if rule is _SHOWS_ALL and not (is_void or _touches(self._sieve.dropped, first, end)):
                yield item
                continue
            is_marked = any(first <= at < end for at in (*rule.baselines, *rule.steps))
            verdicts: set[bool | None] = {None}
            if not (is_marked or _touches(self._sieve.dropped, first, end)):
                verdicts = {self._keeps(rule, *one, first, end) for one in _columns_in(item)}
            if verdicts == {True}:
                yield item
            elif verdicts == {False}:
                stepped = (name for names, steps in _columns_in(item) if steps for name in names)
                redone = (rule.redone.get(name, 0) for name in stepped)
                self._redone_until = max([self._redone_until, *redone])
            elif isinstance(item, Zone):
                yield from self.of(self._runs_in(item))
            elif (shown := self._row_by_row(rule, item)).rows:
                yield shown

    def _keeps(
        self, rule: Rule, names: Collection[str], steps: Steps, first: int, end: int
    ) -> bool | None:
        """Return True if these values stay as they are, False if they go, or else None."""
        void = self._sieve.void
        is_void = _covers(void, first, end) or end <= self._redone_until
        stays_stepless = False if is_void else None if _touches(void, first, end) else True
        if rule is _SHOWS_ALL:
            return bool(steps) or stays_stepless
        verdicts = set() if names else {stays_stepless}
        for name in names:
            before, after = rule.before.get(name, math.inf), rule.after.get(name, -math.inf)
            if name in rule.gone:
                verdict: bool | None = False
            elif not steps:
                verdict = stays_stepless
            elif name in rule.stepless:
                verdict = False if is_void else None
            else:
                low, high = steps
                verdict = False if low >= before else (after < low and high < before) or None
            verdicts.add(None if verdict and name in rule.names else verdict)
        return verdicts.pop() if len(verdicts) == 1 else None

    def _row_by_row(self, rule: Rule, run: Run) -> Run:
        shown = Run(run.log, [], [], [])
        for at, row, step in zip(run.bounds, run.rows, run.steps, strict=False):
            is_void = at < self._redone_until or _covers(self._sieve.void, at, at + 1)
            flat, changes = flatten(row), dict[str, Any]()
            is_stepless = step is None or rule.stepless.issuperset(flat)
            if (is_void and is_stepless) or (
                step is not None and _covers(self._sieve.dropped, at, at + 1)
            ):
                continue
            for name in flat:
                if name in rule.gone or (is_void and name in rule.stepless):
                    changes[name] = ...
                elif step is not None and name not in rule.stepless:
                    if step >= rule.before.get(name, math.inf):
                        changes[name] = ...
                        self._redone_until = max(self._redone_until, rule.redone.get(name, 0))
                    elif step <= rule.after.get(name, -math.inf):
                        changes[name] = ...
            earlier: dict[float, Row] = {}
            for name, values in rule.baselines.get(at, {}).items():
                for other, value in values.items() if name not in rule.gone else ():
                    (changes if other == step else earlier.setdefault(other, {}))[name] = value
            rows: list[tuple[Row, float | None]] = [
                (nested(earlier[s]), s) for s in sorted(earlier)
            ]
            if (kept := edited(row, changes) if changes else row) or not changes:
                rows.append((kept, rule.steps.get(at) if is_stepless else step))
            for one, its_step in rows:
                shown.bounds.append(at)
                shown.rows.append(_renamed(one, rule.names) if rule.names else one)
                shown.steps.append(its_step)
        shown.bounds.append(run.bounds[-1])
        shown.damaged = min(run.damaged, shown.rows.count({})) if run.damaged else 0
        return shown


def _columns_in(item: Run | Zone) -> Iterator[tuple[Collection[str], Steps]]:
    if isinstance(item, Zone):
        yield from (([name], steps) for name, steps in item.steps.items())
        yield from [(item.stepless, None)] if item.stepless else []
        return
    for block in item.blocks:
        yield block.columns, (min(block.steps), max(block.steps)) if block.steps else None


def _renamed(row: Row, names: dict[str, str]) -> Row:
    if names.keys().isdisjoint(flat := flatten(row)):
        return row
    return nested({names.get(name, name): value for name, value in flat.items()})


def _covers(ranges: list[Range], first: int, end: int) -> bool:
    index = bisect_right(ranges, (first, math.inf)) - 1
    return index >= 0 and end <= ranges[index][1]


def _touches(ranges: list[Range], first: int, end: int) -> bool:
    index = bisect_right(ranges, (end - 1, math.inf)) - 1
    return index >= 0 and first < ranges[index][1]
