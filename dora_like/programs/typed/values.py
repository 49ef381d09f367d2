"""From a flag's words, or from JSON, to the type that a field declares. Raises ValueError."""

import json
import typing
from collections import abc
from contextlib import suppress
from enum import Enum
from typing import Any, Literal

from dora_like.identity.comparison import same
from dora_like.identity.signature import CLASS, jsonable
from dora_like.programs.typed.fields import fields_of, is_model, is_pydantic, options_of

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SEQUENCES = (list, tuple, set, frozenset, abc.Sequence)


def from_words(annotation: Any, words: list[str]) -> Any:
    options = options_of(annotation)
    if len(words) == 1:
        return from_text(annotation, words[0])
    if not words and bool in options:
        return True
    for option in options:
        if _origin(option) in _SEQUENCES:
            return _sequence(option, words, from_text)
    raise ValueError


def from_text(annotation: Any, text: str) -> Any:
    options = options_of(annotation)
    if len(options) == 1:
        return _text_as(options[0], text)
    if type(None) in options and text.lower() in ("none", "null"):
        return None
    if text.startswith('"'):  # How to say the text "none", or "3".
        with suppress(ValueError):
            return from_data(annotation, json.loads(text))
    # The kinds that read the most come last: "1" is an int before it is true.
    last = (str, *_SEQUENCES, bool)
    for option in sorted(options, key=lambda each: [_origin(each) is kind for kind in last]):
        with suppress(ValueError):
            return _text_as(option, text)
    raise ValueError


def _text_as(kind: Any, text: str) -> Any:
    origin = _origin(kind)
    if kind is str:
        return text
    if kind is bool:
        return from_data(bool, _BOOLEANS.get(text.lower()))
    if kind is float:
        return float(text)
    if kind is int:
        with suppress(ValueError):
            return int(text)
        return from_data(int, float(text))
    if choices := choices_of(kind):
        for fold in (str, str.lower):
            for choice in choices:
                if fold(text) in [fold(each) for each in _spellings(choice)]:
                    return choice
        raise ValueError
    if origin in _SEQUENCES:
        with suppress(json.JSONDecodeError):
            if isinstance(items := json.loads(text), list):
                return from_data(kind, items)
        inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
        return _sequence(kind, [each.strip() for each in inner.split(",") if inner], from_text)
    if origin in (dict, abc.Mapping) or is_model(kind):
        return from_data(kind, json.loads(text))
    if kind in (Any, object):
        with suppress(ValueError):
            return json.loads(text)
    return from_data(kind, text)


def from_data(annotation: Any, data: Any) -> Any:
    options = options_of(annotation)
    for option in sorted(options, key=lambda each: each is not type(data)):
        try:
            return _data_as(option, data)
        except (ValueError, TypeError, ArithmeticError):
            continue
    raise ValueError


def _data_as(kind: Any, data: Any) -> Any:
    origin, arguments = _origin(kind), typing.get_args(kind)
    if kind in (Any, object) or kind is type(data):
        return data
    if kind in (int, float) and type(data) in (int, float) and kind(data) == data:
        return kind(data)
    if choices := choices_of(kind):
        return choices[[jsonable(choice) for choice in choices].index(data)]
    if origin in _SEQUENCES and isinstance(data, list):
        return _sequence(kind, data, from_data)
    if origin in (dict, abc.Mapping) and isinstance(data, dict):
        key, value = arguments or (str, Any)
        return {from_text(key, each): from_data(value, item) for each, item in data.items()}
    if is_model(kind) and isinstance(data, dict):
        data = dict(data)
        kind = _subclass_named(kind, data.pop(CLASS)) if CLASS in data else kind
        fields = fields_of(kind)
        if not data.keys() <= fields.keys():
            raise ValueError
        given = {fields[k].keyword: from_data(fields[k].annotation, v) for k, v in data.items()}
        given.pop("", None)
        return kind.model_validate(given) if is_pydantic(kind) else kind(**given)
    is_basic = origin in (bool, int, float, str, type(None), dict, abc.Mapping, *_SEQUENCES)
    # `type("x")` would quietly give `str`, and a name in a flag must never import code.
    if is_basic or is_model(kind) or origin is type or not isinstance(data, str):
        raise ValueError
    if hasattr(kind, "fromisoformat"):
        return kind.fromisoformat(data)
    if kind is bytes:
        return data.encode()
    return kind(data) if callable(kind) else data  # A path, a decimal, or a class of the user's.


def _subclass_named(kind: Any, name: str) -> Any:
    family = [kind]
    for member in family:
        if member.__name__ == name:
            return member
        family += member.__subclasses__()
    raise ValueError


def to_data(annotation: Any, value: Any) -> Any:
    """JSON data that `from_data` turns into this value. It names classes only where it must."""
    plain, with_classes = jsonable(value), jsonable(value, "classes")
    for data in (plain, with_classes) if with_classes != plain else ():
        with suppress(ValueError):
            if same(jsonable(from_data(annotation, data), "classes"), with_classes):
                return data
    return plain


def _sequence(kind: Any, items: list[Any], convert: Any) -> Any:
    origin, arguments = _origin(kind), typing.get_args(kind)
    is_fixed = origin is tuple and arguments and arguments[-1] is not ...
    kinds = arguments if is_fixed else [arguments[0] if arguments else Any] * len(items)
    converted = [convert(each, item) for each, item in zip(kinds, items, strict=True)]
    return converted if origin is abc.Sequence else origin(converted)


def _origin(kind: Any) -> Any:
    return typing.get_origin(kind) or kind


def choices_of(kind: Any) -> list[Any]:
    if typing.get_origin(kind) is Literal:
        return list(typing.get_args(kind))
    return list(kind) if isinstance(kind, type(Enum)) else []


def has_own_syntax(annotation: Any) -> bool:
    """Whether it is a class, such as a duration, that pydantic may read where we cannot."""
    return any(
        isinstance(kind, type) and kind.__module__ != "builtins" and not choices_of(kind)
        for kind in options_of(annotation)
    )


def _spellings(choice: Any) -> list[str]:
    return [choice.name, str(choice.value)] if isinstance(choice, Enum) else [str(choice)]


def type_name(annotation: Any) -> str:
    names = []
    for kind in options_of(annotation):
        if choices := choices_of(kind):
            names += [str(jsonable(choice)) for choice in choices]
        elif arguments := [each for each in typing.get_args(kind) if each is not ...]:
            names.append(f"{type_name(_origin(kind))}[{', '.join(map(type_name, arguments))}]")
        else:
            special = {type(None): "none", bool: "true|false"}
            names.append(special.get(kind) or getattr(kind, "__name__", str(kind)))
    return "|".join(names)
