"""The grid's table, drawn with treetable and fitted to the terminal."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import treetable as tt

from dora_like.console import cut, narrowed, plural, printable, widened
from dora_like.registry.records import flatten
from dora_like.registry.runs import Spent
from dora_like.registry.states import LIVE, RETRYABLE, State
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.stale import stale_notes

_COLORS = {
    State.RUNNING: "36", State.COMPLETED: "32", State.STOPPED: "2", State.WAITING: "33",
    State.UNKNOWN: "35", State.SUSPENDED: "33", **dict.fromkeys(RETRYABLE, "31"),
}  # fmt: skip
_SEPARATORS = ["  ", " | ", " || ", " ||| ", " |||| "]
_SHORTEST_NAME = 24
_LONGEST_CELL = 24
_MOST_NOTES = 8
_NOTHING = Spent()
_CODE = r"\b(?i:status|code|signal|errno|error|xid)[ :=]+-?\d+\b"  # A number that names a cause.
_VARYING = re.compile(rf"({_CODE})|^rank \d+ on \S+: |0x[0-9a-f]+|\b[0-9a-f]{{8}}\b|\d+(?:\.\d+)?")


@dataclass
class Row:
    index: int
    name: str
    sheep: Sheep
    metrics: Mapping[str, Any]


def meta_columns() -> list[Any]:
    leaves = [tt.leaf(key) for key in ("name", "state", "sig", "sid")]
    return [tt.leaf("index", align=">"), *leaves]


def render(
    rows: Sequence[Row],
    base_name: str,
    meta: Sequence[Any],
    metrics: Sequence[Any],
    problems: Sequence[str] = (),
    colors: Sequence[str] | None = None,
    width: int | None = None,
    height: int | None = None,
    earlier: Spent = _NOTHING,
    grid: str = "",
) -> str:
    """`colors` is None for plain text, and empty to colour each row by its state."""
    head = [f"Base name: {printable(base_name)}"] if base_name else []
    flock = [row.sheep for row in rows]
    foot = [*notes(flock, problems), *stale_notes(flock, grid), totals(flock, earlier)]
    columns = _with_widened_labels(metrics or _columns_of(row.metrics for row in rows))
    # A narrow terminal gives up the job ids, and moves the reasons below, before any metric.
    widest = sorted(rows, key=lambda row: -len(row.sheep.reason) - len(row.name))[:50]
    narrow = bool(rows and width and _fitted([*widest, *rows[:50]], meta, columns, width, True)[1])
    meta = [node for node in meta if not (narrow and node.key == "sid")]
    if width:
        head = [textwrap.shorten(line, width * 2, placeholder=" …") for line in head]
        foot[-1:-1] = _live_reasons(row.sheep for row in rows) if narrow else []
        head, foot = (_wrapped(lines, width) for lines in (head, foot))
    if height:
        foot = foot[-max(height // 2, 1) :]
        depth = tt.table([tt.group("Meta", meta), *columns]).depth
        room = max(height - len(head) - len(foot) - depth - 1, 2)
        if len(rows) > room:
            foot.insert(0, f"… and {len(rows) - room + 1:,} more rows")
            urgent = sorted(rows, key=lambda row: _urgency(row.sheep))[: room - 1]
            rows = [row for row in rows if any(row is one for one in urgent)]
    lines, hidden = _fitted(rows, meta, columns, width, not narrow) if rows else ([], 0)
    lines = list(map(narrowed, lines))
    if hidden:
        foot.insert(0, f"({plural(hidden, 'more column')} in a wider terminal)"[:width])
    if colors is not None:
        lines = _colored(lines, rows, colors)
    return "\n".join([*head, *lines, *foot])


def _urgency(sheep: Sheep) -> tuple[bool, bool]:
    return sheep.status is not State.RUNNING, sheep.status not in RETRYABLE


def _live_reasons(flock: Iterable[Sheep]) -> list[str]:
    counts = Counter(
        (s.status, s.reason) for s in flock if s.status in LIVE and s.reason and not s.hint
    )
    parts = [f"{count:,} {state} ({printable(why)})" for (state, why), count in counts.items()]
    return [", ".join(parts)] if parts else []


def _wrapped(lines: Iterable[str], width: int) -> list[str]:
    wrap = textwrap.TextWrapper(width, subsequent_indent="    ", max_lines=4, placeholder=" …")
    return [narrowed(part) for line in lines for part in wrap.wrap(widened(line))]


def _fitted(
    rows: Sequence[Row], meta: Sequence[Any], columns: list[Any], width: int | None, reasons: bool
) -> tuple[list[str], int]:
    """Names shrink first, then metrics leave from the right. Returns how many left."""
    cells = [{**_cells(row.metrics), "Meta": _meta(row, reasons)} for row in rows]
    names, hidden = [cell["Meta"]["name"] for cell in cells], 0
    longest = max(map(len, names))
    lines = _draw(cells, meta, columns)
    if width is None:
        return [line.rstrip() for line in lines], 0
    spare = max(longest - _SHORTEST_NAME, 0)
    while columns and max(map(len, lines)) - spare > width:
        columns, hidden = _without_last_leaf(columns), hidden + 1
        widest = sorted(cells, key=lambda cell: -len(cell["Meta"]["name"]))[:1] + cells[:50]
        lines = _draw(widest, meta, columns)
    lines = _draw(cells, meta, columns) if hidden else lines
    if (excess := max(map(len, lines)) - width) > 0:
        for cell, name in zip(cells, names, strict=True):
            cell["Meta"]["name"] = cut(name, max(longest - excess, 8))
        lines = _draw(cells, meta, columns)
    return [line[:width].rstrip() for line in lines], hidden


def _draw(cells: list[dict[str, Any]], meta: Sequence[Any], columns: list[Any]) -> list[str]:
    layout = tt.table([tt.group("Meta", list(meta), display=" "), *columns])
    lines: list[str] = tt.treetable(cells, layout, separators=_SEPARATORS).split("\n")
    return lines if lines[0].strip(" |") else lines[1:]


def _with_widened_labels(nodes: Sequence[Any]) -> list[Any]:
    return [
        node.update(
            display=widened(str(node.display or node.key)),
            groups=node.groups and _with_widened_labels(node.groups),
        )
        for node in nodes
    ]


def _without_last_leaf(nodes: list[Any]) -> list[Any]:
    *kept, last = nodes
    rest = _without_last_leaf(last.groups) if last.groups else []
    return [*kept, last.update(groups=rest)] if rest else kept


def _meta(row: Row, with_reason: bool) -> dict[str, Any]:
    sheep, state = row.sheep, str(row.sheep.status)
    remarks = ["stale"] * sheep.is_stale
    if with_reason and sheep.status in LIVE and sheep.reason:
        reason = sheep.reason.partition(":")[0] if sheep.hint else sheep.reason  # More is below.
        remarks.append(cut(printable(reason), _LONGEST_CELL))
    state += f" ({', '.join(remarks)})" if remarks else ""
    return {
        "index": row.index,
        "name": widened(printable(row.name)) or ("(base)" if row.sheep.xp.delta else "(defaults)"),
        "state": widened(state),
        "sig": sheep.xp.sig,
        "sid": printable(sheep.current_job_id or ""),
    }


class Cell:
    """A value that prints as text whatever format its column asks for."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __format__(self, spec: str) -> str:
        try:
            text = format(self.value, spec or (".4g" if isinstance(self.value, float) else ""))
        except (TypeError, ValueError):
            text = str(self.value)
        text = widened(printable(text))
        return text if spec else cut(text, _LONGEST_CELL * 2)

    def get(self, _key: object, default: Any = None) -> Any:
        return default  # The columns expected a group here.


