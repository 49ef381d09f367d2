"""Words that are typed on top of a command that has keywords. The later value must win."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dora_like.programs.command.line import CommandLine, as_it_is_spelt

_FLAG = re.compile(r"--?[^\W\d]")  # A negative number is none.


def overridden(line: CommandLine, words: Sequence[str]) -> CommandLine:
    """Apply what follows `-f SIG`. A flag that names no keyword goes after them all, since it may
    be another name for one."""
    typed = (word.partition("=")[0].removeprefix("--") for word in words)
    excluded = [key for key in typed if line.options.excludes(key)]
    line, rest = with_typed_keywords(line, words, excluded)
    flags = (n for n, word in enumerate(rest) if _FLAG.match(word) or "=" in word)
    first = next(flags, len(rest)) if line.keywords else len(rest)
    return replace(line, raw=[*line.raw, *rest[:first]], last=[*line.last, *rest[first:]])


def with_typed_keywords(
    line: CommandLine, words: Sequence[str], new_keys: Sequence[str] = ()
) -> tuple[CommandLine, list[str]]:
    """Let the words that name a keyword replace its value, and return the other words too."""
    keywords, rest, left = dict(line.keywords), [], list(words)
    # A flag that was put last before may name any keyword, and would beat its new value.
    replaceable = new_keys if line.last else [*new_keys, *keywords]
    names = {key.replace("-", "_"): key for key in replaceable}
    while left:
        taken = _take(line, names, left)
        keywords.update(taken)
        rest += [] if taken else [left.pop(0)]
    return replace(line, keywords=keywords), rest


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
