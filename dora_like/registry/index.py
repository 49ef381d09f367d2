"""The twin index: which XPs have which resolved config.

It is a cache. It is checked against the list of folders, and each hit against its record, so it
can be deleted or damaged at any time.
"""

from collections.abc import Iterable
from contextlib import suppress

from dora_like.registry import files
from dora_like.registry.records import read_record
from dora_like.registry.store import Registry

_DIGITS = 12  # A hit is checked, so a short digest only keeps the file small.


class TwinIndex:
    def __init__(self, registry: Registry, sigs: Iterable[str]) -> None:
        self._registry = registry
        self._digests: dict[str, str] = {}
        self._sigs: dict[str, list[str]] = {}
        stored = _read(registry)
        sigs = list(sigs)
        unknown = [sig for sig in sigs if sig not in stored]
        self._learnt = dict(zip(unknown, files.overlapped(self._digest_of, unknown), strict=True))
        for sig in sigs:
            self.add(sig, stored[sig] if sig in stored else self._learnt[sig])

    def _digest_of(self, sig: str) -> str:
        with suppress(files.DamagedFile):
            if record := read_record(self._registry, sig):
                return record.resolved
        return ""

    def add(self, sig: str, resolved: str) -> None:
        if self._digests.get(sig) != (short := resolved[:_DIGITS]):
            self._digests[sig] = short
            self._sigs.setdefault(short, []).append(sig)

    def candidates(self, resolved: str) -> list[str]:
        return self._sigs.get(resolved[:_DIGITS], [])

    def learnt(self) -> dict[str, str]:
        """What had to be read from records, because the file lacked it."""
        return self._learnt


def update_index(registry: Registry, written: dict[str, str], learnt: dict[str, str]) -> None:
    """Call it under the registry's lock, with the digests of the records just written."""
    stored = _read(registry)
    digests = {sig: text[:_DIGITS] for sig, text in {**learnt, **stored, **written}.items()}
    if digests != stored:
        with suppress(files.CannotWrite):
            files.write_record(_path(registry), {"twins": digests})


def _path(registry: Registry) -> str:
    return f"{registry.cache}/twins.json"


def _read(registry: Registry) -> dict[str, str]:
    with suppress(files.DamagedFile):
        twins = (files.read_record(_path(registry)) or {}).get("twins")
        if isinstance(twins, dict):
            return {sig: text for sig, text in twins.items() if isinstance(text, str)}
    return {}