class Group(dict[str, Any]):
    def __format__(self, spec: str) -> str:
        return ""  # The columns expected a value here.


def _cells(values: Mapping[str, Any]) -> Group:
    return Group(
        (key, _cells(value) if isinstance(value, Mapping) else Cell(value))
        for key, value in values.items()
        if value is not None
    )


def _columns_of(metrics: Iterable[Mapping[str, Any]]) -> list[Any]:
    """A column for every single value, under a heading for each top-level group."""
    tree: dict[str, Any] = {}
    for values in metrics:
        _graft(tree, values)

    def nodes(branch: Mapping[str, Any], depth: int) -> list[Any]:
        return [
            tt.group(key, nodes(below, depth + 1), display=printable(key) or " ")
            if below
            else tt.leaf(key, align=">", display=printable(key) or " ")
            for key, below in branch.items()
            if below is None or (flatten(below) and depth < len(_SEPARATORS) - 2)
        ]

    return [node for node in nodes(tree, 0) if node.groups != []]


def _graft(tree: dict[str, Any], values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Mapping):
            if tree.get(key) is None:
                tree[key] = {}
            _graft(tree[key], value)
        elif not isinstance(value, list):
            tree.setdefault(key, None)


def _colored(lines: list[str], rows: Sequence[Row], colors: Sequence[str]) -> list[str]:
    header = len(lines) - len(rows)
    by_state = [_COLORS.get(row.sheep.status, "0") for row in rows]
    codes = ["1"] * header + (
        [colors[i % len(colors)] for i in range(len(rows))] if colors else by_state
    )
    if header > 4 or header < 1:  # A column that wraps: lines are no longer rows.
        return lines
    return [f"\x1b[{code}m{line}\x1b[0m" for code, line in zip(codes, lines, strict=True)]


