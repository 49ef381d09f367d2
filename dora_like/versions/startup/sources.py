"""Seeing that a program reads the work of another XP, which is then a source of its own."""

from __future__ import annotations

import json
import os
import re
import stat
import time
from contextlib import suppress
from typing import Any

_FOLDER = re.compile(r"/(?:([0-9a-f]{8,40})|\.([0-9a-f]{8,40})\.earlier(\d+))(?=/|$)")
_NUMBER = re.compile(r"(\d+)")
_NO_WORK = (".", "code/")  # Our records, Hydra's copy of the config, and the link to a snapshot.
_MOST_REMEMBERED = 50_000
_MOST_READS = 200  # Of one unfinished XP. After that, all its work is taken to have been read.
_EVERYTHING = "*"
COMPLETED = "completed"  # In place of a file's state, if its XP had ended well.


class OtherRuns:
    """Makes the `source` lines of a journal. `xps` is the folder that holds all XPs."""

    def __init__(self, xps: str, own: str) -> None:
        self._xps, self._own = xps, own
        self._is_an_xp: dict[str, bool] = {}
        self._has_completed: dict[str, bool] = {}
        self._named: dict[str, set[str]] = {}
        self._read: dict[str, set[tuple[str, str]]] = {}

    def locate(self, path: str) -> tuple[str, str, str] | None:
        """Return the other run whose work is at this path, its folder, and the path in that."""
        for found in reversed(list(_FOLDER.finditer(path))):
            sig, folder = found[1] or found[2], path[: found.end()]
            name = found[1] or f"{sig}@{found[3]}"
            if name == self._own or not self._is_a_folder_of(sig, folder):
                continue
            inside = os.path.normpath(path[found.end() + 1 :] or "/").strip("/")
            return None if inside.startswith(_NO_WORK) else (name, folder, inside)
        return None

    def _is_a_folder_of(self, sig: str, folder: str) -> bool:
        if folder not in self._is_an_xp:
            if len(self._is_an_xp) > _MOST_REMEMBERED:
                self._is_an_xp = {}
            if not os.path.lexists(ours := f"{self._xps}/{sig}"):
                self._is_an_xp[folder] = False
            else:  # It may be a link to a larger disk, where its earlier runs lie too.
                real, found = os.path.realpath(ours), os.path.realpath(folder)
                is_beside = os.path.dirname(found) == os.path.dirname(real)
                self._is_an_xp[folder] = found == real or (is_beside and ".earlier" in found)
        return self._is_an_xp[folder]

    def is_settled(self, name: str) -> bool:
        """Return True if no further read of this run can tell us more."""
        return any((_EVERYTHING, state) in self._read.get(name, ()) for state in (COMPLETED, ""))

    def line(self, name: str, folder: str, path: str, is_named: bool) -> list[Any]:
        """Which files were read matters only if the source may still change them."""
        if name not in self._has_completed:
            self._has_completed[name] = _has_completed(folder)
        if is_named and os.path.isdir(f"{folder}/{path}"):
            return ["source", name, path, path, None, time.time()]
        if self._has_completed[name] or len(self._read.get(name, ())) >= _MOST_READS:
            state = COMPLETED if self._has_completed[name] else ""
            return ["source", name, _EVERYTHING, "", state, time.time()]
        above = (one for one in self._named.get(name, ()) if f"{path}/".startswith(f"{one}/"))
        named = path if is_named else max(above, key=len, default="")
        return ["source", name, path, named, state_of(folder, path, named), time.time()]

    def is_new(self, line: list[Any]) -> bool:
        """Remember the line, and return True if it says more than those before it."""
        _, name, path, named, state, _ = line
        is_newly_named = named not in self._named.setdefault(name, set())
        self._named[name].add(named)
        if state is None or (path, state) in self._read.setdefault(name, set()):
            return is_newly_named
        self._read[name].add((path, state))
        return True


def _has_completed(folder: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        last = max(map(int, filter(str.isdecimal, os.listdir(f"{folder}/.xp/attempts"))))
        with open(f"{folder}/.xp/attempts/{last}/outcome.json", "rb") as file:
            return json.load(file)["end"] in ("completed", "stopped")
    return False


def series_of(path: str) -> str:
    """Return what `epoch_3.pt` and `epoch_10.pt` have in common."""
    return _NUMBER.sub("0", path)


def state_of(folder: str, path: str, named: str) -> str:
    """Return a text that changes once a program that read this file would read something else.

    That is so if the file is rewritten. It is also so if its series gets a later member, since the
    program may have looked for the latest, except in the part of the path that its config `named`.
    """
    parts, latest = path.split("/"), []
    try:
        status = os.stat(f"{folder}/{path}")
        for depth in range(len(named.split("/")) if named else 0, len(parts)):
            if _NUMBER.search(parts[depth]):
                names = os.listdir(os.path.join(folder, *parts[:depth]))
                alike = (one for one in names if series_of(one) == series_of(parts[depth]))
                latest.append(max(alike, key=lambda one: list(map(int, _NUMBER.findall(one)))))
    except (OSError, ValueError):
        return ""
    is_a_file = stat.S_ISREG(status.st_mode)
    return " ".join([*latest, str(status.st_size), str(status.st_mtime_ns)]) if is_a_file else ""
