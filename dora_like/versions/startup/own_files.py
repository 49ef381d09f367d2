"""Which of the shared files are a run's own, going by what its processes were seen to do.

A time alone never decides it, since anyone may write while a job runs.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .places import suffix_of

# After this many files of one kind in a folder, or this many in all, the folder stands for them.
_MOST_OF_A_KIND, _MOST_NAMES = 200, 2000
_MOST_FOLDERS = 20  # After each such number of them, the folder above does.


class Writer(NamedTuple):
    """The attempt whose files these are."""

    sig: str
    began: float  # By the disk's clock.
    snapshot: str  # The real path of the project's root in the snapshot, if there is one.

    def was_given(self, name: str) -> bool:
        """Return True if the snapshot holds the file. Only a write that we see makes it its own."""
        path = os.path.normpath(f"{self.snapshot}/{name}")
        return bool(self.snapshot) and os.path.isfile(path) and os.path.realpath(path) == path


class OwnFiles:
    """It learns from a journal's lines. A name that ends in a slash covers all in that folder."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.written: set[str] = set()
        self._appeared: set[str] = set()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._filled: dict[tuple[str, str], float] = {}

    def learn(self, line: list[Any]) -> bool:
        """Return True if the line says something new."""
        kind, name, *rest = line
        if kind == "filled":
            is_new = (name, rest[0]) not in self._filled
            self._filled.setdefault((name, rest[0]), rest[1])
            return is_new
        names = self.written if kind == "wrote" else self._appeared
        is_new = name not in names
        names.add(name)
        self._counts[_kind_of(name)] += is_new and kind == "wrote"
        return is_new

    def line_for(self, name: str, is_an_input: bool) -> list[Any] | None:
        """Return the line that records a write, unless an earlier one does."""
        if _is_among(name, self.written):
            return None
        has_room = (
            len(self.written) < _MOST_NAMES and self._counts[_kind_of(name)] < _MOST_OF_A_KIND
        )
        if is_an_input or has_room:
            return ["wrote", name]
        if self._filled_since(name) is not None:
            return None
        if name.endswith("/"):
            return None
        folders = [folder[:-1] for folder in _folders_of(name)] or [""]
        folder = folders[min(len(self._filled) // _MOST_FOLDERS, len(folders) - 1)]
        return ["filled", folder, suffix_of(name), self.writer.began]

    def includes(self, name: str, path: str) -> bool:
        if _is_among(name, self.written):
            return True
        is_likely = bool(self.writer.sig) and self.writer.sig in name
        if not is_likely and (since := self._filled_since(name)) is not None:
            with suppress(OSError):
                is_likely = os.stat(path).st_ctime >= since
        return is_likely and not self.writer.was_given(name)

    def has_appeared(self, name: str) -> bool:
        """Return True if it came, while the run went on, to a place that the config names. Naming
        it then does not make it an input. Reading it does."""
        return _is_among(name, self._appeared) and not self.writer.was_given(name)

    def has_some_in(self, folder: str) -> bool:
        names = (*self.written, *self._appeared, *(f"{name}/" for name, _ in self._filled))
        return any(name.startswith(f"{folder}/") for name in names)

    def _filled_since(self, name: str) -> float | None:
        if not self._filled:
            return None
        suffix, folders = suffix_of(name), [folder[:-1] for folder in _folders_of(name)] or [""]
        keys = ((folder, suffix) for folder in folders)
        return next((self._filled[key] for key in keys if key in self._filled), None)


def _kind_of(name: str) -> tuple[str, str]:
    return name.rpartition("/")[0], suffix_of(name)


def _folders_of(name: str) -> Iterator[str]:
    """Yield each folder above it, from the inside out, with a final slash."""
    while name := name.rpartition("/")[0]:
        yield f"{name}/"


def _is_among(name: str, names: set[str]) -> bool:
    return bool(names) and (name in names or not names.isdisjoint(_folders_of(name)))
