"""What a project says about its older XPs: the settings `added`, `renamed` and `exclude`.

The registry keeps each program's latest, so that a query needs no user code.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from dora_like.conf import DoraConfig, is_excluded
from dora_like.errors import XPError
from dora_like.registry import disk, files
from dora_like.registry.rows import flatten
from dora_like.registry.store import Registry


@dataclass
class Declarations:
    added: dict[str, Any] = field(default_factory=dict)  # What XPs without the key amount to.
    renamed: dict[str, str] = field(default_factory=dict)  # Old name to new. Sections too.
    excluded: list[str] = field(default_factory=list)  # For queries, which pass over such keys.

    def __bool__(self) -> bool:
        return bool(self.added or self.renamed)

    def new_name(self, key: str) -> str:
        names = [key]
        while old := self._renamed_part(names[-1]):
            names.append(self.renamed[old] + names[-1][len(old) :])
            if len(names) > len(self.renamed) + 1:
                raise XPError(f"`renamed` goes round in a circle: {' -> '.join(names)}.")
        return names[-1]

    def _renamed_part(self, key: str) -> str:
        """A key that has moved into a section of its old name, as `lr.max`, stays there."""
        for old, new in self.renamed.items():
            if _within(key, old) and not (_within(new, old) and _within(key, new)):
                return old
        return ""

    def translated(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return them under today's names, and without the keys that are excluded today.

        An XP that has both names got the old one for something else.
        """
        found = dict(values)
        if self.renamed:
            names = {key: self.new_name(key) for key in values}
            found = {key if names[key] in values else names[key]: v for key, v in values.items()}
        if self.excluded:
            for key in _matching(tuple(self.excluded), tuple(found)):
                del found[key]
        return found

    def concern(self, key: str) -> bool:
        return key in self.added or any(_within(key, new) for new in self.renamed.values())


@lru_cache(maxsize=256)
def _matching(patterns: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
    """Most XPs of a registry have the same keys, so the answer is remembered."""
    return [key for key in keys if is_excluded(key, patterns) and not key.startswith("xp.")]


def _within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def of_settings(dora: DoraConfig) -> Declarations:
    for old, new in dora.renamed.items():
        if not (isinstance(old, str) and isinstance(new, str) and old and new and old != new):
            raise XPError(f"`renamed` takes old and new dotted keys, not {old!r}: {new!r}.")
    for key, value in flatten(dora.added).items():
        if value == "OLD_VALUE":
            problem = f"in `added`, replace OLD_VALUE with the {key} that the old runs amount to."
            raise XPError(problem)
    declared = Declarations({}, dict(dora.renamed))
    for old in declared.renamed:
        declared.new_name(old)
    declared.added = declared.translated(flatten(dora.added))
    return declared


_NONE = Declarations()


@dataclass
class Stored:
    programs: dict[str, Declarations] = field(default_factory=dict)

    def of(self, program: str) -> Declarations:
        """An XP that has no program on record may be any one's."""
        if program:
            return self.programs.get(program.partition(":")[0], _NONE)
        added = {k: v for one in self.programs.values() for k, v in one.added.items()}
        renamed = {k: v for one in self.programs.values() for k, v in one.renamed.items()}
        return Declarations(added, renamed)


def read(registry: Registry) -> Stored:
    return files.read_if_sound(Stored, registry.dir / "declarations.json") or Stored()


def store(registry: Registry, program: str, declared: Declarations) -> None:
    stored, module = read(registry).programs, program.partition(":")[0]
    if stored.get(module, Declarations()) != declared and disk.exists(registry.xps):
        programs = {name: vars(one) for name, one in {**stored, module: declared}.items()}
        with suppress(files.CannotWrite):
            files.write_record(registry.dir / "declarations.json", {"programs": programs})
