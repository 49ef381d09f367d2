"""The config that Hydra saved in an XP's folder at its last run."""

from contextlib import suppress
from typing import Any

from dora_like.registry import files
from dora_like.registry.signature import jsonable
from dora_like.registry.store import Registry

HYDRA_CONFIG = ".hydra/config.yaml"


def read_hydra_config(registry: Registry, sig: str) -> dict[str, Any]:
    """With dotted keys. Empty if there is none, or it cannot be read."""
    with suppress(files.DamagedFile):
        if content := files.read_bytes(f"{registry.folder(sig)}/{HYDRA_CONFIG}"):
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
