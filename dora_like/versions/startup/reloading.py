"""Whether a module's old code is still in use once the module has been loaded again."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from types import ModuleType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def holders_of(module: ModuleType, others: Iterable[str]) -> set[str]:
    """Return those of these files that took something from it, as `from model import Net` does.

    Call it just before the new code runs. A module that was imported anew, and not reloaded, is
    empty then, and whoever has imported the old one still holds that.
    """
    leaf = module.__name__.rpartition(".")[2]
    is_new = getattr(module.__spec__, "_initializing", False)
    defined = {
        name
        for name, value in vars(module).items()
        if not (name.startswith("__") or isinstance(value, ModuleType))
    }
    holders = set()
    for path in others:
        try:
            with open(path, "rb") as file:
                nodes = list(run_at_import(ast.parse(file.read())))
        except (OSError, SyntaxError, ValueError):
            continue
        aliases = {leaf} | {
            node.asname
            for node in nodes
            if isinstance(node, ast.alias) and node.name.rpartition(".")[2] == leaf
        }
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[-1] == leaf:
                takes = is_new or any(one.name in {*defined, "*"} for one in node.names)
            elif isinstance(node, ast.Attribute) and node.attr in defined:
                takes = getattr(node.value, "id", getattr(node.value, "attr", "")) in aliases
            else:
                is_named = isinstance(node, ast.alias) and node.name.split(".")[-1] == leaf
                takes = is_new and is_named
            if takes:
                holders.add(path)
    return holders


def run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes below this one, except those in the bodies of functions."""
    for field, value in ast.iter_fields(node):
        if field != "body" or not isinstance(node, _FUNCTIONS):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield child
                    yield from run_at_import(child)
