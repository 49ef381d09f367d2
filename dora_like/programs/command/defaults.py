"""What `[tool.xp]` means in a project that has no `main`, and so only runs commands."""

from typing import Any

from dora_like.conf import DoraConfig
from dora_like.errors import XPError

_OPTIONS = ("exclude", "metrics", "wandb")
_FOR_A_MAIN = ("added", "renamed", "share_xps_with", "work_in_folder")


def options_in(dora: DoraConfig) -> dict[str, Any]:
    """Return the settings that are the defaults of `program`'s options."""
    return {name: value for name in _OPTIONS if (value := getattr(dora, name))}


def refuse_unusable(dora: DoraConfig) -> None:
    for name in _FOR_A_MAIN:
        if getattr(dora, name):
            raise XPError(f"[tool.xp] {name} is for a decorated `main`, and a command has none.")
