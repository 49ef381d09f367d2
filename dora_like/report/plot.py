"""Curves in a terminal, drawn with plotext."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

from dora_like.console import cut, printable
from dora_like.report.curves import Band, Curve
from dora_like.report.extras import require

COLORS = (33, 208, 34, 196, 135, 37, 205, 142)  # Of the terminal's 256; fit for dark and light.
_MARKS = "*o+x#@%="  # In their place, where colours are not welcome.


def in_terminal(
    panels: Mapping[str, Mapping[str, Curve | Band]],  # By metric, then by label.
    labels: Sequence[str],
    log: bool,
    width: int,
    height: int,
    colored: bool,
    axis: str | None = None,
    caption: Sequence[str] = (),
) -> str:
    plt, lines = require("plotext", "plot"), []
    for metric, curves in panels.items():
        plt.clear_figure()
        plt.theme("clear")
        plt.limit_size(False, False)
        plt.plot_size(width, height)
        steps: list[float] = []
        heights: list[float] = []
        own = [(number, curves[label]) for number, label in enumerate(labels) if label in curves]
        for number, curve in own:
            for edge in _edges(curve, width // 2) if isinstance(curve, Band) else ():
                for x, y in _stretches(edge, log):
                    plt.scatter(x, y, marker="·" if colored else ".", color=COLORS[number])
                    heights += y
        for number, curve in reversed(own):  # The first is drawn on top.
            style = {"marker": "braille" if colored else _MARKS[number], "color": COLORS[number]}
            for x, y in _stretches(Curve(*curve[:2]), log):
                plt.plot(x, y, **style)
                steps, heights = steps + x, heights + y
        remarks = "; ".join([*["log scale"] * log, *caption])
        title = f"{metric} over {axis}" if axis else metric
        lines.append(printable(f"{title} ({remarks})" if remarks else title))
        if not steps:
            lines.append("No value can be drawn.")
            continue
        # plotext's own ticks put steps between whole numbers, and round small values to 0.
        ticks = _spread(min(heights), max(heights))
        plt.yticks(ticks, [f"{10**tick if log else tick:.4g}" for tick in ticks])
        places = _spread(min(steps), max(steps))
        if all(step == int(step) for step in steps):
            places = sorted(set(map(round, places)))
        plt.xticks(places, [str(at) if type(at) is int else f"{at:.4g}" for at in places])
        drawn = plt.build()
        lines.append((drawn if colored else plt.uncolorize(drawn)).rstrip("\n"))
    for color, mark, label in zip(COLORS, _MARKS, labels, strict=False):
        key = f"\x1b[38;5;{color}m━━\x1b[0m" if colored else mark * 2
        lines.append(f"{key} {cut(printable(label), max(width - 3, 12))}")
    return "\n".join(lines)


def _edges(band: Band, points: int) -> list[Curve]:
    every = slice(None, None, math.ceil(len(band.steps) / points))
    pairs = list(zip(band.means[every], band.stds[every], strict=True))
    return [Curve(band.steps[every], [m + side * s for m, s in pairs]) for side in (-1, 1)]


def _spread(low: float, high: float) -> list[float]:
    return sorted({low, high, *(low + (high - low) * part / 4 for part in range(1, 4))})


def _stretches(curve: Curve, log: bool) -> list[tuple[list[float], list[float]]]:
    """The parts between its gaps."""
    parts = groupby(zip(*curve, strict=True), lambda point: point[1] > (0 if log else -math.inf))
    drawn = [list(points) for can_be_drawn, points in parts if can_be_drawn]
    return [([x for x, _ in p], [math.log10(y) if log else y for _, y in p]) for p in drawn]
