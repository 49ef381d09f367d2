"""Deleting an XP's work. Things are first renamed away, so that a kill leaves nothing half gone
for a program to resume from."""

import os
import shutil

from dora_like.registry import files
from dora_like.registry.records import ARGV_FILE, IDENTITY_FILES
from dora_like.registry.store import Registry


def clear_folder(registry: Registry, sig: str) -> None:
    """Leave the XP as if it had only been registered."""
    folder = registry.folder(sig)
    if not os.path.isdir(folder):
        return
    trash = files.temporary_name(folder)
    try:
        os.mkdir(trash)
        theirs = [name for name in os.listdir(folder) if name not in (".xp", ARGV_FILE)]
        ours = [name for name in files.list_folder(f"{folder}/.xp") if name not in IDENTITY_FILES]
        for number, name in enumerate([*theirs, *(f".xp/{name}" for name in sorted(ours))]):
            os.rename(f"{folder}/{name}", f"{trash}/{number}")
        shutil.rmtree(trash)
    except OSError as error:
        raise files.cannot_write(error.filename or folder, error) from None
