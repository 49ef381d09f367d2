"""`@argparse_main(parser)`: XPs from an argparse parser, and how their arguments are merged."""

import argparse
import os
import sys
from abc import ABC
from argparse import Action, ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from types import ModuleType
from typing import Any

from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.errors import XPError
from dora_like.identity.comparison import same
from dora_like.identity.schema import Description, Schema
from dora_like.identity.signature import PLAIN, jsonable, signed
from dora_like.programs.argparse.flags import (
    HELP,
    SET,
    Parsed,
    all_actions,
    all_parsers,
    commands_of,
    defaults_of,
    is_bare,
    opens_file,
    parse,
    read_set_flag,
    recorded_to_argv,
    set_flag,
    texts_for,
    to_argv,
)
from dora_like.programs.main import DecoratedMain
from dora_like.runtime.xp import XP


class FlagSchema(Schema, ABC):
    """What the entry points that take `--flags` share."""

    def __init__(self, dora: DoraConfig, slurm: SlurmConfig | None) -> None:
        self.dora, self.slurm_config = dora, slurm or SlurmConfig()

    def slurm(self, argv: Sequence[str] = ()) -> SlurmConfig:
        return self.slurm_config.checked()

    def excluded_among(self, keys: Mapping[str, Any]) -> frozenset[str]:
        return _matching(tuple(keys), tuple(self.dora.exclude))


@lru_cache(maxsize=64)
def _matching(keys: tuple[str, ...], patterns: tuple[str, ...]) -> frozenset[str]:
    return frozenset(key for key in keys if any(fnmatchcase(key, each) for each in patterns))


@contextmanager
def program_arguments(argv: Sequence[str]) -> Iterator[None]:
    """For programs that also read `sys.argv` themselves."""
    before, sys.argv = sys.argv, [*sys.argv[:1], *argv]
    try:
        yield
    finally:
        sys.argv = before


