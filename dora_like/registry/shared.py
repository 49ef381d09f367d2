"""The `shared` folder, through which colleagues open each other's signatures.

An entry holds only arguments, none of them excluded or secret. It is written once, and can be
changed by its owner alone. A reader trusts nothing in it: they must give the signature again.
"""

import errno
import json
import os
import re
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress

from dora_like import console
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.process import permissions
from dora_like.registry import files
from dora_like.registry.records import ARGV_FILE, Record, read_record
from dora_like.registry.store import Registry

_LARGEST_ENTRY = 1 << 20


def publish(registry: Registry, public: Mapping[str, Callable[[list[str]], list[str]]]) -> None:
    """Add the entries that are missing. A failure is a warning, since the XPs can run without.
    For each signature, `public` turns its arguments into those that others may see, or refuses."""
    dora = registry.dora
    if dora.shared is None:
        return
    folder = f"{dora.shared}/{dora.xps}"
    entries: dict[str, list[str]] = {}
    refused: dict[str, list[str]] = {}
    mask = permissions.umask()

    def read(sig: str) -> Record | None:
        with suppress(files.DamagedFile):
            return read_record(registry, sig)
        return None

    try:
        _make_common_folder(folder, mask)
        sigs = sorted(public.keys() - files.list_folder(folder))
        for sig, record in zip(sigs, files.overlapped(read, sigs), strict=True):
            try:  # It takes the record's arguments, since those of a twin have another hash.
                entries |= {sig: public[sig](record.argv)} if record else {}
            except XPError as error:
                refused.setdefault(str(error), []).append(sig)
        files.overlapped(lambda sig: _add(f"{folder}/{sig}", entries[sig], mask), entries)
    except (OSError, files.DamagedFile) as error:
        console.warn(
            f"cannot publish to the shared folder {folder} ({getattr(error, 'strerror', error)}). "
            "Its owner can open it to your group with `chmod g+rwxs`."
        )
        return
    for why, (sig, *more) in refused.items():
        others = f" The same goes for {console.plural(len(more), 'other XP')}." * bool(more)
        console.warn(f"XP {sig} is not published in the shared folder: {why}.{others}")
    if entries and mask & 0o040:
        console.warn(
            f"your umask, {mask:03o}, keeps colleagues from reading your new entries in {folder}. "
            "To share them, run `chmod -R g+rX` on them, and work with `umask 027`."
        )


def _make_common_folder(folder: str, mask: int) -> None:
    """Colleagues may add to it if they may add to the folder above, and cannot remove entries.
    It is the group's, so the umask of whoever comes first must not lock the others out."""
    if os.path.isdir(folder):
        return
    above = os.path.dirname(folder)
    _make_common_folder(above, mask)
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
        os.chmod(folder, os.stat(above).st_mode & (0o2070 | 0o005 & ~mask) | 0o1700)


def _add(entry: str, argv: list[str], mask: int) -> None:
    temporary = files.temporary_name(entry)
    os.mkdir(temporary, 0o700)
    try:
        files.write_new(f"{temporary}/{ARGV_FILE}", json.dumps(argv).encode())
        os.chmod(f"{temporary}/{ARGV_FILE}", 0o644 & ~mask)
        os.chmod(temporary, 0o755 & ~mask)
        os.rename(temporary, entry)
    except OSError as error:
        with suppress(OSError):
            os.unlink(f"{temporary}/{ARGV_FILE}")
        os.rmdir(temporary)
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY) and not os.path.isdir(entry):
            raise


def find(dora: DoraConfig, prefix: str) -> str | None:
    """The shared signature that is, or alone starts with, `prefix`."""
    if dora.shared is None or not re.fullmatch(r"[0-9a-f]{1,40}", prefix):
        return None
    folder = f"{dora.shared}/{dora.xps}"
    if os.path.exists(f"{folder}/{prefix}/{ARGV_FILE}"):
        return prefix
    matches = [name for name in files.list_folder(folder) if name.startswith(prefix)]
    if len(matches) > 1:
        raise XPError(f"{prefix} starts {len(matches)} signatures in {folder}. Give more digits.")
    return matches[0] if matches else None


def entry_path(dora: DoraConfig, sig: str) -> str:
    return f"{dora.shared}/{dora.xps}/{sig}/{ARGV_FILE}"


def read_argv(dora: DoraConfig, sig: str) -> list[str]:
    path = entry_path(dora, sig)
    try:
        # Without O_NONBLOCK, a pipe in the place of the file would hang the command.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            argv = json.loads(file.read(_LARGEST_ENTRY)) if is_file else None
    except OSError as error:
        raise files.DamagedFile(
            f"cannot read the shared entry {path}: {error.strerror}. "
            f"Ask its owner for the output of `xp export {sig}`."
        ) from None
    except (ValueError, RecursionError):
        argv = None
    if not isinstance(argv, list) or not all(isinstance(item, str) for item in argv):
        raise files.DamagedFile(
            f"the shared entry {path} is damaged: it is not a list of arguments. "
            f"Ask its owner for the output of `xp export {sig}`."
        )
    return argv
