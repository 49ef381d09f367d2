"""Reading the registry again and again, at a pace that suits a shared machine and controller.

A round is one look, as by `xp ls`, and so one round of queries. Where looking at every XP would
cost too much, most rounds cover only those that are on the screen or new.
"""

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from dora_like.backends.protocol import Backend, Unreachable
from dora_like.dashboard.progress import GridStanding, standing_of
from dora_like.errors import XPError
from dora_like.history.reader import History
from dora_like.registry import grids, records
from dora_like.registry.states import LIVE, SUCCEEDED, State
from dora_like.registry.store import Registry
from dora_like.report import entries
from dora_like.report.entries import Catalog, Entry
from dora_like.shepherd.observe import Observer
from dora_like.versions.comparing.staleness import Versions

PAUSE = 10.0  # Seconds from the end of one round to the start of the next, at least.
NOT_ASKED = "Slurm has not been asked yet"
_FEW = 200  # XPs, which every round covers.
_WHOLE_SHARE, _PART_SHARE = 0.012, 0.003  # Of a core: for rounds that cover every XP, and others.
_LONGEST_PAUSE = 300.0


@dataclass(frozen=True)
class Reading:
    """What the rounds so far have found. Threads share it, so each round makes a new one."""

    entries: Mapping[str, Entry] = field(default_factory=dict)
    grids: Mapping[str, GridStanding] = field(default_factory=dict)  # The name "" has every XP.
    problems: tuple[str, ...] = ()
    whole_at: float = 0.0  # When every XP was last read. 0 for a preview.
    registered: int = 0


class _FilesOnly(Observer):
    def backend(self, name: str = "") -> Backend:
        raise Unreachable(NOT_ASKED)


def preview(registry: Registry, count: int) -> Reading:
    """The first XPs, as far as their own files tell."""
    sigs = registry.sigs()
    declared, read_config = (
        records.read_declarations(registry),
        partial(records.read_config, registry),
    )
    xps = [entries.read_any_xp(registry, sig)[0] for sig in sigs[:count]]
    shared, found = (declared, read_config, Catalog(registry)), {}
    for sheep in _FilesOnly(registry).observe(xps, with_freshness=True):
        summary, delta = History(sheep.xp.history).summary(), dict(sheep.xp.delta)
        found[sheep.xp.sig] = Entry(registry, sheep, summary, summary.last, delta, "", *shared)
    return Reading(found, registered=len(sigs))


def relabel(registry: Registry, reading: Reading) -> None:
    """Tags and notes are in one file, so every XP can have its newest, with no query."""
    catalog = Catalog(registry)
    for entry in reading.entries.values():
        entry.catalog = catalog


class Rounds:
    """For one thread at a time."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._last = registry, Reading()
        self._earliest = self._part_due_at = self._whole_due_at = 0.0
        self.wants_whole = False  # Any thread may set it.

    @property
    def is_due(self) -> bool:
        due_at = 0.0 if self.wants_whole else min(self._part_due_at, self._whole_due_at)
        return time.monotonic() >= max(self._earliest, due_at)

    def read(self, watched: Collection[str], changed: Collection[str] = ()) -> Reading:
        """`watched` are on the screen. The user has just cancelled or retried the `changed`."""
        before = _cpu_seconds()
        try:
            sigs = self._registry.sigs()
            self.wants_whole |= len(sigs) > _FEW and self._sees_an_edit(watched)
            if self.wants_whole or len(sigs) <= _FEW or time.monotonic() >= self._whole_due_at:
                self.wants_whole, self._whole_due_at = False, 0.0  # Due again, should it fail.
                self._last = self._read_whole()
                self._whole_due_at = _paid_off_at(before, _WHOLE_SHARE)
            else:
                self._last = self._read_some(sigs, watched, changed)
                self._part_due_at = _paid_off_at(before, _PART_SHARE)
            return self._last
        finally:
            self._earliest = time.monotonic() + PAUSE

    def _sees_an_edit(self, watched: Collection[str]) -> bool:
        """Judge the XPs on the screen again, which reads only the files that they used."""
        versions, known = Versions(self._registry), self._last.entries
        marks = ((sig, known[sig].sheep.freshness) for sig in watched if sig in known)
        return any(
            one.own and versions.of(sig, one.key).changed != one.own.changed for sig, one in marks
        )

    def _read_whole(self) -> Reading:
        began = time.time()
        reading = self._with_grids({entry.sig: entry for entry in entries.load(self._registry)})
        return replace(reading, whole_at=began)

    def _read_some(
        self, sigs: list[str], watched: Collection[str], changed: Collection[str]
    ) -> Reading:
        known = self._last.entries
        unfinished = {s for s in watched if s in known and known[s].sheep.status not in SUCCEEDED}
        wanted = unfinished.union(changed)
        due = [sig for sig in sigs if sig in wanted or sig not in known]
        if not due and len(sigs) == len(known):
            return self._last
        fresh = {entry.sig: entry for entry in entries.load(self._registry, due)} if due else {}
        return self._with_grids({sig: fresh.get(sig) or known[sig] for sig in sigs})

    def _with_grids(self, found: dict[str, Entry]) -> Reading:
        flock = (entry.sheep for entry in found.values())
        outages = {one.reason for one in flock if one.status is State.UNKNOWN and not one.stuck}
        standings, problems = {}, sorted(outages)
        for name in grids.names(self._registry):
            try:
                listed = [found[sig] for sig in grids.members(self._registry, name) if sig in found]
                standings[name] = standing_of(self._registry, name, listed)
            except XPError as error:
                problems.append(str(error))
        in_grids = (entry for standing in standings.values() for entry in standing.entries)
        in_order = list(dict.fromkeys([*in_grids, *found.values()]))
        live_first = sorted(standings.items(), key=lambda pair: not pair[1].count(LIVE))
        everything = GridStanding.of(in_order)
        everything.planned = sum(standing.planned for standing in standings.values())
        everything.searching = [name for name, standing in standings.items() if standing.planned]
        standings = {"": everything, **dict(live_first)}
        return Reading(found, standings, tuple(problems), self._last.whole_at, len(found))


def _paid_off_at(cpu_before: float, share: float) -> float:
    return time.monotonic() + min((_cpu_seconds() - cpu_before) / share, _LONGEST_PAUSE)


def _cpu_seconds() -> float:
    """With those of Slurm's commands."""
    return sum(os.times()[:4])
