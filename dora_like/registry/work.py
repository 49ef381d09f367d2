"""An XP's work, which is all that its program wrote."""

import os
import shutil
from contextlib import suppress

from dora_like.registry import disk, files, logs, working
from dora_like.registry.records import ARGV_FILE, IDENTITY_FILES
from dora_like.registry.store import Registry


def program_names(registry: Registry, sig: str) -> list[str]:
    """What is in the XP's folder, less what we, Dora and Hydra keep there."""
    dora, shep = registry.dora, registry.dora.shep
    ours = {".xp", ".hydra", ARGV_FILE, "code", shep.submitit_folder, shep.latest_submitit}
    ours.add(shep.job_file)
    rendezvous = os.path.splitext(dora.rendezvous_file)[0]
    with suppress(FileNotFoundError):
        names = disk.listing(registry.folder(sig))
        if working.FOLDER in names and working.is_only_borrowed(registry.folder(sig)):
            ours.add(working.FOLDER)
        return [name for name in names if name not in ours and not name.startswith(rendezvous)]
    return []


def has_work(registry: Registry, sig: str) -> bool:
    return bool(program_names(registry, sig))


def clear(registry: Registry, sig: str, keep_as: str = "") -> None:
    """Leave the XP as if it had only been registered. The caller holds the lock.

    Its old folder is deleted, or becomes the earlier run `keep_as`. It is renamed away first, so a
    kill leaves nothing half gone.
    """
    folder = os.path.realpath(registry.folder(sig))  # It may be a link to a larger disk.
    parent, name = os.path.split(folder)
    spare = f"{parent}/.{name}.cleared.tmp"  # Always the same, so that the next clear finds it.
    # A file that is still open may have kept what an earlier clear left there.
    old = registry.folder(keep_as) if keep_as else files.temporary_name(f"{spare}/old")
    try:
        disk.remove_tree(spare)
        if not disk.refresh(folder):
            return
        working.leave(folder)  # An attempt may have been killed.
        os.makedirs(f"{spare}/new/.xp", exist_ok=True)
        for kept in (ARGV_FILE, *(f".xp/{file}" for file in IDENTITY_FILES)):
            if disk.exists(f"{folder}/{kept}"):
                shutil.copyfile(f"{folder}/{kept}", f"{spare}/new/{kept}")
        gone_logs = old.startswith(spare) and logs.linked_from(registry, folder)
        os.rename(folder, old)
        os.rename(f"{spare}/new", folder)
        disk.remove_tree(spare)
        if gone_logs:
            disk.remove_tree(gone_logs)
    except OSError as error:
        raise files.cannot_write(folder, error) from None
