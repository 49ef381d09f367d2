"""Learning curves: taken from a history, and thinned without losing their extremes."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from dora_like.registry.names import names_of
from dora_like.report.entries import Entry

_LARGEST = 1e300  # Beyond it, a plotting library's own sums overflow.


class Curve(NamedTuple):
    """Steps count from 1. A value of NaN breaks the line; a step with no value is passed over."""

    steps: Sequence[int]
    values: Sequence[float]


def curves_of(rows: list[dict[str, Any]], prefix: str = "") -> dict[str, Curve]:
    """By dotted name. It goes column by column, which is several times as fast as by row."""
    curves: dict[str, Curve] = {}
    for key in dict.fromkeys(chain.from_iterable(rows)):
        values: list[Any] = [row.get(key) for row in rows]
        kinds, steps = set(map(type, values)), list(range(1, len(rows) + 1))
        if dict in kinds:
            below = values if len(kinds) == 1 else [v if type(v) is dict else {} for v in values]
            curves.update(curves_of(below, f"{prefix}{key}."))
        if kinds & {int, float}:
            if kinds - {int, float}:
                steps = [step for step in steps if type(values[step - 1]) in (int, float)]
                values = [values[step - 1] for step in steps]
            plain = [value if -_LARGEST < value < _LARGEST else math.nan for value in values]
            curves[f"{prefix}{key}"] = Curve(steps, plain)
    return curves


def thinned(curve: Curve, points: int) -> Curve:
    """At most `points`: the two ends, and the lowest and highest value of each stretch."""
    steps, values = curve
    if len(values) <= points:
        return curve
    has_gaps = math.isnan(sum(values))
    size = math.ceil(len(values) / max((points - 2) // (3 if has_gaps else 2), 1))
    kept = {0, len(values) - 1}
    for start in range(0, len(values), size):
        stretch = numbers = values[start : start + size]
        if has_gaps:
            numbers = [value for value in stretch if value == value]
            kept.update([start + i for i, value in enumerate(stretch) if value != value][:1])
        if numbers:
            kept.update(start + stretch.index(pick(numbers)) for pick in (min, max))
    order = sorted(kept)
    return Curve([steps[i] for i in order], [values[i] for i in order])


def labels_of(entries: Sequence[Entry]) -> list[str]:
    names, _ = names_of(entry.sheep.xp.delta for entry in entries)
    return [f"{entry.sig} {name}".strip() for entry, name in zip(entries, names, strict=True)]


def numeric_metrics(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(entry.summary.min for entry in entries)))


def usual_metric(names: Sequence[str]) -> str | None:
    """The one to show when none is asked for: a validation loss, if there is one."""
    return min(names, key=lambda name: ("loss" not in name, "val" not in name), default=None)
