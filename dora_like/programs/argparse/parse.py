"""Running a user's parser without letting it print, exit or open files.

argparse has no public way to list its actions or to say which arguments were given, so this
package uses private names. Those have not changed from Python 3.2 to 3.14.
"""

import argparse
import json
import threading
from argparse import Action, ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

from dora_like.errors import XPError, did_you_mean
from dora_like.identity.signature import jsonable

# `--xp_set=KEY=JSON` gives a key a value that the parser's own flags cannot spell.
SET = "--xp_set="
HELP = (argparse._HelpAction, argparse._VersionAction)
_hooking = threading.RLock()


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
