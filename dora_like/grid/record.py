"""What the registry keeps of a grid: its XPs, its early-stopping rules, searches and `on_done_`."""

import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from dora_like.early_stop import rungs
from dora_like.graphs import all_parents, once_each
from dora_like.grid.searches import Searches
from dora_like.on_done import command as on_done
from dora_like.registry import grids
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.shepherd.plan import Wanted
from dora_like.shepherd.sheep import Sheep


@dataclass
class GridRecord:
    """`before` is what the last run of the grid left."""

    registry: Registry
    name: str
    before: grids.Grid
    brackets: list[rungs.Bracket]
    searches: Searches
    when_done: on_done.EndCommand | None
    found: dict[str, str]  # As in `grids.Grid`.
    asked: dict[str, int]

    def grid(
        self,
        listed: Sequence[Wanted],
        observed: Mapping[str, Sheep],
        cancelled: Container[str] = (),
    ) -> grids.Grid:
        sigs = [one.xp.sig for one in listed]
        kept = set(sigs)
        gone = [sig for sig in (*self.before.sigs, *self.before.dropped) if sig not in kept]
        unsettled = [
            sig
            for sig in dict.fromkeys(gone)
            if sig not in cancelled
            if (sheep := observed.get(sig)) is None
            or not (sheep.is_done() or sheep.status is State.NEW)
        ]
        parents = sorted({*all_parents(one.parents for one in listed)} - kept)
        asked = {sig: old for sig, old in self.before.asked.items() if sig in kept} | self.asked
        return grids.Grid(sigs, self.found, unsettled, parents, asked)

    def is_written(self, grid: grids.Grid) -> bool:
        return (
            grid == self.before
            and sorted(grid.sigs) == grids.linked(self.registry, self.name)
            and self.brackets == rungs.read_brackets(self.registry, self.name)
            and self.when_done == on_done.read(self.registry, self.name)
            and self.searches.is_recorded()
        )

    def write(self, grid: grids.Grid) -> None:
        self.searches.record()
        on_done.write(self.registry, self.name, self.when_done)
        rungs.write_brackets(self.registry, self.name, self.brackets)
        grids.write_grid(self.registry, self.name, grid)

    def outdated(self) -> set[str]:
        """The XPs for which a later command has asked otherwise."""
        now = grids.read_grid(self.registry, self.name).asked
        return {sig for sig, asked in self.asked.items() if now and now.get(sig) != asked}


def checksums(wanted: Sequence[Wanted]) -> dict[str, int]:
    """Of each XP's job and parents."""
    configs = {id(one.slurm): one.slurm for one in wanted}
    sums = {key: zlib.crc32(ascii(slurm.asked()).encode()) for key, slurm in configs.items()}
    both = once_each(lambda parents, start: zlib.crc32(" ".join(parents).encode(), start))
    shared = {start: start for start in sums.values()}
    asked = {one.xp.sig: both(one.parents, shared[sums[id(one.slurm)]]) for one in wanted}
    packed = ((one.xp.sig, str(one.pack).encode()) for one in wanted if one.pack)
    return asked | {sig: zlib.crc32(pack, asked[sig]) for sig, pack in packed}
