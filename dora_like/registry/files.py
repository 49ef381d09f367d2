"""Reading and writing small records on a shared disk.

A reader sees a whole record or none. A record that is damaged, or from a newer format, raises an
error that names the file.
"""

import errno
import json
import os
import resource
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache
from typing import Any, TypeVar

from dora_like.errors import XPError

FORMAT = 1
_PROBED_ITEMS = 8
_SLOW_WAIT = 0.0003  # Seconds off the CPU for one item, above which threads pay for themselves.
_THREADS = 16

T = TypeVar("T")
R = TypeVar("R")
PathLike = str | os.PathLike[str]


class DamagedFile(XPError):
    """A file of the registry that cannot be understood."""


class NewerFormat(DamagedFile):
    """A record that a later release wrote. It must never be overwritten."""


class Unreadable(DamagedFile):
    """The disk gave an error. That says nothing of the file, not even that it exists."""


class CannotWrite(XPError):
    """The registry is full, read-only or not ours."""


def cannot_write(path: PathLike, error: OSError) -> CannotWrite:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space (see `xp gc`)" if full else "Make the folder writable"
    return CannotWrite(f"cannot write {path}: {error.strerror}. {remedy}, then try again.")


def is_full(folder: PathLike) -> bool:
    with suppress(OSError):
        disk = os.statvfs(folder)
        return disk.f_blocks > 0 and disk.f_bavail == 0
    return False


def read_bytes(path: PathLike, tries: int = 3) -> bytes | None:
    """The content, or None if there is no such file. Makes fewer system calls than `open`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            chunks = [os.read(descriptor, 1 << 16)]
            while len(chunks[-1]) == 1 << 16:
                chunks.append(os.read(descriptor, 1 << 16))
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno == errno.ESTALE and tries > 1:  # Another host has just replaced it.
            return read_bytes(path, tries - 1)
        raise Unreadable(f"cannot read {path}: {error.strerror}.") from None
    return b"".join(chunks)


def refresh(folder: PathLike) -> None:
    """NFS remembers for up to a minute what a folder held, unless the folder is opened."""
    with suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY))


def read_record(path: PathLike) -> dict[str, Any] | None:
    content = read_bytes(path)
    if content is None:
        return None
    try:
        record: dict[str, Any] = json.loads(content.decode())
        newer = record["format"] > FORMAT
    except (ValueError, TypeError, KeyError):
        raise DamagedFile(f"{path} is damaged: it is empty, cut short or not ours.") from None
    if newer:
        raise NewerFormat(
            f"{path} has format {record['format']}, and this release reads up to {FORMAT}. "
            "Upgrade dora_like."
        )
    return record


def read_as(kind: type[T], path: PathLike) -> T | None:
    """A record as a dataclass."""
    record = read_record(path)
    if record is None:
        return None
    _, required = _field_names(kind)  # type: ignore[arg-type]
    if not required <= record.keys():
        raise DamagedFile(f"{path} is damaged: it lacks {min(required - record.keys())!r}.")
    return build(kind, record)


def build(kind: type[T], record: dict[str, Any]) -> T:
    """Fields that a later release added are passed over."""
    known, _ = _field_names(kind)  # type: ignore[arg-type]
    return kind(**{key: value for key, value in record.items() if key in known})


@cache
def _field_names(kind: Any) -> tuple[set[str], set[str]]:
    required = {f.name for f in fields(kind) if f.default is f.default_factory is MISSING}
    return {f.name for f in fields(kind)}, required


def encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **record}).encode() + b"\n"


def write_record(path: PathLike, record: dict[str, Any]) -> None:
    write_whole(path, encode_record(record))


def temporary_name(path: PathLike) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{os.urandom(6).hex()}.tmp")


def write_new(path: PathLike, content: bytes) -> None:
    """Create a file that no reader knows of yet. Raises OSError."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    finally:
        os.close(descriptor)  # NFS reports a full disk here.


def write_whole(path: PathLike, content: bytes) -> None:
    """Write under another name and rename into place. Makes the folder if it is missing."""
    temporary = temporary_name(path)
    try:
        try:
            write_new(temporary, content)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(temporary), exist_ok=True)
            write_new(temporary, content)
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        raise cannot_write(path, error) from None


def list_folder(path: PathLike) -> list[str]:
    """The names in a folder, without hidden and half-written ones. A missing folder has none."""
    try:
        return [name for name in os.listdir(path) if not name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Unreadable(f"cannot list {path}: {error.strerror}.") from None


def overlapped(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, in threads from the moment that a few items show that the disk makes us wait."""
    items = list(items)
    results: list[R] = []
    while len(results) < len(items):
        waited, sleeps = _off_the_cpu()
        results += [function(item) for item in items[len(results) : len(results) + _PROBED_ITEMS]]
        waited_now, sleeps_now = _off_the_cpu()
        # A busy machine also keeps us off the CPU, but not by our own sleeping.
        is_slow = waited_now - waited > _SLOW_WAIT * _PROBED_ITEMS
        if is_slow and sleeps_now - sleeps > _PROBED_ITEMS // 2:
            break
    if not (rest := items[len(results) :]):
        return results
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_THREADS) as pool:
        return results + list(pool.map(function, rest))


def _off_the_cpu() -> tuple[float, int]:
    """Two counters: the seconds for which we have not run, and the times that we chose to wait."""
    sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return time.perf_counter() - time.thread_time(), sleeps
