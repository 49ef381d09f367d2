"""A file of JSON lines that one process at a time appends to, and that others follow.

A line counts once its newline is there. The file only grows, or is replaced whole. A reader that
comes back with its `Place` gets the lines added since, or is told to start again.
"""

import os
import zlib
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import NamedTuple

from dora_like.registry import disk, files

_MARK_LENGTH = 24
_BLANKS = bytes.maketrans(bytes(range(256)), b" \t" * 128)
_CHECKED_BYTES = 64
_SHORT = 1024  # Bytes. So few lines cost less to parse than a second file costs to open.


class Place(NamedTuple):
    """How far a reader got, and what tells the file that it read from a later one."""

    inode: int = 0
    modified: float = 0.0
    first_end: int = 0
    first_check: int = 0
    end: int = 0
    end_check: int = 0


class Added(NamedTuple):
    """The whole lines between two places. `start` is `Place()` if they are all of the file."""

    start: Place
    content: bytes
    end: Place
    torn: bool  # Whether part of a line follows.


def replace(path: str, lines: Iterable[str]) -> None:
    """Write the file anew.

    File systems reuse inode numbers, so those cannot tell two versions apart. Random blanks at
    the end of the first line do, and leave every line a row for any JSON reader.
    """
    mark = os.urandom(_MARK_LENGTH).translate(_BLANKS).decode()
    rest = iter(lines)
    marked = chain((line + mark for line in islice(rest, 1)), rest)
    files.write_whole(path, map(_join, iter(lambda: list(islice(marked, 1000)), [])))


def append(path: str, lines: list[str]) -> int:
    """Return the number of bytes added. Raises OSError, also if there is no such file."""
    content = rest = _join(lines)
    # Opened each time, because closing is what makes NFS show the lines to other hosts.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)
    return len(content)


def version(path: str) -> tuple[int, int] | None:
    """It changes with each write from this host."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size


def _join(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode()


def read(path: str, place: Place, shortcut: Callable[[], Place] = Place) -> Added | None:
    """What follows `place`, or None if there is no such file.

    If `place` is not in this version of the file, and the file is long, `shortcut` is asked
    for another one.
    """

    def once() -> Added:
        with disk.opened(path) as descriptor:
            start, status = place, os.fstat(descriptor)
            if not _holds(descriptor, status, start):
                start = shortcut() if status.st_size > _SHORT else Place()
                start = start if _holds(descriptor, status, start) else Place()
            content = _read_range(descriptor, start.end, status.st_size)
        whole = content[: content.rfind(b"\n") + 1]
        return Added(start, whole, _advance(start, whole, status), len(whole) < len(content))

    try:
        return disk.despite_replacement(once)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise files.Unreadable(f"cannot read {path}: {error.strerror}.") from None


def _read_range(descriptor: int, start: int, end: int) -> bytes:
    content = b""
    while start < end and (chunk := os.pread(descriptor, end - start, start)):
        content += chunk
        start += len(chunk)
    return content


def _check(content: bytes, end: int) -> int:
    """A checksum of the end of one line."""
    last = content[max(0, end - _CHECKED_BYTES) : end]
    return zlib.crc32(last[last.rfind(b"\n", 0, -1) + 1 :])


def _advance(place: Place, whole: bytes, status: os.stat_result) -> Place:
    if not whole:
        return place
    first_end = place.first_end or whole.index(b"\n") + 1
    first_check = place.first_check if place.end else _check(whole, first_end)
    end, end_check = place.end + len(whole), _check(whole, len(whole))
    return Place(status.st_ino, status.st_mtime, first_end, first_check, end, end_check)


def _holds(descriptor: int, status: os.stat_result, place: Place) -> bool:
    """Whether the file still starts with what was read up to `place`."""
    if not 0 < place.end <= status.st_size or place.inode != status.st_ino:
        return False
    if place.end == status.st_size and place.modified != status.st_mtime:
        return False  # Written to, yet no longer: someone edited it.
    for end, check in ((place.first_end, place.first_check), (place.end, place.end_check)):
        last = _read_range(descriptor, max(0, end - _CHECKED_BYTES), end)
        if _check(last, len(last)) != check:
            return False
    return True
