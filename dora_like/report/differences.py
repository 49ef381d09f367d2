"""The keys in which some XPs really differ. Their deltas do not say: defaults change.

XPs with the same basis differ only in their deltas, so one config of each basis is read.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.comparison import same
from dora_like.identity.secrets import SecretDefaults
from dora_like.identity.signature import CLASS
from dora_like.registry import files
from dora_like.registry.records import AllDeclarations, Config
from dora_like.runtime.xp import COMMAND, XP

PROGRAM = "xp.program"
_GAP = "(not set)"


class Differences:
    """`beyond` has the keys that differ where no delta names them. `interpolated` has those that
    are the same interpolation in every XP, and so only follow other keys."""

    def __init__(
        self, xps: Sequence[XP], declared: AllDeclarations, read: Callable[[str], Config]
    ) -> None:
        self._declared, self._read = declared, read
        self._defaults = SecretDefaults.of_the_environment()
        self._samples = {self._kind(xp): xp for xp in xps}
        self._groups: set[str] = set()
        # For each kind, the interpolations whose value here is what they get from outside.
        self._linked: dict[tuple[str, str], set[str]] = {}
        self._changes: dict[tuple[str, str], dict[str, Any]] = {}  # From the first, to save memory.
        samples = list(self._samples.values())
        self._first = next(filter(None, map(self._values, samples)), {})
        if len(samples) > 1:
            changes = zip(self._samples, files.overlapped(self._changes_in, samples), strict=True)
            self._changes = {kind: found for kind, found in changes if found is not None}
        changed = dict.fromkeys(key for found in self._changes.values() for key in found)
        self._deltas = {kind: self.delta(self._samples[kind]) for kind in self._changes}
        self._named = dict.fromkeys(key for delta in self._deltas.values() for key in delta)
        self.beyond = [key for key in changed if self._varies_unnamed(key)]
        choices = [key for key in (*self._named, *self.beyond) if key in self._groups]
        choices += [key for key in self._named if key not in self._first and key not in changed]
        self.beyond = [key for key in self.beyond if not self._is_implied(key, choices)]
        self.interpolated = {
            key for key, value in self._first.items() if "${" in str(value) and key not in changed
        }
        linked = set.intersection(*self._linked.values()) if self._linked else set()
        sources = [key for key in self.beyond if key in linked and key not in self._named]
        self.interpolated |= linked - changed.keys()
        self.interpolated |= {
            key
            for key in linked & self._named.keys()
            if any(self._goes_with(key, source) for source in sources)
        }

    def _goes_with(self, key: str, source: str) -> bool:
        """Whether what the key gets from outside differs only where that of `source` does."""
        pairs = {tuple(repr(self._value(kind, k)) for k in (source, key)) for kind in self._changes}
        return len(pairs) == len({value for value, _ in pairs})

    def delta(self, xp: XP) -> dict[str, Any]:
        return self._declared.of(xp.origin.program).translated(dict(xp.delta))

    def full_delta(self, xp: XP) -> dict[str, Any]:
        """With its value of each key in `beyond`, where it has one."""
        delta, kind = self.delta(xp), self._kind(xp)
        if kind in self._changes:
            values = {key: self._value(kind, key) for key in self.beyond if key not in delta}
            delta |= {key: value for key, value in values.items() if value is not _GAP}
        return delta

    def follows(self, key: str, other: str) -> bool:
        """Whether XPs with one value of `other` all have one value of `key`."""
        seen: dict[str, str] = {}
        for kind, delta in self._deltas.items():
            chosen, value = (json.dumps(delta.get(k, self._value(kind, k))) for k in (other, key))
            if key not in delta and seen.setdefault(chosen, value) != value:
                return False
        return True

    def is_group(self, key: str) -> bool:
        return key in self._groups

    @staticmethod
    def _kind(xp: XP) -> tuple[str, str]:
        return xp.origin.basis or xp.sig, xp.origin.program

    def _value(self, kind: tuple[str, str], key: str) -> Any:
        return self._changes[kind].get(key, self._first.get(key, _GAP))

    def _values(self, xp: XP) -> dict[str, Any] | None:
        with suppress(XPError):  # Its row says what is wrong with it.
            config, declared = self._read(xp.sig), self._declared.of(xp.origin.program)
            groups = declared.translated(config.groups)
            self._groups.update(groups)
            program = xp.origin.program.partition(":")[0]
            values, outside = config.amounts_to(declared), config.from_outside(declared)
            self._linked[self._kind(xp)] = {key for key in outside if "${" in str(values.get(key))}
            return {
                **groups,
                **self._defaults.blanked(values | outside),
                **({PROGRAM: program} if program and COMMAND not in config.values else {}),
            }
        return None

    def _changes_in(self, xp: XP) -> dict[str, Any] | None:
        if (values := self._values(xp)) is None:
            return None
        changes = {key: v for key, v in values.items() if not same(self._first.get(key, _GAP), v)}
        return changes | {key: _GAP for key in self._first if key not in values}

    def _varies_unnamed(self, key: str) -> bool:
        values = [
            self._value(kind, key) for kind, delta in self._deltas.items() if not _has(delta, key)
        ]
        if key == PROGRAM or key in self._groups:  # The first release recorded neither.
            values = [value for value in values if value is not _GAP]
        return any(not same(values[0], value) for value in values[1:])

    def _is_implied(self, key: str, choices: list[str]) -> bool:
        """By a column: it lies in the section of a group, or of a variant, and goes with that."""
        in_group = [c for c in choices if key.startswith(f"{c.replace('/', '.')}.")]
        has_gaps = any(self._value(kind, key) is _GAP for kind in self._changes)
        section = key.rpartition(".")[0]
        tags = [
            tag
            for tag in (self._named if has_gaps and section else ())
            if tag.rpartition(".")[0] == section and isinstance(self._first.get(tag), str)
            if tag.endswith(CLASS) or self._exchanges_fields(section)
        ]
        return any(self.follows(key, column) for column in (*in_group, *tags))

    def _exchanges_fields(self, section: str) -> bool:
        """Variants each have fields of their own. A key that was merely added is no such sign."""
        keys = {k for found in self._changes.values() for k in found if k.startswith(f"{section}.")}
        had = {
            frozenset(k for k in keys if self._value(kind, k) is not _GAP) for kind in self._changes
        }
        return any(one - other and other - one for one, other in combinations(had, 2))


def _has(delta: dict[str, Any], key: str) -> bool:
    """Also inside a dict that is one value of the delta."""
    return key in delta or any(
        key.startswith(f"{name.lstrip('+~')}.") for name, v in delta.items() if isinstance(v, dict)
    )
