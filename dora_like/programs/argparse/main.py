"""`@argparse_main(parser)`: XPs from an argparse parser."""

import argparse
import os
import sys
from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from fnmatch import fnmatchcase
from functools import lru_cache
from types import ModuleType
from typing import Any

from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.errors import XPError
from dora_like.identity.schema import Description, Schema
from dora_like.identity.signature import PLAIN, jsonable, signed
from dora_like.programs.argparse.flags import recorded_to_argv, to_argv
from dora_like.programs.argparse.merge import asks_for_help, merge, without
from dora_like.programs.argparse.parse import Parsed, all_actions, defaults_of, opens_file, parse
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
        return merge(self.parser, argv, later)

    def reproduce(self, argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
        if not values:
            return list(argv)
        today = vars(parse(self.parser, argv, open_files=False).namespace)
        known = {key: value for key, value in values.items() if key in today}
        flags = recorded_to_argv(self.parser, known)
        return merge(self.parser, argv, flags)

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
