"""Choosing rows of a grid by name."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.names import name_of

Delta = Sequence[tuple[str, Any]]
_BEFORE_A_KEY = (" ", ".", " -", " --")
_SPACE_IN_A_VALUE = "\0"


def select(deltas: Sequence[Delta], patterns: Sequence[str]) -> list[int]:
    """Return the rows that all patterns match. Integers then pick among those, numbered as the
    table would show them."""
    rows = [row for row, delta in enumerate(deltas) if matches(delta, patterns)]
    picks = [int(pattern) for pattern in patterns if pattern.isdecimal()]
    return (
        [rows[checked_index(pick, len(rows))] for pick in dict.fromkeys(picks)] if picks else rows
    )


def matches(delta: Delta, patterns: Sequence[str]) -> bool:
    return all(
        _matches(delta, pattern.removeprefix("!")) != pattern.startswith("!")
        for pattern in patterns
        if not pattern.isdecimal()
    )


def _matches(delta: Delta, pattern: str) -> bool:
    """A plain word matches anywhere. Beside a `=`, a key or a value must match whole."""
    key, equals, value = pattern.partition("=")
    if not equals:
        return fnmatchcase(name_of(delta), f"*{pattern}*")
    if any(_is_same_value(value, v) for k, v in delta if f".{k}".endswith(f".{key}") or not key):
        return True
    # A command's words are one value, in which `--seed=1` may be named too.
    parts = [
        name_of([(k, v)]).replace(" ", " " if k.startswith("xp.") else _SPACE_IN_A_VALUE)
        for k, v in delta
    ]
    name, end = f" {' '.join(parts)} ", "" if pattern.endswith("=") else " "
    return any(
        fnmatchcase(name, f"*{start}{spelling}{end}*")
        for start in (_BEFORE_A_KEY if key else [""])
        for spelling in {pattern, pattern.replace(" ", _SPACE_IN_A_VALUE)}
    )


def _is_same_value(text: str, value: Any) -> bool:
    """`lr=1e-3` names the XP that is shown as `lr=0.001`."""
    if isinstance(value, bool):
        return text.lower() == str(value).lower()
    for kind in (int, float) if isinstance(value, int | float) else ():
        with suppress(ValueError):
            return bool(kind(text) == value)
    return text == str(value)


def checked_index(index: int, rows: int) -> int:
    if not 0 <= index < rows:
        known = f"its rows are 0 to {rows - 1}" if rows else "it is empty"
        raise XPError(f"the table has no row {index}: {known}.")
    return index
