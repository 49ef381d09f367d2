"""Which runs may share a mean: those whose versions agree, as do those of their ancestors."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from dora_like.report.entries import Entry
from dora_like.report.lineage import family_of

if TYPE_CHECKING:
    from dora_like.versions.comparing.staleness import RunVersion

_Ancestors = frozenset["RunVersion | None"]  # Siblings share one.


class VersionSplit:
    """Some runs, in as few `parts` as their versions allow. Each part keeps the runs' order."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._versions = entries[0].catalog.versions
        self._own = {entry: own for entry in entries if (own := version_of(entry)).digests}
        self._behind = {entry: _ancestors_of(entry) for entry in self._own}
        kinds = self._kinds()
        # A run that has no work yet will use today's code.
        current = min(kinds, key=lambda entry: entry.sheep.is_stale, default=None)
        todays = kinds[current] if current else None
        parts: dict[object, list[Entry]] = {}
        for entry in entries:
            parts.setdefault(kinds.get(entry, todays), []).append(entry)
        self.parts = list(parts.values())

    def labels(self) -> list[str]:
        """Name each part by the version of one of its own runs: a current one, if it has any."""
        found = self.label_of_each()

        def precedence(entry: Entry) -> tuple[bool, bool, str]:
            return entry.sheep.is_stale, self._own[entry].is_mixed, found[entry]

        worked = ([entry for entry in part if entry in found] for part in self.parts)
        return [found[min(some, key=precedence)] if some else "" for some in worked]

    def label_of_each(self) -> dict[Entry, str]:
        """Name the version of each run that has work. If a run of another part has that name too,
        add its ancestors' versions, or failing that the part's number."""
        numbers = {entry: n for n, part in enumerate(self.parts) for entry in part}
        labels = {entry: own.name for entry, own in self._own.items()}

        def ambiguous() -> list[Entry]:
            parts: dict[str, set[int]] = {}
            for entry, label in labels.items():
                parts.setdefault(label, set()).add(numbers[entry])
            return [entry for entry, label in labels.items() if len(parts[label]) > 1]

        @cache
        def after(ancestors: _Ancestors) -> str:
            names = {*self._versions.labels(list(filter(None, ancestors)))}
            names.update(["unknown"] * (None in ancestors))
            return f" after {', '.join(sorted(names))}" if names else ""

        labels |= {entry: labels[entry] + after(self._behind[entry]) for entry in ambiguous()}
        return labels | {entry: f"{labels[entry]} ({numbers[entry] + 1})" for entry in ambiguous()}

    def _kinds(self) -> dict[Entry, tuple[int, frozenset[int | None]]]:
        """Return the group of each run's version, and those of its ancestors' versions."""
        families, groups = set(self._behind.values()), self._versions.groups
        ancestors = list({version for family in families for version in family if version})
        theirs = dict(zip(ancestors, groups(ancestors), strict=True))
        behind = {one: frozenset(theirs[v] if v else None for v in one) for one in families}
        own = zip(self._own, groups(list(self._own.values())), strict=True)
        return {entry: (kind, behind[self._behind[entry]]) for entry, kind in own}


def version_of(entry: Entry) -> "RunVersion":
    """A pulled copy's marks say nothing of conflicts, so its own records are read."""
    return entry.sheep.freshness.own or entry.catalog.ancestry.version_of(entry.sheep.xp.sig)


def _ancestors_of(entry: Entry) -> _Ancestors:
    family = family_of(entry)
    return entry.catalog.ancestry.versions_behind(family) if family else frozenset()
