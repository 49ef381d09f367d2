"""The short name of a version. It stays the same if only comments and layout differ."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from hashlib import sha256
from itertools import starmap
from typing import NamedTuple

from dora_like import __version__
from dora_like.registry import files
from dora_like.registry.store import Registry
from dora_like.versions import contents
from dora_like.versions.comparing.usage import NOT_SET, Ingredient, Usage

_DIGITS = 6


class Stage(NamedTuple):
    """What an attempt used at its beginning, if `end` is 0, or at its end, if that is -1."""

    usage: Usage
    end: int

    def value(self, item: Ingredient) -> str:
        return values[self.end] if (values := self.usage.values(item)) else ""


@dataclass
class _NormalDigests:
    release: str = __version__
    digests: dict[str, str] = field(default_factory=dict)  # By a file's name and fingerprint.


class VersionNames:
    """Parsing is slow, so the registry's cache remembers each file's normal digest."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._path = registry, f"{registry.cache}/normal_digests.json"
        self.of, self._share = cache(self._name_of), cache(self._share_of)
        self._has_news = False

    def _name_of(self, stages: tuple[Stage, ...]) -> str:
        """Name all that these stages used. Where they differ in form, the first one counts."""
        values: dict[str, str] = {}
        for usage, end in reversed(stages):
            values.update(usage.pairs if end else reversed(usage.pairs))
        total = sum(starmap(self._share, values.items()))
        if self._has_news and not self._registry.remote:
            self._has_news = False
            with suppress(files.CannotWrite):
                files.write_record(self._path, vars(self._stored))
        return f"{total % 16**_DIGITS:0{_DIGITS}x}"

    def _share_of(self, name: str, value: str) -> int:
        """The shares are added up, so that their order does not matter."""
        if value == NOT_SET:  # `xp accept` cannot know which variables the code looks for.
            return 0
        line = os.fsencode(f"{name} {self._normal_digest(name, value)}")
        return int(sha256(line).hexdigest()[:_DIGITS], 16)

    def _normal_digest(self, name: str, fingerprint: str) -> str:
        if not contents.has_text(name):
            return fingerprint
        known, key = self._stored.digests, f"{os.path.basename(name)} {fingerprint}"
        if key not in known:
            # Today's file will not last, and the name must. So only a stored text will do.
            if (text := contents.text(self._registry, fingerprint)) is None:
                return fingerprint
            from dora_like.versions.comparing import syntax

            known[key], self._has_news = syntax.normal_digest(name, text), True
        return known[key]

    @cached_property
    def _stored(self) -> _NormalDigests:
        stored = files.read_if_sound(_NormalDigests, self._path)
        return stored if stored and stored.release == __version__ else _NormalDigests()
