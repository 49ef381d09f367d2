"""Importing a library that is installed only with an extra."""

from importlib import import_module
from typing import Any

from dora_like.errors import XPError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        name = module.partition(".")[0]
        raise XPError(f"this needs {name}. Install it, or dora_like's `{extra}` extra.") from None
