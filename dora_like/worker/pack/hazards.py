"""What an import may leave behind that the forks of its process must not share."""

import gc
import os
import random
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import psutil

from dora_like.registry import files

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")
_SHARES = "keeps shared memory, an unnamed file, a pipe, a socket or a process"
_UNSHARED = {
    "SemLock": _SHARES,
    **dict.fromkeys(("Random", "RandomState", "Generator"), "keeps a random generator"),
    "TemporaryDirectory": "keeps a temporary folder",
}
_LARGEST_OWN_SEED = 2**32  # torch chooses a larger one when it is given none.
_MOST_OBJECTS = 200_000  # Beyond that, the program has loaded data.


def _noting(name: str) -> Callable[..., Any]:
    def method(self: "_Arguments", *args: Any) -> Any:
        self.were_read |= (name, args) != ("__getitem__", (0,))
        return getattr(list, name)(self, *args)

    return method


class _Arguments(list[str]):
    were_read = False
    __getitem__, __iter__, __contains__, __add__, copy, index = map(
        _noting, ("__getitem__", "__iter__", "__contains__", "__add__", "copy", "index")
    )


class ImportWatch:
    """Make it just before the import."""

    def __init__(self, argv: list[str]) -> None:
        sys.argv = self._arguments = _Arguments([sys.argv[0], *argv])
        self._random, self._files = random.getstate(), _files_being_read()
        self._channels = _channels()

    def hazard(self, own_modules: list[ModuleType], splits_gpus: bool) -> str:
        """As in "the program's import starts threads". Empty if a fork is as good as new."""
        torch = sys.modules.get("torch")
        if threading.active_count() > 1:
            return "starts threads"
        if (torch and torch.cuda.is_initialized()) or _has_opened_a_gpu():
            return "starts CUDA"
        if self._arguments.were_read:
            return "reads its arguments"
        if self._random != random.getstate() or _has_used_numpys() or _has_used_torchs():
            return "seeds or uses a random generator"
        if opened := _files_being_read() - self._files:
            return f"keeps {min(opened)} open"
        if _channels() - self._channels:
            return _SHARES
        texts = (files.read_bytes(module.__file__ or "") or b"" for module in own_modules)
        if splits_gpus and any(b"_VISIBLE_DEVICES" in text for text in texts):
            return "may read which GPUs it has"
        kinds = (type(one).__name__ for one in _held_by(own_modules))
        return next((_UNSHARED[kind] for kind in kinds if kind in _UNSHARED), "")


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
