"""What Hydra saved in an XP's folder at its last run."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from dora_like.identity.signature import jsonable
from dora_like.registry import files
from dora_like.registry.store import Registry

HYDRA_CONFIG = ".hydra/config.yaml"
_CHOICES = re.compile(rb"\n    choices:\n((?:      .*\n)+)")  # Under `hydra.runtime`.


def read_hydra_config(registry: Registry, sig: str) -> dict[str, Any]:
    """With dotted keys. Empty if there is none, or it cannot be read."""
    with suppress(files.DamagedFile):
        if content := files.read_bytes(f"{registry.folder(sig)}/{HYDRA_CONFIG}"):
            return _parse(content)
    return {}


def read_group_choices(registry: Registry, sig: str) -> dict[str, Any]:
    """The option of each config group. Only that part is parsed: the whole takes milliseconds."""
    with suppress(files.DamagedFile):
        content = files.read_bytes(f"{registry.folder(sig)}/.hydra/hydra.yaml")
        if found := _CHOICES.search(content or b""):
            return dict(_groups(found[1]))
    return {}


@lru_cache
def _groups(choices: bytes) -> dict[str, Any]:
    return {group: one for group, one in _parse(choices).items() if not group.startswith("hydra/")}


def _parse(content: bytes) -> dict[str, Any]:
    import yaml  # type: ignore[import-untyped, unused-ignore]

    with suppress(yaml.YAMLError):
        tree = jsonable(yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        return _flatten(tree, "") if isinstance(tree, dict) else {}
    return {}


def _flatten(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        is_section = isinstance(value, dict) and value
        flat.update(_flatten(value, f"{prefix}{key}.") if is_section else {prefix + key: value})
    return flat
