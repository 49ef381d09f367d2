"""One record of what an attempt used, set beside today's project."""

from functools import cached_property
from typing import NamedTuple

from dora_like.registry.used import Used
from dora_like.versions.contents import MISSING
from dora_like.versions.today import Checkout, Checkouts


class Item(NamedTuple):
    """A file, a folder, a pattern or a package."""

    name: str
    is_package: bool = False


class Usage:
    """One record of what was used. All the runs that have its digest share this object."""

    def __init__(self, digest: str, record: Used, checkouts: Checkouts | None) -> None:
        self.digest, self.record, self._checkouts = digest, record, checkouts

    @cached_property
    def checkout(self) -> Checkout | None:
        return self._checkouts.of(self.record) if self._checkouts else None

    @cached_property
    def values(self) -> dict[Item, list[str]]:
        """Each item's fingerprints or versions. It has several if it changed during the attempt."""
        record = self.record
        found = {Item(name): record.fingerprints(name) for name in record.files}
        for name, version in record.packages.items():
            found.setdefault(Item(name.partition("@")[0], True), []).append(version)
        return {item: values for item, values in found.items() if all(values)}

    @cached_property
    def differences(self) -> list[tuple[Item, str, str]]:
        """Each item that is not the same today byte for byte, with its value then and now."""
        record, checkout = self.record, self.checkout
        found: list[tuple[Item, str, str]] = []
        if checkout is None:
            return found
        for name, then in record.files.items():
            now = checkout.fingerprint(name)
            if now and (now != then or name in record.later):
                values = record.fingerprints(name)
                found += [(Item(name), one, now) for one in values if one and one != now]
        for name, then in record.packages.items():
            version = checkout.package_version(record.places.get(name, ""), name)
            if version is not None and version != then:
                found.append((Item(name.partition("@")[0], True), then, version or MISSING))
        return found

    def can_see(self, item: Item) -> bool:
        if not self.checkout or not item.is_package:
            return bool(self.checkout and self.checkout.fingerprint(item.name))
        place = self.record.places.get(item.name, "")
        return self.checkout.package_version(place, item.name) is not None

    def kind(self, item: Item) -> str:
        return "package" if item.is_package else "input" if item.name in self._inputs else "code"

    @cached_property
    def _inputs(self) -> set[str]:
        return set(self.record.inputs)
