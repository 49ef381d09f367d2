"""Moving what an attempt has made beside the code of a cache to the checkout, where XPs share it.

A folder with frozen code cannot be a link, so a new entry there starts as the XP's own.
"""

import errno
import os
import shutil
from contextlib import suppress

from dora_like.registry import disk, files


def share(own: str, shared: str, replaces: bool) -> None:
    """Move a file or folder. A folder joins one that another XP has made meanwhile, unless the
    program had that one and `replaces` it. Raises OSError."""
    os.makedirs(os.path.dirname(shared), exist_ok=True)
    if _is_a_folder(own) and os.path.isdir(shared) and not replaces:
        for name in os.listdir(own):
            share(f"{own}/{name}", f"{shared}/{name}", replaces=False)
        os.rmdir(own)
        return
    old = files.temporary_name(shared)
    if os.path.lexists(shared) and (_is_a_folder(own) or _is_a_folder(shared)):
        os.rename(shared, old)
    try:
        _move(own, shared)
    except OSError:
        if not os.path.lexists(shared) and os.path.lexists(old):
            os.rename(old, shared)
        if replaces or not (_is_a_folder(own) and os.path.isdir(shared)):
            raise
        share(own, shared, replaces=False)  # Another XP was first.
    _remove(old)


def _move(own: str, shared: str) -> None:
    """No reader sees half a file, even if the registry is on another disk."""
    try:
        os.rename(own, shared)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        draft = files.temporary_name(shared)
        try:
            if _is_a_folder(own):
                shutil.copytree(own, draft, symlinks=True)
            else:
                shutil.copy2(own, draft, follow_symlinks=False)
            os.rename(draft, shared)
        finally:
            _remove(draft)
        _remove(own)


def _is_a_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    if _is_a_folder(path):
        disk.remove_tree(path)
    with suppress(FileNotFoundError):
        os.unlink(path)
