"""Keeping our `sitecustomize` on the PYTHONPATH of the processes that this one starts."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import hook

FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")


def keep_for_children() -> None:
    hook.listen("subprocess.Popen", _on_start)
    hook.listen("os.exec", _on_start)
    hook.listen("os.system", _on_start)


def put_back(environment: Any) -> None:
    """Put our folder first in an environment of an attempt, if a program has dropped it."""
    entries = os.fspath(environment.get("PYTHONPATH", ""))
    if environment.get("XP_OBSERVED") and FOLDER not in entries.split(os.pathsep):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, entries]))


def _on_start(arguments: tuple[Any, ...]) -> None:
    """The environment is the event's last argument, and Python reads it only afterwards."""
    with suppress(Exception):
        put_back(arguments[-1] if hasattr(arguments[-1], "get") else os.environ)
