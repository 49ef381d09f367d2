"""What `xp ls` lists: XPs, their means over an argument, or grids."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dora_like import console
from dora_like.registry import files, grids
from dora_like.registry.store import Registry
from dora_like.report import unlike
from dora_like.report.conflicts import VersionSplit
from dora_like.report.entries import Entry, earlier_cost
from dora_like.report.keys import COSTLY, Key, column_of, marked_values_of, values_of, varying
from dora_like.report.marks import is_not_finite, is_unfinished
from dora_like.report.means import (
    Group,
    Mean,
    grouped,
    grouped_by_config,
    left_out,
    mean_of_key,
    name_some,
)
from dora_like.report.query import Found
from dora_like.report.rows import ranking, row_json
from dora_like.report.values import Names, Size
from dora_like.shepherd.stale import changed_names


@dataclass
class Listing:
    labels: list[str]
    rows: Iterable[list[Any]]  # Rows and JSON are built only when they are asked for.
    json: Callable[[], Any]
    exact: int = 0  # The first columns: their numbers are never rounded.
    shared: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stale_label: str = "stale"  # The program may have taken that name.


def _columns(found: Found, chosen: Sequence[str], usual: Iterable[Key]) -> list[Key]:
    """What the rows are sorted by comes first, so that no terminal is too narrow for it."""
    keys = [found.keys.find(word) for word in chosen] if chosen and found.matching else usual
    return list(dict.fromkeys([*filter(None, [found.order]), *keys]))


def list_xps(found: Found, chosen: Sequence[str] = (), for_scripts: bool = False) -> Listing:
    keys, shown = found.keys, found.shown
    names, shared = varying(found.matching)
    arguments = [keys.config(name) for name in names]
    first = [keys.field("sig"), keys.field("state"), *arguments]
    lengths, last = keys.lengths(shown), []
    if for_scripts:  # They count on the column `steps`, and on its place.
        lengths, last = [keys.field("steps")], [key for key in lengths if key.name == "step"]
    usual = [*keys.metrics(shown), *lengths, keys.field("gpu_hours")]
    if any(entry.tags for entry in shown):
        first.insert(2, keys.field("tags"))
    if any(entry.note for entry in shown):
        usual.append(keys.field("note"))
    rest = _columns(found, chosen, [*usual, *last])
    if chosen:
        first = [first[0], *(key for key in rest if key.kind == "config")]
    notes = unlike.among_variants(found.matching)
    columns = list(dict.fromkeys([*first, *([keys.field("version")] if notes else []), *rest]))
    unfinished = (entry for entry in shown if is_unfinished(entry.sheep))
    has_no_place = not any(key.is_metric or key.name == "stale" for key in columns)
    if has_no_place and any(entry.sheep.is_stale for entry in shown):
        columns = list(dict.fromkeys([*columns, keys.field("state")]))
    if any(k.is_metric and k.of(entry) is not None for entry in unfinished for k in columns):
        # CSV has no other place for the mark, since its numbers must stay numbers.
        columns = list(dict.fromkeys([*columns, keys.field("state")]))
    asked = rest if chosen else list(filter(None, [found.order]))

    def as_json(entry: Entry) -> dict[str, Any]:
        values = values_of(entry, [*arguments, *asked])
        return {
            **row_json(entry.sheep, entry.summary),
            "arguments": dict(zip(names, values, strict=False)),
            "columns": {key.label: v for key, v in zip(asked, values[len(names) :], strict=True)},
            "unfinished": is_unfinished(entry.sheep),
            "diverged": [name for name in entry.last if is_not_finite(entry.ending(name))],
            "problem": entry.problem,
            "tags": entry.tags,
            "note": entry.note,
        }

    def each(describe: Callable[[Entry], Any]) -> list[Any]:
        is_costly = any(key.name in COSTLY or key.kind == "excluded" for key in columns)
        mapper: Any = files.overlapped if is_costly else map
        return console.tracked("Listing", describe, shown, mapper)

    def rows() -> Iterator[list[Any]]:
        yield from each(lambda entry: marked_values_of(entry, columns))

    labels = [key.label for key in columns]
    return Listing(
        labels, rows(), lambda: each(as_json), len(first), shared, notes, _stale_label(found)
    )


def _stale_label(found: Found) -> str:
    is_needed = any(entry.sheep.is_stale for entry in found.matching)
    return found.keys.field("stale").label if is_needed else "stale"


def ranked_means(
    found: Found, groups: Sequence[Group], columns: Sequence[Key]
) -> list[tuple[Group, list[Mean]]]:
    """With their mean of each column, in the query's order and up to its `top`."""
    rows = console.tracked(
        "Averaging", lambda one: (one, [mean_of_key(k, one.entries) for k in columns]), groups
    )
    if found.order in columns:
        place = columns.index(found.order)
        ranked = [means[place] for _, means in rows]
        diverged = [bool(one.diverged) for one in ranked]
        order = ranking([one.mean for one in ranked], found.descending, diverged)
        rows = [rows[row] for row in order]
    return rows[: found.query.top]


