"""Asking a shared disk what it holds now.

For up to a minute, an NFS client trusts what it last saw of a folder, and that a name is missing
from it. Opening a file or a folder makes it ask the server. So nothing here answers from `stat`,
and nothing is called missing until its folder has been opened. These functions raise OSError.
"""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dora_like import env

T = TypeVar("T")
PathLike = str | os.PathLike[str]
_STALE_TRIES = 5
_STILL_OPEN = (".nfs", ".fuse_hidden")  # What a file is renamed to if it is deleted while open.


def open_fresh(path: PathLike) -> int:
    """A descriptor for reading."""
    return _confirming_absence(lambda: os.open(path, os.O_RDONLY), path)


def listing(folder: PathLike) -> list[str]:
    return despite_replacement(lambda: _confirming_absence(lambda: os.listdir(folder), folder))


def _confirming_absence(call: Callable[[], T], path: PathLike) -> T:
    try:
        return call()
    except FileNotFoundError:
        if not refresh(os.path.dirname(os.path.abspath(path))):
            raise
    return call()


def refresh(path: PathLike) -> bool:
    """Forget what was seen of this file, or of this folder's entries. False if it is missing."""
    try:
        os.close(open_fresh(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def exists(path: PathLike) -> bool:
    """A link counts, wherever it leads."""
    return refresh(os.path.dirname(os.path.abspath(path))) and os.path.lexists(path)


def status(path: PathLike) -> os.stat_result:
    with opened(path) as descriptor:
        return os.fstat(descriptor)


def modified(path: PathLike) -> float:
    """0 if that cannot be told."""
    with suppress(OSError):
        return status(path).st_mtime
    return 0.0


@contextmanager
def opened(path: PathLike) -> Iterator[int]:
    descriptor = open_fresh(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def despite_replacement(read: Callable[[], T]) -> T:
    """Read again if another host replaces or deletes the file meanwhile, which gives ESTALE."""
    for _ in range(_STALE_TRIES):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def tail(path: PathLike, size: int) -> bytes | None:
    """The end of a file, or None if it cannot be read."""

    def read() -> bytes:
        with opened(path) as descriptor:
            return os.pread(descriptor, size, max(os.fstat(descriptor).st_size - size, 0))

    with suppress(OSError):
        return despite_replacement(read)
    return None


def make_folders(folder: PathLike) -> None:
    """Never one that holds the running attempt: its registry has been moved or deleted, and a new
    folder under the old name would hide the work."""
    folder = os.path.abspath(folder)
    if refresh(folder):
        return
    if (env.ATTEMPT.get() + os.sep).startswith(folder + os.sep):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
    make_folders(os.path.dirname(folder))
    with suppress(FileExistsError):
        os.mkdir(folder)


def remove_tree(folder: PathLike) -> None:
    """A file that is still open keeps its folders, which `xp gc` removes later."""
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                if not name.startswith(_STILL_OPEN):
                    os.unlink(f"{parent}/{name}")  # Raises what kept it.
