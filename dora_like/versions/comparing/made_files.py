"""Shared files that a run has made, such as features that are computed once and then reused.

A run that reads such a file never runs the code that made it, but its result depends on that code.
So the registry keeps the file's recipe, and the file is out of date once its recipe has changed.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from dora_like.registry import files
from dora_like.registry.store import Registry
from dora_like.registry.used import Used
from dora_like.versions import contents
from dora_like.versions.comparing.today import Checkout
from dora_like.versions.comparing.usage import Usage
from dora_like.versions.startup import fingerprints
from dora_like.versions.startup.places import pattern_of, suffix_of

if TYPE_CHECKING:
    from dora_like.versions.comparing.recipes import Recipes

_MANY = 5  # So many files of one kind in a folder may be read under a pattern's name.
_Parts = dict[str, dict[str, str]]  # A digest for each definition of each file.


@dataclass
class MadeFile:
    name: str
    fingerprint: str
    path: str  # From the registry, so that both can move.
    steps: list[tuple[str, str, str]]  # Where it was written. See recipes.Step.
    code: dict[str, str]  # The fingerprint of each Python file of the run that made it.
    parts: _Parts
    accepted: list[_Parts] = field(default_factory=list)


def _folder(registry: Registry) -> str:
    return f"{registry.dir}/used/made"


def _key(name: str) -> str:
    return f"{fingerprints.of_bytes(os.fsencode(name))}.json"


def _parts(recipes: "Recipes", steps: Iterable[tuple[str, str, str]]) -> _Parts:
    from dora_like.versions.comparing.recipes import Step

    parts: _Parts = {}
    for (path, label), digests in recipes.parts([Step(*one) for one in steps]).items():
        parts.setdefault(path, {})[label] = fingerprints.of_bytes(" ".join(digests).encode())
    return parts


def record(registry: Registry, lines: list[list[Any]], used: Used) -> None:
    """Store the recipe of each shared file that an attempt's journals say it has made."""
    if not (made := {line[1]: line[2:] for line in lines if line[0] == "made"}):
        return
    from dora_like.versions.comparing import syntax
    from dora_like.versions.comparing.recipes import Recipes

    def source(path: str) -> syntax.Source | None:
        text = contents.text(registry, code.get(path, ""))
        return None if text is None else syntax.parse(text)

    code = {name: value for name, value in used.files.items() if syntax.is_python(name)}
    recipes = Recipes(list(code), source)
    parts = cache(lambda steps: _parts(recipes, steps))
    kinds = Counter[tuple[str, str]]()
    for name, (path, site) in made.items():
        with suppress(files.CannotWrite, RecursionError):
            steps = [(one.path, one.scope, one.anchor) for one in recipes.steps(site)]
            if not (steps and os.path.isfile(path)):
                continue
            fingerprint = fingerprints.of("", path, contents.cache_folder(registry))
            place = os.path.relpath(os.path.realpath(path), os.path.realpath(registry.dir))
            one = MadeFile(name, fingerprint, place, steps, code, parts(tuple(steps)))
            kinds[kind := (os.path.dirname(name), suffix_of(name))] += 1
            for key in (name, *(_patterns(*kind) if kinds[kind] == _MANY else ())):
                files.write_record(f"{_folder(registry)}/{_key(key)}", asdict(one))


def _patterns(folder: str, suffix: str) -> Iterator[str]:
    yield pattern_of(folder, suffix, False)
    while folder.strip("/"):
        yield pattern_of(folder, suffix, True)
        folder = os.path.dirname(folder)


def forget_those_gone(registry: Registry) -> None:
    """Remove the recipes of the files that have been deleted."""
    for key in files.list_folder(_folder(registry)):
        made = files.read_if_sound(MadeFile, path := f"{_folder(registry)}/{key}")
        if made and not os.path.exists(f"{registry.dir}/{made.path}"):
            with suppress(OSError):
                os.unlink(path)


class MadeFiles:
    """Compares the recipes with today's code. It remembers what it has seen."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._read, self._today = cache(self._record_of), cache(self._parts_today)
        self.outdated = cache(self._outdated)

    @cached_property
    def _keys(self) -> set[str]:
        return set(files.list_folder(_folder(self._registry)))

    def _record_of(self, name: str) -> MadeFile | None:
        path = f"{_folder(self._registry)}/{_key(name)}"
        return files.read_if_sound(MadeFile, path) if _key(name) in self._keys else None

    def _outdated(self, usage: Usage) -> list[tuple[str, str, str]]:
        """Return each input that older code has made, with a file and a definition that differ."""
        found = []
        for name, made, parts in self._differing(usage):
            for path in sorted({*made.parts, *parts}):
                then, now = made.parts.get(path, {}), parts.get(path, {})
                found += [(name, path, one) for one in then if then[one] != now.get(one, then[one])]
            if not any(one[0] == name for one in found):  # A definition has come or gone.
                found.append((name, *made.steps[0][:2]))
        return found

    def _differing(self, usage: Usage) -> Iterator[tuple[str, MadeFile, _Parts]]:
        """A file that has been replaced since is left out, since that is a change of its own."""
        if not (self._keys and (checkout := usage.checkout)):
            return
        for name in usage.record.inputs:
            made = self._read(name)
            if not (made and checkout.fingerprint(made.name) == made.fingerprint):
                continue
            if checkout.fingerprint(name) in usage.record.fingerprints(name):
                parts = self._today(checkout, name)
                if parts not in (made.parts, *made.accepted):
                    yield name, made, parts

    def _parts_today(self, checkout: Checkout, name: str) -> _Parts:
        made = self._read(name)
        assert made
        if all(checkout.fingerprint(path) in ("", made.code.get(path)) for path in made.parts):
            return made.parts
        from dora_like.versions.comparing import syntax
        from dora_like.versions.comparing.recipes import Recipes

        def source(path: str) -> syntax.Source | None:
            return syntax.parse(checkout.read(path) or b"")

        return _parts(Recipes(list(made.code), source), made.steps)

    def accept(self, usages: Iterable[Usage]) -> None:
        """Declare that today's code would make the same files, for all the runs that read them."""
        for usage in usages:
            for name, made, parts in self._differing(usage):
                made.accepted.append(parts)
                files.write_record(f"{_folder(self._registry)}/{_key(name)}", asdict(made))
