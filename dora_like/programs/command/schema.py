"""A command line as a program. Its arguments hold the whole command."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from dora_like.conf import PATH_LISTS, DoraConfig, SlurmConfig
from dora_like.errors import XPError
from dora_like.identity.schema import Description, Schema
from dora_like.programs.command.line import COMMAND_MAIN, RAW, SET, CommandLine, keyword_argv
from dora_like.programs.command.overriding import with_typed_keywords
from dora_like.programs.main import DecoratedMain
from dora_like.registry.records import nest
from dora_like.runtime.xp import COMMAND, XP

_OPTIONS = ("exclude", "metrics", "wandb")
_FOR_A_MAIN = ("added", "renamed", "share_xps_with")


class CommandSchema(Schema):
    """The arguments name every key, so none can drift. A job gives no `root`: it is there."""

    program = "command:"

    def __init__(self, dora: DoraConfig, root: Path | None) -> None:
        self.dora, self.root = dora, root

    def describe(self, argv: Sequence[str]) -> Description:
        line = CommandLine.parse(argv)
        line.to_run("", "")  # It refuses what the style cannot say.
        config = {COMMAND: shlex.join(line.words)}
        config |= {"xp.cwd": line.options.cwd} if line.options.cwd != "." else {}
        config |= {"xp.args": shlex.join(line.raw)} if line.raw else {}
        config |= line.values(excluded=False)
        config |= {"xp.last_args": shlex.join(line.last)} if line.last else {}
        delta, excluded = list(config.items()), line.values(excluded=True)
        return Description(
            list(argv), delta, config, config, frozenset(config), list(delta), excluded
        )

    def build(self, argv: Sequence[str], values: Mapping[str, Any]) -> Any:
        return nest(CommandLine.parse(argv).keywords)

    def to_argv(self, values: Mapping[str, Any]) -> list[str]:
        return keyword_argv(values)

    def merge(self, argv: Sequence[str], later: Sequence[str]) -> list[str]:
        for are_keywords, words in groupby(later, lambda word: word.startswith(SET)):
            if are_keywords:
                argv = [*argv, *words]
            else:
                line, rest = with_typed_keywords(CommandLine.parse(argv), list(words))
                argv = [*line.argv(), *(RAW + word for word in rest)]
        return CommandLine.parse(argv).argv()

    def reproduce(self, argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
        return list(argv)

    def without_excluded(self, argv: Sequence[str]) -> list[str]:
        line = CommandLine.parse(argv)
        return replace(line, keywords=line.values(excluded=False)).argv()

    def slurm(self, argv: Sequence[str] = ()) -> SlurmConfig:
        return SlurmConfig()

    def prepare(self, xp: XP) -> None:
        if self.root:  # A job is in its working folder already.
            from dora_like.programs.command.folder import provide_folder

            provide_folder(xp, self.root)

    def call(self, function: Callable[..., Any], xp: XP, values: Mapping[str, Any]) -> Any:
        return function(xp, self.root)


def _run(xp: XP, root: Path | None) -> None:
    from dora_like.programs.command.running import run_command

    run_command(xp, root)


def main_for(dora: DoraConfig, root: Path | None, line: CommandLine | None = None) -> DecoratedMain:
    """With the project's registry, and none of the settings that describe its own `main`."""
    options = (line or CommandLine([])).options
    dora = replace(
        dora, exclude=[], added={}, renamed={}, share_xps_with=None,
        metrics=options.metrics, wandb=options.wandb,
    )  # fmt: skip
    for name in PATH_LISTS:
        setattr(dora, name, list(dict.fromkeys([*getattr(dora, name), *getattr(options, name)])))
    made = DecoratedMain(_run, CommandSchema(dora, root))
    made.target, made.package = COMMAND_MAIN, root.name if root else ""
    made.place(None)
    return made


def default_options(dora: DoraConfig) -> dict[str, Any]:
    """Return the settings that are the defaults of `program`'s options."""
    return {name: value for name in _OPTIONS if (value := getattr(dora, name))}


def refuse_unusable_settings(dora: DoraConfig) -> None:
    """Check `[tool.xp]` in a project that has no `main`, and so only runs commands."""
    for name in _FOR_A_MAIN:
        if getattr(dora, name):
            raise XPError(f"[tool.xp] {name} is for a decorated `main`, and a command has none.")
