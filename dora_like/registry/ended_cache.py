"""One file that holds the rows of XPs that have ended, so that a long list parses no other.

A row counts only while the XP's own files are exactly as they were when it was made.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dora_like import __version__, console
from dora_like.registry import disk, files, records
from dora_like.registry.history_files import HistoryFiles
from dora_like.registry.store import Registry

NAME = "ended.json"
_CLOCK_TICK = 2  # Seconds. A file younger than this could change again and keep its times.


def stamps(registry: Registry, sigs: Sequence[str]) -> dict[str, int | None]:
    """Each changes whenever its XP's record, job, attempts or metrics do. None if unsure."""
    history, settled = HistoryFiles(registry.dora.history), (time.time() - _CLOCK_TICK) * 1e9

    def stamp(sig: str) -> int | None:
        folder = registry.folder(sig)
        try:
            found = (
                _status(f"{folder}/.xp/{records.RECORD}"),
                _status(f"{folder}/.xp/job.json"),
                _status(f"{folder}/.xp/attempts"),
                _status(f"{folder}/{history.pushed_view}")
                or _status(f"{folder}/{history.read_view}")
                or _status(f"{folder}/{history.path}"),
            )
        except OSError:
            return None
        return hash(found) if all(status[-1] < settled for status in found if status) else None

    found = console.tracked("Looking for changes", stamp, sigs, files.overlapped)
    return dict(zip(sigs, found, strict=True))


def _status(path: str) -> tuple[int, ...]:
    try:
        status = disk.status(path)
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns


def read(registry: Registry) -> dict[str, Any]:
    with suppress(files.DamagedFile):
        record = files.read_record(f"{registry.cache}/{NAME}") or {}
        if record.get("release") == __version__ and isinstance(record.get("rows"), dict):
            return dict(record["rows"])
    return {}


def write(registry: Registry, rows: dict[str, Any]) -> None:
    """Any reader may, and one that cannot loses only time."""
    kept = {sig: rows[sig] for sig in registry.sigs() if sig in rows}
    with suppress(files.CannotWrite):
        files.write_record(f"{registry.cache}/{NAME}", {"release": __version__, "rows": kept})
