"""The code that goes into a file which a program writes: its recipe.

That is the statement that writes, the statements that compute what it uses, and the project's
definitions that those name. So it leaves out the training loop that follows in the same function.
Everything here is pure.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from dora_like.versions.comparing.syntax import NormalModule, Statement

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_MODULE = "top level"


@dataclass(frozen=True)
class Step:
    """One frame of a write, in a form that can be found again after an edit."""

    path: str
    scope: str  # The function's dotted name.
    anchor: str  # The digest of the statement that writes, or the name that an outer frame calls.


@dataclass(frozen=True)
class _Spot:
    """A simple statement, or a compound one's header, with the statements around it."""

    node: ast.stmt
    above: tuple[ast.stmt, ...]

    @property
    def scope(self) -> str:
        return ".".join(one.name for one in self.above if isinstance(one, _DEFINITIONS)) or _MODULE

    @property
    def own(self) -> list[ast.AST]:
        """Its parts, without the statements inside it."""
        inside = (ast.stmt, ast.ExceptHandler, ast.match_case)
        return [one for one in ast.iter_child_nodes(self.node) if not isinstance(one, inside)]

    @property
    def digest(self) -> str:
        return _digest(*self.own)

    def calls(self, name: str) -> list[ast.Call]:
        calls = (node for node in _walk(self.own) if isinstance(node, ast.Call))
        return [call for call in calls if name in (_name(call.func), getattr(call.func, "attr", 0))]


