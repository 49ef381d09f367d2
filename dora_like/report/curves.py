"""Learning curves: taken from a history, and thinned without losing their extremes."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from dora_like.identity.names import names_of
from dora_like.report.entries import Entry, differences
from dora_like.report.means import mean_and_deviation

_LARGEST = 1e300  # Beyond it, a plotting library's own sums overflow.


class Curve(NamedTuple):
    """A value of NaN breaks the line; a step with no value is passed over."""

    steps: Sequence[float]
    values: Sequence[float]


class Band(NamedTuple):
    """A mean curve. At each step: the sample's deviation, and how many curves were averaged."""

    steps: Sequence[float]
    means: Sequence[float]
    stds: Sequence[float]
    counts: Sequence[int]


def curves_of(rows: list[dict[str, Any]], prefix: str = "") -> dict[str, Curve]:
    """By dotted name, over the rows' numbers from 1. It goes column by column, which is several
    times as fast as by row."""
    curves: dict[str, Curve] = {}
    for key, values in _columns(rows).items():
        kinds = set(map(type, values))
        steps: Sequence[int] = range(1, len(rows) + 1)
        found = {}
        if dict in kinds:
            below = values if len(kinds) == 1 else [v if type(v) is dict else {} for v in values]
            found = curves_of(below, f"{prefix}{key}.")
        if kinds & {int, float}:
            if kinds - {int, float}:
                steps = [step for step in steps if type(values[step - 1]) in (int, float)]
                values = [values[step - 1] for step in steps]
            if int in kinds or not sum(map(abs, values)) < _LARGEST:
                values = [value if -_LARGEST < value < _LARGEST else math.nan for value in values]
            found[f"{prefix}{key}"] = Curve(steps, values)
        for name, curve in found.items():
            if name in curves:  # Some rows nest it, and others spell it with dots.
                points = sorted(chain(zip(*curves[name], strict=True), zip(*curve, strict=True)))
                curve = Curve([step for step, _ in points], [value for _, value in points])
            curves[name] = curve
    return curves


def _columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    if rows and sum(map(len, rows)) == len(rows) * len(rows[0]):
        with suppress(KeyError):  # As a rule, all rows have the same keys.
            return {key: list(map(itemgetter(key), rows)) for key in rows[0]}
    keys = dict.fromkeys(chain.from_iterable(rows))
    return {key: [row.get(key) for row in rows] for key in keys}


def along(entry: Entry, x: str | None = None) -> dict[str, Curve]:
    """An XP's curves over the metric `x`, at its latest value. By default a curve is over its
    steps, if each of its points has one."""
    return along_or_over_rows(entry, x)[0]


def along_or_over_rows(entry: Entry, x: str | None) -> tuple[dict[str, Curve], set[str]]:
    """Return the curves of `along`, and the names of those that are over the numbers of rows."""
    rows, steps = entry.history()
    curves = curves_of(rows)
    over_rows = set(curves)
    if x:
        own = dict(zip(*curves.get(x, Curve([], [])), strict=True))
        at_step = {step: own[n] for n, step in enumerate(steps, 1) if n in own and step is not None}
        places: list[float | None] = [None]
        for number, step in enumerate(steps, 1):
            value = own.get(number, math.nan if step is None else at_step.get(step, math.nan))
            places.append(value if value == value else places[-1])
        steps = places[1:]
    elif steps.count(None) == len(steps):
        return curves, over_rows
    for name, (numbers, values) in curves.items():
        points = [(steps[int(n) - 1], value) for n, value in zip(numbers, values, strict=True)]
        placed = [(at, value) for at, value in points if at is not None and at == at]
        if x or len(placed) == len(points):
            curves[name] = Curve([at for at, _ in placed], [value for _, value in placed])
            over_rows.remove(name)
    return curves, over_rows


def mean_curve(curves: Sequence[Curve], points: int | None = None) -> Band:
    """At every step that any curve has, between which the others are taken as straight.

    A curve counts from its first step to its last. Where one is NaN, and for ever after one that
    ends so, the mean is NaN: that of the others would look better than the truth.
    """
    ordered = [_in_order(curve) for curve in curves if curve.steps]
    steps = sorted(set(chain.from_iterable(curve.steps for curve in ordered)))
    rows = zip(*(_at(curve, steps) for curve in ordered), strict=True)
    means, stds, counts = [], [], []
    for row in rows:
        values = [value for value in row if value is not None]
        mean, std = mean_and_deviation(values)
        means.append(mean)
        stds.append(math.nan if std is None else std)
        counts.append(len(values))
    kept = _kept(means, points or len(means))
    columns: Any = ([column[i] for i in kept] for column in (steps, means, stds, counts))
    return Band(*columns)


def _in_order(curve: Curve) -> Curve:
    """Of the values at one step, the last counts."""
    latest = dict(zip(*curve, strict=True))
    steps = sorted(latest)
    return Curve(steps, [latest[step] for step in steps])


def _at(curve: Curve, places: list[float]) -> Sequence[float | None]:
    steps, values = curve
    if steps == places:
        return values
    found: list[float | None] = []
    for place in places:
        right = bisect_left(steps, place)
        if right == len(steps):
            found.append(math.nan if math.isnan(values[-1]) else None)
        elif steps[right] == place:
            found.append(values[right])
        elif right == 0:
            found.append(None)
        else:
            share = (place - steps[right - 1]) / (steps[right] - steps[right - 1])
            found.append(values[right - 1] + share * (values[right] - values[right - 1]))
    return found


def smoothed(curve: Curve, weight: float) -> Curve:
    """An exponential moving average that does not start from 0, as TensorBoard's. NaN stays."""
    values, total, share = [], 0.0, 0.0
    for value in curve.values:
        if value == value:
            total = weight * total + (1 - weight) * value
            share = weight * share + (1 - weight)
            value = total / share
        values.append(value)
    return Curve(curve.steps, values)


def thinned(curve: Curve, points: int) -> Curve:
    """At most `points`: the two ends, and the lowest and highest value of each stretch."""
    steps, values = curve
    if len(values) <= points:
        return Curve(list(steps), values)
    kept = _kept(values, points)
    return Curve([steps[i] for i in kept], [values[i] for i in kept])


def _kept(values: Sequence[float], points: int) -> Sequence[int]:
    if len(values) <= points:
        return range(len(values))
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
    return sorted(kept)


def labels_of(entries: Sequence[Entry]) -> list[str]:
    if not entries:
        return []
    found = differences(entries)

    def delta_of(entry: Entry) -> dict[str, Any]:
        """As in tables, a machine-dependent default has the value that the XP last ran with."""
        delta = found.full_delta(entry.xp)
        defaults = [key for key in delta if key not in entry.delta]
        return delta | dict(zip(defaults, entry.arguments(defaults), strict=True))

    names, _ = names_of(delta_of(entry).items() for entry in entries)
    return [f"{entry.sig} {name}".strip() for entry, name in zip(entries, names, strict=True)]


def numeric_metrics(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(entry.summary.min for entry in entries)))


def usual_metric(names: Sequence[str]) -> str | None:
    """The one to show when none is asked for: a validation loss, if there is one."""
    return min(names, key=lambda name: ("loss" not in name, "val" not in name), default=None)


def usual_axis(entries: Iterable[Entry]) -> str:
    """Name what curves are drawn over by default: the programs' steps, or the numbers of rows."""
    have_steps = {entry.summary.step is not None for entry in entries if entry.summary.rows}
    if len(have_steps) == 2:
        return "step or row"
    return "step" if True in have_steps else "row"
