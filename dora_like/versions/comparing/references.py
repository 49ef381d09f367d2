"""What today's code refers to, read from its text.

An attempt records what it really uses. `xp accept` has no attempt to go by for the files that an
edit brings in, or for an XP of an earlier release. So it follows imports and names, and takes too
much rather than too little.
"""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from dora_like.registry.store import Registry
from dora_like.versions.comparing import config_text, syntax
from dora_like.versions.comparing.today import Checkout
from dora_like.versions.startup.fingerprints import is_secret_name
from dora_like.versions.startup.installed import Site

_IMPORTS_BY_NAME = ("import_module", "__import__", "iter_modules", "walk_packages", "run_module")
_OURS = ("dora_like", "dora")
_LONGEST_PATH = 250


class Reference(NamedTuple):
    """A file of the project, or else a package with the folder that it is installed in."""

    name: str
    site: str = ""


class References:
    def __init__(self, registry: Registry, checkout: Checkout, sites: Iterable[str]) -> None:
        self._checkout, self._places = checkout, [*sites, *sys.path]
        self._registry = os.path.realpath(registry.dir)
        self._is_file, self.of_file = cache(self._is_a_file), cache(self._of_file)

    def closure(
        self, first: Iterable[Reference], known: Iterable[Reference] = ()
    ) -> set[Reference]:
        """Return these and all that they lead to, except by way of the files that are `known`."""
        found, waiting, passed = set(), list(first), set(known)
        while waiting:
            if (one := waiting.pop()) not in found and one not in passed:
                found.add(one)
                waiting += () if one.site else self.of_file(one.name)
        return found

    def _of_file(self, name: str) -> set[Reference]:
        is_text = name.endswith((".py", ".sh")) or config_text.is_config(name)
        return self.of_text(name, self._checkout.read(name) or b"") if is_text else set()

    def of_text(self, name: str, content: bytes) -> set[Reference]:
        if syntax.is_python(name):
            with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return set(self._of_python(name, ast.parse(content)))
            return set()
        text = re.sub(r"(?m)(^|\s)#.*", "", content[: 1 << 16].decode(errors="replace"))
        return self.of_words(re.findall(r"[\w./-]+", text), os.path.dirname(name))

    def of_words(self, words: Iterable[str], folder: str = "") -> set[Reference]:
        """Return the files that these name, as paths or as dotted names such as a `_target_`."""
        found: set[Reference] = set()
        for word in set(words):
            paths = (os.path.normpath(os.path.join(base, word)) for base in ("", folder))
            found.update(Reference(path) for path in paths if self._is_file(path))
            if re.fullmatch(r"\w+([.:]\w+)+", word):
                found.update(self.of_module(word.replace(":", "."), folder))
        return found

    def of_module(self, dotted: str, folder: str = "") -> Iterator[Reference]:
        """Yield what importing it runs. Its last parts may be the names of definitions."""
        parts = dotted.split(".")
        if own := [one for base in {"", "src", folder} for one in self._modules(base, parts)]:
            yield from own
        elif parts[0] not in (*_OURS, *sys.stdlib_module_names):
            owners = ((site.owner(parts[0]), site.folder) for site in self._sites)
            yield from [Reference(*pair) for pair in owners if pair[0]][:1]

    def _modules(self, base: str, parts: list[str]) -> Iterator[Reference]:
        for count in range(1, len(parts) + 1):
            stem = os.path.normpath(os.path.join(base, *parts[:count]))
            paths = (os.path.normpath(path) for path in (f"{stem}.py", f"{stem}/__init__.py"))
            yield from map(Reference, filter(self._is_file, paths))

    def _of_python(self, name: str, tree: ast.Module) -> Iterator[Reference]:
        folder, strings = os.path.dirname(name), []
        prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (r for one in node.names for r in self.of_module(one.name, folder))
            elif isinstance(node, ast.ImportFrom):
                yield from self._of_import(node, folder)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings += [node.value] * (id(node) not in prose)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_IMPORTS_BY_NAME):
                first = getattr(node.args[0], "value", None) if node.args else None
                is_spelt_out = isinstance(first, str) and first[:1] != "."
                yield from self.of_module(str(first), folder) if is_spelt_out else self._near(name)
        yield from self.of_words(strings, folder)

    def _of_import(self, node: ast.ImportFrom, folder: str) -> Iterator[Reference]:
        for alias in node.names:
            parts = [*(node.module.split(".") if node.module else ()), alias.name]
            if node.level:
                yield from self._modules(os.path.join(folder, *[".."] * (node.level - 1)), parts)
            else:
                yield from self.of_module(".".join(parts), folder)

    def _near(self, name: str) -> Iterator[Reference]:
        """Yield every module that a computed import in this file could plausibly load."""
        top = os.path.dirname(name)
        while top and self._is_file(os.path.join(os.path.dirname(top), "__init__.py")):
            top = os.path.dirname(top)
        root = self._checkout.path("")
        for folder, inner, names in os.walk(self._checkout.path(top)):
            is_ours = "pyvenv.cfg" not in names and os.path.realpath(folder) != self._registry
            is_code = is_ours and (not names or any(map(syntax.is_python, names)))
            inner[:] = [
                one for one in inner if one.isidentifier() and one not in ("grids", "tests")
            ]
            if not (is_code or folder == self._checkout.path(top)):
                inner.clear()
                continue
            paths = (os.path.relpath(f"{folder}/{one}", root) for one in names)
            yield from map(Reference, filter(syntax.is_python, paths))

    def _is_a_file(self, name: str) -> bool:
        if len(name) > _LONGEST_PATH or "\0" in name or name.startswith(("/", "../")):
            return False
        path = self._checkout.path(name)
        if not os.path.isfile(path) or is_secret_name(os.path.basename(name)):
            return False
        return not os.path.realpath(path).startswith(f"{self._registry}/")

    @cached_property
    def _sites(self) -> list[Site]:
        sites = []
        for place in dict.fromkeys(map(self._checkout.path, filter(None, self._places))):
            with suppress(OSError):
                sites.append(Site(place))
        return [site for site in sites if site.has_packages]
