"""A composed config as plain data, and Dora's delta between two of them.

What comes from the clock or the run is never evaluated, and a variable only if that is asked for:
`${oc.env:HOME}/${name}` resolves to the text `${oc.env:HOME}/demo`. Such a tree holds no secret,
and is the same everywhere.
"""

import re
from collections.abc import Iterator, Set
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from omegaconf import Container, DictConfig, ListConfig, Node, ValueNode

from dora_like.identity.outside import variable_counts
from dora_like.identity.signature import ADDRESS, NoStableText, jsonable

_CALL = r"(?<!\\)((?:\\\\)*)\$(?=\{\s*(?:%s)\s*:)"  # The `$` of a resolver, unless escaped.
_VOLATILE = re.compile(_CALL % r"oc\.env|env|now|hydra")
_VARIABLE = re.compile(r"""\{\s*(?:oc\.)?env\s*:[\s'"]*(?:(\w+)[\s'"]*[,}])?""")
_MASK = "\U0010fffd"  # A private-use character. It stands for the `$` of a volatile interpolation.


class Variables(Enum):
    """Which of the environment's variables a tree has the values of."""

    NONE = 0
    COUNTED = 1  # Those that are part of the experiment.
    ALL = 2  # Such a tree is only for hashing.


class Leaf(NamedTuple):
    """Anything but a dict that is written out in place."""

    raw: Any
    value: Any  # Resolved to the bottom.
    shown: Any  # As a delta has it: resolved, but not inside a list or a dict.
    target: "Branch | None" = None  # The dict that an interpolation leads to.


class Branch:
    """A dict. It is never changed, so trees share the branches that they have in common."""

    def __init__(self, prefix: str, children: dict[str, "Branch | Leaf"]) -> None:
        self.prefix, self.children = prefix, children

    @property
    def target(self) -> "Branch":
        return self

    @property
    def raw(self) -> dict[str, Any]:
        return {name: child.raw for name, child in self.children.items()}

    shown = raw

    @property
    def value(self) -> dict[str, Any]:
        return {name: child.value for name, child in self.children.items()}

    @cached_property
    def flat(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The leaves by dotted key, unresolved and resolved. An empty dict counts as a leaf."""
        raw: dict[str, Any] = {}
        resolved: dict[str, Any] = {}
        for name, child in self.children.items():
            if isinstance(child, Branch) and child.children:
                raw.update(child.flat[0])
                resolved.update(child.flat[1])
            else:
                key = self.prefix + name
                raw[key], resolved[key] = child.raw, child.value
        return raw, resolved

    @cached_property
    def has_nan(self) -> bool:
        return any(_differs(value, value) for value in self.flat[1].values())

    def replaced(self, path: list[str], leaf: Leaf) -> "Branch":
        """A tree with this leaf. The dicts on the way must be branches, or absent."""
        name, child = path[0], leaf
        if len(path) > 1:
            below = self.children.get(name) or Branch(f"{self.prefix}{name}.", {})
            assert isinstance(below, Branch)
            child = below.replaced(path[1:], leaf)  # type: ignore[assignment]
        return Branch(self.prefix, {**self.children, name: child})


def content(node: Any) -> Any:
    """What a node holds, unresolved: a dict or a list of nodes, or a value."""
    while isinstance(node, Node):
        node = node._value()
    return node


def plain(node: Any) -> Any:
    """A node or a value as JSON data, unresolved."""
    value = content(node)
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {name_of(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value).replace(_MASK, "$")


def name_of(key: Any) -> str:
    """A dict's key as JSON writes it."""
    return str(key).lower() if isinstance(key, bool) else str(plain(key))


def interpolations(node: Any) -> Iterator[Node]:
    """The nodes, at any depth, that hold `${`."""
    value = content(node)
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from interpolations(child)
    elif isinstance(value, str) and "${" in value:
        yield node


def read(cfg: DictConfig, variables: Variables) -> Branch:
    """This config's tree. It leaves the volatile interpolations of `cfg` masked for good."""

    def mask(call: re.Match[str]) -> str:
        named = variables is not Variables.NONE and _VARIABLE.match(call.string, call.end())
        is_read = named and (variables is Variables.ALL or (named[1] and variable_counts(named[1])))
        return call[0] if is_read else call[1] + _MASK

    for node in interpolations(cfg):
        masked = _VOLATILE.sub(mask, content(node))
        # Not through OmegaConf, which would refuse this text in a field of type int.
        vars(node)["_val" if isinstance(node, ValueNode) else "_content"] = masked
    return _read_dict(cfg, "", ())


def _read_dict(cfg: DictConfig, prefix: str, within: tuple[int, ...]) -> Branch:
    within += (id(cfg),)
    return Branch(prefix, {name_of(k): read_child(cfg, k, prefix, within) for k in content(cfg)})


def read_child(
    parent: Container, key: Any, prefix: str, within: tuple[int, ...] = ()
) -> Branch | Leaf:
    """`within` has the ids of the containers being read, so that a cycle ends."""
    node = content(parent)[key]
    held = content(node)
    if isinstance(held, dict):
        return _read_dict(node, f"{prefix}{name_of(key)}.", within)
    raw = plain(held)
    found = node if isinstance(held, list) else raw
    if isinstance(held, str) and "${" in held:
        try:
            found = parent[key]
        except Exception:  # Hydra lets a program run with a value that it never reads.
            return Leaf(raw, raw, raw)
    if id(found) in within:
        return Leaf(raw, raw, raw)
    if isinstance(found, DictConfig):
        target = _read_dict(found, f"{prefix}{name_of(key)}.", within)
        return Leaf(raw, target.value, target.raw, target)
    if isinstance(found, ListConfig):
        within += (id(found),)
        items = [read_child(found, index, "", within).value for index in range(len(found))]
        return Leaf(raw, items, plain(found))
    value = plain(found)
    if not isinstance(found, str) and (isinstance(found, Set) or ADDRESS.search(str(value))):
        try:  # A resolver gave an object whose text differs in each process.
            value = jsonable(found, "strict")
        except NoStableText:
            value = raw
    return Leaf(raw, value, value)


def differences(baseline: Branch, tree: Branch) -> Iterator[tuple[str, Any]]:
    """Dora's pairs, in its order: at each level the common keys, sorted, then the new ones.

    A key that is gone, on which Dora fails, gives `("~key", True)`.
    """
    before, after = baseline.children, tree.children
    # Dora finds that NaN differs from itself, so a shared branch may still hold a difference.
    unsure = baseline.has_nan
    changed = [name for name, child in after.items() if unsure or before.get(name) is not child]
    for name in sorted(changed, key=lambda name: (name not in before, name)):
        old, new = before.get(name), after[name]
        if old is not None and old.target and new.target:
            yield from differences(old.target, new.target)
        elif old is None or _differs(old.value, new.value):
            yield tree.prefix + name, new.shown
    for name in sorted(before.keys() - after.keys()):
        yield f"~{tree.prefix}{name}", True


def _differs(old: Any, new: Any) -> bool:
    """`!=`, without Python's shortcut that makes a NaN inside a list equal to itself."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) != len(new) or any(map(_differs, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() != new.keys() or any(_differs(old[key], new[key]) for key in old)
    return bool(old != new)
