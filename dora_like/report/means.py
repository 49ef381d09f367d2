"""Means over seeds: which XPs belong together, and what their values come to."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dora_like.console import plural
from dora_like.errors import UsageError, XPError
from dora_like.identity.names import name_of
from dora_like.registry.states import State
from dora_like.report.differences import Differences
from dora_like.report.entries import Entry, differences
from dora_like.report.keys import Key, Keys, values_of, varying
from dora_like.report.rows import is_number
from dora_like.runtime.xp import EXTENDS

_NAMED_IN_A_NOTE = 5


class Mean(NamedTuple):
    """`std` is the sample's deviation, and `n` how many XPs had a finite value. `diverged` has the
    XPs that are left out for NaN or an infinity: whatever shows the mean must say so.
    `unfinished` counts the XPs in it that have not completed."""

    mean: float | None
    std: float | None
    n: int
    diverged: tuple[str, ...] = ()
    unfinished: int = 0

    def json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "count": self.n}


class Group(NamedTuple):
    values: list[Any]  # Of `Grouping.arguments`.
    entries: list[Entry]


class Grouping(NamedTuple):
    arguments: list[Key]  # Those that tell the groups apart.
    shared: dict[str, Any]  # The rest of the XPs' delta.
    groups: list[Group]  # In the order of their first XPs.


def grouped(entries: Sequence[Entry], keys: Keys, over: Sequence[str]) -> Grouping:
    """The sets of XPs that differ only in the arguments `over`."""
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


def mean_of(values: Iterable[Any]) -> Mean:
    numbers = [float(value) for value in values if _counts(value)]
    return Mean(*mean_and_deviation(numbers), len(numbers)) if numbers else Mean(None, None, 0)


def mean_of_key(key: Key, entries: Sequence[Entry]) -> Mean:
    values = [key.of(entry) for entry in entries]
    pairs = list(zip(entries, values, strict=True)) if key.is_metric else []
    diverged = tuple(
        entry.sig
        for entry, value in pairs
        # A metric that was always NaN has no lowest or highest value.
        if _has_diverged(entry.last.get(key.name) if value is None else value)
    )
    states = [entry.sheep.status for entry, value in pairs if _counts(value)]
    unfinished = len(states) - states.count(State.COMPLETED)
    return mean_of(values)._replace(diverged=diverged, unfinished=unfinished)


def _counts(value: Any) -> bool:
    return is_number(value) and not _has_diverged(value)


def _has_diverged(value: Any) -> bool:
    return type(value) in (float, int) and not abs(value) <= sys.float_info.max


def name_some(sigs: Iterable[str], adjective: str) -> str:
    """As in `2 diverged XPs (2aeed959 84637aec)`."""
    sigs = list(dict.fromkeys(sigs))
    some = " ".join(sigs[:_NAMED_IN_A_NOTE]) + " ..." * (len(sigs) > _NAMED_IN_A_NOTE)
    return f"{plural(len(sigs), f'{adjective} XP')} ({some})"
