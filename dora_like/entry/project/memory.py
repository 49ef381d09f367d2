"""Remembering a project's settings, so that a command that only reads need not import it.

A memory lists the files and the environment variables that the import read, and holds only while
they are unchanged. It can be lost, damaged or unwritable at any time.
"""

import builtins
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import dora_like
from dora_like import __version__, env
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.registry import files

_WHOLE_ENVIRONMENT = "="  # No variable can have this name.
_SET_BY_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", env.ORIGINAL_DIR.name)
# They scan every variable for their own ends, which would void the memory in each new shell.
_BYSTANDERS = ("torch", "tqdm", "ctypes", "subprocess")
_CLOCK_TICK = 2.0  # Seconds. A file younger than this could change again and keep its times.
_LARGEST_HASHED = 1 << 20


@dataclass
class Inputs:
    """What an import read."""

    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    started: float = field(default_factory=time.time)
    variables: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)


class Memory:
    def __init__(self, root: str, target: str) -> None:
        # Code may choose its folder by host name, and hosts share a home.
        key = repr([root, target, sys.prefix, os.uname().nodename, __version__])
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.abspath(env.CACHE_DIR.get() or os.path.join(home, "dora_like"))
        self._path = f"{folder}/projects/{_digest(key.encode(errors='replace'))}.json"

    def recall(self) -> tuple[DoraConfig | None, bool]:
        """The settings of the last import, and whether another import would give the same."""
        try:
            record = files.read_record(self._path) or {}
            dora = DoraConfig().update(record["dora"])
            variables, paths = record["variables"].items(), record["paths"].items()
            return dora, (
                all(_hash_variable(name, os.environ) == was for name, was in variables)
                and all(_stamp(path, was.startswith("#")) == was for path, was in paths)
            )
        except (XPError, KeyError, TypeError, AttributeError, ValueError):
            return None, False

    def keep(self, dora: DoraConfig, inputs: Inputs) -> None:
        paths = {}
        for path in sorted(inputs.paths):
            try:
                status = os.stat(path)
            except OSError:
                paths[path] = ""
                continue
            if inputs.started < status.st_ctime < time.time():
                paths[path] = "changed during the import"
            else:
                is_young = status.st_ctime > inputs.started - _CLOCK_TICK
                paths[path] = _stamp(path, is_young and status.st_size < _LARGEST_HASHED)
        variables = {name: _hash_variable(name, inputs.environ) for name in inputs.variables}
        with suppress(XPError, TypeError, ValueError):
            record = {"dora": dora.to_json(), "variables": variables, "paths": paths}
            files.write_record(self._path, record)


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]


def _hash_variable(name: str, environ: Any) -> str:
    """Values may be secrets, so only their hashes are stored."""
    if name == _WHOLE_ENVIRONMENT:
        value = sorted(item for item in environ.items() if item[0] not in _SET_BY_THE_SHELL)
    else:
        value = environ.get(name)
    return _digest(json.dumps([name, value]).encode())


def _stamp(path: str, by_content: bool) -> str:
    try:
        if by_content and os.path.isfile(path):
            with open(path, "rb") as file:
                return "#" + _digest(file.read(_LARGEST_HASHED))
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}"


@contextmanager
def watching() -> Iterator[Inputs]:
    """Note the variables, files and modules that are read, leaving no hook behind."""
    inputs, plain_environ, plain_open = Inputs(), type(os.environ), builtins.open

    class WatchedEnviron(plain_environ):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> str:
            in_a_scan = name in _SET_BY_THE_SHELL and _WHOLE_ENVIRONMENT in inputs.variables
            if not in_a_scan and _reader() not in _BYSTANDERS:
                inputs.variables.add(name)
            return str(super().__getitem__(name))

        def __iter__(self) -> Iterator[str]:
            if _reader() not in _BYSTANDERS:
                inputs.variables.add(_WHOLE_ENVIRONMENT)
            return iter(super().__iter__())

    opened: set[str] = set()
    watched_open = _WatchedOpen(plain_open, opened)
    os.environ.__class__ = WatchedEnviron
    builtins.open = io.open = watched_open
    try:
        yield inputs
    finally:
        os.environ.__class__ = plain_environ
        watched_open.opened = None  # A module may have kept it.
        for module in (builtins, io):
            if module.open is watched_open:
                module.open = plain_open  # type: ignore[attr-defined]
    modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    inputs.paths.update(_editable([*opened, *(names.get("__file__") for names in modules)]))


def _reader() -> str:
    """The top-level package whose code is reading the environment."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class _WatchedOpen:
    """Not a function, which a class that keeps `open` as an attribute would bind as a method."""

    def __init__(self, plain: Callable[..., Any], opened: set[str]) -> None:
        self.plain = plain
        self.opened: set[str] | None = opened

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if self.opened is not None and "r" in mode and isinstance(file, str | os.PathLike):
            self.opened.add(os.path.abspath(os.fsdecode(file)))
        return self.plain(file, mode, *args, **kwargs)


def _editable(paths: Iterable[object]) -> Iterator[str]:
    """Leave out Python, its installed packages and the kernel's files: there are thousands."""
    ours = os.path.dirname(dora_like.__file__)
    fixed = (os.path.dirname(os.__file__) + "/", "/proc/", "/sys/", "/dev/")
    for path in paths:
        if not isinstance(path, str) or not os.path.isabs(path) or path.startswith(fixed):
            continue
        is_ours = path.startswith(f"{ours}/") and not path.startswith(f"{ours}/demo/")
        if not is_ours and "/site-packages/" not in path and "/dist-packages/" not in path:
            yield path
