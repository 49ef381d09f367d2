"""Drawing curves: with plotext in a terminal, and with matplotlib for a file."""

import io
import math
import warnings
from collections.abc import Sequence
from itertools import groupby

from dora_like.console import cut, printable
from dora_like.report.curves import Curve
from dora_like.report.extras import require

Panels = dict[str, dict[str, Curve]]  # By metric, then by the XP's label.
COLORS = (33, 208, 34, 196, 135, 37, 205, 142)  # Of the terminal's 256; fit for dark and light.
_MARKS = "*o+x#@%="  # In their place, where colours are not welcome.
_NAMED_IN_A_FILE = 10


def in_terminal(
    panels: Panels, labels: Sequence[str], log: bool, width: int, height: int, colored: bool
) -> str:
    plt, lines = require("plotext", "plot"), []
    for metric, curves in panels.items():
        plt.clear_figure()
        plt.theme("clear")
        plt.limit_size(False, False)
        plt.plot_size(width, height)
        steps: list[int] = []
        heights: list[float] = []
        for number, label in reversed(list(enumerate(labels))):  # The first is drawn on top.
            style = {"marker": "braille" if colored else _MARKS[number], "color": COLORS[number]}
            for x, y in _stretches(curves.get(label, Curve([], [])), log):
                plt.plot(x, y, **style)
                steps, heights = steps + x, heights + y
        lines.append(printable(metric) + (" (log scale)" if log else ""))
        if not heights:
            lines.append("No value can be drawn.")
            continue
        # plotext's own ticks put steps between whole numbers, and round small values to 0.
        ticks = _spread(min(heights), max(heights))
        plt.yticks(ticks, [f"{10**tick if log else tick:.4g}" for tick in ticks])
        whole = sorted({round(step) for step in _spread(min(steps), max(steps))})
        plt.xticks(whole, list(map(str, whole)))
        drawn = plt.build()
        lines.append((drawn if colored else plt.uncolorize(drawn)).rstrip("\n"))
    for color, mark, label in zip(COLORS, _MARKS, labels, strict=False):
        key = f"\x1b[38;5;{color}m━━\x1b[0m" if colored else mark * 2
        lines.append(f"{key} {cut(printable(label), max(width - 3, 12))}")
    return "\n".join(lines)


def _spread(low: float, high: float) -> list[float]:
    return sorted({low, high, *(low + (high - low) * part / 4 for part in range(1, 4))})


def _stretches(curve: Curve, log: bool) -> list[tuple[list[int], list[float]]]:
    """The parts between its gaps."""
    parts = groupby(zip(*curve, strict=True), lambda point: point[1] > (0 if log else -math.inf))
    drawn = [list(points) for can_be_drawn, points in parts if can_be_drawn]
    return [([x for x, _ in p], [math.log10(y) if log else y for _, y in p]) for p in drawn]


def as_image(panels: Panels, labels: Sequence[str], log: bool, kind: str) -> bytes:
    """The first XPs get a colour and a name. The others are grey."""
    matplotlib = require("matplotlib", "plot")
    figure_module, image = require("matplotlib.figure", "plot"), io.BytesIO()
    as_text = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(as_text), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Missing glyphs, and an empty log scale.
        figure = figure_module.Figure(figsize=(9.5, 1 + 3.4 * len(panels)), layout="constrained")
        grid = figure.subplots(len(panels), sharex=True, squeeze=False)
        for [axes], (metric, curves) in zip(grid, panels.items(), strict=True):
            lines = []
            for number, label in enumerate(labels):
                steps, values = curves.get(label, Curve([], []))
                named = number < _NAMED_IN_A_FILE
                lines += axes.plot(
                    steps, values, color=f"C{number}" if named else "0.8", zorder=2 + named,
                    linewidth=1.6 if named else 0.8, marker="." if len(steps) < 30 else "",
                )  # fmt: skip
            if log:
                axes.set_yscale("log", nonpositive="mask")
                axes.yaxis.set_major_formatter("{x:g}")  # The usual ones are written as math.
                low, high = axes.get_ylim()
                axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else "")
            axes.set_ylabel(printable(metric))
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        axes.set_xlabel("step")
        names = [cut(printable(label), 48) for label in labels[: _NAMED_IN_A_FILE + 1]]
        if len(labels) > _NAMED_IN_A_FILE:
            names[-1] = f"{len(labels) - _NAMED_IN_A_FILE:,} more"
        figure.legend(
            lines[: len(names)], names, loc="outside right upper", frameon=False, fontsize=9
        )
        figure.savefig(image, format=kind, dpi=130)
    return image.getvalue()
