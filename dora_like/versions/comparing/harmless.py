"""The setting `harmless`, as it is today, with no import of the program that sets it.

The registry has its value as of the program's last import. An edit since then is read from the
text, if the value is written out there.
"""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from dora_like.registry.records import AllDeclarations
from dora_like.registry.store import Registry
from dora_like.registry.used import Used
from dora_like.versions.comparing import config_text
from dora_like.versions.comparing.hydra_files import Layer
from dora_like.versions.comparing.today import Checkout

_Files = tuple[tuple[str, str | None], ...]  # Each with its package, if it is one of Hydra's.


def matches(patterns: frozenset[str], name: str, is_package: bool) -> bool:
    """A pattern with no slash matches at any depth, and a folder covers its files."""
    if is_package:
        return any(fnmatchcase(_plain(name), _plain(pattern)) for pattern in patterns)
    parts = name.split("/")
    starts = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    for pattern in (one.removeprefix("./").rstrip("/") for one in patterns):
        forms = {pattern, pattern.replace("**/", "")}
        names = starts if "/" in pattern else parts
        if any(fnmatchcase(one, form) or one == form for one in names for form in forms):
            return True
    return False


def _plain(package: str) -> str:
    return re.sub(r"[_.]", "-", package).lower()


class Harmless:
    def __init__(self, registry: Registry, declared: AllDeclarations) -> None:
        self._registry, self._declared = registry, declared
        self._tests: dict[tuple[str, int], Callable[[str, bool], bool]] = {}
        self._written, self._matches = cache(_written), cache(matches)
        self._patterns, self._excluded = cache(self._patterns_in), cache(self._excluded_in)

    def test_for(
        self, program: str, record: Used, checkout: Checkout | None
    ) -> Callable[[str, bool], bool]:
        if (key := (program, id(record))) not in self._tests:
            patterns = self._patterns(program, _files(record), checkout)
            self._tests[key] = lambda name, is_package: self._matches(patterns, name, is_package)
        return self._tests[key]

    def _patterns_in(
        self, program: str, names: _Files, checkout: Checkout | None
    ) -> frozenset[str]:
        found = set(self._registry.dora.harmless)
        values = self._values("harmless", (*names, ("pyproject.toml", None)), checkout)
        found.update(pattern for value in values for pattern in value or ())
        programs, module = self._declared.programs, program.partition(":")[0]
        if module not in programs or module == "command":  # It has the settings of the project.
            return frozenset(found.union(*(one.harmless for one in programs.values())))
        is_readable = checkout and checkout.root and any(name.endswith(".py") for name, _ in names)
        if None in values or not is_readable:
            found.update(programs[module].harmless)
        return frozenset(found)

    def excluded(self, program: str, record: Used, checkout: Checkout | None) -> list[str]:
        """Return the setting `exclude` of a Hydra program."""
        return self._excluded(program, tuple(map(tuple, record.hydra)), checkout)

    def _excluded_in(self, program: str, names: _Files, checkout: Checkout | None) -> list[str]:
        written = (key for value in self._values("exclude", names, checkout) for key in value or ())
        return [*self._declared.of(program).excluded, *written]

    def _values(
        self, setting: str, names: _Files, checkout: Checkout | None
    ) -> list[list[str] | None]:
        if checkout is None:
            return []
        return [value for one in names for value in self._written(setting, checkout, *one)]


def _files(record: Used) -> _Files:
    python = ((name, None) for name in record.files if name.endswith(".py"))
    return (*python, *((path, package) for path, package in record.hydra))


def _written(
    setting: str, checkout: Checkout, name: str, package: str | None
) -> list[list[str] | None]:
    """Return each value that today's file gives the setting. One that is computed is None."""
    content = checkout.read(name) or b""
    if not re.search(setting.encode() + rb"|dora\.update|_main\([^@]*\*\*\w", content):
        return []
    values: list[Any] = [None]
    if package is not None:
        if layer := Layer.parse(content, package, ""):
            values = [value] if (value := layer.setting(setting)) else []
    elif name.endswith(".toml"):
        with suppress(ValueError, AttributeError):
            ours = config_text.parse_toml(content).get("tool", {}).get("xp", {})
            values = [ours[setting]] if setting in ours else []
    else:
        with suppress(SyntaxError, ValueError, RecursionError):
            values = list(_in_python(setting, ast.parse(content)))
    return list(map(_as_patterns, values))


def _in_python(setting: str, tree: ast.Module) -> Iterator[Any]:
    """Yield what our decorators and `main.dora` are given, and None for any other mention."""
    constants = {
        ast.unparse(node.targets[0]): node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
    }
    given: list[ast.AST] = []
    for node in tree.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith(
            f"dora.{setting}"
        ):
            given.append(node.value)
        for call in getattr(node, "decorator_list", ()):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("_main"):
                given += [one.value for one in call.keywords if one.arg in (setting, None)]
    for value in given:
        try:
            yield ast.literal_eval(constants.get(ast.unparse(value), value))
        except (ValueError, TypeError):
            yield None
    fields = (getattr(n, key, None) for n in ast.walk(tree) for key in ("arg", "attr", "value"))
    if sum(one == setting for one in fields) > len(given) or "dora.update(" in ast.unparse(tree):
        yield None


def _as_patterns(value: Any) -> list[str] | None:
    patterns = [value] if isinstance(value, str) else value
    is_a_list = isinstance(patterns, list | tuple | set)
    if is_a_list and all(isinstance(one, str) and "${" not in one for one in patterns):
        return list(patterns)
    return None