class Recipes:
    """`paths` are the Python files of a run, and `source` gives one version of each."""

    def __init__(self, paths: Sequence[str], source: Callable[[str], NormalModule | None]) -> None:
        self._paths, self._source = paths, cache(source)
        self._spots = cache(self._spots_of)

    def _spots_of(self, path: str) -> list[_Spot]:
        source = self._source(path)
        return list(_spots_in(source.tree, ())) if source else []

    def steps(self, site: Sequence[tuple[str, int]]) -> list[Step]:
        """`site` has the file and the line of each frame, from the innermost."""
        steps: list[Step] = []
        for path, line in site:
            near = [
                s for s in self._spots(path) if s.node.lineno <= line <= (s.node.end_lineno or 0)
            ]
            if not steps:
                steps += [Step(path, spot.scope, spot.digest) for spot in near[-1:]]
                continue
            callee = steps[-1].scope.removesuffix(".__init__").rpartition(".")[2]
            steps += [Step(path, one.scope, callee) for one in near[-1:] if one.calls(callee)]
        return steps

    def parts(self, steps: Sequence[Step]) -> dict[tuple[str, str], list[str]]:
        """Return the digests of the recipe's statements, by their file and their definition."""
        found: dict[tuple[str, str], list[str]] = {}
        unused: list[str] = []
        for index, step in enumerate(steps):
            spots = [one for one in self._spots(step.path) if one.scope == step.scope]
            if index:
                spots = [one for one in spots if one.calls(step.anchor)]
            else:
                spots = [one for one in spots if one.digest == step.anchor]
            if not spots:
                found[step.path, step.scope] = []
                break
            spot = spots[0]
            if index:
                seeds = _arguments(spot.calls(step.anchor)[0], unused)
            else:
                seeds = self._writers(step.path, spot)
            nodes = self._slice(step.path, spot, seeds)
            found.setdefault((step.path, step.scope), []).extend(map(_digest, nodes))
            self._add_named(step.path, spot, nodes, found)
            if (names := set(map(_name, _walk(nodes)))).isdisjoint(_parameters(spot)):
                break
            unused = [name if name not in names else "" for name in _in_order(spot)]
            # A constructor may have put any of its arguments in `self`.
            unused = [] if "self" in names and spot.scope.endswith(".__init__") else unused
        return found

    def _writers(self, path: str, spot: _Spot) -> list[ast.AST]:
        """Return the statement that opens the file, and those that write to it."""
        nodes: list[ast.AST] = [spot.node] if isinstance(spot.node, ast.With) else spot.own
        if isinstance(spot.node, ast.Assign) and spot.calls("open"):
            handles = set(map(_name, spot.node.targets)) - {""}
            for one in self._spots(path):
                is_later = one.scope == spot.scope and one.node.lineno > spot.node.lineno
                if is_later and not handles.isdisjoint(map(_name, _walk(one.own))):
                    nodes += [one.node, *_loops(one)]
        return nodes

    def _slice(self, path: str, spot: _Spot, seeds: list[ast.AST]) -> list[ast.AST]:
        """Add the earlier statements of the function that set or change what these nodes use."""
        nodes = [*seeds, *_loops(spot)]
        last = max(getattr(one, "lineno", 0) for one in (spot.node, *_walk(seeds)))
        wanted = set(map(_name, _walk(nodes))) - {"", "self"}
        inner = set(map(id, _walk([*seeds, *spot.own])))
        earlier = [s for s in self._spots(path) if s.scope == spot.scope and s.node.lineno <= last]
        variables = {name for one in earlier for name in _bound(one.own)}
        for one in reversed(earlier):
            is_new = one is not spot and id(one.node) not in inner
            if is_new and not wanted.isdisjoint({*_bound(one.own), *variables & _changed(one)}):
                tests = [s.test for s in _inside_its_function(one) if isinstance(s, ast.If)]
                outer = [s.test for s in spot.above if isinstance(s, ast.If)]
                more = [*one.own, *_loops(one), *(test for test in tests if test not in outer)]
                nodes += more
                wanted |= set(map(_name, _walk(more))) - {"", "self"}
        return nodes

    def _add_named(
        self, path: str, spot: _Spot, nodes: list[ast.AST], found: dict[tuple[str, str], list[str]]
    ) -> None:
        """Add each definition that these nodes name, and so on from those."""
        waiting = [(path, spot.scope, nodes)]
        while waiting:
            for there, label, parts in self._named(*waiting.pop()):
                if (there, label) not in found:
                    found[there, label] = list(map(_digest, parts))
                    waiting.append((there, label, parts))

    def _named(
        self, path: str, scope: str, nodes: list[ast.AST]
    ) -> Iterator[tuple[str, str, list[ast.AST]]]:
        spots = self._spots(path)
        inside = [one for one in spots if one.scope == scope != _MODULE]
        local = {name for one in inside for name in (*_bound(one.own), *_parameters(one))}
        names = set(map(_name, _walk(nodes))) - local - {""}
        attributes = {
            (_root(node), node.attr) for node in _walk(nodes) if isinstance(node, ast.Attribute)
        }
        for name in sorted(names):
            # At the top level, the slice has the assignments that matter.
            yield from self._definition(path, name, scope, has_values=scope != _MODULE)
        for attribute in sorted(name for root, name in attributes if root == "self"):
            yield from self._member(path, scope.rpartition(".")[0], attribute)
        for node in (one.node for one in spots):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                bound = alias.asname or alias.name.partition(".")[0]
                wanted = {name for root, name in attributes if root == bound}
                wanted |= names if bound == "*" else {alias.name} if bound in names else set()
                module = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".")
                for other in self._files_of(module, path, getattr(node, "level", 0)) * bool(wanted):
                    for name in sorted(wanted):
                        yield from self._definition(other, name, _MODULE, has_values=True)

    def _files_of(self, module: str, importer: str, level: int) -> list[str]:
        """Return the files of the module's package, any of which may define what it offers."""
        top = module.partition(".")[0]
        folder = "/".join(importer.split("/")[:-level]) if level else ""
        return [
            path
            for path in self._paths
            if (path.startswith(folder) if level else f"/{top}/" in f"/{path[:-3]}/")
        ]

    def _definition(
        self, path: str, name: str, scope: str, has_values: bool
    ) -> Iterator[tuple[str, str, list[ast.AST]]]:
        for where in dict.fromkeys([scope, _MODULE]):
            here = [one for one in self._spots(path) if one.scope == where]
            parts: list[ast.AST] = [one.node for one in here if _defined(one.node) == name]
            if has_values and where == _MODULE:
                parts += [p for one in here if name in _bound(one.own) for p in one.own]
            if parts:
                yield path, name if where == _MODULE else f"{where}.{name}", parts

    def _member(self, path: str, owner: str, name: str) -> Iterator[tuple[str, str, list[ast.AST]]]:
        """Yield a method of this class, or the statements that set one of its attributes."""
        parts: list[ast.AST] = []
        for one in self._spots(path):
            stored = (n for n in _walk(one.own) if isinstance(getattr(n, "ctx", None), ast.Store))
            if one.scope == owner and name in (_defined(one.node), *_bound(one.own)):
                parts.append(one.node)
            elif one.scope.startswith(f"{owner}.") and name in (
                getattr(n, "attr", 0) for n in stored
            ):
                parts += self._slice(path, one, one.own)
        if parts:
            yield path, f"{owner}.{name}", parts


