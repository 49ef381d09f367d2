"""What `xp ls` lists: XPs, their means over an argument, or grids."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dora_like.console import plural
from dora_like.errors import UsageError
from dora_like.registry import grids
from dora_like.registry.states import SUCCEEDED
from dora_like.registry.store import Registry
from dora_like.report.entries import Entry
from dora_like.report.query import Found, Key, values_of, varying
from dora_like.report.rows import is_number, ranking, row_json


class Mean(NamedTuple):
    """`std` is the sample's deviation, and `n` how many XPs had a value."""

    mean: float | None
    std: float | None
    n: int

    def json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "count": self.n}


@dataclass
class Listing:
    labels: list[str]
    rows: Iterable[list[Any]]  # Rows and JSON are built only when they are asked for.
    json: Callable[[], Any]
    exact: int = 0  # The first columns: their numbers are never rounded.
    shared: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _columns(found: Found, chosen: Sequence[str], usual: Iterable[Key]) -> list[Key]:
    """What the rows are sorted by comes first, so that no terminal is too narrow for it."""
    keys = [found.keys.find(word) for word in chosen] if chosen and found.matching else usual
    return list(dict.fromkeys([*filter(None, [found.order]), *keys]))


def list_xps(found: Found, chosen: Sequence[str] = ()) -> Listing:
    keys, shown = found.keys, found.shown
    names, shared = varying(found.matching)
    arguments = [keys.config(name) for name in names]
    first = [keys.field("sig"), keys.field("state"), *arguments]
    usual = [*keys.metrics(shown), keys.field("steps"), keys.field("gpu_hours")]
    rest = _columns(found, chosen, usual)
    if chosen:
        first = [first[0], *(key for key in rest if key.kind == "config")]
    columns = list(dict.fromkeys([*first, *rest]))
    asked = rest if chosen else list(filter(None, [found.order]))

    def as_json(entry: Entry) -> dict[str, Any]:
        values = values_of(entry, [*arguments, *asked])
        return {
            **row_json(entry.sheep, entry.summary),
            "arguments": dict(zip(names, values, strict=False)),
            "columns": {key.label: v for key, v in zip(asked, values[len(names) :], strict=True)},
            "problem": entry.problem,
        }

    labels, rows = [key.label for key in columns], (values_of(entry, columns) for entry in shown)
    return Listing(labels, rows, lambda: list(map(as_json, shown)), len(first), shared)


def mean_of(values: Iterable[Any]) -> Mean:
    numbers = [value for value in values if is_number(value) and abs(value) < math.inf]
    if not numbers:
        return Mean(None, None, 0)
    mean, count = sum(numbers) / len(numbers), len(numbers)
    spread = math.hypot(*(value - mean for value in numbers))
    return Mean(mean, spread / math.sqrt(count - 1) if count > 1 else None, count)


def list_means(found: Found, over: Sequence[str], chosen: Sequence[str] = ()) -> Listing:
    """One row for each set of XPs that differ only in the arguments `over`."""
    keys, entries = found.keys, found.matching
    averaged = [keys.find(word) for word in over] if entries else []
    if wrong := [key.label for key in averaged if key.kind != "config"]:
        raise UsageError(f"--mean_over takes arguments, such as seed, and {wrong[0]} is not one.")
    names, shared = varying(entries)
    arguments = [key for key in map(keys.config, names) if key not in averaged]
    groups: dict[str, tuple[list[Any], list[Entry]]] = {}
    for entry in entries:
        values = values_of(entry, arguments)
        groups.setdefault(repr(values), (values, []))[1].append(entry)
    columns = [k for k in _columns(found, chosen, keys.metrics(entries)) if k not in arguments]
    rows = [
        (values, group, [mean_of(map(key.of, group)) for key in columns])
        for values, group in groups.values()
    ]
    if found.order in columns:
        order = ranking([means[0].mean for _, _, means in rows], found.query.reverse)
        rows = [rows[row] for row in order]
    rows = rows[: found.query.top]
    unfinished = sum(e.summary.rows > 0 and e.sheep.status not in SUCCEEDED for e in entries)
    note = f"The means include {plural(unfinished, 'unfinished XP')}: see --where state=completed."
    return Listing(
        [*(key.label for key in arguments), "count", *(key.label for key in columns)],
        [[*values, len(group), *means] for values, group, means in rows],
        lambda: [
            {
                "arguments": {k.name: value for k, value in zip(arguments, values, strict=True)},
                "sigs": [entry.sig for entry in group],
                "count": len(group),
                "metrics": {k.label: mean.json() for k, mean in zip(columns, means, strict=True)},
            }
            for values, group, means in rows
        ],
        len(arguments) + 1,
        shared,
        [note] if unfinished else [],
    )


def list_grids(registry: Registry, entries: Sequence[Entry]) -> Listing:
    """An XP counts in each grid that lists it."""
    flock = {entry.sig: entry.sheep for entry in entries}
    members = {name: grids.members(registry, name) for name in grids.names(registry)}
    unlisted = flock.keys() - {sig for sigs in members.values() for sig in sigs}
    rows: list[dict[str, Any]] = []
    for name, sigs in [*members.items(), *([(None, unlisted)] if unlisted else [])]:
        some = [flock[sig] for sig in sigs if sig in flock]
        hours = sum(sheep.gpu_hours for sheep in some)
        failed = sum(sheep.failed_gpu_hours for sheep in some)
        states = dict(Counter(sheep.status.value for sheep in some).most_common())
        rows.append(
            {"grid": name, "xps": len(some), "states": states, "gpu_hours": hours,
             "failed_gpu_hours": failed, "failed_share": failed / hours if hours else 0.0}
        )  # fmt: skip

    def cells(row: dict[str, Any]) -> list[Any]:
        states = ", ".join(f"{n:,} {state.lower()}" for state, n in row["states"].items())
        return list({**row, "grid": row["grid"] or "(no grid)", "states": states}.values())

    return Listing(list(rows[0]) if rows else [], list(map(cells, rows)), lambda: rows)
