"""An XP's earlier runs, which `--rerun` has set aside. SIG@1 is the first.

Each is the XP's whole old folder. One ledger holds what they all cost, so that a list of any length
needs one read. An entry outlasts its folder: the hours stay spent, and a number is never used
twice. A folder may lack an entry, as after a kill.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec

from dora_like.errors import XPError
from dora_like.registry import disk, files
from dora_like.registry.attempts import Attempt, Start
from dora_like.registry.store import EARLIER_RUN, Registry

LEDGER = "earlier_runs.json"
_GAP = 4  # How many folders in a row the user may have deleted by hand.
_FOLDER = re.compile(r"\.([0-9a-f]{8,40})\.earlier(\d+)")


class Spent(NamedTuple):
    gpu_hours: float = 0.0
    failed_gpu_hours: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Spent"]) -> "Spent":
        return cls(*map(sum, zip(*parts, strict=True)))


@dataclass
class _Ledger:
    runs: dict[str, Spent] = field(default_factory=dict)  # By SIG@N.


class NoSuchRun(XPError):
    """The XP exists, and has no earlier run with that number."""


def sig_of(name: str) -> str:
    """Return the signature in SIG or SIG@N."""
    return name.partition("@")[0]


def number_of(name: str) -> int | None:
    """Return the N of SIG@N, or None if this is no earlier run's name."""
    return int(run[2]) if (run := EARLIER_RUN.fullmatch(name)) else None


def name_of_folder(path: str) -> str:
    """Return the SIG@N that an earlier run's folder stands for, or nothing."""
    found = _FOLDER.fullmatch(os.path.basename(path))
    return f"{found[1]}@{found[2]}" if found else ""


class EarlierRuns:
    """The earlier runs of a registry. The ledger is read once."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._path = registry, f"{registry.dir}/{LEDGER}"

    @cached_property
    def ledger(self) -> dict[str, Spent]:
        return (files.read_if_sound(_Ledger, self._path) or _Ledger()).runs

    @cached_property
    def _highest(self) -> dict[str, int]:
        return dict(sorted((sig_of(name), number_of(name) or 0) for name in self.ledger))

    def of(self, sig: str) -> list[str]:
        """Return the names of the XP's runs whose folders are there, oldest first."""
        start = self._registry.folder(f"{sig}@0").removesuffix("0")
        disk.refresh(os.path.dirname(start))
        names, number, highest = [], 0, self._highest.get(sig, 0)
        while (number := number + 1) <= highest + _GAP:  # A listing would be long.
            if os.path.lexists(f"{start}{number}"):
                names.append(f"{sig}@{number}")
                highest = max(highest, number)
        return names

    def folders_of(self, sig: str) -> list[str]:
        return list(map(self._registry.folder, self.of(sig)))

    def next_name(self, sig: str) -> str:
        numbers = [self._highest.get(sig, 0), *(number_of(name) or 0 for name in self.of(sig))]
        return f"{sig}@{max(numbers) + 1}"

    def find(self, word: str) -> str:
        """Return the whole name of the run PREFIX@N."""
        sig = self._registry.find(sig_of(word))
        name = f"{sig}@{number_of(word)}"
        if disk.refresh(self._registry.folder(name)):
            return name
        problem = f"{name} was deleted" if name in self.ledger else f"there is no run {name}"
        if names := self.of(sig):
            raise NoSuchRun(f"{problem}. The earlier runs of {sig} are {', '.join(names)}.")
        raise NoSuchRun(f"{problem}. XP {sig} has no earlier run. `--rerun` keeps one.")

    def listed(self) -> list[str]:
        """Return the runs that lie among the XPs' folders, also of XPs that are gone."""
        with suppress(OSError):
            hidden = (name for name in disk.listing(self._registry.xps) if name[0] == ".")
            return sorted(filter(None, map(name_of_folder, hidden)))
        return []

    def all_folders(self, sigs: Iterable[str]) -> list[str]:
        """Return the folders of `listed`, and those that lie beside the targets of links."""
        registry, top = self._registry, os.path.realpath(self._registry.xps)
        here = [f"{top}/.{name.replace('@', '.earlier')}" for name in self.listed()]
        linked = [sig for sig in sigs if os.path.islink(registry.folder(sig))]
        return sorted([*here, *(path for sig in linked for path in self.folders_of(sig))])

    def record(self, spent: Mapping[str, Spent]) -> None:
        """Add these runs to the ledger. The caller has held the lock since it was read."""
        self._write({**self.ledger, **spent})

    def forget(self, sigs: Collection[str]) -> None:
        """Take deleted XPs out of the ledger. The caller has held the lock since it was read."""
        self._write({run: one for run, one in self.ledger.items() if sig_of(run) not in sigs})

    def _write(self, runs: dict[str, Spent]) -> None:
        if runs != self.ledger:
            files.write_record(self._path, msgspec.to_builtins(_Ledger(runs)))
            self.ledger = runs
            vars(self).pop("_highest", None)


def starts_in(folder: str) -> list[Start]:
    """Return the starts of the attempts in an earlier run's folder."""
    attempts = f"{folder}/.xp/attempts"
    numbers = filter(str.isdecimal, files.list_folder(attempts))
    return [Attempt.read(f"{attempts}/{number}").start for number in numbers]
