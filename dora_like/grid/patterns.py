"""Choosing rows of a grid by name."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from dora_like import console
from dora_like.errors import XPError


def select(names: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """A pattern matches anywhere in a name, `!` negates it, and all must hold. Integers then pick
    among the rows that are left, numbered as the table would show them."""
    rows = [row for row, name in enumerate(names) if matches(name, patterns)]
    _warn_of_longer_values(names, patterns)
    picks = [int(pattern) for pattern in patterns if pattern.isdecimal()]
    return (
        [rows[checked_index(pick, len(rows))] for pick in dict.fromkeys(picks)] if picks else rows
    )


def matches(name: str, patterns: Sequence[str]) -> bool:
    return all(
        fnmatchcase(name, f"*{pattern.removeprefix('!')}*") != pattern.startswith("!")
        for pattern in patterns
        if not pattern.isdecimal()
    )


def _warn_of_longer_values(names: Sequence[str], patterns: Sequence[str]) -> None:
    """`lr=0.1` also matches `lr=0.15`, and `max_lr=0.1`."""
    parts = {part for name in names for part in name.split()}
    for pattern in (pattern.removeprefix("!") for pattern in patterns):
        if re.fullmatch(r"[\w.]+=[^\s*?[]+", pattern):
            longer = sorted(
                p for p in parts if pattern in p and not f".{p}".endswith(f".{pattern}")
            )
            if longer:
                console.warn(
                    f"the pattern {pattern} also matches {longer[0]}. "
                    f"For that value alone, use --where {pattern}."
                )


def checked_index(index: int, rows: int) -> int:
    if not 0 <= index < rows:
        known = f"its rows are 0 to {rows - 1}" if rows else "it is empty"
        raise XPError(f"the table has no row {index}: {known}.")
    return index
