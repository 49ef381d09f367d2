"""An XP's working folder, as it lies on the disk.

While an attempt runs, it holds the XP's own files among those that are borrowed from the project.
A record says which are borrowed. It is written before the first of them, so that they can always be
removed, and nothing else is.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from dora_like.process.permissions import make_folder_like
from dora_like.registry import caches, disk, files

FOLDER = "work"  # In the XP's folder. It stands for the folder above the checkout.
PROJECT = "project"  # In that one. It stands for the checkout.
CWD = ".cwd"  # In that one too: a link to where the program works, if that is not PROJECT.
_RECORD = ".xp/borrowed.json"
_LEAVING = ".xp/leaving"
WRITERS = ".xp/writers"  # Which copy of a command has written each file.
CLAIMS = "written"  # In the registry: which XP has written each file of a shared folder.
SHARED_NOTES = f"{FOLDER}/.shared.jsonl"  # What the XP has written in shared folders.
PASSING = (_RECORD, _LEAVING, WRITERS)  # These last no longer than the attempt.


@dataclass
class Borrowed:
    """Each name is relative to the XP's FOLDER."""

    attempts: list[int]  # Those that work there. Only a forced one joins another.
    source: str  # The top of the snapshot, or of the checkout.
    is_ready: bool = False  # Until then no program has run, so each of the names is ours.
    folders: list[str] = field(default_factory=list)  # Parents come first.
    symlinks: dict[str, str] = field(default_factory=dict)  # With their targets.
    hard_links: dict[str, int] = field(default_factory=dict)  # With their inodes.
    copies: dict[str, tuple[int, int]] = field(default_factory=dict)  # With size and time.
    scratch: list[str] = field(default_factory=list)  # Folders that go, whatever they hold.
    particular: list[str] = field(default_factory=list)  # Symlinks that only this XP asks for.
    # The folders of caches that hold code, each with its place in the checkout.
    mirrors: dict[str, str] = field(default_factory=dict)

    def holds(self, top: str, name: str) -> bool:
        """Return True if this file is still the one that was borrowed."""
        if not (name in self.hard_links or name in self.symlinks or name in self.copies):
            return False
        with suppress(OSError):
            if not self.is_ready:
                return True
            status = os.lstat(f"{top}/{name}")
            if stat.S_ISLNK(status.st_mode):
                return os.readlink(f"{top}/{name}") == self.symlinks.get(name)
            if name in self.copies:
                return (status.st_size, status.st_mtime_ns) == tuple(self.copies[name])
            # A copy of the registry has other inodes, but what a program writes is not read-only.
            is_read_only = stat.S_ISREG(status.st_mode) and not status.st_mode & 0o222
            if name in self.hard_links and (status.st_ino == self.hard_links[name] or is_read_only):
                return True
            # Python copies a file that it opens for writing, and may then leave it as it is.
            original = os.stat(self.source + name.removeprefix(PROJECT))
            return (status.st_size, status.st_mtime_ns) == (original.st_size, original.st_mtime_ns)
        return False

    def entries(self, top: str) -> Iterator[tuple[str, bool]]:
        """Yield what the borrowed folders hold, and whether it is the XP's own."""
        known, scratch, left = set(self.folders), set(self.scratch), [""]
        while left:
            prefix = left.pop()
            for entry in _scan(f"{top}/{prefix}"):
                name = prefix + entry.name
                if name in known and entry.is_dir(follow_symlinks=False):
                    left.append(f"{name}/")
                elif name != CWD:
                    is_ours = self.hard_links.get(name) == entry.inode() or name in scratch
                    is_ours = is_ours or entry.name == "__pycache__" or self.holds(top, name)
                    yield name, not is_ours


def _scan(folder: str) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return list(os.scandir(folder))
    return []


def read(xp_folder: str) -> Borrowed | None:
    return files.read_as(Borrowed, f"{xp_folder}/{_RECORD}")


def write(xp_folder: str, borrowed: Borrowed) -> None:
    files.write_record(f"{xp_folder}/{_RECORD}", vars(borrowed))


def borrowed_test(xp_folder: str) -> Callable[[str], bool]:
    """Return a test of whether a path, relative to the XP's folder, is not the XP's own."""
    borrowed = files.read_if_sound(Borrowed, f"{xp_folder}/{_RECORD}")
    if borrowed is None:
        return lambda _: False
    top, start = f"{xp_folder}/{FOLDER}", f"{FOLDER}/"
    scratch = tuple(f"{start}{name}/" for name in borrowed.scratch)
    return lambda path: (
        path.startswith(start)
        and (path.startswith(scratch) or borrowed.holds(top, path[len(start) :]))
    )


def is_only_borrowed(xp_folder: str) -> bool:
    borrowed = files.read_if_sound(Borrowed, f"{xp_folder}/{_RECORD}")
    return bool(borrowed and not any(own for _, own in borrowed.entries(f"{xp_folder}/{FOLDER}")))


def shared_notes(xp_folder: str) -> list[list[str]]:
    """Return what versions/startup/guards.py has noted. docs/format.md explains the lines."""
    notes = []
    with suppress(files.DamagedFile):
        for text in (files.read_bytes(f"{xp_folder}/{SHARED_NOTES}") or b"").splitlines():
            with suppress(ValueError, TypeError):
                kind, name, folder, detail = map(str, files.decode(text))
                notes.append([kind, name, folder, detail])
    return notes