def list_means(found: Found, over: Sequence[str], chosen: Sequence[str] = ()) -> Listing:
    """One row for each set of XPs that differ only in the arguments `over`."""
    keys, entries = found.keys, found.matching
    arguments, shared, groups = grouped(entries, keys, over)
    notes, version = unlike.among_variants(entries), keys.field("version")
    if version in arguments:
        seeds = (group.entries for group in grouped_by_config(entries, keys, over).groups)
        notes += unlike.variables_within(seeds)
    elif notes:
        names = [VersionSplit(group.entries).labels()[0] or None for group in groups]
        groups = [
            Group([*g.values, name], g.entries) for g, name in zip(groups, names, strict=True)
        ]
        arguments = [*arguments, version]
    columns = [k for k in _columns(found, chosen, keys.metrics(entries)) if k not in arguments]
    rows = ranked_means(found, groups, columns)
    texts = {key for key in columns if not key.is_metric and _has_no_mean(key, entries)}

    def cells(group: Group, means: list[Mean]) -> list[Any]:
        rest = [
            _all_values(key, group.entries) if key in texts else mean
            for key, mean in zip(columns, means, strict=True)
        ]
        return [*group.values, len(group.entries), *rest]

    def as_json(group: Group, means: list[Mean]) -> dict[str, Any]:
        by_label = {key.label: mean for key, mean in zip(columns, means, strict=True)}
        return {
            "arguments": group.named(arguments),
            "sigs": [entry.sig for entry in group.entries],
            "count": len(group.entries),
            "metrics": {label: mean.json() for label, mean in by_label.items()},
            "diverged": {label: m.diverged for label, m in by_label.items() if m.diverged},
            "unfinished": [entry.sig for entry in group.entries if is_unfinished(entry.sheep)],
            "stale": group.is_stale,
            "changed": changed_names(entry.sheep for entry in group.entries),
        }

    return Listing(
        [*(key.label for key in arguments), "count", *(key.label for key in columns)],
        [cells(*row) for row in rows],
        lambda: [as_json(*row) for row in rows],
        len(arguments) + 1,
        shared,
        [*notes, *_notes(rows, columns)],
        _stale_label(found),
    )


def _has_no_mean(key: Key, entries: Sequence[Entry]) -> bool:
    return not set(map(type, column_of(key, entries))) <= {int, float, Size, type(None)}


def _all_values(key: Key, entries: Sequence[Entry]) -> Names:
    values = [value for value in map(key.of, entries) if value not in (None, "")]
    parts = (part for value in values for part in (value if type(value) is Names else [value]))
    return Names(sorted(set(map(str, parts))))


def _notes(rows: Sequence[tuple[Group, list[Mean]]], columns: Sequence[Key]) -> list[str]:
    """Name the XPs that the cells only count, and those that completed in fewer steps."""
    diverged = {
        console.printable(key.label): [sig for _, means in rows for sig in means[place].diverged]
        for place, key in enumerate(columns)
    }
    notes, shorter = left_out([e for group, _ in rows for e in group.entries], diverged), []
    for group, _ in rows:
        sound = (entry for entry in group.entries if not entry.has_diverged)
        completed = (e for e in sound if e.summary.rows and not is_unfinished(e.sheep))
        lengths = {entry.sig: entry.summary.step or entry.summary.rows for entry in completed}
        longest = max(lengths.values(), default=0)
        shorter += [sig for sig, length in lengths.items() if length < longest]
    if shorter:
        notes.append(f"The means include {name_some(shorter, 'shorter')}, with fewer steps.")
    return notes


def list_grids(registry: Registry, entries: Sequence[Entry]) -> Listing:
    """An XP counts in each grid that lists it, and so do the hours of its earlier runs."""
    flock = {entry.sig: entry for entry in entries}
    members = {name: grids.members(registry, name) for name in grids.names(registry)}
    unlisted = flock.keys() - {sig for sigs in members.values() for sig in sigs}
    rows: list[dict[str, Any]] = []
    for name, sigs in [*members.items(), *([(None, unlisted)] if unlisted else [])]:
        listed = [flock[sig] for sig in sigs if sig in flock]
        some, earlier = [entry.sheep for entry in listed], earlier_cost(listed)
        hours = sum(sheep.gpu_hours for sheep in some) + earlier.gpu_hours
        failed = sum(sheep.failed_gpu_hours for sheep in some) + earlier.failed_gpu_hours
        states = dict(Counter(sheep.status.value for sheep in some).most_common())
        rows.append(
            {"grid": name, "xps": len(some), "states": states, "gpu_hours": hours,
             "failed_gpu_hours": failed, "failed_share": failed / hours if hours else 0.0,
             "earlier_gpu_hours": earlier.gpu_hours}
        )  # fmt: skip

    def cells(row: dict[str, Any]) -> list[Any]:
        states = ", ".join(f"{n:,} {state.lower()}" for state, n in row["states"].items())
        return list({**row, "grid": row["grid"] or "(no grid)", "states": states}.values())

    return Listing(list(rows[0]) if rows else [], list(map(cells, rows)), lambda: rows)
