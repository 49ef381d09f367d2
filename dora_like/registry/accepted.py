"""What `xp accept` has declared harmless.

One record holds it for all runs, so a list of any length costs one read, and an XP's folder gets
no file. A run is known by its signature and the time at which it began. So an acceptance stays
with the run that `--rerun` sets aside. The record is changed only under the lock.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import msgspec

from dora_like.registry import files
from dora_like.registry.lock import check_still_held
from dora_like.registry.store import Registry

NAME = "accepted.json"


@dataclass
class Acceptance:
    """The versions that are as good as each other for one run."""

    used: list[str]  # Digests of what its attempts used, and of the project at each acceptance.
    time: files.Time


@dataclass
class _Accepted:
    runs: dict[str, dict[str, Acceptance]] = field(default_factory=dict)


def read(registry: Registry) -> dict[str, dict[str, Acceptance]]:
    """Return them by signature, and then by the run's beginning."""
    try:
        return (files.read_as(_Accepted, f"{registry.dir}/{NAME}") or _Accepted()).runs
    except files.DamagedFile as error:
        raise type(error)(f"{error} It holds what `xp accept` has accepted.") from None


def add(registry: Registry, new: Mapping[tuple[str, str], list[str]]) -> None:
    """Add digests to those of each run. The last is today's, and it stays the last."""
    with registry.lock():
        runs = read(registry)
        for (sig, began), (*digests, today) in new.items():
            earlier = runs.setdefault(sig, {}).get(began)
            known = dict.fromkeys([*(earlier.used if earlier else ()), *digests])
            known.pop(today, None)
            runs[sig][began] = Acceptance([*known, today], time.time())
        _write(registry, runs)


def forget(registry: Registry, gone: Collection[str]) -> None:
    with registry.lock():
        if (runs := read(registry)).keys() & gone:
            _write(registry, {sig: some for sig, some in runs.items() if sig not in gone})


def _write(registry: Registry, runs: dict[str, dict[str, Acceptance]]) -> None:
    check_still_held(registry.dir)
    files.write_record(f"{registry.dir}/{NAME}", msgspec.to_builtins(_Accepted(runs)))
