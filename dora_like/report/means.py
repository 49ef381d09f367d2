"""Means over seeds: which XPs belong together, and what their values come to."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dora_like.console import plural
from dora_like.errors import UsageError, XPError
from dora_like.identity.names import name_of
from dora_like.report.conflicts import VersionSplit
from dora_like.report.differences import Differences
from dora_like.report.entries import Entry, differences
from dora_like.report.keys import Key, Keys, values_of, varying
from dora_like.report.lineage import Descriptions, Lineage
from dora_like.report.marks import has_diverged, is_not_finite, is_unfinished
from dora_like.report.rows import is_number
from dora_like.runtime.xp import EXTENDS

_NAMED_IN_A_NOTE = 5
AFTER = "after"  # The column that says how the rows' parents differ, if no argument does.


class Mean(NamedTuple):
    """The mean of `n` XPs out of a row's `size`, and the sample's deviation.

    It covers the XPs that completed with a finite value. `diverged` names those, in any state,
    whose value or loss ended in NaN or an infinity. `unfinished` counts the other unfinished ones.
    """

    mean: float | None
    std: float | None
    n: int
    size: int
    diverged: tuple[str, ...] = ()
    unfinished: int = 0
    stale: bool = False

    def json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "count": self.n}


class Group(NamedTuple):
    values: list[Any]  # Of `Grouping.arguments`.
    entries: list[Entry]

    @property
    def is_stale(self) -> bool:
        return any(entry.sheep.is_stale for entry in self.entries)

    def named(self, arguments: Sequence[Key]) -> dict[str, Any]:
        """Return its values by key. The program may have a `version` of its own."""
        names = (key.name if key.kind == "config" else key.label for key in arguments)
        return dict(zip(names, self.values, strict=True))


class Grouping(NamedTuple):
    arguments: list[Key]  # Those that tell the groups apart.
    shared: dict[str, Any]  # The rest of the XPs' delta.
    groups: list[Group]  # In the order of their first XPs.


def grouped(entries: Sequence[Entry], keys: Keys, over: Sequence[str]) -> Grouping:
    """Return the sets of XPs that differ only in the arguments `over`, as do their parents, and
    whose versions agree. The keys `after` and `version` are added only if they split a set.
    """
    arguments, shared, groups = grouped_by_config(entries, keys, over)
    splits = [VersionSplit(group.entries) for group in groups]
    if all(len(split.parts) == 1 for split in splits):
        return Grouping(arguments, shared, groups)
    groups = [
        Group([*group.values, label or None], some)
        for group, split in zip(groups, splits, strict=True)
        for label, some in zip(split.labels(), split.parts, strict=True)
    ]
    return Grouping([*arguments, keys.field("version")], shared, _in_order(groups, entries))


def grouped_by_config(
    entries: Sequence[Entry], keys: Keys, over: Sequence[str], lineage: Lineage | None = None
) -> Grouping:
    if not entries:
        return Grouping([], {}, [])
    lineage = lineage or Lineage(entries)
    averaged = [keys.config(word) if word in lineage.keys else keys.find(word) for word in over]
    if wrong := [key.label for key in averaged if key.kind != "config"]:
        raise UsageError(f"--mean_over takes arguments, such as seed, and {wrong[0]} is not one.")
    differing = differences(entries)
    names, shared = varying(entries, differing)
    names = [name for name in names if not _only_follows(name, averaged, differing)]
    arguments = [key for key in map(keys.config, names) if key not in averaged]
    parents = describing(lineage, averaged)
    columns = zip(*(values_of(entry, arguments) for entry in entries), strict=True)
    meant = [
        meant_values(key, entries, column, parents)
        for key, column in zip(arguments, columns, strict=True)
    ]
    groups: dict[str, Group] = {}
    for entry, *values in zip(entries, *meant, strict=True):
        groups.setdefault(repr(values), Group(values, [])).entries.append(entry)
    splits = [_by_parents(group, parents) for group in groups.values() if lineage.parents]
    if all(len(split) == 1 for split in splits):
        return Grouping(arguments, shared, list(groups.values()))
    parts = _in_order([group for split in splits for group in split], entries)
    return Grouping([*arguments, keys.field(AFTER)], shared, parts)


def describing(lineage: Lineage, averaged: Sequence[Key]) -> Descriptions:
    """Describe parents by the keys that tell them apart, except those that are averaged over."""
    over, differing = [key.name for key in averaged], lineage.differing
    kept = [
        name
        for name in lineage.keys
        if name not in over and not (differing and _only_follows(name, averaged, differing))
    ]
    return Descriptions(lineage, kept, over)


def meant_values(
    key: Key, entries: Sequence[Entry], values: Sequence[Any], parents: Descriptions
) -> Sequence[Any]:
    """Put each parent's config in place of a pointer to it, unless that would change no row."""
    if key.name == EXTENDS:
        return [_lineage(entry, entry.sig) if EXTENDS in entry.delta else None for entry in entries]
    if not parents.exist:
        return values
    meant = list(map(parents.in_place_of, values, entries))
    pairs = set(zip(map(repr, values), map(repr, meant), strict=True))
    return values if len(pairs) == len(dict(pairs)) == len({one for _, one in pairs}) else meant


