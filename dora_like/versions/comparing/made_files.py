"""Shared files that a run has made, such as features that are computed once and then reused.

A run that reads such a file never runs the code that made it, but its result depends on that code.
So the registry keeps the file's recipe, and the file is out of date once its recipe has changed.
The same goes for the data that its writer had read, which another run may have made in turn.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from dora_like.registry import files
from dora_like.registry.store import Registry
from dora_like.registry.used import Used
from dora_like.versions import contents
from dora_like.versions.comparing.listings import Listings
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
    # The data that its writer had read, each with its fingerprint and then those accepted since.
    data: dict[str, list[str]] = field(default_factory=dict)


class Outdated(NamedTuple):
    name: str  # The made file, as the run's record has it.
    cause: str  # The source or the data that differs.
    definition: str = ""  # Data has none.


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

    def source(path: str) -> syntax.NormalModule | None:
        text = contents.text(registry, code.get(path, ""))
        return None if text is None else syntax.parse(text)

    code = {name: value for name, value in used.files.items() if syntax.is_python(name)}
    recipes = Recipes(list(code), source)
    parts = cache(lambda steps: _parts(recipes, steps))
    kinds = Counter[tuple[str, str]]()
    read = {line[1] for line in lines if line[0] == "input"}
    # A file that the attempt has read and then rewritten holds its state, and is no source.
    own = {name: path for name, (path, *_) in made.items() if name not in read}
    data_for = cache(lambda source: _data_for(source, used, own, contents.cache_folder(registry)))
    for name, (path, site, sources) in made.items():
        with suppress(files.CannotWrite, RecursionError):
            steps = [(one.path, one.scope, one.anchor) for one in recipes.steps(site)]
            if not (steps and os.path.isfile(path)):
                continue
            fingerprint = fingerprints.of("", path, contents.cache_folder(registry))
            place = os.path.relpath(os.path.realpath(path), os.path.realpath(registry.dir))
            one = MadeFile(name, fingerprint, place, steps, code, parts(tuple(steps)))
            one.data = {k: [v] for each in sources if each != name for k, v in data_for(each)}
            kinds[kind := (os.path.dirname(name), suffix_of(name))] += 1
            for key in (name, *(_patterns(*kind) if kinds[kind] == _MANY else ())):
                files.write_record(f"{_folder(registry)}/{_key(key)}", asdict(one))


def _data_for(name: str, used: Used, own: dict[str, str], kept: str) -> list[tuple[str, str]]:
    """Return the entries, with their fingerprints, that stand for a file that the attempt read."""
    if name in own:
        return [(name, fingerprints.of("", own[name], kept))]
    patterns = _patterns(os.path.dirname(name), suffix_of(name))
    entry = next((one for one in (name, *patterns) if one in used.files), "")
    return [(entry, used.fingerprints(entry)[-1])] if entry else []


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
    """Compares the recipes with today's code and data. It remembers what it has seen."""

    def __init__(self, registry: Registry, listings: Listings) -> None:
        self._registry, self._listings = registry, listings
        self._read, self._today = cache(self._record_of), cache(self._parts_today)
        self._causes = cache(self._causes_of)
        self.outdated = cache(self._outdated)

    @cached_property
    def _keys(self) -> set[str]:
        return set(files.list_folder(_folder(self._registry)))

    def _record_of(self, name: str) -> MadeFile | None:
        path = f"{_folder(self._registry)}/{_key(name)}"
        return files.read_if_sound(MadeFile, path) if _key(name) in self._keys else None

    def _outdated(self, usage: Usage) -> list[Outdated]:
        """Return each input that older code or data has made, and each such file behind one."""
        found: list[Outdated] = []
        for name, readers in self._behind(usage).items():
            assert usage.checkout
            causes = self._causes(usage.checkout, name)
            found += [Outdated(one, *cause) for one in readers for cause in causes]
        return found

    def _causes_of(self, checkout: Checkout, name: str) -> list[tuple[str, str]]:
        made, found = self._read(name), []
        assert made
        if (parts := self._today(checkout, name)) not in (made.parts, *made.accepted):
            for path in sorted({*made.parts, *parts}):
                then, now = made.parts.get(path, {}), parts.get(path, {})
                found += [(path, one) for one in then if then[one] != now.get(one, then[one])]
            found = found or [made.steps[0][:2]]  # A definition has come or gone.
        return found + [(source, "") for source in self._data_today(checkout, name)]

    def _behind(self, usage: Usage) -> dict[str, list[str]]:
        """Return the made files that went into a run, each with the files that hold its work.

        A file that has been replaced since is left out, since that is a change of its own.
        """
        found: dict[str, list[str]] = {}
        if not (self._keys and (checkout := usage.checkout)):
            return found
        inputs = (name for name in usage.record.inputs if self._read(name))
        waiting = [(name, usage.record.fingerprints(name), list[str]()) for name in inputs]
        seen = set[tuple[str, ...]]()
        while waiting:
            name, known, holders = waiting.pop()
            if not (made := self._read(name)) or (key := (name, *holders[-1:])) in seen:
                continue
            seen.add(key)
            now = checkout.fingerprint(name)
            if now in known and checkout.fingerprint(made.name) == made.fingerprint:
                holders = [name, *holders]
            elif not (holders and now == contents.MISSING and made.fingerprint in known):
                continue
            found[name] = list(dict.fromkeys([*found.get(name, ()), *holders]))
            waiting += [(source, theirs, holders) for source, theirs in made.data.items()]
        return found

    def _data_today(self, checkout: Checkout, name: str) -> dict[str, str]:
        """Return the data that differs. Raw data is often deleted once it has been prepared."""
        made, found = self._read(name), {}
        assert made
        for source, known in made.data.items():
            now = checkout.fingerprint(source)
            if now in ("", contents.MISSING, fingerprints.EMPTY, *known) or "" in known:
                continue
            if source.endswith(fingerprints.NAMES):
                root = checkout.path("")
                if not all(self._listings.differ(root, source, one, now) for one in known):
                    continue
            found[source] = now
        return found

    def _parts_today(self, checkout: Checkout, name: str) -> _Parts:
        made = self._read(name)
        assert made
        if all(checkout.fingerprint(path) in ("", made.code.get(path)) for path in made.parts):
            return made.parts
        from dora_like.versions.comparing import syntax
        from dora_like.versions.comparing.recipes import Recipes

        def source(path: str) -> syntax.NormalModule | None:
            return syntax.parse(checkout.read(path) or b"")

        return _parts(Recipes(list(made.code), source), made.steps)

    def accept(self, usages: Iterable[Usage]) -> None:
        """Declare that today's code and data would make the same files, for all their readers."""
        for usage in usages:
            for name in self._behind(usage):
                made, checkout = self._read(name), usage.checkout
                assert made and checkout
                if not self._causes_of(checkout, name):
                    continue
                if (parts := self._today(checkout, name)) not in (made.parts, *made.accepted):
                    made.accepted.append(parts)
                for source, fingerprint in self._data_today(checkout, name).items():
                    made.data[source].append(fingerprint)
                files.write_record(f"{_folder(self._registry)}/{_key(name)}", asdict(made))
