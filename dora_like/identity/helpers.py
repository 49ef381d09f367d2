"""The code that computes a program's defaults: each default's expression, and all that it
refers to, in any module that the user can edit."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import ModuleType

_ANY = "*"  # Code that may set any key.
_CHANGES = ("update", "append", "extend", "insert", "add", "setdefault", "pop", "remove", "clear")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Helpers:
    """`source_of` gives the text of a module, or nothing if it is an installed one."""

    def __init__(self, source_of: Callable[[ModuleType], str]) -> None:
        self._source_of, self._unparse = source_of, cache(ast.unparse)
        self._trees: dict[ModuleType, ast.Module] = {}
        self._followed: set[tuple[int, str]] = set()
        self._binders: dict[int, dict[str, list[ast.stmt]]] = {}
        self._texts: set[str] = set()
        self._modules: list[ModuleType] = []

    def by_name(self, declaring: Iterable[ModuleType]) -> dict[str, list[str]]:
        """By the last name of each key, or "" where the code does not spell that out. The texts
        have no comments and no layout, so that only a change of meaning counts."""
        found: dict[str, set[str]] = {}
        self._modules = list(declaring)
        for module in self._modules:
            tree = self._tree(module)
            for name, default, scope in _defaults(tree, tree):
                self._texts, self._followed = found.setdefault(name, set()), set()
                self._visit(module, default, scope)
        return {name: sorted(texts) for name, texts in sorted(found.items())}

    def _tree(self, module: ModuleType) -> ast.Module:
        if module not in self._trees:
            self._trees[module] = ast.Module([], [])
            with suppress(SyntaxError, ValueError):  # It is being edited.
                self._trees[module] = ast.parse(self._source_of(module))
        return self._trees[module]

    def _visit(self, module: ModuleType, code: ast.AST, scope: ast.AST) -> None:
        self._texts.add(self._unparse(code))
        if isinstance(code, ast.FunctionDef) and _changed_by(code):
            self._follow(module, code.name, scope)  # To what it has registered.
        for node in ast.walk(code):
            if isinstance(node, ast.Name):
                self._follow(module, node.id, scope)
                self._follow(module, node.id, self._tree(module))
            elif isinstance(node, ast.Attribute):
                if owner := _module_named(module, node.value):
                    self._follow(owner, node.attr, self._tree(owner))
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    self._follow_import(module, node, alias.name)

    def _follow(self, module: ModuleType, name: str, scope: ast.AST) -> None:
        """To the statements of this scope that bind or change the name."""
        if (id(scope), name) in self._followed:
            return
        self._followed.add((id(scope), name))
        if id(scope) not in self._binders:
            binders = self._binders[id(scope)] = {}
            for statement in getattr(scope, "body", []):
                for bound in _bound_by(statement):
                    binders.setdefault(bound, []).append(statement)
                for changed in _changed_by(statement):
                    binders.setdefault(changed, []).append(statement)
        binders = self._binders[id(scope)]
        if isinstance(scope, ast.FunctionDef):
            self._follow_parameter(module, name, scope)
        for statement in [*binders.get(name, []), *binders.get("*", [])]:
            if not isinstance(statement, ast.ImportFrom):
                self._visit(module, statement, scope)
                continue
            for alias in statement.names:
                if alias.name == "*" or (alias.asname or alias.name) == name:
                    self._follow_import(module, statement, alias.name.replace("*", name))

    def _follow_parameter(self, module: ModuleType, name: str, function: ast.FunctionDef) -> None:
        """To its default, and to what each call of the function passes."""
        if name not in (node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)):
            return
        self._visit(module, function.args, self._tree(module))
        for caller in self._modules:
            for call, scope in _calls(self._tree(caller), self._tree(caller)):
                called = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
                if called == function.name:
                    self._visit_arguments(caller, call, scope)

    def _visit_arguments(self, module: ModuleType, call: ast.Call, scope: ast.AST) -> None:
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            self._visit(module, argument, scope)

    def _follow_import(self, module: ModuleType, statement: ast.ImportFrom, name: str) -> None:
        with suppress(ImportError, KeyError):
            relative = "." * statement.level + (statement.module or "")
            source = sys.modules[importlib.util.resolve_name(relative, module.__package__)]
            self._follow(source, name, self._tree(source))


def _defaults(node: ast.AST, scope: ast.AST) -> Iterator[tuple[str, ast.AST, ast.AST]]:
    """Each expression that may be a default, with its name and the function or module it is in."""
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.ClassDef) and isinstance(child, ast.AnnAssign) and child.value:
            yield ast.unparse(child.target), child.value, scope
        elif isinstance(node, ast.ClassDef) and getattr(child, "name", "") == "__post_init__":
            yield _ANY, child, scope
        elif isinstance(child, ast.Call):
            called = getattr(child.func, "attr", "")
            for keyword in child.keywords:
                if called == "set_defaults":
                    yield keyword.arg or _ANY, keyword.value, scope
                elif keyword.arg == "default" or (keyword.arg is None and called == "add_argument"):
                    yield _destination(child), keyword.value, scope
        yield from _defaults(child, child if isinstance(child, ast.FunctionDef) else scope)


def _calls(node: ast.AST, scope: ast.AST) -> Iterator[tuple[ast.Call, ast.AST]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield child, scope
        yield from _calls(child, child if isinstance(child, ast.FunctionDef) else scope)


def _destination(call: ast.Call) -> str:
    words = [keyword.value for keyword in call.keywords if keyword.arg == "dest"] or call.args
    names = [w.value for w in words if isinstance(w, ast.Constant) and isinstance(w.value, str)]
    name = next((name for name in names if name.startswith("--")), "".join(names[:1]))
    return name.lstrip("-").replace("-", "_").rpartition(".")[2]


def _bound_by(statement: ast.stmt) -> set[str]:
    """A decorator may register what it decorates, so its own name counts too."""
    if isinstance(statement, _SCOPES):
        decorators = (node for one in statement.decorator_list for node in ast.walk(one))
        is_main = any("_main" in ast.unparse(one) for one in statement.decorator_list)
        used = {node.id for node in decorators if isinstance(node, ast.Name) and not is_main}
        return {statement.name, *used - {"dataclass", "dataclasses"}}
    names = set()
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            names |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        elif isinstance(node, (*_SCOPES, ast.alias)):
            names.add(getattr(node, "asname", None) or node.name)
    return names


def _changed_by(statement: ast.stmt) -> set[str]:
    """The containers that it fills, as `D.update(x)` does, or a function that registers things."""
    names = set()
    for node in ast.walk(statement):
        is_stored_in = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if is_stored_in or (isinstance(node, ast.Attribute) and node.attr in _CHANGES):
            names.add(getattr(getattr(node, "value", None), "id", ""))
    return names - {""}


def _module_named(module: ModuleType, node: ast.AST) -> ModuleType | None:
    found = None
    if isinstance(node, ast.Name):
        found = vars(module).get(node.id)
    elif isinstance(node, ast.Attribute) and (parent := _module_named(module, node.value)):
        found = vars(parent).get(node.attr)
    return found if isinstance(found, ModuleType) else None
