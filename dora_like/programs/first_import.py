"""Whether a program's import depends on its arguments, as with two-stage parsing.

Such a program has other defaults for each XP, so one import cannot describe them all.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from dora_like.identity.schema import Description, Schema
from dora_like.process.arguments import WatchedArguments, present_words

if TYPE_CHECKING:
    from dora_like.programs.reimport import Reimporter


class FirstImport:
    """The import of `module` that is making `main` in this process.

    `may_read` judges by the source. It is asked only if nobody has watched this import.
    """

    def __init__(
        self, main: object, module: str, schema: Schema, may_read: Callable[[], bool]
    ) -> None:
        self._main, self._module, self._schema, self._may_read = main, module, schema, may_read
        self.argv = present_words()[1:]  # The arguments that this process's `main` is right for.
        self._watch = sys.argv if isinstance(sys.argv, WatchedArguments) else None
        self._folder = "" if schema.program else os.getcwd()

    def reads_arguments(self) -> bool:
        if self._watch is not None:
            is_read = not self._watch.is_watched and self._watch.unaffected is not None
            return is_read and bool(self._name())
        return bool(self._name()) and self._may_read() and self._reimporter.reads_arguments

    def differs_for(self, argv: Sequence[str]) -> bool:
        """Return True if an import with these arguments may give another program than ours."""
        return list(argv) != self.argv and self.reads_arguments()

    def describe(self, argv: Sequence[str]) -> Description:
        """Return what these arguments mean to a program that was imported with them."""
        return self._reimporter.describe(argv)

    def refresh(self) -> None:
        if "_reimporter" in vars(self):
            self._reimporter.forget()

    def _name(self) -> str:
        """Return the name of `main` in its module, or nothing if no import would give it again."""
        if self._schema.program or self._module == "__main__":
            return ""
        names = getattr(sys.modules.get(self._module), "__dict__", {})
        if getattr(names.get("__spec__"), "_initializing", False):
            return ""
        return next((name for name, value in names.items() if value is self._main), "")

    @cached_property
    def _reimporter(self) -> "Reimporter":
        from dora_like.programs.reimport import Reimporter  # Few programs need it.

        unaffected = None if self._watch is None else self._watch.unaffected
        target = f"{self._module}:{self._name()}"
        return Reimporter(target, self._folder, self._schema, unaffected or frozenset())
