"""Plain overrides applied to plain data, in microseconds, where Hydra takes tens of milliseconds.

The result is exactly the tree of what Hydra composes. In any doubt there is no result.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from omegaconf import AnyNode, Container, DictConfig, OmegaConf, ValueNode
from omegaconf.errors import OmegaConfBaseException

from dora_like.programs.hydra.overrides import Override
from dora_like.programs.hydra.tree import (
    Branch,
    Leaf,
    Variables,
    content,
    interpolations,
    name_of,
    read,
    read_child,
)

_PLAIN_KEY = re.compile(r"(?!hydra\b)[a-zA-Z_][\w-]*(\.[a-zA-Z_][\w-]*)*")
_REFERENCE = re.compile(r"\$\{(?:([\w.-]+)|oc\.env:[^${}]*)\}")
_SCALARS = (type(None), bool, int, float, str)


class _Unsure(Exception):
    pass


class Composed:
    """The config of one set of group choices. It takes `cfg` over."""

    def __init__(
        self,
        cfg: DictConfig,
        groups: dict[str, Any],
        computed: frozenset[str],
        variables: Variables,
    ) -> None:
        self._cfg, self.groups, self.computed = cfg, groups, computed
        self.tree = read(cfg, variables)
        texts = [content(node) for node in interpolations(cfg)]
        self.names_variables = "env:" in repr(self.tree.flat[0])
        # A resolver, or a reference whose key is computed, may read anything.
        self.reads_anything = any("${" in _REFERENCE.sub("", text) for text in texts)
        self._names_read = {
            name for text in texts for key in _REFERENCE.findall(text) for name in key.split(".")
        }
        self._linked = list(_linked_leaves(cfg, []))
        self.links = [key for key, raw in self.tree.flat[0].items() if "${" in str(raw)]

    def patched(self, overrides: Sequence[Override]) -> Branch | None:
        """The tree with these overrides of values, or None if only Hydra can tell."""
        tree, paths = self.tree, []
        for override in overrides:
            paths.append(override.key.split("."))
            try:
                value = self._accepted(override, paths[-1], tree)
            except (_Unsure, OmegaConfBaseException):
                return None
            tree = tree.replaced(paths[-1], Leaf(value, value, value))
        if self.reads_anything or any(not self._names_read.isdisjoint(path) for path in paths):
            return self._resolved_again(tree, paths)
        return tree

    def _accepted(self, override: Override, path: list[str], tree: Branch) -> Any:
        """The value that Hydra would store."""
        value = override.value
        if override.prefix == "~" or not _PLAIN_KEY.fullmatch(override.target):
            raise _Unsure
        current = _find(tree, path)
        if current is None:
            allowed = override.prefix != ""
        else:
            allowed = isinstance(current, Leaf) and (override.prefix != "+" or current.raw is None)
        parent, depth = self._deepest_parent(path)
        node = content(parent).get(path[depth], parent)
        if not allowed or not _is_plain(value) or node._get_flag("readonly"):
            raise _Unsure
        if _is_untyped(node):
            return value
        if not isinstance(node, ValueNode) or isinstance(value, list):
            raise _Unsure
        converted = node.validate_and_convert(value)
        if not _is_plain(converted):
            raise _Unsure
        return converted

    def _deepest_parent(self, path: list[str]) -> tuple[DictConfig, int]:
        """The last dict of the config on this path, and the index of the name to look up in it."""
        parent = self._cfg
        for depth, name in enumerate(path[:-1]):
            if name not in content(parent):
                return parent, depth
            parent = content(parent)[name]
        return parent, len(path) - 1

    def _resolved_again(self, tree: Branch, paths: list[list[str]]) -> Branch:
        with self._holding(tree, paths):
            for path, parent, key in self._linked:
                if path not in paths:
                    leaf = read_child(parent, key, "".join(f"{name}." for name in path[:-1]))
                    assert isinstance(leaf, Leaf)
                    tree = tree.replaced(path, leaf)
        return tree

    @contextmanager
    def _holding(self, tree: Branch, paths: list[list[str]]) -> Iterator[None]:
        """Lend the config the tree's values at these paths, which costs far less than a copy."""
        places = [(path, *self._deepest_parent(path)) for path in paths]
        saved = [(content(parent), dict(content(parent))) for _, parent, _ in places]
        try:
            for path, parent, depth in places:
                found = _find(tree, path[: depth + 1])
                assert found is not None
                is_container = isinstance(found.raw, dict | list)
                node = OmegaConf.create(found.raw) if is_container else AnyNode(found.raw)
                node._set_parent(parent)
                node._set_key(path[depth])
                content(parent)[path[depth]] = node
            OmegaConf.clear_cache(self._cfg)
            yield
        finally:
            for children, before in saved:
                children.clear()
                children.update(before)


def _find(tree: Branch, path: list[str]) -> Branch | Leaf | None:
    found: Branch | Leaf | None = tree
    for name in path:
        if isinstance(found, Leaf):
            raise _Unsure
        found = found and found.children.get(name)
    return found


def _linked_leaves(cfg: DictConfig, path: list[str]) -> Iterator[tuple[list[str], DictConfig, Any]]:
    """The path, the parent and the key of each leaf that holds an interpolation."""
    for key, node in content(cfg).items():
        if isinstance(content(node), dict):
            yield from _linked_leaves(node, [*path, name_of(key)])
        elif next(interpolations(node), None) is not None:
            yield [*path, name_of(key)], cfg, key


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is str:
        return value != "???" and "${" not in value
    return type(value) in _SCALARS


def _is_untyped(node: Any) -> bool:
    if not isinstance(node, Container):
        return type(node) is AnyNode
    about = node._metadata
    is_anything = about.ref_type is Any and about.element_type is Any
    return is_anything and about.object_type in (dict, list, None)
