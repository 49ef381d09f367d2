"""Keeping an evaluation from changing the work that it evaluates."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dora_like import env
from dora_like.history.roles import is_evaluating, refuse_if_evaluating
from dora_like.process.ranks import rank
from dora_like.registry import changes, spares
from dora_like.registry.store import Registry

_REMOVING = {"os.rename": 2, "os.remove": 1, "os.truncate": 1, "shutil.rmtree": 1}  # Their paths.
_guarded: list[tuple[str, set[str]]] = []  # An XP's folder, and the real paths to keep in it.


@contextmanager
def guarding(registry: Registry, sig: str) -> Iterator[None]:
    """In an evaluation, fail a call that would overwrite or delete one of the training's files."""
    folder = registry.folder(sig)
    if not is_evaluating(folder):
        yield
        return
    top = os.path.realpath(folder)
    theirs = changes.of_the_training(
        registry, sig, env.ATTEMPT.get(), changes.stamps(registry, sig)
    )
    kept = [name for name in theirs if not spares.is_note(name)]
    names = list(map(Path, kept))
    _install_hooks()
    _guarded.append((folder, {str(top / p) for name in names for p in (name, *name.parents)}))
    try:
        yield
    finally:
        _guarded.pop()
    for name in spares.replaced(registry, sig, kept) if rank() == 0 else ():
        refuse_if_evaluating(folder, f"overwrite or delete {name}")  # As a command may have.


@functools.cache
def _install_hooks() -> None:
    """versions/startup/writes.py makes `torch.save` raise an event too."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        flags = arguments[2]
        if flags & os.O_TRUNC or (flags & os.O_WRONLY and not flags & (os.O_APPEND | os.O_EXCL)):
            _check(arguments[0], follows_links=True)
    elif event in _REMOVING and not (event == "os.remove" and arguments[1] not in (None, -1)):
        for path in arguments[: _REMOVING[event]]:
            _check(path, follows_links=False)


def _check(path: Any, follows_links: bool) -> None:
    if not _guarded or not isinstance(path, str | bytes | os.PathLike):
        return
    with suppress(OSError):
        parent, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        real = os.path.join(os.path.realpath(parent), name)
        for folder, kept in _guarded:
            if (os.path.realpath(real) if follows_links else real) in kept:
                refuse_if_evaluating(folder, f"overwrite or delete {name}")
