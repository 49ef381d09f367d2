"""Rows of metrics: as plain data, as lines of JSON, and summed up."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import files

Row = dict[str, Any]
STEP = "xp.step"  # In a line of a journal, and never in the row that readers get.
_SCALARS = frozenset({float, int, str, bool, type(None)})


def plain_row(metrics: Any) -> Row:
    """A copy that JSON can hold. A tensor or an array becomes a number if it has one element."""
    if not isinstance(metrics, dict | Mapping):
        raise XPError(
            f"a row of metrics must be a dict, such as {{'loss': 0.3}}, "
            f"not {type(metrics).__name__}."
        )
    row: Row = _plain(metrics, "")
    return row


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, dict | Mapping):
        return {
            key if type(key) in (str, int) else str(key): (
                item if type(item) in _SCALARS else _plain(item, f"{name}.{key}")
            )
            for key, item in value.items()
        }
    if type(value) in _SCALARS:
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item, name) for item in value]
    if hasattr(value, "tolist") and type(converted := value.tolist()) is not type(value):
        single = converted
        while isinstance(single, list) and len(single) == 1:
            single = single[0]
        return _plain(converted if isinstance(single, list) else single, name)
    raise XPError(
        f"the metric {name[1:]} is of type {type(value).__name__}, which cannot be stored. "
        "Give a number, text, a tensor, or a list or dict of those."
    )


def plain_step(step: Any) -> float:
    number = _plain(step, ".step") if hasattr(step, "tolist") else step
    if type(number) not in (int, float) or not math.isfinite(number):
        raise XPError(f"a step must be a finite number, not {step!r}.")
    return int(number) if number == int(number) else float(number)


def encode_line(row: Row, step: float | None) -> str:
    return json.dumps(row if step is None else {**row, STEP: step})


def take_step(row: Row) -> float | None:
    """Out of a row that was just decoded."""
    step = row.pop(STEP, None)
    return step if type(step) in (int, float) else None


def decode_lines(content: bytes) -> list[Row | None]:
    """One item for each line that is not blank: its row, or None if it is damaged."""
    rows = _decode(b"[%s]" % content.rstrip().replace(b"\n", b","))  # Much faster than by line.
    if not isinstance(rows, list) or len(rows) != content.rstrip().count(b"\n") + 1:
        rows = [_decode(line) for line in content.split(b"\n") if line.strip()]
    return (
        rows
        if {*map(type, rows)} == {dict}
        else [row if type(row) is dict else None for row in rows]
    )


def decode_list(content: bytes) -> list[Row | None] | None:
    """The same for a history.json. None if it is damaged as a whole."""
    rows = _decode(content)
    return [row if type(row) is dict else None for row in rows] if type(rows) is list else None


def _decode(content: bytes) -> Any:
    try:
        return files.decode(content)
    except (ValueError, RecursionError):
        return None


def flatten(row: Mapping[str, Any], prefix: str = "") -> Row:
    """`{"train": {"loss": 1}}` becomes `{"train.loss": 1}`."""
    flat = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


@dataclass
class Summary:
    """What a table needs from a history. `min` and `max` cover the numbers other than NaN."""

    rows: int = 0
    damaged: int = 0  # How many of those rows cannot be read.
    merged: Row = field(default_factory=dict)
    min: dict[str, float] = field(default_factory=dict)
    max: dict[str, float] = field(default_factory=dict)
    step: float | None = None  # The highest, if the rows have any.

    @property
    def last(self) -> Row:
        """The newest value of every metric, also of one that the last row lacks."""
        return flatten(self.merged)

    def nested_last(self) -> Row:
        return deepcopy(self.merged)

    def plus(self, rows: Iterable[Row | None]) -> "Summary":
        merged = self.nested_last() if self.merged else {}
        total = Summary(self.rows, self.damaged, merged, dict(self.min), dict(self.max), self.step)
        for row in rows:
            total.rows += 1
            if row is None:
                total.damaged += 1
                continue
            if (step := take_step(row)) is not None:
                total.step = step if total.step is None else max(step, total.step)
            total._merge(row, merged, "")
        return total

    def _merge(self, row: Row, merged: Row, prefix: str) -> None:
        for key, value in row.items():
            kind = type(value)
            # A name may be a metric and a group too, as `loss` and `loss.aux` are.
            if kind is dict:
                if merged.get(key) is None:
                    merged[key] = {}
                if type(merged[key]) is dict:
                    self._merge(value, merged[key], f"{prefix}{key}.")
                else:
                    self._merge(flatten(value, f"{key}."), merged, prefix)
                continue
            if type(merged.get(key)) is dict:
                merged.update(flatten(merged[key], f"{key}."))
            merged[key] = value
            if (kind is float or kind is int) and value == value:
                name = prefix + key
                if name not in self.min:
                    self.min[name] = self.max[name] = value
                elif value < self.min[name]:
                    self.min[name] = value
                elif value > self.max[name]:
                    self.max[name] = value