def parents_of(entries: Sequence[Entry], parents: Descriptions) -> dict[Entry, str | None]:
    """Describe each run's parents. One that has none so far, and no rows, may yet read some."""
    found = {entry: parents.of_parents(entry) for entry in entries}
    return {entry: text for entry, text in found.items() if text or entry.summary.rows}


def _by_parents(group: Group, parents: Descriptions) -> list[Group]:
    known = parents_of(group.entries, parents)
    first = next(iter(known.values()), None)
    parts: dict[str | None, list[Entry]] = {}
    for entry in group.entries:
        parts.setdefault(known.get(entry, first), []).append(entry)
    return [Group([*group.values, text], some) for text, some in parts.items()]


def _in_order(groups: list[Group], entries: Sequence[Entry]) -> list[Group]:
    place = {entry: number for number, entry in enumerate(entries)}
    return sorted(groups, key=lambda group: place[group.entries[0]])


def _only_follows(name: str, averaged: Sequence[Key], found: Differences) -> bool:
    """Whether the key differs only because another one does, so that it tells no XPs apart."""
    groups = [key.name for key in averaged if found.is_group(key.name)]
    is_set_by_group = name in found.beyond and any(found.follows(name, one) for one in groups)
    return name in found.interpolated or is_set_by_group


def _lineage(entry: Entry, sig: str) -> str:
    """In place of the signature of the XP that it extends, which differs by seed: how that ran."""
    declared = entry.declared.of(entry.program)
    ours = entry.read_config(sig).amounts_to(declared)
    parent = ours.pop(EXTENDS)
    try:
        theirs = entry.read_config(parent).amounts_to(declared)
    except XPError:
        return str(parent)
    before = f"{_lineage(entry, parent)}, then " if theirs.pop(EXTENDS, None) else ""
    return before + (name_of((k, v) for k, v in theirs.items() if ours.get(k) != v) or "itself")


def mean_and_deviation(numbers: Sequence[float]) -> tuple[float, float | None]:
    count = len(numbers)
    # Equal values have no deviation, whatever their sum rounds to.
    mean = numbers[0] if len(set(numbers)) == 1 else sum(numbers) / count
    spread = math.hypot(*(value - mean for value in numbers))
    return mean, spread / math.sqrt(count - 1) if count > 1 else None


def mean_of(numbers: Sequence[float]) -> Mean:
    mean, std = mean_and_deviation(numbers) if numbers else (None, None)
    return Mean(mean, std, len(numbers), len(numbers))


def mean_of_key(key: Key, entries: Sequence[Entry]) -> Mean:
    numbers, diverged, unfinished = [], [], 0
    for entry in entries:
        value = key.of(entry)
        # A seed often crashes, or is stopped, because it has diverged. So its state is no excuse.
        if entry.has_diverged or (key.is_metric and has_diverged(entry.ending(key.name), value)):
            diverged.append(entry.sig)
        elif is_unfinished(entry.sheep):
            unfinished += 1
        elif is_number(value) and not is_not_finite(value):
            numbers.append(float(value))
    mean = mean_of(numbers)
    return mean._replace(
        size=len(entries), diverged=tuple(diverged), unfinished=unfinished,
        stale=any(entry.sheep.is_stale for entry in entries),
    )  # fmt: skip


def coverage(count: int, size: int, diverged: int) -> str:
    """Say how many of a row's XPs a mean covers, as in `1 of 3, 2 diverged`."""
    return (f"{count} of {size}" if count < size else f"n={count}") + (
        f", {diverged} diverged" if diverged else ""
    )


def left_out(entries: Sequence[Entry], diverged: Mapping[str, Collection[str]]) -> list[str]:
    """Return notes that name the XPs which are in no mean, or only in some.

    `diverged` has the signatures that each metric's means leave out for that reason.
    """
    everywhere = {
        "unfinished": [entry.sig for entry in entries if is_unfinished(entry.sheep)],
        "diverged": [entry.sig for entry in entries if entry.has_diverged],
    }
    notes = [f"The means leave out {name_some(s, why)}." for why, s in everywhere.items() if s]
    named = set(everywhere["diverged"])
    for metric, sigs in diverged.items():
        if others := [sig for sig in sigs if sig not in named]:
            notes.append(f"The means of {metric} leave out {name_some(others, 'diverged')}.")
    return notes


def name_some(sigs: Iterable[str], adjective: str) -> str:
    """As in `2 diverged XPs (2aeed959 84637aec)`."""
    sigs = list(dict.fromkeys(sigs))
    some = " ".join(sigs[:_NAMED_IN_A_NOTE]) + " ..." * (len(sigs) > _NAMED_IN_A_NOTE)
    return f"{plural(len(sigs), f'{adjective} XP')} ({some})"
