"""Deleting an XP's work. Its folder is first renamed away, so that a kill leaves nothing half gone
for a program to resume from."""

import os
import shutil
from contextlib import suppress

from dora_like.registry import files
from dora_like.registry.records import ARGV_FILE, IDENTITY_FILES
from dora_like.registry.store import Registry


def clear_folder(registry: Registry, sig: str) -> None:
    """Leave the XP as if it had only been registered. The caller holds the lock."""
    folder = os.path.realpath(registry.folder(sig))  # It may be a link to a larger disk.
    parent, name = os.path.split(folder)
    spare = f"{parent}/.{name}.cleared.tmp"  # Always the same, so that the next clear finds it.
    try:
        if os.path.isdir(spare):
            shutil.rmtree(spare)
        if not os.path.isdir(folder):
            return
        os.makedirs(f"{spare}/new/.xp")
        for kept in (ARGV_FILE, *(f".xp/{file}" for file in IDENTITY_FILES)):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{folder}/{kept}", f"{spare}/new/{kept}")
        os.rename(folder, f"{spare}/old")
        os.rename(f"{spare}/new", folder)
        shutil.rmtree(spare)
    except OSError as error:
        raise files.cannot_write(folder, error) from None
