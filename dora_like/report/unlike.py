"""What differs between the rows of a list, although neither their names nor a stale mark say so."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import TYPE_CHECKING

from dora_like.console import printable
from dora_like.identity.messages import some
from dora_like.registry import codes, garbage
from dora_like.report.conflicts import version_of
from dora_like.report.entries import Entry
from dora_like.runtime.xp import CODE

if TYPE_CHECKING:
    from dora_like.versions.comparing.usage import Ingredient

_MOST_COMPARED = 30  # Values of one item.


def among_variants(entries: Sequence[Entry]) -> list[str]:
    """Return a note if a variant differs from another of these XPs in more than its code."""
    if not any(CODE in entry.delta for entry in entries):
        return []
    snapshot_of, involved = cache(_snapshot_of), set[Entry]()
    versions, variables = list[str](), list[str]()
    for item, users in _contested(entries):
        pairs = (pair for pair in combinations(users, 2) if any(CODE in e.delta for e in pair))
        for one, other in pairs:
            if all(_is_its_code(item, snapshot_of(e)) for e in (one, other) if CODE in e.delta):
                continue
            if version_of(one).disagreements(version_of(other), item):
                (variables if item.is_variable else versions).append(_named(item, users))
                involved.update((one, other))
                break
    cached: dict[str, str] = {}
    for entry in sorted(entries, key=lambda one: CODE in one.delta):
        if CODE in entry.delta:
            versions += [edit.name for edit in version_of(entry).other_caches(cached)]
        cached |= version_of(entry).cached
    versions = list(dict.fromkeys(versions))
    parts = [f"versions of {some(versions)}"] * bool(versions)
    parts += [f"values of {some(variables)}"] * bool(variables)
    subject = "variants" if all(CODE in entry.delta for entry in involved) else "XPs"
    return [printable(f"These {subject} used different {' and '.join(parts)}.")] if parts else []


def variables_within(groups: Iterable[Sequence[Entry]]) -> list[str]:
    """Return a note if variables keep seeds apart, since no stale mark says why."""
    named = [
        _named(item, users)
        for group in groups
        for item, users in _contested(group)
        if item.is_variable
        and any(version_of(a).disagreements(version_of(b), item) for a, b in combinations(users, 2))
    ]
    text = f"Runs that read different values of {some(list(dict.fromkeys(named)))} share no mean."
    return [printable(text)] if named else []


def _contested(entries: Sequence[Entry]) -> Iterator[tuple["Ingredient", list[Entry]]]:
    """Yield each item that has several values, with one XP for each way in which it was used."""
    from dora_like.versions.comparing.usage import contested

    runs = {entry: version_of(entry) for entry in entries}
    kinds = {(CODE in entry.delta, tuple(run.usages)): entry for entry, run in runs.items()}
    for item in sorted(contested(one for _, usages in kinds for one in usages).values()):
        users = {
            (CODE in entry.delta, values, bool(runs[entry].acceptance)): entry
            for entry in kinds.values()
            if (values := runs[entry].values(item))
        }
        yield item, list(users.values())[:_MOST_COMPARED]


def _named(item: "Ingredient", users: Sequence[Entry]) -> str:
    values = sorted({value for entry in users for value in version_of(entry).values(item)})
    return f"{item.name} ({some(values)})" if item.is_package or item.is_variable else item.name


def _snapshot_of(entry: Entry) -> tuple[str, str]:
    """Return its folder, and the project's place in it. A pulled copy has none."""
    registry, sig = entry.registry, entry.sheep.xp.sig
    folder = garbage.snapshot_of(registry, sig) or garbage.first_snapshot_of(registry, sig)
    return (os.path.realpath(folder), codes.read_place(folder)) if folder else ("", "")


def _is_its_code(item: "Ingredient", snapshot: tuple[str, str]) -> bool:
    from dora_like.versions.startup.code_files import holds_only_code, is_code

    if item.is_package or item.is_variable or os.path.isabs(item.name):
        return False
    top, place = snapshot
    name = os.path.normpath(os.path.join(place, item.name))
    return holds_only_code(top, name) if top else is_code(name, b"{}")
