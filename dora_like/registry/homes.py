"""Paths to other XPs in an XP's arguments, which must follow the registry when it is moved.

A record that holds such a path also holds its `homes`: where the folder of all XPs then was, as it
was spelt and as it really was. It is read with today's in their place.
"""

import json
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

_AN_XP = r"(?=/[0-9a-f]{8})"
_A_FOLDER = re.compile(r"/[0-9a-f]{8}")
# These stand for any homes, in what a signature hashes and in arguments for other people.
ANYWHERE = ("/ANY_REGISTRY/xps",) * 2


@lru_cache(maxsize=16)
def of(xps: str) -> tuple[str, str]:
    return xps, os.path.realpath(xps)


def mentions(value: Any, homes: Sequence[str]) -> bool:
    return bool(moved(value, homes, ANYWHERE) != value)


def moved(value: Any, old: Sequence[str], new: Sequence[str]) -> Any:
    """Return this plain data with each of the `new` homes in place of its `old` one."""
    if isinstance(value, str):
        pattern, table = _replacing(tuple(old), tuple(new))
        return pattern.sub(lambda found: table[found[0]], value) if "/" in value else value
    if isinstance(value, dict):
        return {key: moved(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(moved(item, old, new) for item in value)
    return value


@lru_cache(maxsize=16)
def _replacing(
    old: tuple[str, ...], new: tuple[str, ...]
) -> tuple[re.Pattern[str], dict[str, str]]:
    """A command's arguments hold their values as JSON."""
    pairs = list(zip(old, new, strict=True))
    pairs += [(json.dumps(one)[1:-1], json.dumps(other)[1:-1]) for one, other in pairs]
    table = dict(reversed(pairs))
    names = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return re.compile(rf"(?<![\w.-])(?:{names}){_AN_XP}"), table


def may_name_an_xp(argv: Sequence[str]) -> bool:
    return any(_A_FOLDER.search(word) for word in argv if "/" in word)
