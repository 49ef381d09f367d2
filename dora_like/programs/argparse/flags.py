"""From flags to Python values and back, by a user's parser.

The parser never gets to print, exit or open files. Values are spelt as Dora spells them, wherever
the parser reads that rightly.

argparse has no public way to list its actions or to say which arguments were given, so this
package uses private names. Those have not changed from Python 3.2 to 3.14.
"""

import argparse
import json
import re
import threading
from argparse import Action, ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

from dora_like.errors import XPError, did_you_mean
from dora_like.identity.signature import ADDRESS, jsonable, refuse_if_unstable

# `--xp_set=KEY=JSON` gives a key a value that the parser's own flags cannot spell.
SET = "--xp_set="
HELP = (argparse._HelpAction, argparse._VersionAction)
_hooking = threading.RLock()

_NEGATIVE = re.compile(r"-\d+|-\d*\.\d+")  # The only ones that every argparse takes as values.
_APPENDS = (argparse._AppendAction,)
_CONTAINERS = (list, tuple, set, frozenset, range)


@dataclass
class Parsed:
    namespace: argparse.Namespace
    # The destinations that the arguments gave. A custom action may store anything anywhere, so
    # for those this holds what was typed.
    given: dict[str, list[Any]]
    typed: dict[str, list[str]]  # The words that each destination got.


def commands_of(parser: ArgumentParser) -> Any:
    """The action that picks a subcommand, if there is one."""
    if parser._subparsers is None:
        return None
    return next(a for a in parser._actions if isinstance(a, argparse._SubParsersAction))


def all_parsers(parser: ArgumentParser) -> Iterator[ArgumentParser]:
    yield parser
    if commands := commands_of(parser):
        for subparser in {id(each): each for each in commands.choices.values()}.values():
            yield from all_parsers(subparser)


def all_actions(parser: ArgumentParser) -> list[Action]:
    return [action for each in all_parsers(parser) for action in each._actions]


def opens_file(action: Action) -> bool:
    """By name, since Python 3.14 deprecates `argparse.FileType`."""
    return type(action.type).__name__ == "FileType"


def defaults_of(parser: ArgumentParser) -> dict[str, Any]:
    """`parser.get_default` for every destination at once."""
    declared = {a.dest: a.default for a in reversed(parser._actions) if a.default is not None}
    return {**parser._defaults, **declared}


def set_flag(key: str, value: Any) -> str:
    return f"{SET}{key}={json.dumps(jsonable(value))}"


def read_set_flag(argument: str) -> tuple[str, Any]:
    key, _, text = argument[len(SET) :].partition("=")
    try:
        return key, json.loads(text)
    except ValueError:
        raise XPError(f"{argument} is not of the form {SET}KEY=JSON.") from None


def unknown_argument(parser: ArgumentParser, name: str) -> XPError:
    actions = all_actions(parser)
    known = [flag for action in actions for flag in action.option_strings]
    if not name.startswith("-"):
        known = [flag.lstrip("-") for flag in known] + [action.dest for action in actions]
    advice = did_you_mean(name, known) or " `xp run -- --help` lists them."
    return XPError(f"the program has no argument {name}.{advice}")


def parse(parser: ArgumentParser, argv: Sequence[str], *, open_files: bool) -> Parsed:
    flags: list[str] = []
    forced: dict[str, Any] = {}
    for argument in argv:
        if not isinstance(argument, str):
            raise XPError(f"the argument {argument!r} must be a string.")
        if argument.startswith(SET):
            forced.update([read_set_flag(argument)])
        else:
            flags.append(argument)
    given: dict[str, list[Any]] = {}
    typed: dict[str, list[str]] = {}
    parsers = list(all_parsers(parser))
    waived = [a for a in all_actions(parser) if a.required and a.dest in forced] if forced else []
    with _hooking:
        try:
            for each in parsers:
                _hook(each, given, typed, open_files)
            for action in waived:
                action.required = False
            namespace, unknown = parser.parse_known_args(flags)
        except argparse.ArgumentError as error:
            _refuse(str(error))
        except SystemExit:
            _refuse("the parser exited")
        finally:
            for each in parsers:
                for name in ("error", "_get_values", "_get_value"):
                    vars(each).pop(name, None)
            for action in waived:
                action.required = True
    if unknown:
        flag = next((each for each in unknown if each.startswith("-")), unknown[0])
        name = flag.partition("=")[0]
        if any(f"--{name}" in action.option_strings for action in all_actions(parser)):
            raise XPError(f"the program takes flags, after a `--`: `xp run -- --{flag}`.")
        raise unknown_argument(parser, name)
    for key, value in forced.items():
        setattr(namespace, key, _revive(parser, namespace, key, value))
        given[key], typed[key] = [], [json.dumps(value)]
    return Parsed(namespace, given, typed)


def _refuse(message: str) -> NoReturn:
    raise XPError(f"the program refuses its arguments: {message.rstrip('.')}.") from None


def _hook(
    parser: Any, given: dict[str, list[Any]], typed: dict[str, list[str]], open_files: bool
) -> None:
    """Shadow three methods on this parser object, for one parse."""
    get_values, get_value = parser._get_values, parser._get_value

    def watched_values(action: Action, strings: list[str]) -> Any:
        if isinstance(action, HELP):
            raise XPError(f"{action.option_strings[-1]} asks for a message, not for an XP.")
        if strings or action.option_strings:
            earlier = [] if type(action) is argparse._StoreAction else typed.get(action.dest, [])
            typed[action.dest] = [*earlier, *(strings or action.option_strings[:1])]
            uses = given.setdefault(action.dest, [])
            if type(action).__module__ != "argparse":
                uses.append([action.option_strings[:1], list(strings)])
        return get_values(action, strings)

    def unopened_value(action: Action, string: str) -> Any:
        return string if opens_file(action) else get_value(action, string)

    parser.error, parser._get_values = _refuse, watched_values
    if not open_files:
        parser._get_value = unopened_value


def _revive(parser: ArgumentParser, namespace: argparse.Namespace, key: str, value: Any) -> Any:
    """JSON data as the type that the program expects, such as a path, an enum or a tuple."""
    actions = [action for action in all_actions(parser) if action.dest == key]
    if not actions and not hasattr(namespace, key):
        raise unknown_argument(parser, key)
    current: Any = getattr(namespace, key, None)

    def revive(item: Any) -> Any:
        for action in actions:
            enum = action.type if isinstance(action.type, type(Enum)) else ()
            for known in (action.const, *(action.choices or enum)):
                if type(plain := jsonable(known)) is type(item) and plain == item:
                    return known
            if isinstance(item, str) and callable(action.type) and not opens_file(action):
                with suppress(Exception):
                    if jsonable(converted := action.type(item)) == item:
                        return converted
        if isinstance(item, list):
            return [revive(each) for each in item]
        if isinstance(current, Enum):
            return next((each for each in type(current) if jsonable(each) == item), item)
        return type(current)(item) if hasattr(current, "__fspath__") and item else item

    revived = revive(value)
    is_container = isinstance(revived, list) and type(current) in (tuple, set, frozenset)
    return type(current)(revived) if is_container else revived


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
