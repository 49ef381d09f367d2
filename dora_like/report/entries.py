"""XPs with their state and metrics, read with no user code. Damage leaves gaps, and a `problem`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import files, grids, records
from dora_like.registry.dora_argv import guess_delta
from dora_like.registry.history import History
from dora_like.registry.hydra_snapshot import read_hydra_config
from dora_like.registry.rows import Summary
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep


@dataclass(eq=False, slots=True)
class Entry:
    registry: Registry
    sheep: Sheep
    summary: Summary
    last: dict[str, Any]
    delta: dict[str, Any]
    problem: str

    @property
    def sig(self) -> str:
        return self.sheep.xp.sig

    def config(self) -> dict[str, Any]:
        """Read on each call, since 10,000 configs would fill the memory."""
        try:
            return records.read_config(self.registry, self.sig)
        except files.DamagedFile as error:
            self.problem = self.problem or str(error)
        except XPError:
            return read_hydra_config(self.registry, self.sig)  # All that Dora recorded.
        return {}

    def arguments(self, keys: Sequence[str]) -> list[Any]:
        """Their values, defaults included. None where there is none."""
        delta = self.delta
        config = {} if all(key in delta for key in keys) else self.config()
        return [delta[key] if key in delta else config.get(key) for key in keys]

    def history(self) -> list[dict[str, Any]]:
        return _history(self.registry, self.sig).rows()


def is_grid(registry: Registry, target: str) -> bool:
    """A word that could be either is a grid's name, if there is such a grid."""
    return not re.fullmatch("[0-9a-f]*", target) or target in grids.names(registry)


def select(registry: Registry, targets: Iterable[str]) -> list[str]:
    """The signatures that these grids and signatures name."""
    found = [
        grids.members(registry, t) if is_grid(registry, t) else [registry.find(t)] for t in targets
    ]
    return list(dict.fromkeys(sig for sigs in found for sig in sigs))


def read_xp(registry: Registry, sig: str) -> tuple[XP, str]:
    """The XP, as well as it can be read, and what is wrong with it."""
    problem, argv = "", None
    try:
        return records.read_xp(registry, sig), ""
    except records.NoRecord:
        pass
    except XPError as error:
        problem = str(error)
    with suppress(files.DamagedFile):
        argv = records.read_dora_argv(registry, sig)
    if argv is None:
        problem = problem or f"{registry.folder(sig)} has no record of its arguments."
    return XP(registry.dora, sig, argv or [], guess_delta(argv or [], registry.dora)), problem


def load(registry: Registry, targets: Sequence[str] = ()) -> list[Entry]:
    """With no target, every XP."""
    sigs = select(registry, targets) if targets else registry.sigs()
    read = files.overlapped(lambda sig: read_xp(registry, sig), sigs)
    flock = Observer(registry).observe(xp for xp, _ in read)

    def entry(row: int) -> Entry:
        history, (xp, problem) = _history(registry, sigs[row]), read[row]
        summary = history.summary()
        problem = problem or history.problem
        return Entry(registry, flock[row], summary, summary.last, dict(xp.delta), problem)

    return files.overlapped(entry, range(len(sigs)))


def problems(entries: Iterable[Entry]) -> list[str]:
    return [entry.problem for entry in entries if entry.problem]


def _history(registry: Registry, sig: str) -> History:
    return History(f"{registry.folder(sig)}/{registry.dora.history}")