def cause_of(sheep: Sheep) -> tuple[State, str]:
    """The same for reasons and hints that differ only in their rank, signatures or amounts."""
    return sheep.status, _VARYING.sub(r"\1", f"{sheep.reason}\n{sheep.hint}")


def notes(flock: Sequence[Sheep], problems: Sequence[str] = ()) -> list[str]:
    """Why XPs ended as they did, with each cause once."""
    groups: dict[tuple[State, str], list[Sheep]] = {}
    for sheep in flock:
        if sheep.reason and (sheep.status not in LIVE or sheep.hint):
            groups.setdefault(cause_of(sheep), []).append(sheep)
    lines = []
    ordered = sorted(groups.values(), key=lambda group: group[0].status not in RETRYABLE)
    for group in ordered[:_MOST_NOTES]:
        first, sigs = group[0], ", ".join(sheep.xp.sig for sheep in group[:3])
        sigs += f" and {len(group) - 3:,} more" if len(group) > 3 else ""
        alike = "such as " if len({sheep.reason for sheep in group}) > 1 else ""
        lines.append(f"{first.status} {sigs}: {alike}{printable(first.reason)}")
        lines += [f"  {printable(first.hint)}"] if first.hint else []
    if len(ordered) > _MOST_NOTES:
        lines.append(f"… and {len(ordered) - _MOST_NOTES} other causes. `xp info` shows each.")
    return lines + [f"warning: {printable(problem)}" for problem in problems[:_MOST_NOTES]]


def totals(flock: Sequence[Sheep], earlier: Spent = _NOTHING) -> str:
    """Count the states and the GPU-hours. `earlier` is the cost of these XPs' earlier runs."""
    counts = Counter(sheep.status for sheep in flock)
    states = ", ".join(f"{counts[state]:,} {state.lower()}" for state in State if counts[state])
    hours = sum(sheep.gpu_hours for sheep in flock) + earlier.gpu_hours
    failed = sum(sheep.failed_gpu_hours for sheep in flock) + earlier.failed_gpu_hours
    cost = f" {gpu_hours(hours, failed, earlier.gpu_hours)}." if hours else ""
    return f"{plural(len(flock), 'XP')}{': ' if states else ''}{states}.{cost}"


def gpu_hours(hours: float, failed: float, earlier: float = 0.0) -> str:
    parts = {"failed attempts": failed, "earlier runs": earlier}
    shares = (f", {part / hours:.0%} of them in {where}" for where, part in parts.items() if part)
    return (f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}") + f" GPU-hours{''.join(shares)}"
