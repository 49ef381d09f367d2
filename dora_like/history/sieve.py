"""Applying what the fold has decided to the rows of the logs, as they stream past."""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dora_like.history.log import Run
from dora_like.history.rows import Block, Row, edited, nested
from dora_like.registry.history_files import LogName
from dora_like.registry.records import flatten

Range = tuple[int, int]  # The positions from the first up to the second.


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

    def sift(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Yield what the history shows of these runs. No run may reach into a second part."""
        redone_until, starts = 0, [start for start, _, _ in self.rules]
        for run in runs:
            first, end = run.bounds[0], run.bounds[-1]
            if run.log in self.hidden:
                continue
            found = self.rules[bisect_right(starts, first) - 1] if self.rules else None
            rule = found[2] if found and found[0] <= first < found[1] else _SHOWS_ALL
            is_marked = any(first <= at < end for at in (*rule.baselines, *rule.steps))
            verdicts: set[bool | None] = {None}
            if not (is_marked or _touches(self.dropped, first, end)):
                verdicts = {self._keeps(rule, block, run, redone_until) for block in run.blocks}
            if verdicts == {True}:
                yield run
            elif verdicts == {False}:
                redone_until = max([redone_until, *_redone_by(rule, run.blocks)])
            else:
                shown, redone_until = self._row_by_row(rule, run, redone_until)
                yield from [shown] if shown.rows else []

    def _keeps(self, rule: Rule, block: Block, run: Run, redone_until: int) -> bool | None:
        """Return True if the block stays as it is, False if it goes, and None if it is mixed."""
        first, end = run.bounds[0], run.bounds[-1]
        is_void = _covers(self.void, first, end) or end <= redone_until
        stays_stepless = False if is_void else None if _touches(self.void, first, end) else True
        if rule is _SHOWS_ALL:
            return bool(block.steps) or stays_stepless
        low, high = (min(block.steps), max(block.steps)) if block.steps else (0, 0)
        verdicts = set() if block.columns else {stays_stepless}
        for name in block.columns:
            before, after = rule.before.get(name, math.inf), rule.after.get(name, -math.inf)
            if name in rule.gone:
                verdict: bool | None = False
            elif not block.steps:
                verdict = stays_stepless
            elif name in rule.stepless:
                verdict = False if is_void else None
            else:
                verdict = False if low >= before else (after < low and high < before) or None
            verdicts.add(None if verdict and name in rule.names else verdict)
        return verdicts.pop() if len(verdicts) == 1 else None

    def _row_by_row(self, rule: Rule, run: Run, redone_until: int) -> tuple[Run, int]:
        shown = Run(run.log, [], [], [])
        for at, row, step in zip(run.bounds, run.rows, run.steps, strict=False):
            is_void = at < redone_until or _covers(self.void, at, at + 1)
            flat, changes = flatten(row), dict[str, Any]()
            is_stepless = step is None or rule.stepless.issuperset(flat)
            if (is_void and is_stepless) or (
                step is not None and _covers(self.dropped, at, at + 1)
            ):
                continue
            for name in flat:
                if name in rule.gone or (is_void and name in rule.stepless):
                    changes[name] = ...
                elif step is not None and name not in rule.stepless:
                    if step >= rule.before.get(name, math.inf):
                        changes[name] = ...
                        redone_until = max(redone_until, rule.redone.get(name, 0))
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
        return shown, redone_until


def _redone_by(rule: Rule, blocks: list[Block]) -> Iterator[int]:
    return (rule.redone.get(name, 0) for block in blocks if block.steps for name in block.columns)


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
