"""Seeing which environment variables the project's own code reads by name.

Python raises no audit event for that, so two methods of `os.environ` are wrapped. Which variables
count is decided in identity/outside.py, and reaches each process as `Counted`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from .fingerprints import of_bytes
from .imports import is_ours, is_standard

_PASSING_ON = ("get", "getenv", "__contains__", "setdefault", "pop", "expandvars")
_MOST_READS = 2000


class ReadSite(NamedTuple):
    path: str
    line: int
    is_top_level: bool


class Read(NamedTuple):
    name: str
    value: str | None
    sites: tuple[ReadSite, ...]  # The line that read it, then the project's lines that led there.
    path: str = ""  # What exists where its value leads, or its default if it is not set.


class Counted(NamedTuple):
    """The environment that the program was started in."""

    # For each variable: a digest of its value, and what to record in place of that value, if
    # anything. One that does not count has an empty list.
    given: dict[str, list[str]]
    keys: list[str]  # Those of the config. It has the say over their defaults.

    def recorded(self, read: Read) -> list[Any] | None:
        """Return a journal's line, unless it does not count or the program has set it."""
        if read.value is None:
            return None if read.name in self.given else ["variable", read.name, None]
        digest, *shown = self.given.get(read.name) or [""]
        if digest != digest_of(read.value):
            return None
        return ["variable", read.name, shown[0] if shown else read.value]


def digest_of(value: str) -> str:
    return of_bytes(os.fsencode(value))[:8]


def path_in(value: Any, folder: str = "") -> str:
    """Return the real path that a value names from this folder, if there is such a thing."""
    if not (isinstance(value, (str, os.PathLike)) and value):
        return ""
    path = os.path.join(folder, os.path.expanduser(os.fsdecode(value)))
    return os.path.realpath(path) if os.path.exists(path) else ""


def at_the_start() -> dict[str, str]:
    """Return this process's environment from before any of its code ran."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        found = {name: value for name, equals, value in pairs if equals}
        if "PATH" in found:  # A process that sets its title overwrites them.
            return found
    return dict(os.environ)


class Reads:
    """Calls `on_read` once for each read in code that is neither installed nor ours."""

    def __init__(self, on_read: Callable[[Read], None]) -> None:
        self._on_read = on_read
        self._owners: dict[str, str] = {}
        self.seen: set[tuple[Any, ...]] = set()

    def watch(self) -> None:
        kind: Any = type(os.environ)
        get, iterate, modules, note = kind.__getitem__, kind.__iter__, sys.modules, self._note
        # An iteration hands out these very objects, which tells its reads from those by name.
        listed: dict[Any, Any] = {}

        def get_and_note(environment: Any, name: Any) -> Any:
            # torch.compile traces this function, and cannot trace a look at the stack.
            is_traced = getattr(modules.get("torch.compiler"), "is_dynamo_compiling", None)
            if not (is_traced and is_traced()):
                note(environment, name, get, listed)
            return get(environment, name)

        def iterate_and_note(environment: Any) -> Iterator[Any]:
            is_traced = getattr(modules.get("torch.compiler"), "is_dynamo_compiling", None)
            for name in iterate(environment):
                yield name if is_traced and is_traced() else listed.setdefault(name, name)

        kind.__getitem__, kind.__iter__ = get_and_note, iterate_and_note

    def _note(self, environment: Any, name: Any, get: Any, listed: dict[Any, Any]) -> None:
        try:
            if listed.get(name) is name:
                return
            frame: FrameType | None = sys._getframe(2)
            asking = frame
            while frame and frame.f_code.co_name in _PASSING_ON and self._owner(frame) == "python":
                frame = frame.f_back
            if not frame or self._owner(frame) != "project":
                return
            caller = frame.f_back or frame  # One helper may read it for several purposes.
            key = name, id(frame.f_code), frame.f_lasti, id(caller.f_code), caller.f_lasti
            if key in self.seen or len(self.seen) >= _MOST_READS:
                return
            self.seen.add(key)
            if sites := self._sites(frame):
                value = os.fsdecode(get(environment, name)) if _has(environment, name) else None
                default = asking.f_locals.get("default") if asking and asking is not frame else None
                path = path_in(default if value is None else value)
                self._on_read(Read(os.fsdecode(name), value, sites, path))
        except Exception:  # Nothing that goes wrong here may reach the program.
            pass

    def _owner(self, frame: FrameType) -> str:
        path = frame.f_code.co_filename
        if path not in self._owners:
            is_other = "-packages/" in path or path.startswith("<") or is_ours(path)
            owner = "python" if is_standard(path) else "other" if is_other else "project"
            self._owners[path] = owner
        return self._owners[path]

    def _sites(self, frame: FrameType | None) -> tuple[ReadSite, ...]:
        """Return nothing for a resolver, whose value is in the config."""
        sites = []
        while frame and self._owner(frame) == "project":
            is_top_level = frame.f_code.co_name == "<module>"
            sites.append(
                ReadSite(os.path.abspath(frame.f_code.co_filename), frame.f_lineno, is_top_level)
            )
            frame = None if is_top_level else frame.f_back
        is_a_resolver = frame and "/omegaconf/" in frame.f_code.co_filename
        return () if is_a_resolver else tuple(sites)


def _has(environment: Any, name: Any) -> bool:
    return environment.encodekey(name) in environment._data
