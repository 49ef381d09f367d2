"""Curves as an image for a paper, drawn with matplotlib."""

import io
import math
import textwrap
import warnings
from typing import Any

from dora_like.console import cut, printable
from dora_like.report.curves import Band, Curve
from dora_like.report.extras import require
from dora_like.report.panels import Line, Panels, Series

# From matplotlib's style `petroff10`, for colour-blind readers. Its older releases lack it.
_COLORS = (
    "#3f90da", "#ffa90e", "#bd1f01", "#832db6", "#a96b59", "#e76300", "#b9ac70", "#717581",
    "#92dadd", "#94a4a2",
)  # fmt: skip
_OTHERS = "0.85"
_STYLE = {
    "text.parse_math": False, "text.usetex": False,  # Users' text stays text.
    "pdf.fonttype": 42,  # Conferences refuse the usual Type 3.
    "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "legend.fontsize": 8,
    "legend.title_fontsize": 8, "axes.spines.top": False, "axes.spines.right": False,
    "axes.grid": True, "grid.alpha": 0.25, "axes.axisbelow": True, "axes.xmargin": 0.02,
}  # fmt: skip
_WIDTH, _HEIGHT = 6.5, 2.9  # Inches: a page's text, and one panel.
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}  # So that a rerun makes no diff.
_LEGEND_LETTERS = 100  # In one row.


def as_image(panels: Panels, kind: str) -> bytes:
    """The first series get a colour and a name. The others are grey, and have no band."""
    matplotlib = require("matplotlib", "plot")
    figure_module, image = require("matplotlib.figure", "plot"), io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Missing glyphs, and an empty log scale.
        figure = figure_module.Figure(layout="constrained")
        grid = figure.subplots(len(panels.metrics), sharex=True, squeeze=False)
        for [axes], metric in zip(grid, panels.metrics, strict=True):
            _draw_panel(axes, panels, metric)
        axes.set_xlabel(cut(printable(panels.axis), _LEGEND_LETTERS))
        legend = _add_legend(figure, panels).get_window_extent()
        figure.set_size_inches(_WIDTH, _HEIGHT * len(grid) + 0.3 + legend.height / figure.dpi)
        figure.savefig(image, format=kind, dpi=300, metadata=_UNDATED.get(kind))
    return image.getvalue()


def _draw_panel(axes: Any, panels: Panels, metric: str) -> None:
    lines = [(n, one.lines[metric]) for n, one in enumerate(panels.series) if metric in one.lines]
    if panels.log:
        axes.set_yscale("log", nonpositive="mask")
    for number, line in lines:
        _draw_line(axes, line, number, _dashes(panels.series[number]))
    if panels.log:  # A band that reaches below 0 is cut off at the bottom.
        axes.set_ylim(axes.get_ylim())
    for number, line in lines:
        if line.band and number < len(_COLORS):
            _draw_band(axes, line.band, number, axes.get_ylim()[0] if panels.log else -math.inf)
    if panels.log:
        _label_log_scale(axes)
    axes.set_ylabel(textwrap.fill(cut(printable(metric), 80), 40))
    is_whole = all(step % 1 == 0 for _, line in lines for step in line.curve.steps)
    axes.xaxis.get_major_locator().set_params(integer=is_whole)


def _label_log_scale(axes: Any) -> None:
    """A range of a decade or two holds too few powers of ten to be read by."""
    low, high = axes.get_ylim()
    if high < 1000 * low:
        ticker = require("matplotlib.ticker", "plot")
        within = ticker.MaxNLocator(6) if high < 5 * low else ticker.LogLocator(subs=(1, 2, 5))
        axes.yaxis.set_major_locator(within)
    axes.yaxis.set_major_formatter("{x:g}")  # The usual ones are written as math.
    axes.yaxis.set_minor_formatter("")


def _color(number: int) -> str:
    return _COLORS[number] if number < len(_COLORS) else _OTHERS


