"""Signatures: Dora's hash of a delta, and the plain data that it is taken over."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from hashlib import sha1
from types import MethodType
from typing import Any, Literal

from dora_like.errors import XPError

SIGNATURE_DIGITS = 8
PLAIN = frozenset({str, int, float, bool, type(None)})
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
CLASS = "__class__"
# In an object's text: a part that has none, a part that is cut short, or a set of strings.
_UNSTABLE = r"<lambda>| at 0x|\.\.\.|\{['\"][^:{}]*, "
Mode = Literal["plain", "strict", "classes", "state"]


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


class NoStableText(XPError):
    """A value whose text would stand for other values too, or differ between processes."""


def jsonable(value: Any, mode: Mode = "plain") -> Any:
    """`value` as JSON data that is the same in every process. docs/identity.md has the table.

    "strict" raises NoStableText where that data may not tell it from another value. "classes" adds
    the class of each dataclass, and "state" also what an object's own text may leave out.
    """
    if type(value) in PLAIN:
        return value
    try:
        return _convert(value, mode)
    except RecursionError:
        raise XPError(
            f"a {type(value).__name__} in the config holds itself, so it has no signature. "
            "Give its class a __repr__, or add its key to `exclude`."
        ) from None


def signed(value: Any, typed: Sequence[str]) -> tuple[Any, list[str]]:
    """For a value that was made from typed words: its JSON data, which is those words if it has no
    stable text, and its entry in `Description.objects` if it needs one."""
    try:
        plain = jsonable(value, "strict")
    except NoStableText:
        return typed[0] if len(typed) == 1 else list(typed), []
    with suppress(XPError):
        if (state := jsonable(value, "state")) != plain:
            return plain, [" ".join(typed), digest(json.dumps(state))]
    return plain, []


def refuse_if_unstable(key: str, value: Any) -> None:
    """For a value that a launcher has to write as text."""
    try:
        jsonable(value, "strict")
    except NoStableText:
        raise XPError(
            f"{key} cannot be given a {type(value).__name__} like this one: it has no stable text "
            "to sign. Pass a name, and let the program build the object."
        ) from None


def _convert(value: Any, mode: Mode) -> Any:
    if type(value) in PLAIN:
        return value
    if isinstance(value, list | tuple):
        return [_convert(item, mode) for item in value]
    if isinstance(value, str | int | float):  # Subclasses and their enums, as `json` writes them.
        return json.loads(json.dumps(value))
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(value, omegaconf.Container):
        return _convert(omegaconf.OmegaConf.to_container(value, resolve=False), mode)
    if isinstance(value, Mapping):
        return {_key(key): _convert(item, mode) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted((_convert(item, mode) for item in value), key=json.dumps)
    return _convert_object(value, mode)


def _key(key: Any) -> str:
    plain = _convert(key, "plain")
    return plain if isinstance(plain, str) else json.dumps(plain)


def _convert_object(value: Any, mode: Mode) -> Any:
    kind: Any = type(value)
    if hasattr(value, "__qualname__"):
        is_made = "<locals>" in value.__qualname__ and getattr(value, "__closure__", None)
        is_bound = isinstance(value, MethodType) and not isinstance(value.__self__, type)
        if mode == "strict" and (is_made or is_bound or "<lambda>" in value.__qualname__):
            raise NoStableText
        return f"{module_name(getattr(value, '__module__', None) or '')}.{value.__qualname__}"
    if isinstance(value, partial):
        return _convert([value.func, value.args, value.keywords], mode)
    if is_dataclass(value) or hasattr(kind, "model_fields"):
        # pydantic's own dump drops a subclass's fields.
        names = [one.name for one in fields(value)] if is_dataclass(value) else kind.model_fields
        tag = {CLASS: kind.__name__} if mode in ("classes", "state") else {}
        return {**tag, **{name: _convert(getattr(value, name), mode) for name in names}}
    if hasattr(value, "tolist"):  # Arrays and tensors, whose text is cut short.
        return _convert(value.tolist(), mode)
    if isinstance(value, re.Pattern):
        return _convert([value.pattern, value.flags] if mode == "state" else value.pattern, mode)
    if hasattr(value, "fileno") and hasattr(value, "name"):
        return _convert(value.name, mode)
    state = getattr(value, "__dict__", None)
    if kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__:
        if mode == "strict" and (state is None or bool(getattr(kind, "__slots__", None))):
            raise NoStableText
        return {"class": _convert(kind, mode), **_convert(state or {}, mode)}
    text = str(value)
    if mode == "strict" and re.search(_UNSTABLE, text if state else f"{text} {value!r}"):
        raise NoStableText
    text = ADDRESS.sub("", text)
    return [kind.__name__, text, _convert(state, mode)] if mode == "state" and state else text


def module_name(name: str) -> str:
    """The name to import a module by, also when `python -m` made it `__main__`."""
    if name not in ("__main__", "__mp_main__"):
        return name
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec.name if spec else "__main__"
