"""The twin index: which XPs have which resolved config, and which keys are in any XP's delta.

It is a cache. It is checked against the list of folders, and each hit against its record, so it
can be deleted or damaged at any time.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from dora_like.registry import files
from dora_like.registry.records import Record, read_record
from dora_like.registry.store import Registry

_DIGITS = 12  # A hit is checked, so a short digest only keeps the file small.


@dataclass
class _Stored:
    twins: dict[str, str]
    keys: list[str]


class TwinIndex:
    def __init__(self, registry: Registry, sigs: Iterable[str]) -> None:
        self._registry = registry
        self._digests: dict[str, str] = {}
        self._sigs: dict[str, list[str]] = {}
        stored, self.signed_keys = _read(registry)
        sigs = list(sigs)
        unknown = [sig for sig in sigs if sig not in stored]
        # What had to be read from records, because the file lacked it.
        self.learnt = dict(zip(unknown, files.overlapped(self._digest_of, unknown), strict=True))
        for sig in sigs:
            self.add(sig, stored[sig] if sig in stored else self.learnt[sig])

    def _digest_of(self, sig: str) -> str:
        with suppress(files.DamagedFile):
            if record := read_record(self._registry, sig):
                self.signed_keys.update(key for key, _ in record.delta)
                return record.resolved
        return ""

    def add(self, sig: str, resolved: str) -> None:
        if self._digests.get(sig) != (short := resolved[:_DIGITS]):
            self._digests[sig] = short
            self._sigs.setdefault(short, []).append(sig)

    def candidates(self, resolved: str) -> list[str]:
        return self._sigs.get(resolved[:_DIGITS], [])


def update_index(
    registry: Registry, written: Mapping[str, Record], index: TwinIndex | None
) -> None:
    """Call it under the registry's lock, with the records just written."""
    stored, stored_keys = _read(registry)
    known = {**(index.learnt if index else {}), **stored}
    known |= {sig: record.resolved for sig, record in written.items()}
    digests = {sig: text[:_DIGITS] for sig, text in known.items()}
    keys = {key for record in written.values() for key, _ in record.delta}
    keys.update(stored_keys, index.signed_keys if index else ())
    if (digests, keys) != (stored, stored_keys):
        with suppress(files.CannotWrite):
            files.write_record(_path(registry), {"twins": digests, "keys": sorted(keys)})


def _path(registry: Registry) -> str:
    return f"{registry.cache}/twins.json"


def _read(registry: Registry) -> tuple[dict[str, str], set[str]]:
    with suppress(files.DamagedFile):
        if stored := files.read_as(_Stored, _path(registry)):
            return stored.twins, set(stored.keys)
    return {}, set()
