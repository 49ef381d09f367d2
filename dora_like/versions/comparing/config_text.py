"""What a JSON, YAML or TOML file says, apart from its comments and layout. All of it is pure.

The order of keys counts, since a program may go through them. So does the type of each value.
"""

import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

Leaves = dict[tuple[str, ...], str]  # Each value as text, by the keys that lead to it.

_MOST_LEAVES = 200_000  # A few lines of YAML aliases can stand for any number.
_HYDRA_FLOAT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$")


def is_config(name: str) -> bool:
    return name.lower().endswith((".json", ".yaml", ".yml", ".toml"))


def load(name: str, content: bytes, as_hydra: bool = False) -> list[Any] | None:
    """Return the file's documents, or None if it is of another kind or does not parse."""
    kind = name.lower().rpartition(".")[2]
    try:
        if kind == "json":
            documents = [json.loads(content)]
        elif kind == "toml":
            documents = [_toml(name, content)]
        elif kind in ("yaml", "yml"):
            documents = _yaml(content, as_hydra)
        else:
            return None
        is_endless = next(islice(_scalars(documents), _MOST_LEAVES, None), None)
    except (ValueError, TypeError, RecursionError):
        return None
    return None if is_endless else documents


def meaning(name: str, content: bytes) -> str | None:
    """Return a text that two files share if they say the same, whatever our own settings are."""
    documents = load(name, content)
    if documents is None:
        return None
    if name.lower().endswith((".yaml", ".yml")) and documents and isinstance(documents[0], dict):
        documents[0].pop("dora", None)
        documents[0].pop("slurm", None)
        documents.append(package_header(content))
    return ascii(list(_scalars(documents)))


def package_header(content: bytes) -> str:
    """Return what `# @package` names. It is the one comment that Hydra reads."""
    header = re.match(rb"(?:\s*#[^\n]*)*", content.removeprefix(b"\xef\xbb\xbf"))
    found = re.findall(rb"#\s*@package:?\s+(\S+)", header[0] if header else b"")
    return str(found[-1].decode(errors="replace")) if found else ""


def changed_keys(old: list[Any], new: list[Any]) -> list[str] | None:
    """Return the dotted keys that differ, or None if the two say the same."""
    if list(_scalars(old)) == list(_scalars(new)):
        return None
    before, after = (leaves(one[0]) if len(one) == 1 else {} for one in (old, new))
    return [".".join(key) for key in differing(before, after) if key]


def differing(old: Leaves, new: Leaves) -> list[tuple[str, ...]]:
    return [key for key in {**new, **old} if old.get(key) != new.get(key)]


def leaves(tree: Any, path: tuple[str, ...] = ()) -> Leaves:
    """A list is one leaf, as it is for Hydra's overrides."""
    if not (isinstance(tree, dict) and tree):
        return {path: " ".join(_scalars(tree))}
    found: Leaves = {}
    for key, value in tree.items():
        found.update(leaves(value, (*path, str(key))))
    return found


def _scalars(tree: Any) -> Iterator[str]:
    """Yield the whole tree as text. Each container gives its kind and its length first."""
    waiting = [tree]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple | set):
            yield f"{type(value).__name__}:{len(value)}"
            items = value.items() if isinstance(value, dict) else value
            waiting += sorted(items, key=ascii) if isinstance(value, set) else items
        else:
            yield ascii(value)


def parse_toml(content: bytes) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    tree: dict[str, Any] = tomllib.loads(content.decode("utf-8-sig"))
    return tree


def _toml(name: str, content: bytes) -> dict[str, Any]:
    tree = parse_toml(content)
    if name.rpartition("/")[2] == "pyproject.toml" and isinstance(tree.get("tool"), dict):
        tree["tool"].pop("xp", None)
        if not tree["tool"]:
            del tree["tool"]
    return tree


def _yaml(content: bytes, as_hydra: bool) -> list[Any]:
    import yaml

    try:
        return list(yaml.load_all(content, _loader(as_hydra)))
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


@cache
def _loader(as_hydra: bool) -> Any:
    """Return a safe loader that keeps an unknown tag, such as `!include`, as data."""
    import yaml

    def tagged(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return [tag, loader.construct_mapping(node, deep=True)]
        if isinstance(node, yaml.SequenceNode):
            return [tag, loader.construct_sequence(node, deep=True)]
        return [tag, node.value]

    # The C loader overflows its stack on deep nesting, where this one raises.
    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_multi_constructor("", tagged)
    if as_hydra:  # OmegaConf takes 1e-3 for a number, and PyYAML for a string.
        loader.add_implicit_resolver("tag:yaml.org,2002:float", _HYDRA_FLOAT, list("-+0123456789"))
    return loader
