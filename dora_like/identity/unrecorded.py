"""What an XP's folder says without a record of ours: Dora's arguments, and what Hydra last saved.

None of it needs the user's code.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from dora_like.conf import DoraConfig
from dora_like.identity.signature import jsonable
from dora_like.registry import files
from dora_like.registry.store import Registry

_FLAG = re.compile(r"--?([^\W\d][^=]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([^=\s]+)=(.*)", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None}

HYDRA_CONFIG = ".hydra/config.yaml"
_CHOICES = re.compile(rb"\n    choices:\n((?:      .*\n)+)")  # Under `hydra.runtime`.


def guess_delta(argv: list[str], dora: DoraConfig) -> list[tuple[str, Any]]:
    """Without the program, an argument that repeats a default cannot be told from the others."""
    given: dict[str, list[Any]] = {}
    values = None  # Of the flag that the next words belong to.
    for word in argv:
        if flag := _FLAG.fullmatch(word):
            values = given[flag[1].replace("-", "_")] = []
            if flag[2] is not None:
                values.append(_value(flag[2]))
        elif values is not None:
            values.append(_value(word))
        elif override := _OVERRIDE.fullmatch(word):
            given[override[1]] = [_value(override[2])]
        else:
            given.setdefault("argv", []).append(word)
    return [
        (key, found if len(found) > 1 else found[0] if found else True)
        for key, found in sorted(given.items())
        if not dora.is_excluded(key)
    ]


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[0-9a-f]{8}", text) and not text.isdecimal():
        return text  # A signature such as 1234e567 is no number.
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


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
