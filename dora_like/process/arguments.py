"""Noticing that a program reads `sys.argv` while it is being imported."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from dora_like.process.import_path import is_editable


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
    try:
        yield arguments
    finally:
        arguments.is_watched = False
        sys.argv = present_words() if argv is None else before
