"""Words that are typed on top of a command that has keywords. The later value must win."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dora_like.conf import is_excluded
from dora_like.entry.command.line import CommandLine, as_it_is_spelt

_FLAG = re.compile(r"--?[^\W\d]")  # A negative number is none.


def overridden(line: CommandLine, words: Sequence[str]) -> CommandLine:
    """A word that names a keyword replaces its value, so the XP is the one that a grid would list.

    Any other flag may be another name for a keyword, so it goes after them all.
    """
    keywords, rest, left = dict(line.keywords), [], list(words)
    typed = (word.partition("=")[0].removeprefix("--") for word in words)
    excluded = [key for key in typed if is_excluded(key, line.options.exclude)]
    # A flag that was put last before may name any keyword, and would beat its new value.
    replaceable = excluded if line.last else [*excluded, *keywords]
    names = {key.replace("-", "_"): key for key in replaceable}
    while left:
        taken = _take(line, names, left)
        keywords.update(taken)
        rest += [] if taken else [left.pop(0)]
    flags = (n for n, word in enumerate(rest) if keywords and (_FLAG.match(word) or "=" in word))
    first = next(flags, len(rest))
    raw, last = [*line.raw, *rest[:first]], [*line.last, *rest[first:]]
    return replace(line, keywords=keywords, raw=raw, last=last)


def _take(line: CommandLine, names: dict[str, str], left: list[str]) -> dict[str, Any]:
    """If the first word names a keyword, remove it and its values, and return the new value."""
    flag, equals, text = left[0].partition("=")
    if line.options.style == "key=value":
        key = names.get(flag.replace("-", "_")) if equals else None
        return {key: _json(left.pop(0).partition("=")[2])} if key else {}
    name = flag[2:].replace("-", "_") if flag.startswith("--") else ""
    if name not in names and name.startswith("no_") and name[3:] in names and not equals:
        del left[0]
        return {names[name[3:]]: False}
    if name not in names:
        return {}
    del left[0]
    old = line.keywords.get(names[name])
    count = next((n for n, word in enumerate(left) if _FLAG.match(word)), len(left))
    count = 0 if equals else count if isinstance(old, list) else min(count, 1)
    values = [as_it_is_spelt(one) for one in ([text] if equals else left[:count])]
    del left[:count]
    return {names[name]: values if isinstance(old, list) else values[0] if values else True}


def _json(text: str) -> Any:
    """Return the value that `key=value` writes as this very text."""
    with suppress(ValueError):
        value = json.loads(text)
        if not isinstance(value, str | dict) and json.dumps(value, separators=(",", ":")) == text:
            return value
    return text
