"""An XP's log folder, which users reach as `submitit` and as `latest`.

It has an entry for each rank. So it lies in `xp_logs/`, and the XP's own folder holds two links to
it. Each run of an XP has its own, whose name ends in random digits.
"""

import os
import re
from contextlib import suppress

from dora_like.registry import disk, files
from dora_like.registry.store import Registry

_TOP = "xp_logs"
_NAME = re.compile(r"([0-9a-f]{8,40})-[0-9a-f]{8}")


def open_folder(registry: Registry, sig: str) -> str:
    """Return the XP's log folder, and make it if it has none. One that is there is kept."""
    shep, xp_folder = registry.dora.shep, registry.folder(sig)
    entry = f"{xp_folder}/{shep.submitit_folder}"
    with suppress(OSError):  # Another rank was first, or the disk takes no links.
        fresh = f"{registry.dir}/{_TOP}/{sig}-{os.urandom(4).hex()}"
        os.symlink(_path_from(entry, registry, fresh), entry)
    disk.refresh(xp_folder)
    folder = linked_from(registry, xp_folder)
    with suppress(OSError):
        disk.make_folders(folder or entry)
        if folder and not os.path.isdir(entry):  # The XP's folder has moved to another disk.
            os.symlink(_path_from(entry, registry, folder), link := files.temporary_name(entry))
            os.replace(link, entry)
    with suppress(OSError):  # Dora's `latest` may lead to the folder of an array.
        latest = f"{xp_folder}/{shep.latest_submitit}"
        if not (os.path.islink(latest) and os.readlink(latest) == shep.submitit_folder):
            os.symlink(shep.submitit_folder, link := files.temporary_name(latest))
            os.replace(link, latest)
    return folder or entry


def link_log(registry: Registry, sig: str, log: str) -> None:
    """Show a job's log in the XP's log folder too, where Dora's users look for it."""
    link = f"{open_folder(registry, sig)}/{os.path.basename(log)}"
    with suppress(OSError):
        os.symlink(_path_from(link, registry, log), link)


def linked_from(registry: Registry, xp_folder: str) -> str | None:
    """Return the log folder that an XP, or an earlier run of one, keeps outside its own."""
    with suppress(OSError):
        target = os.readlink(f"{xp_folder}/{registry.dora.shep.submitit_folder}")
        top, name = os.path.split(target)
        if os.path.basename(top) == _TOP and _NAME.fullmatch(name):
            return f"{registry.dir}/{_TOP}/{name}"
    return None


def all_folders(registry: Registry) -> list[tuple[str, str]]:
    """Return the signature and the path of each."""
    top = f"{registry.dir}/{_TOP}"
    names = map(_NAME.fullmatch, sorted(files.list_folder(top)))
    return [(name[1], f"{top}/{name[0]}") for name in names if name]


def _path_from(link: str, registry: Registry, target: str) -> str:
    """The link is relative, so that it holds in a registry that was moved or copied."""
    real = os.path.join(os.path.realpath(registry.dir), os.path.relpath(target, registry.dir))
    return os.path.relpath(real, os.path.realpath(os.path.dirname(link)))
