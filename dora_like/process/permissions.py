"""Copies that nobody can read whom the umask, or the original, keeps out."""

import os
import shutil


def umask() -> int:
    """It can only be read by setting it. A file that a thread makes meanwhile is private."""
    os.umask(mask := os.umask(0o077))
    return mask


def closed_to(status: os.stat_result) -> int:
    """Return the permission bits of the group, and of others, if they cannot enter this folder."""
    return sum(bits for bits in (0o070, 0o007) if not status.st_mode & bits & 0o011)


def taking_away(bits: int) -> str:
    """Return the mode with which `chmod` or rsync takes these bits from the group and others."""
    letters = {
        who: "".join(letter for letter, bit in zip("rwx", (4, 2, 1), strict=True) if own & bit)
        for who, own in (("g", bits >> 3), ("o", bits))
    }
    return ",".join(f"{who}-{taken}" for who, taken in letters.items() if taken)


def make_folder_like(original: str, copy: str) -> None:
    """The folders above the copy must exist. Its owner can always write to it."""
    status = os.stat(original)
    try:
        os.mkdir(copy, 0o777 & ~closed_to(status))
    except FileExistsError:
        return
    _close_to_another_group(status, copy)


def copy_file(original: str, copy: str, writable: bool | None = None) -> None:
    """The copy must not exist. It has its final mode before it has any content.

    `writable` says whether it can be written to, if that is not to be as for the original.
    """
    status = os.stat(original)
    mode = status.st_mode & (0o555 if writable is False else 0o777) | (0o200 if writable else 0)
    with open(original, "rb") as source:
        descriptor = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as target:
            _close_to_another_group(status, copy)
            shutil.copyfileobj(source, target, 1 << 20)


def _close_to_another_group(original: os.stat_result, copy: str) -> None:
    """A setgid folder gives the copy its own group, which may not be the one that could read it."""
    is_for_its_group = original.st_mode & 0o050 and not original.st_mode & 0o005
    if is_for_its_group and (status := os.stat(copy)).st_gid != original.st_gid:
        os.chmod(copy, status.st_mode & 0o7707)
