"""What an import may leave behind that the forks of its process must not share."""

import gc
import os
import random
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import psutil

from dora_like.registry import files
from dora_like.versions.startup import hook, writes

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")
_SHARES = "keeps shared memory, an unnamed file, a pipe, a socket or a process"
_UNSHARED = {
    "SemLock": _SHARES,
    **dict.fromkeys(("Random", "RandomState", "Generator"), "keeps a random generator"),
    "TemporaryDirectory": "keeps a temporary folder",
}
_NOTE_TAKERS = ("dora_like", "_frozen_importlib", "importlib", "pathlib")
_LARGEST_OWN_SEED = 2**32  # torch chooses a larger one when it is given none.
_MOST_OBJECTS = 200_000  # Beyond that, the program has loaded data.


class WritesAtImport(BaseException):
    """It stops an import that would write among the code, where no XP has its working folder."""


class ImportWatch:
    """Make it just before the import. `code` is the top of what the working folders stand for, and
    `ours` has the registry's own folders."""

    def __init__(self, code: str, ours: list[str]) -> None:
        self._code = f"{code}/" if code else ""
        self._ours = tuple(f"{one}/" for one in ours if not self._code.startswith(f"{one}/"))
        self._is_importing, self.has_written = bool(code), False
        if code:
            writes.listen(lambda write: self._before_write(write.path))
            hook.listen("os.mkdir", self._before_mkdir)
        self._random, self._files = random.getstate(), _files_being_read()
        self._channels = _channels()

    def _before_mkdir(self, arguments: tuple[Any, ...]) -> None:
        if self._is_importing and not os.path.isdir(path := os.fsdecode(arguments[0])):
            self._before_write(os.path.abspath(path))

    def _before_write(self, path: str) -> None:
        if self._is_importing and "/__pycache__" not in path:
            folder, name = os.path.split(path)
            real = f"{os.path.realpath(folder)}/{name}/"
            if real.startswith(self._code) and not real.startswith(self._ours):
                self.has_written = True
                raise WritesAtImport

    def end(self) -> None:
        self._is_importing = False

    def hazard(self, own_modules: list[ModuleType], splits_gpus: bool, is_saved: bool) -> str:
        """As in "the program's import starts threads". Empty if a fork is as good as new."""
        torch = sys.modules.get("torch")
        if threading.active_count() > 1:
            return "starts threads"
        if (torch and torch.cuda.is_initialized()) or _has_opened_a_gpu():
            return "starts CUDA"
        if self._random != random.getstate() or _has_used_numpys() or _has_used_torchs():
            return "seeds or uses a random generator"
        if opened := _files_being_read() - self._files:
            return f"keeps {min(opened)} open"
        if _channels() - self._channels:
            return _SHARES
        texts = (files.read_bytes(module.__file__ or "") or b"" for module in own_modules)
        if splits_gpus and any(b"_VISIBLE_DEVICES" in text for text in texts):
            return "may read which GPUs it has"
        held = list(_held_by(own_modules))
        if is_saved and self._code and any(map(self._is_among_the_code, _paths_in(held))):
            return "keeps the path of its own folder"  # Every XP would write to one place below it.
        kinds = (type(one).__name__ for one in held)
        return next((_UNSHARED[kind] for kind in kinds if kind in _UNSHARED), "")

    def _is_among_the_code(self, path: str) -> bool:
        is_inside = f"{path}/".startswith(self._code) and not path.endswith(".py")
        return is_inside and f"{os.path.realpath(path)}/".startswith(self._code)


def _paths_in(held: list[object]) -> Iterator[str]:
    """Yield the texts and paths that the program holds, apart from Python's notes and our own."""
    notes = [one for one in held if str(type(one).__module__).startswith(_NOTE_TAKERS)]
    theirs = {id(value) for one in notes for value in getattr(one, "__dict__", {}).values()}
    theirs |= {id(getattr(one, "__dict__", None)) for one in notes}
    for one in held:
        if id(one) in theirs or str(type(one).__module__).startswith(_NOTE_TAKERS):
            continue
        values = gc.get_referents(one)
        if type(one) is dict:
            theirs.add(id(one.get("__path__")))
            values = [value for key, value in one.items() if key != "__cached__"]
        yield from (str(v) for v in values if type(v) is str or issubclass(type(v), PurePath))


def _files_being_read() -> set[str]:
    """Forks would share their place in each."""
    return {
        one.path for one in psutil.Process().open_files() if getattr(one, "mode", "r") not in "wa"
    }


def _channels() -> set[object]:
    """Through which one fork's writes would reach another, as with a `multiprocessing.Value`."""
    found: set[object] = {child.pid for child in psutil.Process().children()}
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            status = os.fstat(int(name))
            is_unnamed = status.st_nlink == 0  # As a `TemporaryFile` is.
            if is_unnamed or stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                found.add((name, status.st_ino))
    with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        found.update(line for line in mappings if line.split()[1] == b"rw-s")
    return found


def _has_opened_a_gpu() -> bool:
    with suppress(OSError):
        paths = (os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd"))
        return any(path.startswith(_GPU_DEVICES) for path in paths)
    return False


def _has_used_numpys() -> bool:
    if not (numpy := sys.modules.get("numpy.random")):
        return False
    bits = numpy.rand.__self__._bit_generator
    seed = bits._seed_seq  # `seed()` clears it.
    return seed is None or str(bits.state) != str(type(bits)(seed).state)


def _has_used_torchs() -> bool:
    if not (torch := sys.modules.get("torch")):
        return False
    fresh = torch.Generator().manual_seed(seed := torch.initial_seed())
    return bool(seed < _LARGEST_OWN_SEED or not fresh.get_state().equal(torch.get_rng_state()))


def _held_by(modules: list[ModuleType]) -> Iterator[object]:
    """What their globals lead to, short of the code of libraries and their global generators."""
    names, left = {module.__name__ for module in modules}, [vars(module) for module in modules]
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    reseeded = (
        vars(random)["_inst"],
        numpy and numpy.rand.__self__,
        torch and torch.default_generator,
    )
    seen = {id(one) for one in (*reseeded, sys.modules, __builtins__)}
    for one in left:
        is_code = issubclass(type(one), type | FunctionType)
        if issubclass(type(one), ModuleType) or (is_code and one.__module__ not in names):
            continue
        yield one
        new = [other for other in gc.get_referents(one) if id(other) not in seen]
        seen.update(map(id, new))
        left += new if len(left) < _MOST_OBJECTS else []
