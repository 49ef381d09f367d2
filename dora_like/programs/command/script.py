"""A plain script as an XP, named by its path and arguments. `main` runs any script."""

import os
import runpy
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dora_like import distrib
from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.errors import XPError
from dora_like.identity.schema import Description, Schema
from dora_like.programs.main import DecoratedMain
from dora_like.runtime.xp import XP
from dora_like.versions.recording import named


class ScriptSchema(Schema):
    """`argv` is the script's path from `root`, then its arguments."""

    def __init__(self) -> None:
        self.dora, self.root = DoraConfig(), os.getcwd()

    def describe(self, argv: Sequence[str]) -> Description:
        if not argv:
            raise XPError("name the script to run: `xp run --script FILE -- ARGUMENTS`.")
        config = self.build(argv, {})
        delta = [(key, value) for key, value in config.items() if value]
        return Description(list(argv), delta, config, config, frozenset(config), list(argv), {})

    def build(self, argv: Sequence[str], values: Mapping[str, Any]) -> dict[str, str]:
        return {"script": argv[0], "args": shlex.join(argv[1:])}

    def to_argv(self, values: Mapping[str, Any]) -> list[str]:
        return [f"--{key}={value}" for key, value in values.items()]

    def merge(self, argv: Sequence[str], later: Sequence[str]) -> list[str]:
        return [*argv, *later]

    def reproduce(self, argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
        return list(argv)

    def slurm(self, argv: Sequence[str] = ()) -> SlurmConfig:
        return SlurmConfig()

    def all_values(self, xp: XP) -> Iterable[tuple[str, Any]]:
        words = [os.path.join(self.root, xp.argv[0]), *xp.argv[1:]]
        return named.in_command(words, os.getcwd(), os.fspath(self.root))

    def call(self, function: Callable[..., Any], xp: XP, values: Mapping[str, Any]) -> Any:
        return function(os.path.join(self.root, xp.argv[0]), xp.argv[1:])


def _run(path: str, arguments: Sequence[str]) -> None:
    distrib.set_distrib_env()
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")


schema = ScriptSchema()
main = DecoratedMain(_run, schema)
main.target = f"{__name__}:main"
