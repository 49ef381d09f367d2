"""Which runs may share a mean: those whose versions agree, as do those of their ancestors."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dora_like.report.entries import Entry
from dora_like.runtime.xp import EXTENDS

if TYPE_CHECKING:
    from dora_like.versions.staleness import RunVersion

_DELETED = "deleted work"


class _Behind(NamedTuple):
    """The versions that a run's numbers come from."""

    own: "RunVersion | None"
    ancestors: "frozenset[RunVersion | None]"


class VersionSplit:
    """Some runs, in as few `parts` as their versions allow. Each part keeps the runs' order."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._versions = entries[0].catalog.versions
        self._behind = {id(entry): _behind(entry) for entry in entries}
        distinct = list(dict.fromkeys(self._behind.values()))
        self._own = list(dict.fromkeys(one.own for one in distinct if one.own))
        self._ancestors = [v for v in {v: 0 for one in distinct for v in one.ancestors} if v]
        own = dict(zip(self._own, self._versions.groups(self._own), strict=True))
        theirs = dict(zip(self._ancestors, self._versions.groups(self._ancestors), strict=True))
        kinds: dict[_Behind, Hashable] = {
            one: (own[one.own], frozenset(v and theirs[v] for v in one.ancestors))
            for one in distinct
            if one.own
        }
        # A run that has no work yet will use today's code.
        begun = [entry for entry in entries if self._behind[id(entry)].own]
        current = min(begun, key=lambda entry: entry.sheep.is_stale, default=None)
        todays = kinds[self._behind[id(current)]] if current else None
        parts: dict[Hashable, list[Entry]] = {}
        for entry in entries:
            parts.setdefault(kinds.get(self._behind[id(entry)], todays), []).append(entry)
        self.parts = list(parts.values())

    def labels(self) -> list[str]:
        """Name each part's version, and its ancestors' if only those tell it from another part."""
        own = dict(zip(self._own, self._versions.labels(self._own), strict=True))
        theirs = dict(zip(self._ancestors, self._versions.labels(self._ancestors), strict=True))
        each = [[self._behind[id(entry)] for entry in part] for part in self.parts]
        firsts = [next((one for one in part if one.own), part[0]) for part in each]
        names = [own[one.own] if one.own else "" for one in firsts]

        def after(one: _Behind) -> str:
            found = sorted({theirs[v] if v else _DELETED for v in one.ancestors})
            return f" after {', '.join(found)}" if found else ""

        return [
            name + after(one) * (names.count(name) > 1)
            for name, one in zip(names, firsts, strict=True)
        ]


def _behind(entry: Entry) -> _Behind:
    """A pulled copy's marks say nothing of conflicts, so its own records are read."""
    sheep, is_a_copy = entry.sheep, entry.registry.remote
    own = entry.catalog.ancestry.version_of(sheep.xp.sig) if is_a_copy else sheep.freshness.own
    if not (own and own.has_work):
        return _Behind(None, frozenset())
    may_have_parents = is_a_copy or (sheep.job and sheep.job.parents) or EXTENDS in entry.delta
    if not may_have_parents:
        return _Behind(own, frozenset())
    return _Behind(own, entry.catalog.ancestry.versions_behind(sheep.xp.sig))
