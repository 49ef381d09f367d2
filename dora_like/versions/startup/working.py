"""An attempt's working folder, as the processes that work in it see it."""

from __future__ import annotations

import json
import os
import stat
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from . import authored, hook, writes
from .fingerprints import matches

VARIABLE = "XP_WORK"  # versions/working/working_folder.py sets it.


class Working(NamedTuple):
    top: str  # The real path of the folder that stands for the checkout's top.
    source: str  # The top of the snapshot, or of the checkout if there is none.
    checkout: str
    place: str  # The project's root, from the top.
    caches: list[str]  # Real paths. A file among them is shared, and so is never copied.
    commit: str
    metrics: list[str]  # Patterns of the files from which metrics are read, from the top.

    def holds_metrics(self, path: str) -> bool:
        return any(matches(os.path.relpath(path, self.top), one) for one in self.metrics)

    def is_cached(self, real: str) -> bool:
        """Return True if this real path is in the checkout's folder of a cache."""
        return real.startswith(tuple(f"{cache}/" for cache in self.caches))

    def original(self, path: str) -> str:
        """Return the project's file that this one still is a link to, or a copy of. Return any
        other path as it is. A script that the XP has edited still stands for the project's."""
        if not path.startswith(f"{self.top}/"):
            return path
        twin = self.source + path[len(self.top) :]
        try:
            here, there = os.lstat(path), os.stat(twin)
        except (OSError, ValueError):
            return path
        is_same = (here.st_size, here.st_mtime_ns) == (there.st_size, there.st_mtime_ns)
        is_same = is_same or path.endswith(authored.SCRIPTS)
        return twin if is_same and stat.S_ISREG(here.st_mode) else path

    def is_borrowed(self, path: str) -> bool:
        """Return True if this path is in the working folder, and leads to nothing of the XP's."""
        above = os.path.dirname(self.top)
        leaves = not os.path.realpath(path).startswith(os.path.dirname(above) + "/")
        return path.startswith(f"{above}/") and (leaves or self.original(path) != path)


def current() -> Working | None:
    found = json.loads(os.environ.get(VARIABLE) or "{}")
    return Working(*(found[name] for name in Working._fields)) if found else None


_known: list[Working] = []


def copy_on_write() -> None:
    """From now on, give the XP its own copy of a linked file before this process changes it."""
    _known[:] = filter(None, [current()])
    if _known:
        writes.listen(_before_write)
        hook.listen("shutil.copyfile", _before_copy)
        hook.listen("shutil.rmtree", _before_rmtree)
        hook.listen("cpython.run_file", _before_a_script)


def _before_write(write: writes.Write) -> None:
    if not _known or write.how in ("create", "replace", "remove") or writes.is_a_lock(write.path):
        return
    work, (folder, name) = _known[0], os.path.split(write.path)
    path = f"{os.path.realpath(folder)}/{name}"
    if (real := os.path.realpath(path)).startswith(f"{work.top}/"):
        path = real
    if not path.startswith(f"{work.top}/") or real in work.caches or work.is_cached(real):
        return
    twin = work.source + path[len(work.top) :]
    if not (os.path.isfile(path) and os.path.samefile(path, twin)):
        return
    import shutil

    with open(copy := f"{os.path.dirname(path)}/.xp-{os.urandom(6).hex()}.tmp", "xb") as target:
        try:
            status = os.stat(path)
            os.chmod(target.fileno(), stat.S_IMODE(status.st_mode) | 0o200)
            if write.how != "overwrite":
                with open(path, "rb") as source:
                    shutil.copyfileobj(source, target)
                target.flush()
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
            if os.path.samefile(path, twin):  # Another rank may have been first.
                os.rename(copy, path)
        except OSError as error:  # The write must not go on to the project's file.
            raise writes.Refusal(f"cannot make this XP's own copy of {name}: {error}") from None
        finally:
            if os.path.exists(copy):
                os.unlink(copy)


def _before_copy(arguments: tuple[Any, ...]) -> None:
    """`shutil.copy` gives a copy of the code its read-only mode, and then fails in a requeue."""
    with suppress(OSError, TypeError, ValueError, IndexError):
        source, target = os.stat(arguments[0]), os.lstat(arguments[1])
        is_its_copy = stat.S_ISREG(target.st_mode) and target.st_nlink == 1
        is_code = os.path.realpath(arguments[0]).startswith((_known[0].top, _known[0].source))
        if is_code and is_its_copy and not (source.st_mode | target.st_mode) & 0o222:
            os.chmod(arguments[1], stat.S_IMODE(target.st_mode) | 0o200)


def _before_rmtree(arguments: tuple[Any, ...]) -> None:
    """`rmtree` refuses a link, as a folder beside a cache's code is. It gets a folder to remove,
    and what the program then makes there will replace the shared one."""
    with suppress(OSError, TypeError, ValueError, IndexError):
        path, work = os.path.abspath(os.fsdecode(arguments[0])), _known[0]
        is_ours = os.path.realpath(os.path.dirname(path)).startswith(f"{work.top}/")
        if is_ours and os.path.isdir(path) and work.is_cached(os.readlink(path)):
            os.unlink(path)
            os.mkdir(path)


def _before_a_script(arguments: tuple[Any, ...]) -> None:
    """With no snapshot a script is a link, and Python would import from beside its target. That
    would skip the modules that the XP has edited or made."""
    with suppress(OSError, TypeError, ValueError, IndexError):
        script = os.path.abspath(arguments[0])
        folder, target = os.path.dirname(script), os.path.dirname(os.path.realpath(script))
        if sys.path[0] == target == _known[0].source + folder[len(_known[0].top) :]:
            entries = list(os.scandir(folder))
            if any(one.name.endswith(".py") and not one.is_symlink() for one in entries):
                sys.path[0] = folder


def import_the_snapshot() -> None:
    """A command's own Python may have an editable install, which leads to the live checkout."""
    work = current()
    if not work or work.source == work.checkout:
        return

    def moved(path: str) -> str:
        inside = os.path.relpath(os.path.realpath(path), work.checkout)
        saved = os.path.normpath(f"{work.source}/{inside}")
        is_saved = not inside.startswith("..") and os.path.realpath(saved) == saved
        twin = os.path.normpath(f"{work.top}/{inside}")
        return (
            twin if is_saved and (os.path.exists(saved) or os.path.exists(f"{saved}.py")) else path
        )

    sys.path[:] = [entry and moved(entry) for entry in sys.path]
    for name, module in list(sys.modules.items()):
        finder = (
            getattr(module, "RedirectingFinder", None) if name == "editables.redirector" else None
        )
        setuptools = getattr(module, "MAPPING", {}) if name.startswith("__editable__") else {}
        for paths in (setuptools, getattr(finder, "_redirections", {})):
            paths.update({package: moved(path) for package, path in paths.items()})
