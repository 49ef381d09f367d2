"""Telling a copy of a registry from one that was moved. A copy holds the records of jobs and
runs that still write in the original, and it must neither wait for them nor end them."""

import os
from contextlib import suppress

from dora_like.registry import disk
from dora_like.registry.store import Registry


def original_of(registry: Registry, sig: str, token: str, origin: str) -> str:
    """The other registry that owns a job or a run, or nothing if it is ours.

    `origin` is the registry that its record names.
    """
    if not origin or origin == str(registry.dir):
        return ""
    own = f"tickets/{token}" if token else f"{registry.dora.xps}/{sig}"
    try:
        # Not by device: one disk may be mounted twice.
        is_same = disk.status(origin).st_ino == disk.status(registry.dir).st_ino
        os.close(disk.open_fresh(f"{origin}/{own}"))
    except OSError as error:
        return origin if isinstance(error, PermissionError) else ""
    return "" if is_same else origin


def shared_with_original(registry: Registry, sig: str, recorded: str) -> str:
    """Says so if the XP's folder is a link, which was copied as one and leads to the same place."""
    ours, theirs = registry.folder(sig), f"{recorded}/{registry.dora.xps}/{sig}"
    if recorded in ("", str(registry.dir)):
        return ""
    with suppress(OSError):
        if os.path.samefile(ours, theirs) and not os.path.samefile(recorded, registry.dir):
            return f"this registry is a copy, and shares the XP's folder with {recorded}"
    return ""
