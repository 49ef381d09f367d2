"""What Python source means, apart from its comments, docstrings, layout and our own settings.

Everything here is pure, and nothing is imported or run. Digests are the same in every Python.
"""

import ast
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from hashlib import sha256
from typing import Any

from dora_like.versions.comparing import config_text

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_OUR_PACKAGES = ("dora_like", "dora")
_OUR_DECORATORS = {"argparse_main": "parser", "typed_main": "config"}  # With the one real argument.
_SETTING_CLASSES = ("SlurmConfig", "DoraConfig", "ElasticConfig", "ShepConfig")
_INERT_DECORATORS = {
    "staticmethod", "classmethod", "property", "setter", "cached_property", "abstractmethod",
}  # fmt: skip
_LAYOUT_FIELDS = ("ctx", "kind", "type_comment", "type_ignores", "simple")
_ACTIVE = (ast.Call, ast.NamedExpr, ast.Await, ast.comprehension)


def is_python(name: str) -> bool:
    return name.endswith((".py", ".pyw"))


def normal_digest(name: str, content: bytes) -> str:
    """Return a digest that comments, layout and our own settings do not change.

    A file of another kind, or one that does not parse, is taken as it is.
    """
    if is_python(name):
        source = parse(content)
        meaning = " ".join(one.digest for one in source.statements) if source else None
    else:
        meaning = config_text.meaning(name, content)
    return _digest(content if meaning is None else meaning.encode())


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]


class Statement:
    """One statement of a module or of a class, in its normal form."""

    def __init__(self, node: ast.stmt) -> None:
        self.node, self.digest = node, _digest(_dump(node).encode())

    @cached_property
    def name(self) -> str:
        """What a person would call it."""
        node = self.node
        if isinstance(node, _DEFINITIONS):
            return node.name
        if isinstance(node, ast.Import | ast.ImportFrom):
            return "imports"
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            target = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target
            if path := _path(target):
                return ".".join(path)
        call = node.value if isinstance(node, ast.Expr) else None
        if isinstance(call, ast.Call) and (path := _path(call.func)):
            return f"{'.'.join(path)}()"
        return f"line {node.lineno}"

    @cached_property
    def words(self) -> frozenset[str]:
        """Every name that it could refer to, also by way of a string."""
        return frozenset(_words(self.node))


@dataclass(frozen=True)
class DefinitionChange:
    """A definition that differs. One that `must_be_named` has no effect unless something names it,
    or unless one of its `bases` keeps track of its subclasses."""

    name: str
    must_be_named: bool = False
    bases: tuple[str, ...] = ()


class NormalModule:
    """A module in its normal form."""

    def __init__(self, tree: ast.Module) -> None:
        normaliser = _Normaliser(tree)
        self.tree: ast.Module = normaliser.visit(tree)
        self.statements = [Statement(node) for node in self.tree.body]
        self._in_settings = normaliser.dropped_words()

    def settings(self) -> set[str]:
        """Return the constants that our own settings use, such as a list for `exclude`."""
        return {
            one.name
            for one in self.statements
            if isinstance(one.node, ast.Assign | ast.AnnAssign) and one.name in self._in_settings
        }

    def mentions(self, name: str, outside: Collection[str] = ()) -> bool:
        """Return True if its code may look this name up. The definitions in `outside` do not."""
        return any(part in name for part in self._name_parts) or any(
            name in one.words for one in self.statements if one.name not in outside
        )

    @cached_property
    def _name_parts(self) -> set[str]:
        """The fixed parts of the names that it computes, as in `getattr(x, f"init_{kind}")`."""
        computed = [
            call.args[1]
            for call in ast.walk(self.tree)
            if isinstance(call, ast.Call) and _last_name(call.func) in ("getattr", "hasattr")
            if call.args[1:] and not isinstance(call.args[1], ast.Constant | ast.Subscript)
        ]
        parts = (part for name in computed for part in _strings(name))
        return {word for part in parts for word in re.findall(r"\w{2,}", part)}

    @cached_property
    def listed_modules(self) -> set[str]:
        """The last names of the modules whose definitions it goes through. Its own is ""."""
        nodes = list(ast.walk(self.tree))
        aliases = {n.asname: n.name.rpartition(".")[2] for n in nodes if isinstance(n, ast.alias)}
        by_name = {id(n.value) for n in nodes if isinstance(n, ast.Subscript)}
        by_name |= {id(n.value) for n in nodes if isinstance(n, ast.Attribute) and n.attr == "get"}
        found = set()
        for node in (node for node in nodes if id(node) not in by_name):
            called = _last_name(node.func) if isinstance(node, ast.Call) else ""
            if called == "globals":
                found.add("")
            elif isinstance(node, ast.Call) and called in ("getmembers", "dir", "vars"):
                found.update(_module_name(one, aliases) for one in node.args[:1])
            elif isinstance(node, ast.Attribute) and node.attr == "__dict__":
                found.add(_module_name(node.value, aliases))
        return found

    @cached_property
    def tracks_subclasses(self) -> bool:
        """Whether it has a way to learn of a subclass that nothing names."""
        for node in ast.walk(self.tree):
            is_metaclass = isinstance(node, ast.keyword) and node.arg == "metaclass"
            if (
                (is_metaclass and _last_name(getattr(node, "value", node)) != "ABCMeta")
                or (isinstance(node, _FUNCTIONS) and node.name == "__init_subclass__")
                or (isinstance(node, ast.Attribute) and node.attr == "__subclasses__")
            ):
                return True
        return False


