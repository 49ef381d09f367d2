"""Dora's helpers for a program's own files."""

import logging
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from dora_like.identity.signature import jsonable

__all__ = ["jsonable", "try_load", "write_and_rename"]


@contextmanager
def write_and_rename(
    path: str | os.PathLike[str], mode: str = "wb", suffix: str = ".tmp"
) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is whole."""
    temporary = os.fspath(path) + suffix
    with open(temporary, mode) as file:
        yield file
    os.replace(temporary, path)


def try_load(
    path: str | os.PathLike[str], load: Callable[[IO[Any]], Any] = pickle.load, mode: str = "rb"
) -> Any:
    """What `load` reads from the file, or None with a warning if it is missing or damaged."""
    try:
        with open(path, mode) as file:
            return load(file)
    except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        logging.getLogger(__name__).warning("Cannot load %s, so it is ignored: %r", path, error)
        return None
