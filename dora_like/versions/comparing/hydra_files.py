"""Which edits of Hydra's YAML files reach an XP's config. Hydra itself is not imported."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dora_like.conf import is_excluded
from dora_like.versions.comparing import config_text

_OURS = ("dora", "dora.*", "slurm", "slurm.*", "hydra", "hydra.*")
_HYDRA_KEYS_THAT_COUNT = ("hydra.searchpath", "hydra.job.env_set*")


class KeyChange(NamedTuple):
    """A key of the composed config that differs, or a group whose default option does."""

    key: str
    is_group: bool = False


class Layer:
    """One file of a defaults list, with its values under the keys that the config gives them."""

    def __init__(self, tree: dict[Any, Any], header: str, package: str, group: str) -> None:
        self.header, self.group = header, group
        self._defaults = tree.pop("defaults", None) or []
        self._tree, self._prefix = tree, tuple(filter(None, package.split(".")))
        found = config_text.leaves(tree, self._prefix) if tree else {}
        self.values = {".".join(key): value for key, value in found.items()}

    @classmethod
    def parse(cls, content: bytes, package: str, group: str) -> "Layer | None":
        documents = config_text.load("config.yaml", content, as_hydra=True)
        if documents is None or len(documents) > 1:
            return None
        tree = (documents[0] if documents else None) or {}
        if not isinstance(tree, dict):  # A group's option may be a list.
            tree, package = {package.rpartition(".")[2]: tree}, package.rpartition(".")[0]
        return cls(tree, config_text.package_header(content), package, group)

    def replaces(self, key: str) -> bool:
        """Return True if its value hides an earlier file's. An empty dict or `???` does not."""
        return self.values.get(key) not in (None, "dict:0", "'???'")

    def setting(self, name: str) -> Any:
        """Return what the file gives our setting `name`, or None."""
        section = self._tree if self._prefix == ("dora",) else None
        section = section if self._prefix else self._tree.get("dora")
        return section.get(name) if isinstance(section, dict) else None

    def choices(self) -> Iterator[tuple[str, str]]:
        """Yield each entry of its defaults list as a group, or else "", and the rest."""
        for entry in self._defaults if isinstance(self._defaults, list) else [self._defaults]:
            if isinstance(entry, dict) and len(entry) == 1:
                ((left, option),) = entry.items()
                *keywords, name = str(left).split() or [""]
                is_absolute = name.startswith(("/", "hydra/")) or not self.group
                group = name.lstrip("/") if is_absolute else f"{self.group}/{name}"
                yield group, f"{keywords} {option!a}"
            else:
                yield "", ascii(entry)

    def sections(self) -> dict[str, list[str]]:
        """Return the sections within each section, in order. They may be steps of a pipeline."""
        found, trees = {}, [(self._prefix, self._tree)]
        while trees:
            path, tree = trees.pop()
            inner = {str(key): value for key, value in tree.items() if isinstance(value, dict)}
            trees += [((*path, key), value) for key, value in inner.items()]
            if path:
                found[".".join(path)] = list(inner)
        return found


def package_of(content: bytes, default: str) -> str | None:
    """Return the package that a file's header gives it, or None if only Hydra can tell."""
    header = config_text.package_header(content)
    package = header.removeprefix("_global_").lstrip(".") if header else default
    return None if re.search("_(group|name|here)_", package) else package


def changes(old: Layer, new: Layer) -> list[KeyChange]:
    """Return what differs, whether or not it reaches any XP."""
    keys = {**new.values, **old.values}
    found = [KeyChange(key) for key in keys if old.values.get(key) != new.values.get(key)]
    later = new.sections()
    for key, names in old.sections().items():
        shared = [name for name in later.get(key, ()) if name in names]
        if shared != [name for name in names if name in shared]:
            found.append(KeyChange(key))
    if old.header != new.header:
        found.append(KeyChange("@package"))
    return found + _changed_defaults(list(old.choices()), list(new.choices()))


def _changed_defaults(old: list[tuple[str, str]], new: list[tuple[str, str]]) -> list[KeyChange]:
    before, after = dict(old), dict(new)
    groups = [one for one in {**after, **before} if one and before.get(one) != after.get(one)]
    first, second = ([entry for entry in side if entry[0] not in groups] for side in (old, new))
    if not (old and new) and first + second == [("", "'_self_'")]:  # It had nothing to precede.
        first = second
    found = [KeyChange(group, is_group=True) for group in groups]
    return found if first == second else [*found, KeyChange("defaults")]


@dataclass
class Composition:
    """What decides whether a key reaches one XP.

    `kept` holds the values of its recorded config, and `layers` its files in the order of merging.
    """

    arguments: Sequence[str]
    excluded: Sequence[str]
    kept: Iterable[Any]
    layers: Sequence[Layer]

    def is_reached_by(self, change: KeyChange, layer: int) -> bool:
        """Return True if this change of the file `layers[layer]` changes the XP's config."""
        if change.is_group:
            key = change.key.replace("/", ".")
            if change.key in self._typed:
                return False
            is_left_out = self._is_excluded(change.key) or self._is_excluded(f"{key}.*")
        else:
            key = change.key
            # `model=big` chooses a file, which may itself set the key `model`.
            if key in self._typed and all(key != one.group for one in self.layers):
                return False
            if any(one.replaces(key) for one in self.layers[layer + 1 :]):
                return False
            is_left_out = self._is_excluded(key)
        return not is_left_out or self._is_interpolated(key)

    def _is_excluded(self, key: str) -> bool:
        if is_excluded(key, _HYDRA_KEYS_THAT_COUNT):
            return False
        return is_excluded(key, [*self.excluded, *_OURS])

    @cached_property
    def _typed(self) -> set[str]:
        """The keys and groups that arguments replace. A dict is only merged in."""
        pairs = (word.partition("=") for word in self.arguments)
        return {key.lstrip("+~") for key, _, value in pairs if not value.startswith("{")}

    def _is_interpolated(self, key: str) -> bool:
        return any(_may_refer_to(reference, key) for reference in self._references)

    @cached_property
    def _references(self) -> set[str]:
        """What the kept values interpolate, also by way of excluded ones."""
        found = _references_in([*self.kept, *self.arguments])
        linking = {k: v for one in self.layers for k, v in one.values.items() if "${" in v}
        while reached := [k for k in linking if any(_may_refer_to(one, k) for one in found)]:
            found |= _references_in(map(linking.pop, reached))
        return found


def _references_in(values: Iterable[Any]) -> set[str]:
    """Return every dotted name between `${` and `}`. A resolver's argument may be a key too."""
    inside = (part for text in map(str, values) for part in re.findall(r"\$\{(.*)\}", text))
    texts = (re.sub(r"\}[^{}]*?\$\{|\$\{[\w.]+:|^[\w.]+:", " ", part) for part in inside)
    dotted = (re.sub(r"\[(\w+)\]", r".\1", text) for text in texts)
    return {name.strip(".") for text in dotted for name in re.findall(r"[\w.-]*\w[\w.-]*", text)}


def _may_refer_to(reference: str, key: str) -> bool:
    """A reference may be relative, and may name a whole section or one item of a list."""
    return f".{reference}." in f".{key}." or _is_within(reference, key)


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")
