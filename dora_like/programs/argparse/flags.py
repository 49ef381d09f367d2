"""From Python values to flags. Dora's spelling is used wherever the parser reads it rightly."""

import argparse
import json
import re
from argparse import Action, ArgumentParser
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.signature import ADDRESS, jsonable, refuse_if_unstable
from dora_like.programs.argparse.parse import (
    all_actions,
    all_parsers,
    opens_file,
    set_flag,
    unknown_argument,
)

_NEGATIVE = re.compile(r"-\d+|-\d*\.\d+")  # The only ones that every argparse takes as values.
_APPENDS = (argparse._AppendAction,)
_CONTAINERS = (list, tuple, set, frozenset, range)


def to_argv(parser: ArgumentParser, values: Mapping[str, Any]) -> list[str]:
    return [flag for key, value in values.items() for flag in _bind(parser, str(key), value)]


def recorded_to_argv(parser: ArgumentParser, values: Mapping[str, Any]) -> list[str]:
    """Flags that give each destination exactly this JSON value."""
    argv = []
    for key, value in values.items():
        actions = [action for action in all_actions(parser) if action.dest == key]
        argv += _spell(actions, value, exact=True) or [set_flag(key, value)]
    return argv


def _bind(parser: ArgumentParser, key: str, value: Any) -> list[str]:
    refuse_if_unstable(key, value)
    flag, action = _find_flag(parser, key)
    if action and action.nargs == 0 and not isinstance(action, argparse._CountAction):
        if value is True:
            return [flag]
        if value is False and key.replace("-", "_") != action.dest:
            return _without(parser, flag, action)
    dest = action.dest if action else _find_dest(parser, key)
    actions = [each for each in all_actions(parser) if each.dest == dest]
    if action:
        actions = [action, *actions]
        if value is True and action.nargs == "?" and action.const is not None:
            return [flag]
    if spelt := _spell(actions, value, exact=False):
        return spelt
    _check(key, actions, value)
    return [set_flag(dest, value)]


def _find_flag(parser: ArgumentParser, key: str) -> tuple[str, Action | None]:
    parsers = list(all_parsers(parser))
    for flag in (f"--{key}", f"--{key.replace('_', '-')}", f"-{key}", key):
        for each in parsers:
            if flag in each._option_string_actions:
                return flag, each._option_string_actions[flag]
    flags = {f: a for each in parsers for f, a in each._option_string_actions.items()}
    wanted = f"--{key}".replace("_", "-")
    matches = [flag for flag in flags if flag.replace("_", "-") == wanted]
    is_dest = any(action.dest == key for action in all_actions(parser))
    if not matches and not is_dest and parser.allow_abbrev:
        matches = [flag for flag in flags if flag.replace("_", "-").startswith(wanted)]
    return (matches[0], flags[matches[0]]) if len(matches) == 1 else ("", None)


def _find_dest(parser: ArgumentParser, key: str) -> str:
    dests = {action.dest for action in all_actions(parser)}
    dests.update(dest for each in all_parsers(parser) for dest in each._defaults)
    for dest in (key, key.replace("-", "_"), key.replace("_", "-")):
        if dest in dests:
            return dest
    raise unknown_argument(parser, key)


def _without(parser: ArgumentParser, flag: str, action: Action) -> list[str]:
    """What `no_cache=False` means for `--no_cache`."""
    if isinstance(action, argparse.BooleanOptionalAction):
        value = flag.startswith("--no-")
    else:
        value = not action.const if isinstance(action.const, bool) else action.default
    return recorded_to_argv(parser, {action.dest: value})


def _spell(actions: list[Action], value: Any, exact: bool) -> list[str] | None:
    """Without `exact`, a number or a text is the parser's to convert, or to refuse."""
    for action in actions:
        if action.option_strings and (argv := _spell_with(action, value, exact)):
            return argv
    return None


