"""A digest of the code that gives a program its defaults.

While it is unchanged, a default that differs must depend on the machine. So it covers the entry
module, the project's modules that declare arguments, and those that they take constants from.
"""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from dora_like.registry.signature import digest

_ASSIGNED = re.compile(r"^(\w+) *[:=]", re.MULTILINE)
_IMPORTED = re.compile(r"^\s*(?:from|import)\s(?:[^\n(]*\([^)]*\)|[^\n]*)", re.MULTILINE)


class Sources:
    """`declares(module, source)` says whether a module declares arguments or fields."""

    def __init__(self, entry: str, declares: Callable[[ModuleType, str], bool]) -> None:
        self._entry, self._declares = sys.modules.get(entry), declares
        # Read now: by the time it is needed, the file may no longer be what was imported.
        self._text = _source(self._entry) if self._entry else ""
        self._digest: str | None = None

    def digest(self) -> str:
        """Empty if there is no source, as in a notebook."""
        if self._digest is None:
            self._digest = digest(ascii(sorted(self._texts()))) if self._text else ""
        return self._digest

    def _texts(self) -> set[str]:
        assert self._entry is not None
        project = _project_modules(self._entry)
        # Only what the entry module imports counts: a grid or a job loads other modules too.
        reached, queue = {self._entry: self._text}, [self._entry]
        imports: dict[ModuleType, list[ModuleType]] = {}
        while queue:
            module = queue.pop()
            words = set(re.findall(r"\w+", " ".join(_IMPORTED.findall(reached[module]))))
            imports[module] = [each for each in project if _leaf(each) in words]
            for imported in imports[module]:
                if imported not in reached:
                    reached[imported] = _source(imported)
                    queue.append(imported)
        texts = set()
        for module, text in reached.items():
            if module is self._entry or self._declares(module, text):
                used = set(re.findall(r"\w+", text))
                lenders = [m for m in imports[module] if used & _constants(m, reached[m])]
                texts |= {text, *(reached[lender] for lender in lenders)}
        return texts


def _project_modules(entry: ModuleType) -> list[ModuleType]:
    """The loaded modules under the entry module's top package, or beside a lone script."""
    root = os.path.dirname(os.path.abspath(entry.__file__ or ""))
    for _ in range((entry.__package__ or "").count(".")):
        root = os.path.dirname(root)
    paths = {
        module: vars(module).get("__file__") or ""
        for module in list(sys.modules.values())
        if type(module) is ModuleType
    }
    return [
        module
        for module, path in paths.items()
        if path.startswith(root + os.sep) and "site-packages" not in path[len(root) :]
    ]


def _leaf(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2]


def _constants(module: ModuleType, text: str) -> set[str]:
    data = (int, float, str, list, tuple, dict, os.PathLike)
    return {name for name in _ASSIGNED.findall(text) if isinstance(vars(module).get(name), data)}


def _source(module: ModuleType) -> str:
    path = getattr(module, "__file__", None) or ""
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""
