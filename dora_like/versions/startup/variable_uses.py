"""What the source says of a variable: where it is read, and whether it only gives a default."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

from .reloading import run_at_import

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LONGEST_CHAIN = 5


def read_at_import(path: str) -> Iterator[tuple[str, int]]:
    """Yield the variables that a module's own statements read, each with its line."""
    for node in run_at_import(_parsed(path, _text(path))):
        name = None
        if isinstance(node, ast.Call) and node.args:
            is_a_get = _leaf(getattr(node.func, "value", None)) == "environ"
            name = node.args[0] if is_a_get or _leaf(node.func) == "getenv" else None
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            name = node.slice if _leaf(node.value) == "environ" else None
        elif isinstance(node, ast.Compare) and _leaf(node.comparators[0]) == "environ":
            name = node.left
        if isinstance(name, ast.Constant) and isinstance(name.value, str):
            yield name.value, name.lineno


class DefaultsTracer:
    """Follows a value through assignments and functions, in the program's `modules`.

    `keys` are the config's, or patterns of them.
    """

    def __init__(self, keys: Collection[str], modules: Iterable[str]) -> None:
        self._keys, self._modules = keys, list(modules)

    def is_only_one(self, path: str, line: int, name: str) -> bool:
        """Return True if what this line makes of the variable only reaches defaults of the keys."""
        tree = _parsed(path, _text(path))
        here = [node for node in ast.walk(tree) if getattr(node, "lineno", 0) == line]
        named = [node for node in here if isinstance(node, ast.Constant) and node.value == name]
        calls = [node for node in here if isinstance(node, (ast.Call, ast.Subscript))]
        nodes = named or calls[-1:]
        return bool(nodes) and all(self._reaches(path, node, _LONGEST_CHAIN) for node in nodes)

    def _reaches(self, path: str, node: ast.AST, steps: int) -> bool:
        above = list(_ancestors(node))
        if any(self._is_a_key(key) for key in _keys_given_by([node, *above])):
            return True
        statement = next(one for one in above if isinstance(one, ast.stmt))
        scope: ast.AST = next(one for one in above if isinstance(one, (*_FUNCTIONS, ast.Module)))
        names = [_leaf(one) for one in _targets(statement)]
        if isinstance(statement, ast.Return) and isinstance(scope, _FUNCTIONS):
            names, scope = [scope.name], above[-1]
        elif not all(isinstance(one, ast.Name) for one in _targets(statement)):
            return False
        uses = [use for name in names for use in self._uses(name, path, scope)]
        return bool(uses and steps) and all(self._reaches(*use, steps - 1) for use in uses)

    def _uses(self, name: str, path: str, scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
        scopes = {path: scope}
        if isinstance(scope, ast.Module):
            word = re.compile(rf"\b{name}\b".encode())
            texts = {one: _text(one) for one in {path, *self._modules}}
            scopes = {one: _parsed(one, text) for one, text in texts.items() if word.search(text)}
        for one, tree in scopes.items():
            for node in ast.walk(tree):
                if isinstance(node, ast.alias) and node.name == name and node.asname:
                    yield from self._uses(node.asname, one, tree) if node.asname != name else ()
                elif _leaf(node) == name and isinstance(getattr(node, "ctx", None), ast.Load):
                    # `args.workers` is no use of a variable `workers`, but `settings.WORKERS` is.
                    module = path.rpartition("/")[2].partition(".")[0]
                    owner = _leaf(getattr(node, "value", None))
                    if isinstance(node, ast.Name) or owner == module or not name.islower():
                        yield one, node

    def _is_a_key(self, name: str) -> bool:
        name = name.lstrip("-").replace("-", "_").rpartition(".")[2]
        return any(fnmatchcase(name, key) for key in self._keys)


def _keys_given_by(chain: list[ast.AST]) -> Iterator[str]:
    """Yield the names of the arguments or fields in whose default the first node lies."""
    for node, parent in zip(chain, chain[1:]):  # noqa: B905, RUF007 (Python 3.8 runs this.)
        if isinstance(node, ast.keyword) and isinstance(parent, ast.Call):
            if _leaf(parent.func) == "set_defaults":
                yield node.arg or ""
            elif node.arg == "default":
                words = [*parent.args, *(one.value for one in parent.keywords if one.arg == "dest")]
                yield from (str(one.value) for one in words if isinstance(one, ast.Constant))
        elif isinstance(node, ast.AnnAssign) and isinstance(parent, ast.ClassDef):
            yield _leaf(node.target)


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target]
    return statement.targets if isinstance(statement, ast.Assign) else []


def _leaf(node: ast.AST | None) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _ancestors(node: ast.AST) -> Iterator[ast.AST]:
    while "parent" in vars(node):
        node = vars(node)["parent"]
        yield node


def _text(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read() if path.endswith(".py") else b""
    return b""


@lru_cache(maxsize=32)
def _parsed(path: str, text: bytes) -> ast.Module:
    try:
        tree = ast.parse(text, path)
    except (SyntaxError, ValueError):
        tree = ast.parse("")
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            if child._fields:  # Nodes without any, such as operators, are shared.
                vars(child)["parent"] = node
    return tree
