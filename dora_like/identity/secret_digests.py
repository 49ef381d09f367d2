"""Recognising the keys of a job's environment later, in a shell that does not have them.

An attempt records `LENGTH:DIGEST` for each, and a text is searched for a part that fits. Whatever
finds a secret in a text can also test a guess, so a password that a person chose gets no digest.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2s

from dora_like.identity.secrets import Secrets, looks_generated

_SHORTEST_KEY = 20  # With this many generated characters, 32 bits are of no help in guessing.
_MOST_DIGESTS = 200  # This bounds a record and a search. A private key has one for each line.
_RECORDED = re.compile(r"([1-9]\d{0,5}):([0-9a-f]{8})")
_ESCAPE = re.compile(r"""\\(["'\\/])|\\[nrt]|\\u([0-9a-f]{4})""")
_SHELL_QUOTE = re.compile(r"""'"'"'|'\\''""")


def of_the_environment() -> list[str]:
    """Return what an attempt records."""
    words = {word for secret in Secrets.of_the_environment().known for word in secret.split()}
    keys = [word for word in words if len(word) >= _SHORTEST_KEY and looks_generated(word)]
    keys.sort(key=lambda key: (len(key), key))
    return [f"{len(key)}:{_digest(key)}" for key in keys[:_MOST_DIGESTS]]


class Digests:
    """Finds the keys that some attempts recorded."""

    def __init__(self, recorded: Iterable[list[str]]) -> None:
        self._by_length: dict[int, frozenset[str]] = defaultdict(frozenset)
        for digests in recorded:
            for one in filter(None, map(_RECORDED.fullmatch, digests[:_MOST_DIGESTS])):
                self._by_length[int(one[1])] |= {one[2]}

    def found_in(self, text: str) -> set[str]:
        """Return the keys that the text holds, also as JSON, a shell or a URL quotes them."""
        if not self._by_length:
            return set()
        from urllib.parse import unquote

        unescaped = _ESCAPE.sub(_unescaped, text), _SHELL_QUOTE.sub("'", text), unquote(text)
        readings = "\n".join({text, *unescaped})
        return {
            key
            for length, digests in self._by_length.items()
            for word in set(re.findall(rf"\S{{{length},}}", readings))
            for key in _in_word(word, length, digests)
        }


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[2], 16)) if escape[2] else escape[1] or "\n"


@lru_cache(maxsize=1 << 14)
def _in_word(word: str, length: int, digests: frozenset[str]) -> list[str]:
    """The logs of a grid mostly repeat each other, so the answer is remembered."""
    parts = {word[start : start + length] for start in range(len(word) - length + 1)}
    return [part for part in parts if _digest(part) in digests]


def _digest(text: str) -> str:
    return blake2s(text.encode(errors="replace"), digest_size=4).hexdigest()
