"""One checkpoint on disk: a numbered folder with the state, and a record that vouches for it.

The folder is renamed into place once it is complete, so a kill leaves all of it or nothing.
"""

import os
import pickle
import shutil
import sys
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from dora_like.history.rows import Row
from dora_like.registry import disk, files

RECORD = "checkpoint.json"
_TORCH, _PICKLE, SHARDS = "state.pt", "state.pkl", "shards"
_CHUNK = 1 << 20


@dataclass
class Kept:
    """The arguments of `keep`. An empty `mode` keeps both ends."""

    last: int = 2
    best: int = 0
    metric: str = ""
    mode: str = ""


@dataclass
class Record:
    metrics: Row
    mark: int | None = None  # The position in the logs at which it was saved.
    log_writer: str = ""  # The attempt whose log that is.
    rows: int = 0  # With no `mark`: how many rows of log 0 came before it.
    push_follows: bool = False  # Whether the program pushes a step's row after it saves that step.
    push_may_follow: bool = False  # It is the first, and its metrics look like a row to come.
    was_pushed: bool = False  # Whether the last row before it held its metrics.
    file: str = ""
    size: int = 0
    crc32: int = 0
    shards: dict[str, tuple[int, int]] = field(default_factory=dict)  # Each size and checksum.
    kept: Kept | None = None


class _Checksummed:
    """A file that sums up what is written to it, so that the state is never held twice."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush = file, file.flush
        self.size = self.crc32 = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            written = self._file.write(data)
        except OSError as error:
            self.error = error
            raise
        self.size += written
        self.crc32 = zlib.crc32(data, self.crc32)
        return written


def write(folder: Path, state: Any, record: Record) -> None:
    temporary = Path(files.temporary_name(folder))
    try:
        disk.make_folders(temporary)
        # A program that has not imported torch has no tensors, and should not wait for the import.
        record.file = _TORCH if "torch" in sys.modules else _PICKLE
        with open(temporary / record.file, "wb") as file:
            record.size, record.crc32 = _dump(state, file, record.file)
            _sync(file)
        seal(temporary, folder, record)
    except OSError as error:
        raise files.cannot_write(folder, error) from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def seal(temporary: Path, folder: Path, record: Record) -> None:
    """Once all the state is written. Raises OSError."""
    with open(temporary / RECORD, "wb") as file:
        file.write(files.encode_record(asdict(record)))
        _sync(file)
    os.rename(temporary, folder)


def _dump(state: Any, file: BinaryIO, name: str) -> tuple[int, int]:
    summed = _Checksummed(file)
    try:
        (sys.modules["torch"].save if name == _TORCH else pickle.dump)(state, summed)
    except RuntimeError as error:
        raise summed.error or error from None  # torch reports a full disk as an error of its own.
    return summed.size, summed.crc32


def _sync(file: BinaryIO) -> None:
    """Older checkpoints are deleted next, so this one must survive a crash of the node."""
    file.flush()
    os.fsync(file.fileno())


def read_record(folder: Path) -> Record:
    record = files.read_as(Record, folder / RECORD)
    if record is None:
        raise files.DamagedFile(f"{folder / RECORD} is missing.")
    return record


def verify(folder: Path) -> Record:
    """Raises DamagedFile unless the state is what was saved. `torch.load` misses flipped bits."""
    record = read_record(folder)
    for name, expected in (record.shards or {record.file: (record.size, record.crc32)}).items():
        if (found := measure(folder / name)) != expected:
            size, whole = found[0], expected[0]
            how = f"it has {size:,} of {whole:,} bytes" if size != whole else "it changed"
            raise files.DamagedFile(f"{folder / name} is damaged: {how}.")
    return record


def measure(path: Path) -> tuple[int, int]:
    """A file's size and checksum."""
    size = crc32 = 0
    with suppress(FileNotFoundError), open(disk.open_fresh(path), "rb") as file:
        while chunk := file.read(_CHUNK):
            size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
    return size, crc32


def load(folder: Path, record: Record) -> Any:
    with open(disk.open_fresh(folder / record.file), "rb") as file:
        if record.file == _PICKLE:
            return pickle.load(file)
        import torch

        # To the CPU, or every rank would put a copy on rank 0's GPU.
        return torch.load(file, map_location="cpu", weights_only=False)


def delete(folder: Path) -> None:
    """Hide it first: a half-deleted checkpoint would look damaged."""
    hidden = files.temporary_name(folder)
    with suppress(OSError):
        os.rename(folder, hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def delete_leftovers(parent: Path) -> None:
    """Remove what a kill left half written or half deleted."""
    for path in parent.glob(".[0-9]*.tmp"):
        shutil.rmtree(path, ignore_errors=True)
