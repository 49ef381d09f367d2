"""What `xp rm` and `xp gc` may delete, and how. Only names that we made are ever listed, so that
nothing of Dora's or of the user's is."""

import os
import re
import stat
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from dora_like import hooks
from dora_like.errors import XPError
from dora_like.registry import codes, disk, ended_cache, files, grids, jobs, records
from dora_like.registry.attempts import attempt_numbers
from dora_like.registry.store import Registry

# As `files.temporary_name` and `work.clear` have them.
_TEMPORARY = re.compile(r"\..*\.([0-9a-f]{12}|cleared)\.tmp", re.DOTALL)
_ABANDONED_AFTER = 24 * 3600
_CLOCK_SLACK = 1
_USED = ("used", "used/texts")

IsOurs = Callable[[str, os.stat_result], bool]  # It takes a name in a tree of code.


def snapshot_of(registry: Registry, sig: str) -> str | None:
    """The snapshot that the XP last ran from, ours or Dora's, if it is still there."""
    link = f"{registry.folder(sig)}/code"
    disk.refresh(registry.folder(sig))
    with suppress(OSError):
        # By name, since Dora's links are absolute and registries get moved.
        folder = f"{codes.codes_folder(registry.dora)}/{os.path.basename(os.readlink(link))}"
        return folder if disk.refresh(folder) else None
    return None


def first_snapshot_of(registry: Registry, sig: str) -> str | None:
    """Return the snapshot that a variant was registered from, if it is still there."""
    with suppress(files.DamagedFile):
        if (record := records.read_record(registry, sig)) and record.snapshot:
            folder = f"{codes.codes_folder(registry.dora)}/{os.path.basename(record.snapshot)}"
            return folder if disk.refresh(folder) else None
    return None


def snapshots(registry: Registry) -> list[str]:
    top = codes.codes_folder(registry.dora)
    folders = (f"{top}/{name}" for name in sorted(files.list_folder(top)))
    return [folder for folder in folders if disk.exists(f"{folder}/{codes.RECORD}")]


def ticket_folders(registry: Registry) -> list[tuple[str, str, str]]:
    """The kind, token and path of every ticket, and of every folder of logs."""
    tops = {"ticket": registry.tickets, "logs": f"{registry.dir}/{registry.dora.shep.arrays}"}
    return [
        (kind, name, f"{top}/{name}")
        for kind, top in tops.items()
        for name in sorted(files.list_folder(top))
        if jobs.TOKEN.fullmatch(name)
    ]


def caches(registry: Registry) -> list[str]:
    """By name: a program may keep files of its own in that folder."""
    paths = (f"{registry.cache}/{name}" for name in ("twins.json", ended_cache.NAME))
    return [path for path in paths if os.path.exists(path)]


def abandoned(registry: Registry, idle_sigs: Iterable[str]) -> list[str]:
    """Half-written and half-deleted things in which nothing has changed for a day."""
    folders = [str(registry.dir), registry.xps, registry.tickets, registry.cache]
    folders += [f"{registry.dir}/{name}" for name in ("grid_records", "stop_rules", *_USED)]
    folders += [codes.codes_folder(registry.dora), f"{registry.dir}/{registry.dora.shep.arrays}"]
    places = ("", "/checkpoints", "/.xp", "/.xp/attempts")
    folders += [registry.folder(sig) + place for sig in idle_sigs for place in places]

    def in_folder(folder: str) -> list[str]:
        with suppress(OSError):
            return [f"{folder}/{name}" for name in os.listdir(folder) if _TEMPORARY.fullmatch(name)]
        return []

    found = (path for paths in files.overlapped(in_folder, folders) for path in paths)
    limit = time.time() - _ABANDONED_AFTER
    return [path for path in found if all(status.st_mtime < limit for status in _walk(path))]


def is_doras(registry: Registry, sig: str) -> bool:
    """Whether Dora may have run this XP. In doubt, it did."""
    folder, shep = registry.folder(sig), registry.dora.shep
    try:
        record, names = records.read_record(registry, sig), files.list_folder(folder)
        written = os.stat(f"{folder}/{records.ARGV_FILE}").st_mtime
        return (
            record is None
            or written < record.created - _CLOCK_SLACK  # It got its record later.
            or shep.job_file in names
            or bool(set(names) - {"code"} and not attempt_numbers(registry, sig))
        )
    except (files.DamagedFile, OSError):
        return True


def size(path: str) -> int:
    return sum(status.st_size for status in contents(path))


def contents(path: str) -> list[os.stat_result]:
    """Return the files and links that deleting this takes. What jobs put in a snapshot stays."""
    if os.path.exists(f"{path}/{codes.RECORD}"):
        is_saved = _saved_in(path)
        return [status for name, status in _leaves(path) if _goes(name, status, is_saved)]
    return [status for status in _walk(path) if not stat.S_ISDIR(status.st_mode)]