def parse(content: bytes) -> NormalModule | None:
    """Return None for source that this Python cannot parse."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as for an unknown escape in the user's string.
            return NormalModule(ast.parse(content))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def changes(old: NormalModule, new: NormalModule) -> list[DefinitionChange]:
    """Return the definitions that differ. The list is empty if the two mean the same."""
    sides = old.statements, new.statements
    on_one_side = {one.name for one in sides[0]} ^ {one.name for one in sides[1]}
    optional = old.settings() | new.settings()
    optional |= {
        one.name
        for one in (*sides[0], *sides[1])
        if isinstance(one.node, _DEFINITIONS) and one.name in on_one_side
    }
    optional -= {
        one.name
        for one in (*sides[0], *sides[1])
        if one.name in optional and (re.fullmatch("__.*__", one.name) or not _is_inert(one.node))
    }
    rest = ([one for one in side if one.name not in optional] for side in sides)
    found = [DefinitionChange(name) for name in dict.fromkeys(_differing(*rest))]
    for name in sorted(optional):
        before, after = ([one for one in side if one.name == name] for side in sides)
        if [one.digest for one in before] != [one.digest for one in after]:
            bases = (base for one in (*before, *after) for base in getattr(one.node, "bases", ()))
            found.append(DefinitionChange(name, True, tuple(map(_last_name, bases))))
    return found


def _differing(old: Sequence[Statement], new: Sequence[Statement]) -> Iterator[str]:
    matcher = SequenceMatcher(None, [s.digest for s in old], [s.digest for s in new], False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        gone, added = old[start:end], new[new_start:new_end]
        before = {one.name: one for one in gone}
        for one in added:
            yield from _inside(before[one.name], one) if one.name in before else [one.name]
        names = {one.name for one in added}
        # A line's number is of use only in today's file.
        yield from (
            one.name
            for one in gone
            if one.name not in names and not (added and one.name.startswith("line "))
        )


def _inside(old: Statement, new: Statement) -> list[str]:
    """Name the members that differ, if both are classes."""
    if isinstance(old.node, ast.ClassDef) and isinstance(new.node, ast.ClassDef):
        members = _differing(*([*map(Statement, node.body)] for node in (old.node, new.node)))
        named = [f"{new.name}.{name}" for name in members if not name.startswith("line ")]
        return named or [new.name]
    return [new.name]


def _is_inert(node: ast.stmt) -> bool:
    """Return True if running the statement does nothing except bind its name."""
    if isinstance(node, _FUNCTIONS):
        return not node.decorator_list and _are_plain(node.args, node.returns)
    if isinstance(node, ast.ClassDef):
        is_plain = not (node.decorator_list or node.keywords) and _are_plain(*node.bases)
        return is_plain and all(map(_is_inert_member, node.body))
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return len(targets) == 1 and isinstance(targets[0], ast.Name) and _are_plain(node)
    return False


def _is_inert_member(node: ast.stmt) -> bool:
    if isinstance(node, _FUNCTIONS):
        decorators = set(map(_last_name, node.decorator_list))
        return decorators <= _INERT_DECORATORS and _are_plain(node.args, node.returns)
    return _is_inert(node)


def _are_plain(*expressions: ast.AST | None) -> bool:
    """Return True if they call nothing. A default such as `randn(3)` uses up random numbers."""
    return not any(
        isinstance(node, _ACTIVE)
        and _last_name(getattr(node, "func", node)) not in _SETTING_CLASSES
        for expression in expressions
        for node in (ast.walk(expression) if expression else ())
    )


class _Normaliser(ast.NodeTransformer):
    """Takes out of a tree what cannot change a result."""

    def __init__(self, tree: ast.Module) -> None:
        self._dropped: list[ast.AST] = []
        self._aliases = {
            alias.asname: alias.name
            for node in tree.body
            if isinstance(node, ast.ImportFrom) and _is_ours(node)
            for alias in node.names
        }
        self._mains = {
            node.name
            for node in tree.body
            if isinstance(node, _FUNCTIONS)
            if any(
                self._called(one) in (*_OUR_DECORATORS, "hydra_main") for one in node.decorator_list
            )
        }

    def _called(self, node: ast.AST) -> str:
        name = _last_name(node.func) if isinstance(node, ast.Call) else ""
        return self._aliases.get(name, name)

    def _drop(self, *nodes: ast.AST) -> list[ast.AST]:
        self._dropped += nodes
        return []

    def dropped_words(self) -> set[str]:
        return {word for node in self._dropped for word in _words(node)}

    def _is_setting(self, target: ast.AST) -> bool:
        """Return True for `main.dora.exclude`, `main._base_cfg.slurm.gpus` and their like."""
        owner, *rest = _path(target) or [""]
        is_a_setting = rest[:1] in (["dora"], ["slurm"]) or rest[:2] == ["_base_cfg", "slurm"]
        return is_a_setting and owner in (*self._mains, "main")

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.AST]:
        if isinstance(node.value, ast.Constant):
            return []
        if isinstance(node.value, ast.Call) and self._changes_a_setting(node.value):
            return self._drop(node)
        return self.generic_visit(node)

    def _changes_a_setting(self, call: ast.Call) -> bool:
        is_change = _last_name(call.func) in ("append", "extend", "update", "remove", "insert")
        return is_change and self._is_setting(call.func)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | list[ast.AST]:
        if all(map(self._is_setting, node.targets)):
            return self._drop(node)
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.AST]:
        return self._drop(node) if self._is_setting(node.target) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.AST]:
        settings_before = len(self._dropped)
        self.generic_visit(node)
        is_empty = not (node.body or node.orelse)
        if is_empty and (len(self._dropped) > settings_before or _are_plain(node.test)):
            return self._drop(node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if kept := _OUR_DECORATORS.get(self._called(node)):
            self._drop(*(one.value for one in node.keywords if one.arg != kept))
            node.args += [one.value for one in node.keywords if one.arg == kept]
            node.keywords = []
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> list[ast.AST]:
        return [ast.copy_location(ast.Import([alias]), node) for alias in node.names]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.AST]:
        names = [one for one in node.names if not (_is_ours(node) and one.name in _SETTING_CLASSES)]
        return [
            ast.copy_location(ast.ImportFrom(node.module, [alias], node.level), node)
            for alias in sorted(names, key=lambda alias: alias.asname or alias.name)
        ]

    def visit_Delete(self, node: ast.Delete) -> ast.AST:
        """A formatter writes `del a, b` as `del (a, b)` when it is long."""
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple):
            node.targets = node.targets[0].elts
        return self.generic_visit(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        """Some Pythons leave empty strings between the parts."""
        node.values = [one for one in node.values if getattr(one, "value", None) != ""]
        return self.generic_visit(node)


def _is_ours(node: ast.ImportFrom) -> bool:
    return not node.level and (node.module or "").partition(".")[0] in _OUR_PACKAGES


def _dump(value: Any) -> str:
    """Unlike `ast.dump`, this leaves out empty fields, which is where Pythons differ."""
    if isinstance(value, list):
        return f"[{','.join(map(_dump, value))}]"
    if not isinstance(value, ast.AST):
        return hex(value) if type(value) is int else ascii(value)
    parts = [
        f"{name}={_dump(field)}"
        for name, field in ast.iter_fields(value)
        if field is not None and field != [] and name not in _LAYOUT_FIELDS
    ]
    return f"{type(value).__name__}({','.join(parts)})"


def _words(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield from (*node.name.split("."), node.asname or "")
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\w+", node.value)


def _strings(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _path(node: ast.AST) -> list[str]:
    """Return the names in `a.b[0].c`, or nothing if it does not start with a name."""
    if isinstance(node, ast.Subscript):
        return _path(node.value)
    if isinstance(node, ast.Attribute):
        return [*start, node.attr] if (start := _path(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return _last_name(node.value)
    return getattr(node, "attr", None) or getattr(node, "id", None) or ""


def _module_name(node: ast.AST, aliases: dict[str | None, str]) -> str:
    if "__name__" in _words(node):  # As in `sys.modules[__name__]`.
        return ""
    name = _last_name(node) or "?"
    return aliases.get(name, name)
