"""The arguments that a launcher holds, each with the line of the grid file that bound it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dora_like import hooks
from dora_like.errors import XPError
from dora_like.programs.main import DecoratedMain


def located(error: XPError, line: str) -> XPError:
    return XPError(f"{line.removeprefix(os.getcwd() + os.sep)}: {error}")


@dataclass
class Binding:
    """One `bind`, on top of those before it."""

    before: "Binding | None"
    values: list[Any]
    line: str
    argv: list[str] | None = None

    def chain(self) -> list["Binding"]:
        chain = [self]
        while chain[-1].before:
            chain.append(chain[-1].before)
        return chain

    def to_argv(self, main: DecoratedMain) -> list[str]:
        argv: list[str] = []
        for binding in reversed(self.chain()):
            if binding.argv is None:
                binding.argv = argv
                try:
                    for value in binding.values:
                        binding.argv = main.schema.merge(binding.argv, main.value_to_argv(value))
                except XPError as error:
                    raise located(error, binding.line) from None
            argv = binding.argv
        if hooks.SENT_FOLDER in " ".join(argv):
            argv = hooks.load("remote", "arguments").arguments_without_tree(argv)
        return argv

    def on(self, argv: list[str]) -> "Binding":
        """The same values, for a program whose arguments start with these."""
        binding = Binding(None, [], self.line, list(argv))
        for one in reversed(self.chain()):
            binding = Binding(binding, one.values, one.line)
        return binding

    def blame(self, error: XPError) -> str:
        """The line that bound the key which the error names first."""
        lines = {}
        for binding in reversed(self.chain()):
            for value in binding.values:
                keys = (
                    value if isinstance(value, Mapping) else re.findall(r"[\w.]+(?==)", str(value))
                )
                lines.update(dict.fromkeys(map(str, keys), binding.line))
        words = (word.rstrip(".") for word in re.findall(r"\w[\w./@]*", str(error)))
        return next((lines[word] for word in words if word in lines), self.line)
