"""Seeing what a subprocess that is not Python writes, among the paths that its command names.

We look at those paths before it starts, and again when it has ended.
"""

from __future__ import annotations

import functools
import glob
import os
import posix
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from . import fingerprints

_VARIABLE = re.compile(r"\$\{[^}]*\}|\$\w+|\$\$")
_PYTHON = re.compile(r"python[\d.]*|torchrun")
_MOST_MATCHES = 1000


def parts_of(words: Iterable[Any]) -> list[str]:
    """Return all that may be a path in the words of a command, or in a shell's line."""
    texts = [os.fsdecode(word)[:4000] for word in islice(words, 100)]
    parts = (part for text in texts for part in (text, *re.split(r"""[\s='"<>;|]+""", text)))
    return list(filter(None, dict.fromkeys(parts)))


def runs_python(parts: Iterable[str]) -> bool:
    return any(_PYTHON.fullmatch(os.path.basename(part)) for part in parts)


def as_a_pattern(part: str) -> str:
    """Return a pattern for what a shell makes of a word, or its folder if that may be any name."""
    folder, name = os.path.split(_VARIABLE.sub("*", part))
    return os.path.join(folder, name) if name.strip("*") else folder


class Handover:
    """In a folder, only what is added counts: the command may have been given it to read."""

    def __init__(self, patterns: list[str], on_written: Callable[[str], None]) -> None:
        self._patterns, self._on_written = patterns, on_written
        self._before = dict(self._look(None))

    def _look(self, before: dict[str, Any] | None) -> Iterator[tuple[str, Any]]:
        for pattern in self._patterns:
            is_literal = os.path.exists(pattern) or not fingerprints.is_pattern(pattern)
            for path in [pattern] if is_literal else islice(glob.iglob(pattern), _MOST_MATCHES):
                with suppress(OSError, ValueError):
                    status = os.stat(path)
                    if not os.path.isdir(path):
                        yield path, (status.st_size, status.st_mtime_ns, status.st_ino)
                        continue
                    yield f"{path}/", None
                    if before is None or f"{path}/" in before:
                        names, unlisted = fingerprints.names_in(path)
                        yield from ((f"{path}/{name}", None) for name in names)
                        if unlisted:  # A name that is new to us need not be new.
                            yield f"{path}//", None

    def end(self) -> None:
        if self in _open:
            _open.remove(self)
            before = self._before
            unknown = tuple(path[:-1] for path in before if path.endswith("//"))
            after = dict(self._look(before))
            after.update((path, ()) for path in before.keys() - after.keys() if before[path])
            for path, state in after.items():
                is_known = not (path.endswith("//") or path.startswith(unknown))
                if is_known and (path not in before or before[path] != state):
                    self._on_written(path)


_open: list[Handover] = []


def follow(handover: Handover, process: Any = None) -> None:
    """End the handover when this `Popen` has ended. Without one, `os.system` is running it."""
    _open.append(handover)
    if process is not None:
        process._xp_handover = handover
        if not hasattr(handle := type(process)._handle_exitstatus, "__wrapped__"):
            type(process)._handle_exitstatus = _ending_its_handover(handle)


def end_all() -> None:
    """A program need not wait for what it has started."""
    for handover in list(_open):
        with suppress(Exception):
            handover.end()


def _ending_its_handover(handle: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(handle)
    def wrapper(process: Any, *arguments: Any, **keywords: Any) -> Any:
        try:  # noqa: SIM105 (`suppress` is gone while Python shuts down.)
            process._xp_handover.end()
        except Exception:
            pass
        return handle(process, *arguments, **keywords)

    return wrapper


def watch_system(begin: Callable[[tuple[Any, ...], Any], Handover | None]) -> None:
    """`os.system` raises an event before its command, and none after it."""
    original = os.system

    @functools.wraps(original)
    def system(command: Any) -> int:
        handover = None
        with suppress(Exception):
            handover = begin((command,), sys._getframe(1))
        try:
            return original(command)
        finally:
            with suppress(Exception):
                if handover:
                    handover.end()

    os.system = posix.system = system  # Pickle looks for it in `posix`.


os.register_at_fork(after_in_child=_open.clear)