class ArgparseSchema(FlagSchema):
    def __init__(
        self, parser: argparse.ArgumentParser, dora: DoraConfig, slurm: SlurmConfig | None
    ) -> None:
        super().__init__(dora, slurm)
        self.parser = parser

    def describe(self, argv: Sequence[str]) -> Description:
        parsed = parse(self.parser, argv, open_files=False)
        values, defaults = vars(parsed.namespace), defaults_of(self.parser)
        hidden = self.excluded_among(values)
        config, delta, excluded, objects = {}, [], {}, {}
        for key, value in values.items():
            if key in hidden:
                if key in parsed.given and _differs(value, defaults.get(key)):
                    excluded[key] = jsonable(value)
                continue
            if type(value) in PLAIN:
                config[key] = value
            elif key in parsed.typed and value is not defaults.get(key):
                config[key], objects[key] = signed(value, parsed.typed[key])
            else:
                config[key] = jsonable(value)
            if _differs(value, defaults.get(key)):
                delta.append((key, config[key]))
        given = sorted(parsed.given.keys() - hidden)
        # An excluded flag's own action may have set other keys, and then it tells XPs apart.
        if (custom := [key for key in sorted(hidden) if parsed.given.get(key)]) and any(
            key not in parsed.given and _differs(values[key], _converted_default(self.parser, key))
            for key, _ in delta
        ):
            given += custom
        arguments = [[key, parsed.given[key] or config.get(key)] for key in given]
        named = frozenset(key for key in given if key in config)
        computed = frozenset(config)
        objects = {key: entry for key, entry in objects.items() if entry}
        return Description(
            list(argv), delta, config, config, named, arguments, excluded, computed, objects=objects
        )

    def build(self, argv: Sequence[str], values: Mapping[str, Any]) -> argparse.Namespace:
        parsed: Parsed = parse(self.parser, self.reproduce(argv, values), open_files=True)
        # The parser hands out its own default objects, and a program may change them.
        for key, value in vars(parsed.namespace).items():
            if type(value) in (list, dict, set):
                setattr(parsed.namespace, key, _copied(value))
        return parsed.namespace

    def to_argv(self, values: Mapping[str, Any]) -> list[str]:
        return to_argv(self.parser, values)

    def merge(self, argv: Sequence[str], later: Sequence[str]) -> list[str]:
        return merge(self.parser, argv, later, self.has_varying_defaults)

    def reproduce(self, argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
        if not values:
            return list(argv)
        today = vars(parse(self.parser, argv, open_files=False).namespace)
        known = {key: value for key, value in values.items() if key in today}
        flags = recorded_to_argv(self.parser, known)
        return self.merge(argv, flags)

    def without_excluded(self, argv: Sequence[str]) -> list[str]:
        parsed = parse(self.parser, argv, open_files=False)
        if not (dropped := self.excluded_among(parsed.given)):
            return list(argv)
        values = {
            k: v for k, v in vars(parsed.namespace).items() if k in parsed.given.keys() - dropped
        }
        kept = without(self.parser, argv, dropped, values)
        with suppress(XPError):
            typed = parse(self.parser, kept, open_files=False).typed
            if all(typed.get(key, ["null"]) == ["null"] for key in dropped):
                return kept
        # They may be in a file of arguments, or joined to other short flags.
        raise XPError(
            f"its excluded {', '.join(sorted(dropped))} cannot be taken out of its arguments as "
            "they are written"
        )

    def spelling(self, key: str) -> str:
        flags = (
            flag for a in all_actions(self.parser) if a.dest == key for flag in a.option_strings
        )
        return next((flag[2:] for flag in flags if flag.startswith("--")), key)

    def all_values(self, xp: XP) -> Iterable[tuple[str, Any]]:
        argv = self.reproduce(xp.argv, xp.values)
        return vars(parse(self.parser, argv, open_files=False).namespace).items()

    def call(self, function: Callable[..., Any], xp: XP, values: Mapping[str, Any]) -> Any:
        with program_arguments(xp.argv):
            return function()

    def declares_defaults(self, module: ModuleType, source: str) -> bool:
        return "add_argument" in source or "set_defaults" in source

    def bypasses(self, argv: Sequence[str]) -> bool:
        return asks_for_help(self.parser, argv)

    def bypass(self, function: Callable[..., Any], argv: Sequence[str]) -> Any:
        return self.parser.parse_args(argv)


def _converted_default(parser: argparse.ArgumentParser, key: str) -> Any:
    for action in all_actions(parser):
        if action.dest == key and isinstance(default := action.default, str):
            return default if opens_file(action) else parser._get_value(action, default)
    return parser.get_default(key)


def _differs(value: Any, default: Any) -> bool:
    try:
        return bool(value != default)
    except (ValueError, RuntimeError):  # Arrays and tensors compare element by element.
        return bool(jsonable(value) != jsonable(default))


def _copied(container: Any) -> Any:
    try:
        return deepcopy(container)
    except TypeError:  # It holds open files.
        return container


class FlagMain(DecoratedMain):
    """A `main` whose Slurm config was given to its decorator."""

    schema: FlagSchema

    @property
    def slurm(self) -> SlurmConfig:
        return self.schema.slurm_config

    @slurm.setter
    def slurm(self, slurm: SlurmConfig) -> None:
        self.schema.slurm_config = slurm


class ArgparseMain(FlagMain):
    """The program takes no argument, and reads `get_xp().cfg`."""

    def __init__(
        self,
        main: Callable[..., Any],
        dora: DoraConfig,
        parser: argparse.ArgumentParser,
        slurm: SlurmConfig | None = None,
        use_underscore: bool = True,
    ) -> None:
        super().__init__(main, ArgparseSchema(parser, dora, slurm))
        self.parser, self.use_underscore = parser, use_underscore


def argparse_main(
    parser: argparse.ArgumentParser,
    *,
    dir: str | os.PathLike[str] = "./outputs",
    exclude: Sequence[str] = (),
    slurm: SlurmConfig | None = None,
    shared: str | os.PathLike[str] | None = None,
    use_underscore: bool = True,
    **dora_config: Any,
) -> Callable[[Callable[..., Any]], ArgparseMain]:
    """Decorate a program's `main`. Other keywords are fields of `DoraConfig`.

    `use_underscore` is accepted for Dora's sake: the parser itself says how each flag is spelt.
    """
    if not isinstance(parser, argparse.ArgumentParser):
        raise XPError("argparse_main needs the parser: write `@argparse_main(parser)`.")
    dora = DoraConfig().update({"dir": dir, "exclude": exclude, "shared": shared, **dora_config})
    return lambda main: ArgparseMain(main, dora, parser, slurm, use_underscore)


@dataclass
class _Use:
    """One flag and its values. `action` is None for a flag that the parser does not know."""

    dest: str
    words: list[str]
    action: Action | None = None
    wants: float = 0  # How many more values it can take.


@dataclass
class _Line:
    uses: list[_Use] = field(default_factory=list)
    bare: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)  # A subcommand and all after it.
    escaped: list[str] = field(default_factory=list)  # `--` and all after it.


