"""Keeping what a run by hand has left in the checkout out of an XP's results."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from . import authored, hook, writes
from .imports import callers, is_ours
from .working import Working
from .writes import Write

_MOST_IN_A_FOLDER, _MOST_FOLDERS = 200, 2000  # Of the reads that are remembered.


class LeftoverError(writes.Refusal):
    """An XP has resumed from work that is not its own."""


class Leftovers:
    """It stops a process that is about to overwrite an untracked file of the project which it has
    read. It also empties a file of metrics that the project has, before the first append."""

    def __init__(self, work: Working) -> None:
        self._work = work
        self._read: dict[str, set[str]] = {}
        self._removed: set[str] = set()
        _current[:] = [self]
        hook.listen("open", _on_open)

    def note_read(self, path: str, frame: Any) -> None:
        folder, name = os.path.split(path)
        if "-packages/" in path or name.endswith((*authored.SCRIPTS, *authored.CONFIGS, ".pyc")):
            return
        if len(self._read) >= _MOST_FOLDERS and folder not in self._read:
            del self._read[next(reversed(self._read))]  # A dataset must not hide a later read.
        names = self._read.setdefault(folder, set())
        if len(names) < _MOST_IN_A_FOLDER and name not in names:
            is_a_backup = frame.f_code.co_filename.endswith("/shutil.py")
            if not (is_a_backup or is_ours(next(callers(frame), ""))):
                names.add(name)

    def has_read(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return name in self._read.get(folder, ())

    def read_beside(self, path: str) -> list[str]:
        """Return the files that the process has read in this one's folder."""
        folder = os.path.dirname(path)
        return [f"{folder}/{name}" for name in self._read.get(folder, ())]

    def check(self, write: Write) -> None:
        path, work = write.path, self._work
        if write.how == "chmod" or not path.startswith(f"{work.top}/") or writes.is_a_lock(path):
            return
        if write.how == "append":
            if work.holds_metrics(path) and self._is_the_projects(path):
                _keep_only_the_header(path)
            return
        if write.how == "update" or not self.has_read(path):
            return
        if path in self._removed or (self._is_the_projects(path) and self.is_untracked(path)):
            if write.how != "remove":
                raise self.error(os.path.relpath(path, f"{work.top}/{work.place}"))
            self._removed.add(path)

    def _is_the_projects(self, path: str) -> bool:
        """Return True for a copy of a file of the project or a link to one, in no shared folder."""
        work, folder = self._work, os.path.realpath(os.path.dirname(path))
        if not f"{folder}/".startswith(f"{work.top}/") or not os.path.isfile(path):
            return False
        real = os.path.realpath(path)
        is_shared = real in work.caches or work.is_cached(real)
        return os.path.getsize(path) > 0 and work.is_borrowed(path) and not is_shared

    def is_untracked(self, path: str) -> bool:
        work = self._work
        name = os.path.relpath(path, work.top if path.startswith(work.top) else work.checkout)
        return authored.tracked(work.checkout, work.commit, name) == set()

    def error(self, name: str) -> LeftoverError:
        folder = os.path.dirname(name) or name
        return LeftoverError(
            f"this XP has read the checkout's {name} and would now overwrite it, so it has resumed "
            f'from work that is not its own. To start without it, set outputs=["{folder}"] and use '
            f'--rerun. If it is a cache, set caches=["{folder}"].'
        )


_current: list[Leftovers] = []


def stop() -> None:
    _current.clear()


def _on_open(arguments: tuple[Any, ...], current: Any = _current) -> None:
    if current:
        try:
            if not (isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_TRUNC)):
                path = os.path.abspath(os.fsdecode(arguments[0]))
                current[0].note_read(path, sys._getframe(2))
        except Exception:
            pass


def _keep_only_the_header(path: str) -> None:
    """The program has seen that the file exists, and so may write no header of its own."""
    with open(path, "rb") as old:
        header = old.readline() if path.endswith((".csv", ".tsv")) else b""
    draft = f"{os.path.dirname(path)}/.xp-{os.urandom(6).hex()}.tmp"
    try:
        with open(draft, "xb") as new:
            new.write(header)
        os.rename(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
