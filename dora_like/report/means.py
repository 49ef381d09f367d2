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
from dora_like.report.marks import has_diverged, is_not_finite, is_unfinished
from dora_like.report.rows import is_number
from dora_like.runtime.xp import EXTENDS

_NAMED_IN_A_NOTE = 5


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
    """Return the sets of XPs that differ only in the arguments `over`, and whose versions agree.

    Only if versions split a set is the key `version` among the arguments.
    """
    arguments, shared, groups = grouped_by_config(entries, keys, over)
    splits = [VersionSplit(group.entries) for group in groups]
    if all(len(split.parts) == 1 for split in splits):
        return Grouping(arguments, shared, groups)
    place = {id(entry): number for number, entry in enumerate(entries)}
    groups = [
        Group([*group.values, label or None], some)
        for group, split in zip(groups, splits, strict=True)
        for label, some in zip(split.labels(), split.parts, strict=True)
    ]
    groups.sort(key=lambda group: place[id(group.entries[0])])
    return Grouping([*arguments, keys.field("version")], shared, groups)


def grouped_by_config(entries: Sequence[Entry], keys: Keys, over: Sequence[str]) -> Grouping:
    if not entries:
        return Grouping([], {}, [])
    averaged = [keys.find(word) for word in over]
    if wrong := [key.label for key in averaged if key.kind != "config"]:
        raise UsageError(f"--mean_over takes arguments, such as seed, and {wrong[0]} is not one.")
    differing = differences(entries)
    names, shared = varying(entries, differing)
    names = [name for name in names if not _only_follows(name, averaged, differing)]
    arguments = [key for key in map(keys.config, names) if key not in averaged]
    groups: dict[str, Group] = {}
    for entry in entries:
        values = values_of(entry, arguments)
        if EXTENDS in entry.delta and keys.config(EXTENDS) in arguments:
            values[arguments.index(keys.config(EXTENDS))] = _lineage(entry, entry.sig)
        groups.setdefault(repr(values), Group(values, [])).entries.append(entry)
    return Grouping(arguments, shared, list(groups.values()))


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