def asks_for_help(parser: ArgumentParser, argv: Sequence[str]) -> bool:
    flags = argv[: argv.index("--")] if "--" in argv else argv
    parsers = list(all_parsers(parser))
    return any(isinstance(_action_of(each, flag), HELP) for flag in flags for each in parsers)


def merge(
    parser: ArgumentParser,
    argv: Sequence[str],
    later: Sequence[str],
    defaults_vary: Callable[[], bool] = lambda: False,
) -> list[str]:
    """Join two lists so that the later one wins, also where argparse would add them up.

    If the `defaults_vary` with the arguments, a value at this parser's default must be said too.
    """
    old = _split(parser, argv)
    is_cut = bool(old.uses and old.uses[-1].wants and old.uses[-1].words == [argv[-1]])
    if is_cut and later and is_bare(later[0]):
        return [*argv, *later]  # A flag and its value, bound one after the other.
    new = _split(parser, later)
    overridden = {use.dest for use in new.uses}
    for group in parser._mutually_exclusive_groups:
        if any(use.action in group._group_actions for use in new.uses):
            overridden.update(action.dest for action in group._group_actions)
    if new.bare:  # They fill a positional that an export has left without a value.
        positionals = (action.dest for action in parser._actions if not action.option_strings)
        left = [use.words for use in old.uses]
        overridden.update(dest for dest in positionals if [set_flag(dest, None)] in left)
    uses = [use for use in old.uses if use.dest not in overridden] + _after_resets(new.uses)
    uses = [use for use in uses if not _is_needless(parser, use) or defaults_vary()]
    bare = _positionals(parser, old.bare, new.bare, uses)
    command = _command(parser, old.command, new.command, uses, defaults_vary)
    if command:  # A flag that takes any number of values would swallow the subcommand.
        uses.sort(key=lambda use: not use.wants)
    words = [word for use in uses for word in use.words]
    escaped = new.escaped or old.escaped
    if escaped and not command:  # argparse wants one positional's words side by side.
        return [*words, "--", *bare, *escaped[1:]]
    return [*bare, *words, *command, *escaped]


def without(
    parser: ArgumentParser, argv: Sequence[str], dropped: Set[str], values: Mapping[str, Any]
) -> list[str]:
    """Return the arguments without those of the destinations `dropped`. One that is required gets
    None, so that the rest still parses. `values` has what the arguments give to the others."""
    line = _split(parser, argv)
    words = [word for use in line.uses if use.dest not in dropped for word in use.words]
    actions = [action for action in parser._actions if action.nargs != argparse.PARSER]
    words += [set_flag(a.dest, None) for a in actions if a.dest in dropped and a.required]
    positionals = [action.dest for action in actions if not action.option_strings]
    if not dropped.isdisjoint(positionals):  # The others would move up into its place.
        words += [set_flag(dest, values[dest]) for dest in positionals if dest in values]
        line.bare = line.escaped = []
    if line.command:
        name, *rest = line.command
        line.command = [name, *without(commands_of(parser).choices[name], rest, dropped, values)]
    return [*line.bare, *words, *line.command, *line.escaped]


def _action_of(parser: ArgumentParser, word: str) -> Action | None:
    actions, flag = parser._option_string_actions, word.partition("=")[0]
    if flag in actions or not flag.startswith("--"):
        return actions.get(flag) or actions.get(flag[:2])
    matches = {id(action): action for name, action in actions.items() if name.startswith(flag)}
    return matches.popitem()[1] if len(matches) == 1 and parser.allow_abbrev else None


