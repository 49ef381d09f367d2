"""Curves with few enough points for one file, from which the page can still take true means."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from dora_like.report.curves import Curve, thinned


def packed(curve: Curve, points: int) -> tuple[list[Any], float]:
    """Its steps and values, and its stride, which is 0 if no point was left out.

    Thinning keeps the spikes, and a mean of spikes is not the mean. So a thinned curve also stays
    exact at each multiple of its stride. That is a power of two: what suits the coarsest of
    several curves suits them all.
    """
    steps, values = curve
    stride = 0.0
    if len(values) > points:
        stride, kept = _around_multiples(steps, points // 4)
        extremes = thinned(Curve(range(len(values)), values), points - len(kept)).steps
        numbers = sorted(kept.union(map(int, extremes)))
        steps, values = [steps[n] for n in numbers], [values[n] for n in numbers]
    return [list(steps), _rounded(values)], stride


def _around_multiples(steps: Sequence[float], most: int) -> tuple[float, set[int]]:
    """The stride, and the numbers of the points at or beside its multiples and the two ends.
    Of the points at one step, the last counts."""
    order: Sequence[int] = range(len(steps))
    if not isinstance(steps, range):
        order = sorted(order, key=steps.__getitem__)
        steps = sorted(steps)
    first, last = steps[0], steps[-1]
    stride = 2.0 ** math.ceil(math.log2((last - first) / most or 1))
    multiples = range(math.ceil(first / stride), math.floor(last / stride) + 1)
    kept = set()
    for place in (first, last, *(stride * multiple for multiple in multiples)):
        after = bisect_right(steps, place)
        kept.add(order[after - 1])
        if steps[after - 1] != place and after < len(steps):
            kept.add(order[bisect_right(steps, steps[after]) - 1])
    return stride, kept


def _rounded(values: Sequence[float]) -> list[float | None]:
    """To six digits, but for the lowest and the highest. NaN becomes None."""
    numbers = [value for value in values if value == value]
    exact = (min(numbers), max(numbers)) if numbers else ()
    return [v if v in exact else float(f"{v:.6g}") if v == v else None for v in values]
