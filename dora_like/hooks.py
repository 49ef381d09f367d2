"""The points where a feature joins the core, which never imports one.

The core asks for a feature only when a grid, a ticket or a setting has the feature's key. So a
plain grid runs none of a feature's code. Each caller states what it needs as a Protocol.
"""

from importlib import import_module
from typing import Any

# For each key: the module that serves each point.
_MODULES: dict[str, dict[str, str]] = {
    "search": {},
    #
    "early_stop": {},
    #
    "on_done": {},
    #
    "recovery": {},
    #
    "readers": {},
    #
    "remote": {},
}


def load(key: str, point: str) -> Any:
    """Return the module with which the feature `key` serves `point`."""
    return import_module(f"dora_like.{_MODULES[key][point]}")
