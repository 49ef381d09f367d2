"""The name that a file has in a record, however a program reached it."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from . import working
from .authored import CONFIGS, SCRIPTS
from .fingerprints import is_pattern, is_secret_name, matches

_NO_INPUTS = (".git", ".cache", "__pycache__")
_METADATA = (".egg-info", ".dist-info")
_MOST_REMEMBERED = 50_000
_MOST_LINKS = 20


class Place(NamedTuple):
    """`name` is the path from `root`, which is the project's root in the checkout or a snapshot."""

    name: str
    root: str = ""


OUTSIDE = Place("<outside>")
IGNORED = Place("<ignored>")


class Places:
    """`tops` gives the place of some folders and files. What lies in one has a name below its own.

    A folder in `owned` is the registry's: only its links can lead to the project. The first holds
    the XPs. `ignored` has the patterns of caches and outputs.
    """

    def __init__(self, tops: dict[str, list[str]], owned: list[str], ignored: list[str]) -> None:
        self.tops, self.owned, self.ignored = tops, owned, ignored
        self._folders: dict[str, Place | str] = {}
        self._working = working.current()

    def original(self, path: str) -> str:
        """Return the project's file that a file in the working folder stands for, if any."""
        if self._working:
            real = os.path.realpath(path) if path.startswith(self._working.top) else path
            return found if (found := self._working.original(real)) != real else path
        return path

    def in_source(self, path: str) -> str:
        """Return where the project would have a file that the working folder lacks."""
        work = self._working
        is_inside = work and path.startswith(f"{work.top}/")
        return work.source + path[len(work.top) :] if work and is_inside else path

    def of(self, path: str, reached: list[str] | None = None) -> Place:
        """Return the place of an absolute path. In a folder that is known, it costs no call.

        If the path leads to a file in the registry, `reached` gets the real path of that.
        """
        if "/../" in path:
            head, _, tail = path.rpartition("/../")
            path = f"{os.path.realpath(f'{head}/..')}/{tail}"
        return self._of(os.path.normpath(path), _MOST_LINKS, reached)

    def of_folder(self, path: str) -> Place:
        """A folder of the working folder stands for the project's one, if there is such."""
        inside = self.of(f"{path}/_")
        if inside is IGNORED and os.path.isdir(twin := self.in_source(os.path.realpath(path))):
            inside = self.of(f"{twin}/_")
        if inside is IGNORED or inside is OUTSIDE:
            return inside
        return Place(inside.name.rpartition("/")[0], inside.root)

    def _of(self, path: str, links: int, reached: list[str] | None) -> Place:
        if path in self.tops:
            return Place(*self.tops[path])
        folder, name = os.path.split(path)
        above = self._folder(folder, links)
        if isinstance(above, str):
            target = _target(above, name) if links else ""
            if not target and self._working:
                found = self._working.original(own := f"{above}/{name}")
                target = found if found != own else ""
            if reached is not None and not target:
                reached.append(f"{above}/{name}")
            return self._of(target, links - 1, reached) if target else IGNORED
        if above is OUTSIDE or above is IGNORED:
            return above
        return Place(_joined(above.name, name), above.root)

    def _folder(self, folder: str, links: int) -> Place | str:
        """Return the folder's place, or its real path if it is the registry's."""
        found = self._folders.get(folder)
        if found is None:
            if len(self._folders) > _MOST_REMEMBERED:
                self._folders = {}
            found = self._folders[folder] = self._find_folder(folder, links)
        return found

    def _find_folder(self, folder: str, links: int) -> Place | str:
        if folder in self.tops:
            return Place(*self.tops[folder])
        if folder in self.owned:
            return os.path.realpath(folder)
        parent, name = os.path.split(folder)
        if not name or not links:
            return OUTSIDE
        above = self._folder(parent, links)
        if isinstance(above, str):
            if not (target := _target(above, name)):
                return f"{above}/{name}"
            found = self._folder(target, links - 1)
            return IGNORED if found is OUTSIDE else found
        if above is IGNORED:
            return IGNORED
        if above is OUTSIDE:
            target = _target(parent, name)
            return self._folder(target, links - 1) if target else OUTSIDE
        if name in _NO_INPUTS or name.endswith(_METADATA):
            return IGNORED
        if name.endswith("-packages") or is_an_environment(folder):
            return OUTSIDE
        if os.path.islink(folder) and self.is_owned(real := os.path.realpath(folder)):
            return self._folder(real, links - 1)
        return Place(_joined(above.name, name), above.root)

    def is_owned(self, real: str) -> bool:
        """Return True if this real path is in the registry's own folders, and in no snapshot."""
        while len(real) > 1 and real not in self.tops:
            if real in self.owned:
                return True
            real = os.path.dirname(real)
        return False

    def is_no_input(self, name: str) -> bool:
        """Return True for a file of secrets, and for a cache or an output that is no code."""
        is_ignored = self.is_declared(name) and not self._is_code(name)
        return is_ignored or is_secret_name(os.path.basename(name))

    def is_declared(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.ignored)

    def _is_code(self, name: str) -> bool:
        """A config file counts if the working folder has the project's, and no link to a cache."""
        if not (self._working and name.endswith(CONFIGS)):
            return name.endswith(SCRIPTS)
        path = os.path.normpath(os.path.join(self._working.top, self._working.place, name))
        return self.original(path) != path

    def holds_no_inputs(self, folder: Place) -> bool:
        """Return True if a cache, an output or a folder of the registry may lie in this folder."""
        real = os.path.realpath(os.path.join(folder.root, folder.name)).rstrip("/")
        if folder.name in ("", ".") or os.path.basename(folder.name) == "..":
            return True
        if any(f"{owned}/".startswith(f"{real}/") for owned in self.owned):
            return True
        depth = folder.name.count("/") + 1
        starts = ("/".join(pattern.split("/")[:depth]) for pattern in self.ignored)
        return any("**" in start or matches(folder.name, start) for start in starts)


def absolute(path: Any) -> str:
    """Its `..` stay, since what they lead to depends on links."""
    text = os.fsdecode(path)
    return text if text.startswith("/") else f"{os.getcwd()}/{text}"


def is_an_environment(folder: str) -> bool:
    return os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")


def pattern_of(folder: str, suffix: str, is_deep: bool) -> str:
    """Return the pattern of the files with this suffix in a folder, or at any depth below it."""
    literal = "".join(f"[{letter}]" if is_pattern(letter) else letter for letter in folder)
    return _joined(literal, f"**/*{suffix}" if is_deep else f"*{suffix}")


def suffix_of(name: str) -> str:
    """A number, as in `shard.00017`, is no suffix."""
    suffix = os.path.splitext(name)[1]
    return suffix if suffix[1:2].isalpha() and suffix[1:].isalnum() and len(suffix) < 12 else ""


def _joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _target(folder: str, name: str) -> str:
    try:
        target = os.readlink(f"{folder}/{name}")
    except OSError:
        return ""
    return os.path.normpath(os.path.join(os.path.realpath(folder), target))