def cwd_in(xp_folder: str) -> str:
    """Return where the XP's program works, or has worked, relative to the XP's folder."""
    with suppress(OSError):
        return f"{FOLDER}/{os.readlink(f'{xp_folder}/{FOLDER}/{CWD}')}"
    return f"{FOLDER}/{PROJECT}"


def leave(xp_folder: str, attempt: int | None = None, was_forced: bool = False) -> None:
    """Remove what is borrowed, unless another attempt than this one may still work there.

    It raises nothing, since the next attempt and `xp gc` try again.
    """
    with suppress(OSError, files.DamagedFile, files.CannotWrite):
        if (borrowed := read(xp_folder)) is None:
            return
        # An unforced claim proves that the attempts before it had ended.
        others = [n for n in borrowed.attempts if attempt and (n > attempt or was_forced)]
        if others := [n for n in others if n != attempt]:
            borrowed.attempts = others
            write(xp_folder, borrowed)
        else:
            clear(xp_folder, borrowed)


def clear(xp_folder: str, borrowed: Borrowed) -> None:
    """Leave only the XP's own files, and the folders that hold them. Raises OSError."""
    top = f"{xp_folder}/{FOLDER}"
    if disk.exists(leaving := f"{xp_folder}/{_LEAVING}"):  # A kill has interrupted `hand_on`.
        _move(leaving, top, [name for name, is_own in borrowed.entries(leaving) if is_own])
        disk.remove_tree(leaving)
    _share_with_caches(top, borrowed)
    ours = [f"{top}/{name}" for name, is_own in borrowed.entries(top) if not is_own]
    files.overlapped(_remove, ours)
    for name in reversed(borrowed.folders):
        with suppress(OSError):
            os.rmdir(f"{top}/{name}")
    _forget(xp_folder)


def _share_with_caches(top: str, borrowed: Borrowed) -> None:
    """Changed code stays the XP's own. Links go first, since one may stand for a rename."""
    if not (borrowed.mirrors and borrowed.is_ready):
        return
    code = {*borrowed.hard_links, *borrowed.copies}
    shared = {
        name: f"{borrowed.mirrors[folder]}/{os.path.basename(name)}"
        for name, is_own in borrowed.entries(top)
        if is_own and (folder := os.path.dirname(name)) in borrowed.mirrors and name not in code
    }
    linked = {to: name for name, to in borrowed.symlinks.items() if name != to}
    for name in sorted(shared, key=lambda one: not os.path.islink(f"{top}/{one}")):
        own = f"{top}/{name}"
        target = os.readlink(own) if os.path.islink(own) else ""
        was = linked.get(target, "")
        if os.path.dirname(was) in borrowed.mirrors and not borrowed.holds(top, was):
            if os.path.lexists(target):
                caches.share(target, shared[name], replaces=name in borrowed.symlinks)
            os.unlink(own)
        elif target == shared[name]:
            os.unlink(own)
        else:
            caches.share(own, shared[name], replaces=name in borrowed.symlinks)


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except (IsADirectoryError, PermissionError):  # Which of them a folder gives varies.
        if os.path.islink(path) or not os.path.isdir(path):
            raise
        disk.remove_tree(path)


def _forget(xp_folder: str) -> None:
    top = f"{xp_folder}/{FOLDER}"
    with suppress(OSError):
        if os.listdir(top) == [CWD]:
            os.unlink(f"{top}/{CWD}")
        os.rmdir(top)
    if disk.exists(f"{xp_folder}/{WRITERS}"):
        disk.remove_tree(f"{xp_folder}/{WRITERS}")
    with suppress(FileNotFoundError):
        os.unlink(f"{xp_folder}/{_RECORD}")


def hand_on(xp_folder: str, spare: str) -> None:
    """Give the borrowed files to the next XP of a pack's slot, if they are all as they were.

    That takes a few renames, where removing them and making them again takes two calls for each.
    """
    top, leaving = f"{xp_folder}/{FOLDER}", f"{xp_folder}/{_LEAVING}"
    with suppress(OSError, files.DamagedFile, files.CannotWrite):
        borrowed = read(xp_folder)
        if not (borrowed and borrowed.is_ready and len(borrowed.attempts) == 1) or borrowed.mirrors:
            return
        found = dict(borrowed.entries(top))
        names = (*borrowed.symlinks, *borrowed.hard_links, *borrowed.copies, *borrowed.scratch)
        has_folders = all(os.path.isdir(f"{top}/{name}") for name in borrowed.folders)
        if any(found.get(name, True) for name in names) or not has_folders:
            return
        os.rename(top, leaving)
        _move(leaving, top, [name for name, is_own in found.items() if is_own])
        disk.remove_tree(spare)
        os.makedirs(f"{spare}/.xp")
        os.link(f"{xp_folder}/{_RECORD}", f"{spare}/{_RECORD}")
        os.rename(leaving, f"{spare}/{FOLDER}")
        _forget(xp_folder)


def _move(source: str, target: str, names: list[str]) -> None:
    for name in [*names, *[CWD] * os.path.islink(f"{source}/{CWD}")]:
        parts = name.split("/")
        for folder in ("/".join(parts[:count]) for count in range(len(parts))):
            make_folder_like(f"{source}/{folder}", f"{target}/{folder}")
        os.rename(f"{source}/{name}", f"{target}/{name}")