def freed(deleted: Iterable[list[os.stat_result]]) -> list[int]:
    """Return the bytes that each deletion frees. A shared file counts with its last hard link."""
    gone, sizes = Counter[tuple[int, int]](), []
    for statuses in deleted:
        sizes.append(0)
        for status in statuses:
            if status.st_nlink > 1:
                gone[status.st_dev, status.st_ino] += 1
            if status.st_nlink <= 1 or gone[status.st_dev, status.st_ino] == status.st_nlink:
                sizes[-1] += status.st_size
    return sizes


def _saved_in(code: str) -> IsOurs:
    record, saved_at = codes.read_snapshot(code), disk.modified(f"{code}/{codes.RECORD}")

    def is_saved(name: str, status: os.stat_result) -> bool:
        if name == codes.RECORD or record is None or record.files is None:
            return name == codes.RECORD or status.st_mtime <= saved_at
        if stat.S_ISLNK(status.st_mode):
            return name in record.links
        if name not in record.files or not stat.S_ISREG(status.st_mode):
            return False
        digest, seal = record.files[name]
        with suppress(OSError):  # In a registry that was copied, the times have changed.
            return seal == codes.seal(status) or digest == codes.hash_file(f"{code}/{name}")
        return False

    return is_saved


def _leaves(tree: str) -> Iterator[tuple[str, os.stat_result]]:
    for folder, folders, names in os.walk(tree):
        for path in (f"{folder}/{name}" for name in (*folders, *names)):
            with suppress(OSError):
                if not stat.S_ISDIR((status := os.lstat(path)).st_mode):
                    yield path[len(tree) + 1 :], status


def _goes(name: str, status: os.stat_result, is_ours: IsOurs) -> bool:
    is_bytecode = "/__pycache__/" in f"/{name}" and name.endswith((".pyc", codes.NAMES_ABOVE))
    return is_bytecode or name.startswith(".xp-imports/") or is_ours(name, status)


def strip_tree(tree: str, is_ours: IsOurs) -> None:
    """Delete a tree of code, except what jobs have written in it."""
    names = [name for name, status in _leaves(tree) if _goes(name, status, is_ours)]
    # With its record still there, the next `xp gc` finishes what a kill has interrupted.
    for name in sorted(names, key=lambda name: name == codes.RECORD):
        with suppress(OSError):
            os.unlink(f"{tree}/{name}")
    for folder, _, _ in os.walk(tree, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def keep_what_jobs_wrote(code: str) -> str | None:
    """If jobs have written in this snapshot, delete the rest, and return where their files are."""
    is_saved = _saved_in(code)
    if all(_goes(name, status, is_saved) for name, status in _leaves(code)):
        return None
    top, name = os.path.split(code)
    left = code if name.startswith("left-") else f"{top}/left-{name}-{os.urandom(2).hex()}"
    try:
        os.rename(code, left)
    except OSError as error:
        raise files.cannot_write(code, error) from None
    strip_tree(left, _saved_in(left))
    return left


def _walk(path: str) -> Iterator[os.stat_result]:
    """Follows no link."""
    with suppress(OSError):
        yield (status := os.lstat(path))
        for name in os.listdir(path) if stat.S_ISDIR(status.st_mode) else ():
            yield from _walk(f"{path}/{name}")


def set_aside(path: str) -> str:
    """Rename it, so that a kill leaves nothing half gone. `destroy` takes what this returns."""
    trash = files.temporary_name(os.path.join(os.path.dirname(path), "deleted"))
    try:
        with suppress(FileNotFoundError):
            os.rename(path, trash)
    except OSError as error:
        raise files.cannot_write(path, error) from None
    return trash


def destroy(trash: str) -> None:
    try:
        with suppress(FileNotFoundError):
            is_folder = stat.S_ISDIR(os.lstat(trash).st_mode)
            disk.remove_tree(trash) if is_folder else os.unlink(trash)
    except OSError as error:
        raise files.cannot_write(trash, error) from None


def unlist(registry: Registry, gone: Collection[str]) -> None:
    """Take deleted XPs out of their grids, and forget a grid that this empties. Needs the lock."""
    for name in grids.names(registry):
        try:
            grids.check_name(name)
        except XPError:
            continue  # Someone's copy of a grid's folder.
        grid, members = grids.read_grid(registry, name), grids.members(registry, name)
        if not any(sig in gone for sig in (*members, *grid.dropped)):
            continue
        sigs, dropped = ([s for s in some if s not in gone] for some in (members, grid.dropped))
        found = {key: sig for key, sig in grid.found.items() if sig not in gone}
        grids.write_grid(registry, name, replace(grid, sigs=sigs, dropped=dropped, found=found))
        if not sigs and not dropped:
            if disk.refresh(f"{registry.dir}/searches/{name}"):
                hooks.load("search", "records").forget(registry, name)
            with suppress(OSError):
                os.rmdir(f"{registry.dir}/grids/{name}")
                for kind in ("grid_records", "stop_rules"):
                    os.unlink(f"{registry.dir}/{kind}/{name}.json")