def _spell_with(action: Action, value: Any, exact: bool) -> list[str] | None:
    flag = max(action.option_strings, key=len)
    if isinstance(action, argparse.BooleanOptionalAction):
        flags = [each for each in action.option_strings if each.startswith("--no-") != value]
        return flags[-1:] if isinstance(value, bool) else None
    if isinstance(action, argparse._CountAction):
        return [flag] * (value - (action.default or 0)) if isinstance(value, int) else None
    if action.nargs == 0:
        stores = isinstance(action, argparse._StoreConstAction)
        return [flag] if stores and _is(action.const, value) else None
    if not isinstance(action, _APPENDS) or not (exact or isinstance(value, _CONTAINERS)):
        return _one_use(action, flag, value, exact)
    if not isinstance(value, _CONTAINERS):
        return None
    items, already = _items(value), list(action.default or [])
    if not _is(items[: len(already)], already):  # The parser appends to its default.
        return None
    if isinstance(action, argparse._ExtendAction):
        return _one_use(action, flag, items[len(already) :], exact)
    uses = [_one_use(action, flag, item, exact) for item in items[len(already) :]]
    return [argument for use in uses for argument in use or ()] if all(uses) else None


def _one_use(action: Action, flag: str, value: Any, exact: bool) -> list[str] | None:
    texts = texts_for(action, value, exact)
    if texts is None:
        return None
    if len(texts) == 1 and texts != ["--"] and (texts[0] or flag.startswith("--")):
        return [f"{flag}={texts[0]}"]
    return [flag, *texts] if all(map(is_bare, texts)) else None


def is_bare(text: str) -> bool:
    """Whether argparse takes it as a value, where it stands alone."""
    return not text.startswith(("-", "@")) or bool(_NEGATIVE.fullmatch(text))


def texts_for(action: Action, value: Any, exact: bool) -> list[str] | None:
    """The words that follow the flag, or None if no words give this value."""
    takes_several = action.nargs not in (None, "?")
    if takes_several and isinstance(value, _CONTAINERS):
        items = _items(value)
        if not items and action.nargs == "+":
            return None
    elif takes_several and (exact or value is None):
        return None
    else:
        items = [value]
    texts = [_text_for(action, item, exact) for item in items]
    return None if None in texts else texts  # type: ignore[return-value]


def _items(value: Any) -> list[Any]:
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)


def _text_for(action: Action, value: Any, exact: bool) -> str | None:
    is_structured = value is None or isinstance(value, (bool, Enum, Mapping, *_CONTAINERS))
    if (
        not exact
        and not is_structured
        and (isinstance(value, str) or not ADDRESS.search(str(value)))
    ):
        return str(value)
    for text in _spellings(value):
        try:
            read = action.type(text) if callable(action.type) and not opens_file(action) else text
        except Exception:  # A user's converter may raise anything.
            continue
        if _is(read, value) and (action.choices is None or read in action.choices):
            return text
    return None


def _spellings(value: Any) -> Iterator[str]:
    yield str(value)
    if isinstance(value, Enum):
        yield from (value.name, str(value.value))
    yield json.dumps(jsonable(value))
    if hasattr(value, "__qualname__"):
        yield from (value.__name__, jsonable(value))
    if isinstance(value, bool):
        yield from (str(int(value)), "yes" if value else "no", "")
    if isinstance(value, _CONTAINERS):
        yield ",".join(map(str, _items(value)))
    if isinstance(value, str):
        yield value.lower()


def _is(read: Any, value: Any) -> bool:
    read, value = jsonable(read), jsonable(value)
    return bool(read == value) or json.dumps(read) == json.dumps(value)


def _check(key: str, actions: list[Action], value: Any) -> None:
    """The parser will not see this value, so refuse here what it would refuse."""
    if value is None or not actions:
        return
    if all(isinstance(a, argparse._StoreTrueAction | argparse._StoreFalseAction) for a in actions):
        if not isinstance(value, bool):
            raise XPError(f"{key} is a switch, so it takes True or False, not {value!r}.")
        return
    action = actions[0]
    is_list = isinstance(value, _CONTAINERS)
    if is_list and action.nargs is None and not isinstance(action, _APPENDS):
        if action.type in (int, float) or action.choices is not None:
            raise XPError(f"{key} takes one value, not {value!r}. Call the launcher for each.")
        return
    for item in value if is_list else [value]:
        if action.choices is not None and jsonable(item) not in jsonable(list(action.choices)):
            choices = ", ".join(map(str, action.choices))
            raise XPError(f"{key} cannot be {item!r}. Choose from {choices}.")