def _dashes(series: Series) -> str:
    """A line that the legend does not name must show by itself that its XP is unfinished."""
    return "--" if series.is_unfinished else "-"


def _draw_line(axes: Any, line: Line, number: int, dashes: str) -> None:
    (steps, values), is_named = line.curve, number < len(_COLORS)
    style = {"color": _color(number), "zorder": 3 + is_named, "linewidth": 1.4 if is_named else 0.7}
    if line.raw and is_named:
        axes.plot(*line.raw, color=_color(number), alpha=0.2, linewidth=0.6, zorder=2)
    whole = values
    if line.band and len(set(counts := line.band.counts)) > 1:
        most = max(counts)
        whole = [v if n == most else math.nan for v, n in zip(values, counts, strict=True)]
        axes.plot(steps, values, linestyle=":", **style)
    axes.plot(steps, whole, dashes, marker=".", markersize=4, markevery=_dotted(whole), **style)
    if end := _divergence(line.curve):
        axes.plot(*end, marker="x", markersize=7, markeredgewidth=1.6, **style)
    if line.band and axes.get_yscale() == "log":  # So that the limits take in the band.
        edges = [
            m + s * side for m, s in zip(values, line.band.stds, strict=True) for side in (-1, 1)
        ]
        floor = min((value for value in values if value > 0), default=math.inf) / 3
        axes.update_datalim([(steps[0], edge) for edge in edges if edge > floor])


def _dotted(values: Any) -> list[int]:
    """Every point of a short curve. Of a long one, those that no line reaches."""
    padded = [math.nan, *values, math.nan]
    return [
        n
        for n in range(len(values))
        if len(values) < 30 or (math.isnan(padded[n]) and math.isnan(padded[n + 2]))
    ]


def _divergence(curve: Curve) -> tuple[float, float] | None:
    """The last finite point of a curve that ends in NaN."""
    if not (curve.values and math.isnan(curve.values[-1])):
        return None
    points = reversed(list(zip(*curve, strict=True)))
    return next((point for point in points if not math.isnan(point[1])), None)


def _draw_band(axes: Any, band: Band, number: int, floor: float) -> None:
    pairs = list(zip(band.means, band.stds, strict=True))
    low, high = [max(m - s, floor) for m, s in pairs], [m + s for m, s in pairs]
    axes.fill_between(band.steps, low, high, color=_color(number), alpha=0.2, linewidth=0, zorder=1)


def _add_legend(figure: Any, panels: Panels) -> Any:
    """Below, so that the axes have the same width whatever the names."""
    sample = require("matplotlib.lines", "plot").Line2D
    named = panels.series[: len(_COLORS)]
    keys = [
        (sample([], [], color=_color(n), linestyle=_dashes(one)), one.label)
        for n, one in enumerate(named)
    ]
    if rest := len(panels.series) - len(named):
        stale = sum(one.is_stale for one in panels.series[len(named) :])
        label = f"{rest:,} more" + f" ({stale:,} stale)" * bool(stale)
        keys.append((sample([], [], color=_OTHERS), label))
    if any(one.is_unfinished for one in panels.series[len(named) :]):
        keys.append((sample([], [], color=_OTHERS, linestyle="--"), "unfinished"))
    lines = [line for one in panels.series for line in one.lines.values()]
    if any(one.shorter for one in panels.series):
        keys.append((sample([], [], color="0.2", linestyle=":"), "fewer runs"))
    if any(_divergence(line.curve) for line in lines):
        keys.append((sample([], [], color="0.2", linestyle="", marker="x"), "diverged"))
    names = [textwrap.fill(cut(printable(name), 240), 80) for _, name in keys]
    columns = _LEGEND_LETTERS // (min(max(map(len, names)), 80) + 10)
    return figure.legend(
        [key for key, _ in keys], names, loc="outside lower center", frameon=False, ncols=columns,
        title=printable("; ".join(panels.caption())) or None,
    )  # fmt: skip
