"""The names of XPs: their deltas, written short."""

from collections.abc import Iterable, Sequence
from typing import Any

Delta = Iterable[Sequence[Any]]
_PARENT_LETTERS = 3


def name_of(delta: Delta) -> str:
    return " ".join(_part(key, value) for key, value in delta)


def names_of(deltas: Iterable[Delta]) -> tuple[list[str], str]:
    """Each name without what they all share, and that shared part: the base name."""
    rows = [{pair[0]: pair[1] for pair in delta} for delta in deltas]
    shared = dict(rows[0]) if rows else {}
    for row in rows[1:]:
        shared = {key: value for key, value in shared.items() if key in row and row[key] == value}
    names = [name_of(pair for pair in row.items() if pair[0] not in shared) for row in rows]
    return names, name_of(shared.items())


def _part(key: str, value: Any) -> str:
    if "." in key:
        *parents, leaf = key.split(".")
        key = ".".join([*(parent[:_PARENT_LETTERS] for parent in parents), leaf])
    return key if value is True else f"{key}={value}"
