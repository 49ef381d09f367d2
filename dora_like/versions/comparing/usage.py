"""One record of what an attempt used, set beside today's project."""

import shlex
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

from dora_like.registry.used import Used
from dora_like.versions.comparing.today import Checkout, Checkouts

_PACKAGE, _VARIABLE = "\0", "\1"  # No path starts with them.
NOT_SET = "<not set>"


class Ingredient(NamedTuple):
    """A file, a folder, a pattern, a package or an environment variable."""

    name: str
    is_package: bool = False
    is_variable: bool = False


class Usage:
    """One record of what was used. All the runs that have its digest share this object."""

    def __init__(self, digest: str, record: Used, checkouts: Checkouts | None) -> None:
        self.digest, self.record, self._checkouts = digest, record, checkouts

    @cached_property
    def checkout(self) -> Checkout | None:
        return self._checkouts.of(self.record) if self._checkouts else None

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        """Each item's name with each value that it had. A name that is no path has a mark."""
        record = self.record
        packages = _marked(tuple(record.packages.items()))
        later = [(name, one) for name, some in record.later.items() for one in some]
        variables = ((_VARIABLE + name, spelt(one)) for name, one in record.variables.items())
        return [*record.files.items(), *later, *packages, *variables]

    def values(self, item: Ingredient) -> list[str]:
        """Return its fingerprints or versions. It has several if it changed during the attempt."""
        record = self.record
        if item.is_variable:
            return [spelt(record.variables[item.name])] if item.name in record.variables else []
        if item.is_package:
            return self._packages.get(item.name, [])
        return (
            list(filter(None, record.fingerprints(item.name))) if item.name in record.files else []
        )

    def leads_as(self, other: "Usage", item: Ingredient) -> bool:
        """Return True for a variable that led both to the same file or folder."""
        place = self.record.leads.get(item.name) if item.is_variable else None
        return place is not None and place == other.record.leads.get(item.name)

    @cached_property
    def _packages(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, version in self.record.packages.items():
            found.setdefault(name.partition("@")[0], []).append(version)
        return found

    @cached_property
    def differences(self) -> list[tuple[Ingredient, str, str]]:
        """Each item that is not the same today byte for byte, with its value then and now."""
        record, checkout = self.record, self.checkout
        if checkout is None:
            return []
        later = [(name, one) for name, some in record.later.items() for one in some]
        files = checkout.differing_files([*record.files.items(), *later])
        places = map(record.places.get, record.packages)
        packages = checkout.differing_packages(zip(record.packages.items(), places, strict=True))
        return [
            *((Ingredient(name), then, now) for name, then, now in files),
            *(
                (Ingredient(name.partition("@")[0], True), then, now)
                for name, then, now in packages
            ),
        ]

    def can_see(self, item: Ingredient) -> bool:
        if item.is_variable:  # Today's shell says nothing of a run.
            return False
        if not self.checkout or not item.is_package:
            return bool(self.checkout and self.checkout.fingerprint(item.name))
        place = self.record.places.get(item.name, "")
        return self.checkout.package_version(place, item.name) is not None

    def kind(self, item: Ingredient) -> str:
        if item.is_variable:
            return "variable"
        return "package" if item.is_package else "input" if item.name in self._inputs else "code"

    @cached_property
    def _inputs(self) -> set[str]:
        return set(self.record.inputs)


def spelt(value: str | None) -> str:
    """Return a variable's value as a shell would take it."""
    return NOT_SET if value is None else shlex.quote(value)


@lru_cache(maxsize=16)  # Most records have the same packages.
def _marked(packages: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    return [(_PACKAGE + name.partition("@")[0], version) for name, version in packages]


def contested(usages: Iterable[Usage]) -> dict[str, Ingredient]:
    """Return the few items that have several values in these records, by their names in `pairs`."""
    pairs = set[tuple[str, str]]().union(*(usage.pairs for usage in set(usages)))
    counts = Counter(name for name, value in pairs if value)
    return {
        name: Ingredient(
            name.lstrip(_PACKAGE + _VARIABLE), name[0] == _PACKAGE, name[0] == _VARIABLE
        )
        for name, count in counts.items()
        if count > 1
    }
