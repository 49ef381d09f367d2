"""Spares of a training's files, which undo what an evaluation writes over them.

A small file or a text is copied. Any other is linked, which undoes a rename or a deletion, and is
read-only meanwhile, which stops a write in place.
"""

import filecmp
import os
import shutil
from contextlib import suppress

from dora_like import console
from dora_like.registry import disk, files
from dora_like.registry.store import Registry

SPARES = "spares"
_SMALL = 1 << 20  # Bytes. Copying so little costs about as much as linking it.
_NOTES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_TEXTS = (*_NOTES, ".jsonl", ".csv", ".tsv", ".txt", ".out", ".md")


def is_note(name: str) -> bool:
    """Return True for a file that many programs write at every start, such as `args.json`."""
    return name.endswith(_NOTES)


def is_text(name: str) -> bool:
    return name.endswith(_TEXTS)


def modes_to_restore(registry: Registry, sig: str, sizes: dict[str, int]) -> dict[str, int]:
    """Return the mode of each file that `keep` makes read-only. Store them before calling it."""
    large = (name for name, size in sizes.items() if size > _SMALL and not is_text(name))
    return {name: os.stat(f"{registry.folder(sig)}/{name}").st_mode & 0o7777 for name in large}


def keep(
    registry: Registry, sig: str, names: list[str], modes: dict[str, int], is_guarded: bool
) -> None:
    """Make the spares. If nothing guards the program's writes, a file that stays writable, as it
    does for root, is copied whatever its size."""
    for name in names:
        path, spare = f"{registry.folder(sig)}/{name}", path_of(registry, sig, name)
        try:
            # Some folders of the XP may be private, and the spares must not open them.
            os.makedirs(registry.own_file(sig, SPARES), 0o700, exist_ok=True)
            os.makedirs(os.path.dirname(spare), exist_ok=True)
            if name in modes:
                with suppress(OSError):
                    os.chmod(path, modes[name] & ~0o222)
                if is_guarded or not os.access(path, os.W_OK):
                    with suppress(OSError):
                        os.link(path, spare)
                        continue
            shutil.copy2(path, unfinished := files.temporary_name(spare))
            os.rename(unfinished, spare)
        except OSError as error:
            raise files.cannot_write(spare, error) from None


def path_of(registry: Registry, sig: str, name: str) -> str:
    return registry.own_file(sig, f"{SPARES}/{name}")


def discard(registry: Registry, sig: str) -> None:
    disk.remove_tree(registry.own_file(sig, SPARES))


def replaced(registry: Registry, sig: str, names: list[str]) -> list[str]:
    """Return those of these files that no longer hold what their spares do."""
    pairs = (
        (name, f"{registry.folder(sig)}/{name}", path_of(registry, sig, name)) for name in names
    )
    return [name for name, path, spare in pairs if os.path.exists(spare) and _lost(path, spare)]


def _lost(path: str, spare: str) -> bool:
    """Return True unless the file is as it was, or is a text that was only appended to."""
    if not os.path.isfile(path):
        return True
    if is_note(path) or not is_text(path):
        return not filecmp.cmp(path, spare)
    with open(path, "rb") as now, open(spare, "rb") as before:
        return any(now.read(len(part)) != part for part in iter(lambda: before.read(_SMALL), b""))


def put_back(
    registry: Registry, sig: str, names: list[str], modes: dict[str, int], aside: str
) -> list[str]:
    """Restore these files and delete the spares. What took their place moves to `aside`.

    Return the names that had a spare of their own, and so are whole now.
    """
    top = registry.folder(sig)
    lost = set(replaced(registry, sig, names))
    whole = []
    for name in names:
        path, spare = f"{top}/{name}", path_of(registry, sig, name)
        if name in lost:
            if os.path.lexists(path):
                os.makedirs(aside, 0o700, exist_ok=True)
                os.makedirs(os.path.dirname(f"{aside}/{name}"), exist_ok=True)
                os.rename(path, f"{aside}/{name}")
                console.say(f"xp: {name} is the training's again. The evaluation's is in {aside}.")
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.rename(spare, path)
            whole.append(name)
        elif os.path.exists(spare) and not os.path.samefile(path, spare):
            if os.path.getsize(path) == (before := os.stat(spare)).st_size:
                # A file's time says whose it is, and the same bytes may have been written again.
                with suppress(OSError):
                    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            whole.append(name)
    for name, mode in modes.items():
        with suppress(OSError):
            os.chmod(f"{top}/{name}", mode)
    discard(registry, sig)
    return whole
