"""dora_like under Dora's name. Each name and submodule is imported on first use."""

from importlib import import_module
from typing import Any

import dora_like

_SUBMODULES = (
    "conf", "distrib", "explore", "git_save", "grid", "hydra", "link", "log", "main", "shep",
    "utils", "xp",
)  # fmt: skip
__version__ = dora_like.__version__
__all__ = [
    "XP", "Explorer", "Launcher", "Link", "Sheep", "argparse_main", "get_xp", "hydra_main", "is_xp",
    "to_absolute_path",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"dora.{name}")
    if name in dora_like.__all__:
        return getattr(dora_like, name)
    raise AttributeError(f"module 'dora' (provided by dora_like) has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
