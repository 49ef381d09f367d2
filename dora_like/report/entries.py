"""XPs with their state and metrics, read with no user code. Damage leaves gaps, and a `problem`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import ended_cache, files, grids, jobs, records
from dora_like.registry.dora_argv import guess_delta
from dora_like.registry.history import History
from dora_like.registry.hydra_snapshot import read_group_choices, read_hydra_config
from dora_like.registry.rows import Summary
from dora_like.registry.states import ENDED, SUCCEEDED, State
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep

_WORTH_A_CACHE = 200  # XPs.
_CACHED = (
    "reason", "hint", "current_job_id", "log_pattern", "rank", "attempts", "last_attempt",
    "gpu_hours", "failed_gpu_hours",
)  # fmt: skip


@dataclass(eq=False, slots=True)
class Entry:
    """One that comes from the cache has no `sheep.job`."""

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

    def choices(self) -> dict[str, Any]:
        """Of Hydra's config groups, which no config holds."""
        return read_group_choices(self.registry, self.sig)

    def arguments(self, keys: Sequence[str]) -> list[Any]:
        """Their values, defaults included. None where there is none."""
        delta = self.delta
        with suppress(KeyError):
            return [delta[key] for key in keys]
        config = self.config()
        if not all(key in delta or key in config for key in keys):
            config = {**self.choices(), **config}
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
    if len(sigs) < _WORTH_A_CACHE:
        return _read(registry, sigs)
    # Before anything is read, so that a change from now on shows in the next stamp.
    stamps, rows = ended_cache.stamps(registry, sigs), ended_cache.read(registry)
    known = {sig: _restored(registry, sig, rows.get(sig), stamps[sig]) for sig in sigs}
    fresh = _read(registry, [sig for sig in sigs if not known[sig]])
    new = {e.sig: _row(e, stamps[e.sig]) for e in fresh if stamps[e.sig] and _is_settled(e)}
    if len(new) >= _WORTH_A_CACHE:
        ended_cache.write(registry, {**rows, **new})
    known.update({entry.sig: entry for entry in fresh})
    return list(filter(None, known.values()))


def _is_settled(entry: Entry) -> bool:
    """Whether nothing but a change to the XP's own files can change its row."""
    sheep, job = entry.sheep, entry.sheep.job
    if sheep.status not in ENDED or entry.problem or sheep.in_foreground or not sheep.attempts:
        return False
    if job is None:
        return True
    if not job.token or job.parents or sheep.orphans:
        return False
    if sheep.status in SUCCEEDED:
        return True
    final = jobs.read_final(entry.registry, entry.sig)  # Without one, Slurm may have more to say.
    return bool(final and final.token.startswith(job.token) and final.state == sheep.status)


def _row(entry: Entry, stamp: int | None) -> list[Any]:
    sheep, xp = entry.sheep, entry.sheep.xp
    fields = [getattr(sheep, name) for name in _CACHED]
    return [stamp, xp.argv, xp.delta, sheep.status, fields, vars(entry.summary)]


def _restored(registry: Registry, sig: str, row: Any, stamp: int | None) -> Entry | None:
    try:
        made_at, argv, delta, state, fields, totals = row
        if made_at != stamp:
            return None
        sheep, summary = Sheep(XP(registry.dora, sig, argv, delta)), Summary(**totals)
        vars(sheep).update(zip(_CACHED, fields, strict=True), status=State(state))
        return Entry(registry, sheep, summary, summary.last, dict(delta), "")
    except (TypeError, ValueError, AttributeError):
        return None


def _read(registry: Registry, sigs: Sequence[str]) -> list[Entry]:
    read = files.overlapped(lambda sig: read_xp(registry, sig), sigs)
    flock = Observer(registry).observe(xp for xp, _ in read)

    def entry(row: int) -> Entry:
        history, (xp, problem) = _history(registry, sigs[row]), read[row]
        summary = history.summary()
        problem = problem or history.problem or flock[row].damage
        return Entry(registry, flock[row], summary, summary.last, dict(xp.delta), problem)

    return files.overlapped(entry, range(len(sigs)))


def problems(entries: Iterable[Entry]) -> list[str]:
    return [entry.problem for entry in entries if entry.problem]


def _history(registry: Registry, sig: str) -> History:
    return History(f"{registry.folder(sig)}/{registry.dora.history}")
