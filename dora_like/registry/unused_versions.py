"""The records and texts in `used/` that nothing names any more.

A job stores one without the lock, and names it a moment later. So storing always renews a file's
time, and a recent file stays.
"""

import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from dora_like.registry import accepted, disk, files, garbage, used
from dora_like.registry.store import Registry

_RECENT = 15 * 60  # Seconds. It also covers the difference between our clock and the disk's.
_RECORD, _TEXT = re.compile(r"[0-9a-f]{16}\.json"), re.compile(r"[0-9a-f]{24}")
_DIGEST = re.compile(rb'"([0-9a-f]{16})"')


def find(registry: Registry, folders: Collection[str], is_idle: bool) -> list[str]:
    """Return what none of the runs in these folders needs. If one is damaged, return nothing.

    Texts go only if no XP is live, since a pack may name one hours after it has stored it.
    """
    top = f"{registry.dir}/used"
    try:
        records = set(filter(_RECORD.fullmatch, files.list_folder(top)))
        texts = set(filter(_TEXT.fullmatch, files.list_folder(f"{top}/texts")) if is_idle else ())
        paths = [*(f"{top}/{one}" for one in records), *(f"{top}/texts/{one}" for one in texts)]
        if not (old := {path for path in paths if not _is_recent(path)}):
            return []
        needed = set[str]().union(*files.overlapped(_named_by, list(folders)))
        runs = (one for each in accepted.read(registry).values() for one in each.values())
        needed.update(digest for one in runs for digest in one.used)
        for name in records if texts else ():
            if f"{top}/{name}" not in old or name.removesuffix(".json") in needed:
                needed.update(_texts_of(files.read_as(used.Used, f"{top}/{name}")))
    except files.DamagedFile:
        return []
    return sorted(one for one in old if os.path.basename(one).removesuffix(".json") not in needed)


def _named_by(folder: str) -> set[str]:
    """Return the digests in a run's own records, and what its attempts' journals amount to."""
    found, own = set[str](), f"{folder}/.xp"
    numbers = filter(str.isdecimal, files.list_folder(f"{own}/attempts"))
    paths = [f"{own}/rungs.json"]
    for attempt in (f"{own}/attempts/{number}" for number in numbers):
        if lines := used.lines_of(attempt):
            record = used.fold(lines)
            found.update([used.digest(record), *_texts_of(record)])
        paths += [f"{attempt}/{one}" for one in files.list_folder(attempt) if one.endswith(".json")]
        paths.append(f"{attempt}/outcome.json")  # It may absorb the others meanwhile.
    for path in paths:
        files.read_record(path)  # It raises if a digest may have been lost.
        found.update(map(bytes.decode, _DIGEST.findall(files.read_bytes(path) or b"")))
    return found


def _texts_of(record: used.Used | None) -> Iterable[str]:
    return [one for name in record.files for one in record.fingerprints(name)] if record else []


def _is_recent(path: str) -> bool:
    return disk.modified(path) > time.time() - _RECENT


def set_aside(path: str) -> str:
    """Do as `garbage.set_aside`, but put back a file that a job has just stored again."""
    trash = garbage.set_aside(path)
    with suppress(OSError):
        if _is_recent(trash):
            os.rename(trash, path)
    return trash
