"""What `xp rm` and `xp gc` may delete, and how. Only names that we made are ever listed, so that
nothing of Dora's or of the user's is."""

import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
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


def snapshot_of(registry: Registry, sig: str) -> str | None:
    """The snapshot that the XP last ran from, ours or Dora's, if it is still there."""
    link = f"{registry.folder(sig)}/code"
    disk.refresh(registry.folder(sig))
    with suppress(OSError):
        # By name, since Dora's links are absolute and registries get moved.
        folder = f"{codes.codes_folder(registry.dora)}/{os.path.basename(os.readlink(link))}"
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
    folders += [f"{registry.dir}/{name}" for name in ("grid_records", "stop_rules")]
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
    return sum(status.st_size for status in _walk(path) if not stat.S_ISDIR(status.st_mode))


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
