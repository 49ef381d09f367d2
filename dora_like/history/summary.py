"""What a table needs to know of a history."""

from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from operator import eq
from typing import Any

from dora_like.history.log import Run
from dora_like.history.rows import Number, Row, by_name
from dora_like.registry.history_files import LogName
from dora_like.registry.records import flatten


@dataclass
class Summary:
    """`min`, `max` and `counts` cover a metric's numbers. Only `counts` includes NaN."""

    rows: int = 0
    damaged: int = 0  # How many of those rows cannot be read.
    merged: Row = field(default_factory=dict)
    min: dict[str, Number] = field(default_factory=dict)
    max: dict[str, Number] = field(default_factory=dict)
    step: Number | None = None  # The highest, if the rows have any.
    counts: dict[str, int] = field(default_factory=dict)
    steps: dict[str, Number] = field(default_factory=dict)  # Of each newest value that has one.
    writers: list[tuple[str, int]] = field(default_factory=list)  # Each with its first row.

    @property
    def last(self) -> Row:
        """The newest value of every metric, also of one that the last row lacks."""
        return flatten(self.merged)

    def nested_last(self) -> Row:
        return deepcopy(self.merged)

    @classmethod
    def of(cls, rows: list[Row]) -> "Summary":
        summary = cls()
        summary.add(Run(LogName(0, ""), [], rows, [None] * len(rows)))
        return replace(summary, writers=[])

    def copy(self) -> "Summary":
        fields: dict[str, Any] = {key: copy(value) for key, value in vars(self).items()}
        fields["merged"] = self.nested_last()
        return Summary(**fields)

    def add(self, run: Run) -> None:
        if not self.writers or self.writers[-1][0] != run.log.writer:
            self.writers.append((run.log.writer, self.rows))
        self.rows, self.damaged = self.rows + len(run.rows), self.damaged + run.damaged
        # The first rows put the names in order, and the last ones give the values.
        for index in sorted({block.indexes[end] for block in run.blocks for end in (0, -1)}):
            _merge(run.rows[index], self.merged)
        highest = [max(block.steps) for block in run.blocks if block.steps]
        self.step = max(highest if self.step is None else [self.step, *highest], default=None)
        for name, blocks in by_name(run.blocks).items():
            newest = max(blocks, key=lambda block: block.indexes[-1])
            if newest.steps:
                self.steps[name] = newest.steps[-1]
            else:
                self.steps.pop(name, None)
            for block in blocks:
                self._add_values(name, block.columns[name])

    def join(self, later: "Summary") -> None:
        """Add the rows that `later` sums up. They are of one log."""
        if not self.writers or self.writers[-1][0] != later.writers[0][0]:
            self.writers.append((later.writers[0][0], self.rows))
        self.rows, self.damaged = self.rows + later.rows, self.damaged + later.damaged
        _merge(later.merged, self.merged)
        self.step = max(
            (step for step in (self.step, later.step) if step is not None), default=None
        )
        for name in later.last:
            self.steps.pop(name, None)
        self.steps.update(later.steps)
        for name, count in later.counts.items():
            self.counts[name] = self.counts.get(name, 0) + count
        for name, low in later.min.items():
            self._add_range(name, low, later.max[name])

    def _add_values(self, name: str, values: list[Any]) -> None:
        if not {*map(type, values)} <= {int, float}:
            values = [value for value in values if type(value) in (int, float)]
        if values:
            self.counts[name] = self.counts.get(name, 0) + len(values)
        if not all(map(eq, values, values)):
            values = [value for value in values if value == value]
        if values:
            self._add_range(name, min(values), max(values))

    def _add_range(self, name: str, low: Number, high: Number) -> None:
        self.min[name] = min(self.min.get(name, low), low)
        self.max[name] = max(self.max.get(name, high), high)


def _merge(row: Row, merged: Row) -> None:
    """A name may be a metric and a group too, as `loss` and `loss.aux` are."""
    for key, value in row.items():
        if isinstance(value, dict):
            if merged.get(key) is None:
                merged[key] = {}
            if type(merged[key]) is dict:
                _merge(value, merged[key])
            else:
                _merge(flatten(value, f"{key}."), merged)
        else:
            if type(merged.get(key)) is dict:
                merged.update(flatten(merged[key], f"{key}."))
            merged[key] = value
