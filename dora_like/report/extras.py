"""Importing a library that is installed only with an extra."""

from importlib import import_module
from typing import Any

from dora_like.errors import XPError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        name = error.name or module
        raise XPError(f"this needs {name}. Run `pip install 'dora_like[{extra}]'`.") from None
