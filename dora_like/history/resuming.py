"""Seeing that a program resumes by itself: it reads a file that an earlier attempt wrote."""

import functools
import os
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dora_like.history.roles import own_attempt
from dora_like.registry import disk, files

_SEEN = "read-earlier-work"  # In the attempt's folder, so that all its processes know.
_NO_WORK = (".log", "_log.out", ".lock", ".py", ".pyc", "/checkpoint.json")


class _Watched:
    def __init__(self, xp_folder: str, attempt: str, ours: Collection[str]) -> None:
        self.attempt, self.ours = attempt, tuple(ours)
        self.sig, self.top = os.path.basename(xp_folder), f"{os.path.realpath(xp_folder)}/"
        # Both times come from the disk's clock. An XP that extends another gets its files late.
        inherited = disk.modified(f"{xp_folder}/.xp/inherited.json")
        self.began = max(disk.modified(f"{attempt}/start.json"), inherited)
        self.is_wanted = bool(inherited) or os.path.basename(attempt) != "1"

    def is_earlier_work(self, opened: str) -> bool:
        """Outside the XP's folder, only a path that holds its signature is taken for its own."""
        path = os.path.abspath(opened).replace(self.top, f"/{self.sig}/", 1)
        _, is_inside, inside = path.partition(f"/{self.sig}/")
        if self.sig not in path or path.endswith(_NO_WORK):
            return False
        if is_inside and inside.startswith((".", *self.ours)):
            return False
        status = os.stat(opened)
        return stat.S_ISREG(status.st_mode) and status.st_size > 0 and status.st_mtime <= self.began


_watched: list[_Watched] = []


def watch(xp_folder: files.PathLike, ours: Collection[str]) -> None:
    """Begin to watch what this process opens. A name that starts as one of `ours` is no work."""
    _watched.clear()
    if attempt := own_attempt(xp_folder):
        watched = _Watched(os.fspath(xp_folder), attempt, ours)
        if watched.is_wanted:
            _watched.append(watched)
            _install_hook()


def has_read_earlier_work(attempt: str) -> bool:
    return os.path.exists(f"{attempt}/{_SEEN}")


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watched or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    if arguments[2] & (os.O_WRONLY | os.O_TRUNC):
        return
    with suppress(OSError, ValueError, IndexError):
        if _watched[0].is_earlier_work(os.fsdecode(arguments[0])):
            os.close(os.open(f"{_watched.pop().attempt}/{_SEEN}", os.O_WRONLY | os.O_CREAT, 0o666))
