"""The two tables, as text: the grids, and the XPs that the user's query leaves."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.text import Text

from dora_like.console import printable
from dora_like.dashboard.progress import QUEUED, GridStanding
from dora_like.dashboard.rounds import NOT_ASKED, Reading
from dora_like.errors import UsageError, XPError
from dora_like.registry.states import ENDED, RETRYABLE, SUCCEEDED, State
from dora_like.report import curves, formats
from dora_like.report.entries import Entry
from dora_like.report.filters import filtered, sign_of
from dora_like.report.keys import Key, Keys, marked_values_of, varying
from dora_like.report.marks import bare
from dora_like.report.query import Query
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.stale import why_stale

# Of the terminal's 256 colours, those that can be read on dark and on light.
RED, GREEN, BLUE, AMBER = "color(160)", "color(34)", "color(33)", "color(172)"
STYLES = {
    State.RUNNING: BLUE, State.UNKNOWN: "color(135)", **dict.fromkeys(RETRYABLE, RED),
    **dict.fromkeys((State.SUSPENDED, State.PENDING, State.WAITING), AMBER),
    **dict.fromkeys(SUCCEEDED, GREEN), State.NEW: "dim",
}  # fmt: skip
GRID_LABELS = ("grid", "progress", "ended", "running", "queued", "failed", "GPU-h", "left")
_GROUPS = list(dict.fromkeys(STYLES.values()))
_URGENCY = {state: _GROUPS.index(style) for state, style in STYLES.items()}
_BAR = 12
_SIGN = re.compile("[<>=!~]+")


class Wish(NamedTuple):
    """What the user has chosen and typed."""

    grid: str = ""
    where: str = ""
    sort: str = ""
    metric: str = ""

    def lists_like(self, other: "Wish") -> bool:
        """Whether both give the same XPs in the same order."""
        return (self.grid, self.where, self.sort) == (other.grid, other.where, other.sort)


@dataclass
class Overview:
    wish: Wish = field(default_factory=Wish)
    entries: Sequence[Entry] = ()
    columns: Sequence[Key] = ()  # After the signature and the state.
    metrics: Sequence[str] = ()
    metric: str = ""
    problem: str = ""
    is_whole: bool = False

    def __post_init__(self) -> None:
        self.sigs = [entry.sig for entry in self.entries]
        self.why_stale = why_stale([entry.sheep for entry in self.entries])

    def labels(self) -> list[str]:
        return ["", "sig", "state", *(printable(key.label) for key in self.columns)]

    def row(self, number: int, pins: Mapping[str, str]) -> list[Text]:
        entry = self.entries[number]
        marks = Text("●", pins[entry.sig]) if entry.sig in pins else Text(" ")
        cells = [marks, Text(entry.sig), state_text(entry.sheep)]
        for key, marked in zip(self.columns, marked_values_of(entry, self.columns), strict=True):
            value = bare(marked)
            text = formats.cell(value, exact=key.kind == "config")
            is_number = isinstance(value, int | float)
            style = RED if key.is_metric and text in ("nan", "inf", "-inf") else ""
            # A space keeps a number in line with those that have a mark.
            text += formats.mark(marked) or " " * bool(self.why_stale and key.is_metric)
            cells.append(Text(text, style, justify="right" if is_number else "left"))
        if entry.problem:
            cells[2].append("!", f"bold {RED}")
        return cells


def state_text(sheep: Sheep) -> Text:
    if sheep.reason is NOT_ASKED:
        return Text("…")
    return Text(sheep.status, STYLES[sheep.status]).append(" (stale)" * sheep.is_stale, AMBER)


def filters_in(line: str) -> list[str]:
    """Several are parted by spaces. One alone may have spaces, as `lr < 0.1` has."""
    parser = shlex.shlex(line, posix=True)
    parser.whitespace_split, parser.commenters, parser.escape = True, "", ""
    with suppress(ValueError):  # A quote is left open.
        words = list(parser)
        if all(map(sign_of, words)):
            return words
    if len(_SIGN.findall(line)) > 1:  # Read as one, `a!=1 b = 2` would match every XP.
        raise UsageError(
            "cannot tell these filters apart. Put one that has spaces in quotes, and leave no "
            "space around a sign."
        )
    return [line]


def arrange(reading: Reading, wish: Wish) -> Overview:
    """With no order, what runs comes first, then what has failed. A bad filter leaves no XP."""
    standing, is_whole = reading.grids.get(wish.grid), bool(reading.whole_at)
    listed: Iterable[Entry] = standing.entries if standing else []
    if not is_whole:  # A preview has no grids.
        listed = reading.entries.values()
    entries = sorted(listed, key=lambda entry: _URGENCY[entry.sheep.status])
    keys, order, problem = Keys(entries), None, ""
    try:
        entries = filtered(entries, keys, filters_in(wish.where))
    except XPError as error:
        return Overview(wish, problem=str(error), is_whole=is_whole)
    if wish.sort:
        try:
            found = Query(sort=wish.sort.lstrip("-"), reverse=wish.sort[0] == "-").run(entries)
            entries, order = found.matching, found.order
        except XPError as error:
            problem = f"Not sorted: {error}"
    shown = keys.metrics(entries)
    metrics = [key.name for key in shown if any(one.has_numbers(key.name) for one in entries)]
    metric = wish.metric if wish.metric in metrics else curves.usual_metric(metrics) or ""
    columns = [
        *filter(None, [order, keys.metric(metric) if metric else None]),
        *([keys.field("tags")] if any(entry.tags for entry in entries) else []),
        *map(keys.config, varying(entries)[0]),
        *shown,
        *keys.lengths(entries),
        *map(keys.field, ("gpu_hours", "attempts", "job_id")),
    ]
    columns = [key for key in dict.fromkeys(columns) if key.label not in ("sig", "state")]
    return Overview(wish, entries, columns, metrics, metric, problem, is_whole)


def grid_row(name: str, standing: GridStanding) -> list[Text]:
    def count(states: frozenset[State], style: str) -> Text:
        number = standing.count(states)
        return Text(f"{number:,}" if number else "", style, justify="right")

    hours = standing.gpu_hours
    return [
        Text(printable(name) or "all XPs"),
        _bar(standing),
        Text(f"{standing.count(ENDED):,}/{standing.total:,}", justify="right"),
        count(frozenset({State.RUNNING}), BLUE),
        count(QUEUED, AMBER),
        count(RETRYABLE - {State.CANCELLED}, RED),
        Text(f"{hours:,.0f}" if hours >= 100 else f"{hours:.2f}", justify="right"),
        _left(name, standing),
    ]


def _bar(standing: GridStanding) -> Text:
    bar, so_far = Text(), 0
    for states, style in ((SUCCEEDED, GREEN), (RETRYABLE, RED), (frozenset({State.RUNNING}), BLUE)):
        so_far += standing.count(states)
        end = _BAR * so_far // max(standing.total, 1)
        bar.append(("─" if style == BLUE else "━") * (end - len(bar)), style)
    return bar.append("·" * (_BAR - len(bar)), "dim")


def _left(name: str, standing: GridStanding) -> Text:
    if unknown := standing.counts[State.UNKNOWN]:  # No other column counts them.
        return Text(f"{unknown:,} unknown", STYLES[State.UNKNOWN], justify="right")
    if standing.seconds_left is not None:
        return Text(f"~{duration(standing.seconds_left)}", justify="right")
    return Text("?" if name and standing.count(QUEUED | {State.RUNNING}) else "", justify="right")


def duration(seconds: float) -> str:
    if seconds < 5400:
        return f"{max(seconds / 60, 1):.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86_400:.1f} d"
