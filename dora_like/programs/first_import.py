"""Whether a program's import depends on its arguments, as with two-stage parsing.

Such a program has other defaults for each XP, so one import cannot describe them all.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any, Protocol

from dora_like.identity.schema import Description, Schema
from dora_like.process.import_path import is_editable

_handed_out: list[list[str]] = []  # A module keeps one of these after `from sys import argv`.


def _noting(name: str) -> Callable[..., Any]:
    def method(self: "WatchedArguments", *args: Any) -> Any:
        if (name, args) != ("__getitem__", (0,)):
            self.note_a_read(sys._getframe(1), is_of_the_words=name != "__len__")
        return getattr(list, name)(self, *args)

    return method


class WatchedArguments(list[str]):
    """It stands for `sys.argv` during the import of `module`."""

    __getitem__, __iter__, __contains__, __add__, __len__, copy, index, count, pop = map(
        _noting,
        "__getitem__ __iter__ __contains__ __add__ __len__ copy index count pop".split(),  # noqa: SIM905
    )

    def __init__(self, words: Sequence[str], module: str) -> None:
        super().__init__(words)
        self._package, self.is_watched = module.partition(".")[0], True
        self.were_read = False  # By the program or by a library.
        # Set once the program itself has read them: the modules that were complete by then.
        self.unaffected: frozenset[str] | None = None

    def note_a_read(self, frame: FrameType, is_of_the_words: bool) -> None:
        if not self.is_watched or self.unaffected is not None:
            return
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if is_the_programs(frame.f_globals, self._package):
            modules = list(sys.modules.items())
            self.unaffected = frozenset(name for name, one in modules if not _is_loading(one))
        self.were_read |= is_of_the_words or self.unaffected is not None


def is_the_programs(names: dict[str, Any], package: str) -> bool:
    """Return True if these globals are of the program's own package, or of a file of the user's."""
    name, path = str(names.get("__name__")), names.get("__file__")
    if name.partition(".")[0] == package != "dora_like":
        return True
    return name != "__main__" and is_editable(path)


def _is_loading(module: object) -> bool:
    return getattr(getattr(module, "__dict__", {}).get("__spec__"), "_initializing", False)


def present_words() -> list[str]:
    """Return `sys.argv`, in a way that does not count as a read."""
    return list.copy(sys.argv) if isinstance(sys.argv, list) else list(sys.argv)


@contextmanager
def watched(module: str, argv: Sequence[str] | None = None) -> Iterator[WatchedArguments]:
    """Watch an import. With `argv`, the import sees those arguments in place of the process's."""
    before = present_words()
    sys.argv = arguments = WatchedArguments(
        before if argv is None else [*before[:1], *argv], module
    )
    _handed_out.append(arguments)
    try:
        yield arguments
    finally:
        arguments.is_watched = False
        sys.argv = present_words() if argv is None else before


def pose_as_program(argv: Sequence[str]) -> None:
    """Lightning starts more ranks from `__main__` and `sys.argv`, which would be `xp` itself."""
    for words in (sys.argv, *_handed_out):
        words[1:] = argv
    sys.modules["__main__"].__spec__ = ModuleSpec("dora_like.programs.again", None)


class LaterImports(Protocol):
    """Imports the program again, in other processes."""

    @property
    def reads_arguments(self) -> bool: ...

    def describe(self, argv: Sequence[str]) -> Description: ...

    def forget(self) -> None: ...


class FirstImport:
    """The import of `module` that is making `main` in this process.

    `may_read` judges by the source. It is asked only if nobody has watched this import.
    """

    def __init__(
        self,
        main: object,
        module: str,
        schema: Schema,
        may_read: Callable[[], bool],
        later: Callable[[str, str, Schema, frozenset[str]], LaterImports],
    ) -> None:
        self._later = later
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
    def _reimporter(self) -> LaterImports:
        unaffected = None if self._watch is None else self._watch.unaffected
        target = f"{self._module}:{self._name()}"
        return self._later(target, self._folder, self._schema, unaffected or frozenset())