def _split(parser: ArgumentParser, argv: Sequence[str]) -> _Line:
    line, commands = _Line(), commands_of(parser)
    for index, word in enumerate(argv):
        last = line.uses[-1] if line.uses else None
        if word == "--":
            line.escaped = list(argv[index:])
            break
        if word.startswith(SET):
            line.uses.append(_Use(read_set_flag(word)[0], [word]))
        elif word[:1] in parser.prefix_chars and word[1:] and (use := _use_of(parser, word)):
            line.uses.append(use)
        elif last and last.wants and (last.action or not commands or word not in commands.choices):
            last.words.append(word)
            last.wants -= 1
        elif commands and word in commands.choices:
            line.command = list(argv[index:])
            break
        else:
            line.bare.append(word)
    return line


def _use_of(parser: ArgumentParser, word: str) -> _Use | None:
    action = _action_of(parser, word)
    if action is None:
        if is_bare(word) or (" " in word and "=" not in word):
            return None
        return _Use(word.partition("=")[0], [word], None, 0 if "=" in word else float("inf"))
    has_value = "=" in word or not (word.startswith("--") or word in action.option_strings)
    return _Use(action.dest, [word], action, 0 if has_value else _most_values(action))


def _most_values(action: Action) -> float:
    if isinstance(action.nargs, int):
        return action.nargs
    return 1 if action.nargs in (None, "?") else float("inf")


def _after_resets(uses: list[_Use]) -> list[_Use]:
    """Within one list, too, the last of a flag and an `--xp_set` of the same key wins."""
    if not any(use.words[0].startswith(SET) for use in uses):
        return uses
    kept: list[_Use] = []
    for use in uses:
        kept = [e for e in kept if e.dest != use.dest or (e.action and use.action)] + [use]
    return kept


def _is_needless(parser: ArgumentParser, use: _Use) -> bool:
    """An `--xp_set` to the default has done its work once it has displaced earlier flags."""
    if not use.words[0].startswith(SET):
        return False
    action = next((each for each in parser._actions if each.dest == use.dest), None)
    if action is None or action.required or not action.option_strings:
        return False
    default = parser._defaults.get(use.dest) if action.default is None else action.default
    is_converted = isinstance(default, str) and action.type is not None
    return not is_converted and same(jsonable(default), read_set_flag(use.words[0])[1])


def _positionals(
    parser: ArgumentParser, old: list[str], new: list[str], uses: list[_Use]
) -> list[str]:
    """The bare words. Takes from `uses` each `--xp_set` that can become some."""
    actions = [a for a in parser._actions if not a.option_strings and a.nargs != argparse.PARSER]
    if not actions:
        return old + new
    is_full = len(old) + len(new) > sum(map(_most_values, actions))
    bare = new + old[len(new) :] if is_full else old + new
    words: list[str] = []
    for index, action in enumerate(actions):
        needed_later = sum(each.nargs in (None, "+") for each in actions[index + 1 :])
        count = int(min(_most_values(action), max(len(bare) - needed_later, action.required)))
        own, bare = bare[:count], bare[count:]
        use = next((each for each in uses if each.dest == action.dest), None)
        texts = texts_for(action, read_set_flag(use.words[0])[1], False) if use else None
        if use and texts and all(map(is_bare, texts)):
            uses.remove(use)
            own = texts
        if not own:
            break
        words += own
    return words + bare


def _command(
    parser: ArgumentParser,
    old: list[str],
    new: list[str],
    uses: list[_Use],
    defaults_vary: Callable[[], bool],
) -> list[str]:
    """The subcommand and its arguments. Takes from `uses` those that are its."""
    commands = commands_of(parser)
    if commands is None:
        return []
    for use in [each for each in uses if each.dest == commands.dest]:
        name = read_set_flag(use.words[0])[1]
        if isinstance(name, str) and name in commands.choices:
            uses.remove(use)
            new = [name]
    if not old and not new:
        return []
    name = (new or old)[0]
    own = {action.dest for action in parser._actions} | parser._defaults.keys()
    passed = [use for use in uses if use.dest not in own]
    uses[:] = [use for use in uses if use.dest in own]
    later = [word for use in passed for word in use.words]
    earlier = old[1:] if old[:1] == [name] else []
    subparser = commands.choices[name]
    passed_on = merge(subparser, earlier, later, defaults_vary)
    return [name, *merge(subparser, passed_on, new[1:], defaults_vary)]
