"""Recognising the secrets of a job's environment later, in a shell that does not have them.

An attempt records `LENGTH:SHAPE:DIGEST` for each, and a text is searched for a part that fits.
Whatever finds a password in a text can also test a guess, and a slow hash would make the search
too slow. So the digest is cut short: one wrong guess in 65,536 passes for a password. The salt is
the user's name, since the digests of many attempts, each with a salt of its own, would add up.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import blake2s
from typing import NamedTuple

from dora_like.identity.secrets import SHORTEST, Secrets, looks_generated

_BYTES_OF_A_PASSWORD, _BYTES_OF_A_KEY = 2, 4
_SHORTEST_KEY = 20  # With this many generated characters, 32 bits are of no help in guessing.
_MOST_DIGESTS = 200  # This bounds a record and a search. A private key has one for each line.
_RUNS = {"word": r"\S{%d,}", "line": r".{%d,}"}
_RECORDED = re.compile(r"([1-9]\d{0,5}):(word|line):([0-9a-f]{4}|[0-9a-f]{8})")
_EDGE = re.compile(r"(?<![^\W_])|(?![^\W_])")  # Any place but between two letters or digits.
_ESCAPE = re.compile(r"""\\(["'\\/])|'"'"(')|'\\'(')|\\[nrt]|\\u([0-9a-f]{4})""")


class _Search(NamedTuple):
    """Holds what the digests that one pass over a text can check have in common."""

    salt: str
    length: int
    shape: str
    size: int


def of_the_environment(user: str) -> list[str]:
    """Return what an attempt of this user records."""
    known = Secrets.of_the_environment().known
    lines = {line.strip() for secret in known for line in secret.splitlines()}
    found = []
    for line in sorted((one for one in lines if len(one) >= SHORTEST), key=lambda x: (len(x), x)):
        is_key = len(line) >= _SHORTEST_KEY and looks_generated(line)
        digest = _digest(user, line, _BYTES_OF_A_KEY if is_key else _BYTES_OF_A_PASSWORD)
        found.append(f"{len(line)}:{'line' if len(line.split()) > 1 else 'word'}:{digest}")
    return found[:_MOST_DIGESTS]


class Digests:
    """Finds the secrets that some attempts recorded, each given as its user and its digests."""

    def __init__(self, recorded: Iterable[tuple[str, list[str]]]) -> None:
        self._wanted: dict[_Search, frozenset[str]] = {}
        for user, digests in recorded:
            for one in filter(None, map(_RECORDED.fullmatch, digests[:_MOST_DIGESTS])):
                search = _Search(user, int(one[1]), one[2], len(one[3]) // 2)
                self._wanted[search] = self._wanted.get(search, frozenset()) | {one[3]}

    def found_in(self, text: str) -> set[str]:
        """Return the secrets that the text holds, also as JSON, a shell or a URL quotes them."""
        if not self._wanted:
            return set()
        from urllib.parse import unquote

        readings = "\n".join({text, _ESCAPE.sub(_unescaped, text), unquote(text)})
        return {
            secret
            for search, digests in self._wanted.items()
            for run in set(re.findall(_RUNS[search.shape] % search.length, readings))
            for secret in _in_run(search, digests, run)
        }


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[4], 16)) if escape[4] else escape[1] or escape[2] or escape[3] or "\n"


@lru_cache(maxsize=1 << 14)
def _in_run(search: _Search, digests: frozenset[str], run: str) -> list[str]:
    """The logs of a grid mostly repeat each other, so the answer is remembered."""
    parts = set(_parts(run, search.length, search.size == _BYTES_OF_A_PASSWORD))
    return [part for part in parts if _digest(search.salt, part, search.size) in digests]


def _parts(run: str, length: int, are_whole_words: bool) -> Iterator[str]:
    """If it were tried at every place, a password's digest would often match by chance."""
    if not are_whole_words:
        return (run[start : start + length] for start in range(len(run) - length + 1))
    edges = {edge.start() for edge in _EDGE.finditer(run)}
    return (run[start : start + length] for start in edges if start + length in edges)


def _digest(salt: str, text: str, size: int) -> str:
    return blake2s(f"{salt}\0{text}".encode(errors="replace"), digest_size=size).hexdigest()
