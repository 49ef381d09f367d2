"""Which runs may share a mean: those whose versions agree, as do those of their ancestors."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from dora_like.report.entries import Entry
from dora_like.runtime.xp import EXTENDS

if TYPE_CHECKING:
    from dora_like.versions.staleness import RunVersion

T = TypeVar("T")
_Ancestors = frozenset["RunVersion | None"]  # Siblings share one.


class VersionSplit:
    """Some runs, in as few `parts` as their versions allow. Each part keeps the runs' order."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._versions = entries[0].catalog.versions
        self._own = {entry: own for entry in entries if (own := _version_of(entry)).digests}
        self._behind = {entry: _ancestors_of(entry) for entry in self._own}
        kinds = self._describe(self._versions.groups)
        # A run that has no work yet will use today's code.
        current = min(kinds, key=lambda entry: entry.sheep.is_stale, default=None)
        todays = kinds[current] if current else None
        parts: dict[object, list[Entry]] = {}
        for entry in entries:
            parts.setdefault(kinds.get(entry, todays), []).append(entry)
        self.parts = list(parts.values())

    def labels(self) -> list[str]:
        """Name each part's version, and its ancestors' if only those tell it from another part."""
        found = self._describe(self._versions.labels)
        pairs = [next(filter(None, map(found.get, part)), ("", frozenset())) for part in self.parts]
        counts = Counter(name for name, _ in pairs)
        return [
            f"{name} after {', '.join(sorted(one or 'unknown' for one in theirs))}"
            if theirs and counts[name] > 1
            else name
            for name, theirs in pairs
        ]

    def _describe(
        self, tell_apart: Callable[[list["RunVersion"]], list[T]]
    ) -> dict[Entry, tuple[T, frozenset[T | None]]]:
        """Return what `tell_apart` makes of each run's version, and of its ancestors' versions."""
        families = set(self._behind.values())
        ancestors = list({version for family in families for version in family if version})
        theirs = dict(zip(ancestors, tell_apart(ancestors), strict=True))
        behind = {one: frozenset(theirs[v] if v else None for v in one) for one in families}
        own = zip(self._own, tell_apart(list(self._own.values())), strict=True)
        return {entry: (kind, behind[self._behind[entry]]) for entry, kind in own}


def _version_of(entry: Entry) -> "RunVersion":
    """A pulled copy's marks say nothing of conflicts, so its own records are read."""
    return entry.sheep.freshness.own or entry.catalog.ancestry.version_of(entry.sheep.xp.sig)


def _ancestors_of(entry: Entry) -> _Ancestors:
    sheep = entry.sheep
    if entry.registry.remote or (sheep.job and sheep.job.parents) or EXTENDS in entry.delta:
        return entry.catalog.ancestry.versions_behind(sheep.xp.sig)
    return frozenset()