def _spots_in(node: ast.AST, above: tuple[ast.stmt, ...]) -> Iterator[_Spot]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and hasattr(child, "lineno"):
            yield _Spot(child, above)
            yield from _spots_in(child, (*above, child))
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from _spots_in(child, above)


def _inside_its_function(spot: _Spot) -> Sequence[ast.stmt]:
    starts = [index + 1 for index, one in enumerate(spot.above) if isinstance(one, _DEFINITIONS)]
    return spot.above[max(starts, default=0) :]


def _loops(spot: _Spot) -> list[ast.AST]:
    return [one.iter for one in _inside_its_function(spot) if isinstance(one, ast.For)]


def _parameters(spot: _Spot) -> set[str]:
    """Return those of its function. A method also gets its caller's values through `self`."""
    functions = [one for one in spot.above if isinstance(one, _FUNCTIONS)][-1:]
    return {n.arg for n in _walk([one.args for one in functions]) if isinstance(n, ast.arg)}


def _in_order(spot: _Spot) -> list[str]:
    """Return the parameters of its function that a call fills by position."""
    functions = [one for one in spot.above if isinstance(one, _FUNCTIONS)][-1:]
    names = [one.arg for f in functions for one in (*f.args.posonlyargs, *f.args.args)]
    return names[1:] if names[:1] in (["self"], ["cls"]) else names


def _arguments(call: ast.Call, unused: Sequence[str]) -> list[ast.AST]:
    """`unused` has an entry for each parameter, which is its name if the recipe lacks it."""
    is_plain = not any(isinstance(one, ast.Starred) for one in call.args)
    skipped = {index for index, name in enumerate(unused) if name and is_plain}
    return [
        *(one for index, one in enumerate(call.args) if index not in skipped),
        *(one.value for one in call.keywords if one.arg not in unused),
    ]


def _bound(nodes: Sequence[ast.AST]) -> set[str]:
    """Return the variables that these set, in whole or in part."""
    stored = (node for node in _walk(nodes) if isinstance(getattr(node, "ctx", None), ast.Store))
    return set(map(_root, stored)) - {""}


def _changed(spot: _Spot) -> set[str]:
    """Return the variable whose method the statement calls for its effect, as `rows.append` is."""
    call = spot.node.value if isinstance(spot.node, ast.Expr) else None
    return {_root(call.func)} if isinstance(call, ast.Call) else set()


def _defined(node: ast.AST) -> str:
    return node.name if isinstance(node, _DEFINITIONS) else ""


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _name(node)


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _walk(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _digest(*nodes: ast.AST) -> str:
    return Statement(ast.Expr(ast.Tuple(list(nodes)))).digest  # type: ignore[arg-type]
