"""The selected XP, as lines of text: its diagnosis, curves, log and details."""

import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from dora_like.console import printable
from dora_like.dashboard.overview import RED, duration, state_text
from dora_like.errors import XPError
from dora_like.history.reader import History
from dora_like.registry import disk
from dora_like.registry.by_tickets import read_or_recover_job
from dora_like.registry.causes import Cause
from dora_like.registry.states import State
from dora_like.report import curves, formats, plot
from dora_like.report.details import describe, details
from dora_like.report.entries import Entry
from dora_like.report.marks import marked
from dora_like.shepherd.stale import causes, way_out

PIN_STYLES = [f"color({number})" for number in plot.COLORS[1:]]
_LOG_TAIL = 1 << 16  # Bytes.
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")
_LEAST_PLOT = 5  # Lines.
_SHORT_LEGEND = 25  # Cells.
_LABEL = 11  # The cells that `describe` gives to a label.


def diagnosis(entry: Entry) -> Text:
    """Why it is in its state, and what to try or to expect."""
    sheep = entry.sheep
    text = Text.assemble((entry.sig, "bold"), " ", state_text(sheep))
    if sheep.reason:
        text.append(f": {printable(sheep.reason).rstrip('.')}.")
    elif sheep.status is State.PENDING:
        text.append(".")
    if sheep.status is State.PENDING and sheep.job:
        if start := sheep.expected_start:
            when, wait = time.strftime("%a %H:%M", time.localtime(start)), start - time.time()
            soon = f"in {duration(wait)}" if wait > 0 else "any moment now"
            text.append(f" Slurm expects it to start {when}, {soon}.")
        elif sheep.job.backend == "slurm" and not sheep.hint and sheep.cause is not Cause.SLOT:
            text.append(" Slurm has no start time for it yet.", "dim")
    stale = f"{causes([sheep.freshness])}. {way_out([sheep])}" if sheep.is_stale else ""
    for words, style in (
        (entry.problem, RED),
        (sheep.hint, ""),
        (stale, ""),
        (entry.note, "italic"),
    ):
        if words:
            text.append(f" {printable(words)}", style)
    return text


def log_changed_at(entry: Entry) -> tuple[int, int] | None:
    """With its size, since a disk may keep whole seconds only."""
    with suppress(OSError):
        if entry.sheep.log:
            status = disk.status(entry.sheep.log)
            return status.st_mtime_ns, status.st_size
    return None


def log_lines(entry: Entry, width: int) -> list[Text]:
    """The end of the log of the rank that is to blame. No escape reaches the terminal."""
    tail = disk.tail(entry.sheep.log, _LOG_TAIL) if entry.sheep.log else None
    if not tail:
        return [Text("Its log is empty." if tail == b"" else "It has no log to read.", "dim")]
    lines = []
    for line in _COLOURS.sub("", tail.decode(errors="replace")).rstrip("\n").split("\n"):
        shown = printable(line.rstrip("\r").rpartition("\r")[2].expandtabs())  # A progress bar.
        lines += chop_cells(shown, width) if cell_len(shown) > width else [shown]
    return list(map(Text, lines))


def detail_lines(entry: Entry, width: int) -> list[Text]:
    """What `xp info` prints."""
    sheep, console, lines = entry.sheep, Console(), []
    with suppress(XPError):  # Its state names the damaged file.
        sheep = replace(sheep, job=sheep.job or read_or_recover_job(entry.registry, entry.sig))
    info = details(sheep)
    # One that began after the last round would pass for lost.
    attempts = [one for one in info["attempt_list"] if one["number"] <= sheep.last_attempt]
    for line in describe({**info, "attempt_list": attempts}).split("\n"):
        parts = Text(line[_LABEL:]).wrap(console, max(width - _LABEL, 8))
        for number, part in enumerate(parts):
            lines.append(Text.assemble((" " * _LABEL if number else line[:_LABEL], "bold"), part))
    return lines


class Chart(NamedTuple):
    """The selected XP has the first colour and lies on top, unless it is pinned."""

    sigs: tuple[str, ...]
    all_pinned: bool
    metric: str
    log: bool
    width: int
    height: int
    colored: bool


def metrics_changed_at(entries: Sequence[Entry]) -> list[object]:
    return [
        (History(e.sheep.xp.history).modified(), e.summary.rows, e.sheep.status, e.sheep.is_stale)
        for e in entries
    ]


def chart_lines(chart: Chart, entries: Sequence[Entry]) -> list[Text]:
    """With little room, the legend has no names, and several XPs to a line."""
    if not chart.metric:
        return [Text("No metrics yet.", "dim")]
    has_room = chart.height - len(entries) >= 2 * _LEAST_PLOT
    names = curves.labels_of(entries) if has_room else chart.sigs
    panel = {}
    for name, entry in zip(names, entries, strict=True):
        curve = curves.along(entry).get(chart.metric, curves.Curve([], []))
        label = f"{name}: {_last_value(entry, chart.metric, curve)}"
        panel[label] = curves.thinned(curve, chart.width * 4)
    to_a_line = 1 if has_room else max(chart.width // _SHORT_LEGEND, 1)
    starts = range(0, len(entries), to_a_line)
    height = max(chart.height - len(starts), _LEAST_PLOT)
    labels = ["", *panel] if chart.all_pinned else list(panel)
    drawn = plot.in_terminal({"": panel}, labels, chart.log, chart.width, height, chart.colored)
    _, *lines = map(Text.from_ansi, drawn.split("\n"))  # The tab names the metric.
    picture, legend = lines[: -len(labels)], lines[-len(entries) :]
    return [*picture, *(Text("  ").join(legend[n : n + to_a_line]) for n in starts)]


def _last_value(entry: Entry, metric: str, curve: curves.Curve) -> str:
    """The entry may be a round old. The curve is new, but has NaN for all that it cannot draw."""
    if not curve.values:
        return "no value"
    last = curve.values[-1]
    if math.isnan(last):
        last = History(entry.xp.history).summary().last.get(metric, last)
    return formats.cell(last) + formats.mark(marked(entry.sheep, last, last))
