"""A digest of the code that gives a program its defaults.

While it is unchanged, a default that differs must depend on the machine. So it covers the entry
module, the project's modules that declare arguments, and those that they take constants from. A
second part, after a colon, covers the helpers that compute defaults, and nothing else.
"""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from dora_like.identity.helpers import Helpers
from dora_like.identity.signature import digest

_ASSIGNED = re.compile(r"^(\w+) *[:=]", re.MULTILINE)
_IMPORTED = re.compile(r"^\s*(?:from|import)\s(?:[^\n(]*\([^)]*\)|[^\n]*)", re.MULTILINE)


class Sources:
    """`declares(module, source)` says whether a module declares arguments or fields."""

    def __init__(self, entry: str, declares: Callable[[ModuleType, str], bool]) -> None:
        self._entry, self._declares = sys.modules.get(entry), declares
        # Read now: by the time it is needed, the file may no longer be what was imported.
        self._text = _source(self._entry) if self._entry else ""
        self._digest: str | None = None
        self._helpers: dict[str, list[str]] = {}

    def digest(self) -> str:
        """Empty if there is no source, as in a notebook."""
        if self._digest is None:
            self._digest = ""
            if self._text:
                texts, declaring = self._texts()
                self._helpers = Helpers(self._editable_source).by_name(declaring)
                self._digest = f"{digest(ascii(sorted(texts)))}:{digest(ascii(self._helpers))}"
        return self._digest

    def helper_of(self, key: str) -> str:
        """A digest of the code that computes this key's default."""
        self.digest()
        own = self._helpers.get(key.rpartition(".")[2]) or self._helpers.get("")
        return digest(ascii([own, self._helpers.get("*")]))[:16]

    def _editable_source(self, module: ModuleType) -> str:
        if module is self._entry:
            return self._text
        path = vars(module).get("__file__") or ""
        is_installed = "-packages/" in path or path.startswith(os.path.dirname(os.__file__) + "/")
        return "" if is_installed or not path.endswith(".py") else _source(module)

    def _texts(self) -> tuple[set[str], list[ModuleType]]:
        """Also the modules that declare defaults."""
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
        texts, declaring = set(), []
        for module, text in reached.items():
            if module is self._entry or self._declares(module, text):
                used = set(re.findall(r"\w+", text))
                lenders = [m for m in imports[module] if used & _constants(m, reached[m])]
                texts |= {text, *(reached[lender] for lender in lenders)}
                declaring.append(module)
        return texts, declaring


def same_code(recorded: str, today: str) -> bool:
    """The first release recorded only the first part."""
    return bool(today) and recorded in (today, today.partition(":")[0])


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
