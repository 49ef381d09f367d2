"""A guess at the delta of a folder that only Dora wrote, for commands that import no user code."""

import json
import re
from typing import Any

from dora_like.conf import DoraConfig

_FLAG = re.compile(r"--?([^\W\d][^=]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([^=\s]+)=(.*)", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def guess_delta(argv: list[str], dora: DoraConfig) -> list[tuple[str, Any]]:
    """Without the program, an argument that repeats a default cannot be told from the others."""
    given: dict[str, list[Any]] = {}
    values = None  # Of the flag that the next words belong to.
    for word in argv:
        if flag := _FLAG.fullmatch(word):
            values = given[flag[1].replace("-", "_")] = []
            if flag[2] is not None:
                values.append(_value(flag[2]))
        elif values is not None:
            values.append(_value(word))
        elif override := _OVERRIDE.fullmatch(word):
            given[override[1]] = [_value(override[2])]
        else:
            given.setdefault("argv", []).append(word)
    return [
        (key, found if len(found) > 1 else found[0] if found else True)
        for key, found in sorted(given.items())
        if not dora.is_excluded(key)
    ]


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[0-9a-f]{8}", text) and not text.isdecimal():
        return text  # A signature such as 1234e567 is no number.
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
