"""The one audit hook of a process. Python calls it for every event, so it does little itself."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_listeners: dict[str, tuple[Callable[[tuple[Any, ...]], None], ...]] = {}


def listen(event: str, listener: Callable[[tuple[Any, ...]], None]) -> None:
    """Call `listener` with the arguments of each such event. What it raises reaches the program."""
    if not _listeners:
        sys.addaudithook(_audit)
    if listener not in _listeners.get(event, ()):
        _listeners[event] = (*_listeners.get(event, ()), listener)


# The table is bound here because events still come after Python has emptied this module.
def _audit(event: str, arguments: tuple[Any, ...], listeners: Any = _listeners) -> None:
    if event in listeners:
        for listener in listeners[event]:
            listener(arguments)
