"""Signatures: Dora's hash of a delta, and the plain data that it is taken over."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from hashlib import sha1
from typing import Any

from dora_like.errors import XPError

SIGNATURE_DIGITS = 8
PLAIN = frozenset({str, int, float, bool, type(None)})
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def signature(delta: Iterable[Sequence[Any]]) -> str:
    return digest(delta_text(delta))[:SIGNATURE_DIGITS]


def delta_text(delta: Iterable[Sequence[Any]]) -> str:
    """What is hashed. Two deltas are the same if this is."""
    pairs = [(key, jsonable(value)) for key, value in delta]
    try:
        pairs.sort()
    except TypeError:  # One key twice, with values that have no order.
        pairs.sort(key=json.dumps)
    return json.dumps(pairs)


def digest(text: str) -> str:
    """128 bits of SHA-1: enough that equal digests can stand for equal texts."""
    return sha1(text.encode(), usedforsecurity=False).hexdigest()[:32]


def jsonable(value: Any) -> Any:
    """`value` as JSON data that is the same in every process. docs/identity.md has the table."""
    if type(value) in PLAIN:
        return value
    try:
        return _convert(value)
    except RecursionError:
        raise XPError(
            f"a {type(value).__name__} in the config holds itself, so it has no signature. "
            "Give its class a __repr__, or add its key to `exclude`."
        ) from None


def _convert(value: Any) -> Any:
    if type(value) in PLAIN:
        return value
    if isinstance(value, list | tuple):
        return [_convert(item) for item in value]
    if isinstance(value, str | int | float):  # Subclasses and their enums, as `json` writes them.
        return json.loads(json.dumps(value))
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(value, omegaconf.Container):
        return _convert(omegaconf.OmegaConf.to_container(value, resolve=False))
    if isinstance(value, Mapping):
        return {_key(key): _convert(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted((_convert(item) for item in value), key=json.dumps)
    return _convert_object(value)


def _key(key: Any) -> str:
    plain = _convert(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


def _convert_object(value: Any) -> Any:
    if hasattr(value, "__qualname__"):
        return f"{module_name(getattr(value, '__module__', None) or '')}.{value.__qualname__}"
    if isinstance(value, partial):
        return _convert([value.func, value.args, value.keywords])
    if is_dataclass(value):
        return {entry.name: _convert(getattr(value, entry.name)) for entry in fields(value)}
    if hasattr(type(value), "model_fields"):  # pydantic. Its own dump drops a subclass's fields.
        return {name: _convert(getattr(value, name)) for name in type(value).model_fields}
    if hasattr(value, "tolist"):  # Arrays and tensors, whose text is cut short.
        return _convert(value.tolist())
    if isinstance(value, re.Pattern):
        return _convert(value.pattern)
    if hasattr(value, "fileno") and hasattr(value, "name"):
        return _convert(value.name)
    kind: Any = type(value)
    if kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__:
        return {"class": _convert(kind), **_convert(getattr(value, "__dict__", {}))}
    return _ADDRESS.sub("", str(value))


def module_name(name: str) -> str:
    """The name to import a module by, also when `python -m` made it `__main__`."""
    if name not in ("__main__", "__mp_main__"):
        return name
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec.name if spec else "__main__"
