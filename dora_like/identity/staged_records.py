"""The records as one command sees them, and the indexes by which it searches them.

It sees the records on disk under the changes that it will write.
"""

import json
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from dora_like.identity.comparison import for_config
from dora_like.identity.schema import Description
from dora_like.identity.signature import SIGNATURE_DIGITS, delta_text
from dora_like.registry import files, records
from dora_like.registry.records import Config, Declarations, Record
from dora_like.registry.store import Registry
from dora_like.runtime.xp import EXTENDS

_INDEX_DIGITS = 12  # A hit is checked, so a short digest only keeps the file small.


@dataclass
class _StoredIndex:
    twins: dict[str, str]
    keys: list[str]


class TwinIndex:
    """Knows which XPs have which resolved config, and which keys are in any XP's delta.

    Its file is a cache. It is checked against the list of folders, and each hit against its record,
    so it can be deleted or damaged at any time.
    """

    def __init__(self, registry: Registry, sigs: Iterable[str]) -> None:
        self._registry = registry
        self._digests: dict[str, str] = {}
        self._sigs: dict[str, list[str]] = {}
        stored, self.signed_keys = _read_index(registry)
        sigs = list(sigs)
        unknown = [sig for sig in sigs if sig not in stored]
        # What had to be read from records, because the file lacked it.
        self.learnt = dict(zip(unknown, files.overlapped(self._digest_of, unknown), strict=True))
        for sig in sigs:
            self.add(sig, stored[sig] if sig in stored else self.learnt[sig])

    def _digest_of(self, sig: str) -> str:
        with suppress(files.DamagedFile):
            if record := records.read_record(self._registry, sig):
                self.signed_keys.update(key for key, _ in record.delta)
                return record.resolved
        return ""

    def add(self, sig: str, resolved: str) -> None:
        if self._digests.get(sig) != (short := resolved[:_INDEX_DIGITS]):
            self._digests[sig] = short
            self._sigs.setdefault(short, []).append(sig)

    def candidates(self, resolved: str) -> list[str]:
        return self._sigs.get(resolved[:_INDEX_DIGITS], [])


def update_index(
    registry: Registry, written: Mapping[str, Record], index: TwinIndex | None
) -> None:
    """Call it under the registry's lock, with the records just written."""
    stored, stored_keys = _read_index(registry)
    known = {**(index.learnt if index else {}), **stored}
    known |= {sig: record.resolved for sig, record in written.items()}
    digests = {sig: text[:_INDEX_DIGITS] for sig, text in known.items()}
    keys = {key for record in written.values() for key, _ in record.delta}
    keys.update(stored_keys, index.signed_keys if index else ())
    if (digests, keys) != (stored, stored_keys):
        with suppress(files.CannotWrite):
            files.write_record(_index_path(registry), {"twins": digests, "keys": sorted(keys)})


def _index_path(registry: Registry) -> str:
    return f"{registry.cache}/twins.json"


def _read_index(registry: Registry) -> tuple[dict[str, str], set[str]]:
    with suppress(files.DamagedFile):
        if stored := files.read_as(_StoredIndex, _index_path(registry)):
            return stored.twins, set(stored.keys)
    return {}, set()


class Relatives:
    """Finds the XPs that some arguments led to before a key was added, renamed or excluded.

    A declared key's default may have been anything, so it may be in one delta and not in the
    other. The XPs are indexed by which of those keys their delta has.
    """

    def __init__(
        self, records: Mapping[str, Record], declared: Declarations, excluded: Container[str]
    ) -> None:
        self._declared = declared
        self._index: dict[tuple[str, ...], dict[str, list[str]]] = {}
        for sig, record in records.items():
            delta = declared.translated({k: v for k, v in record.delta if k not in excluded})
            keys = tuple(sorted(filter(declared.concern, delta)))
            self._index.setdefault(keys, {}).setdefault(delta_text(delta.items()), []).append(sig)

    def of(self, description: Description) -> Iterator[str]:
        today = {**description.resolved, **dict(description.delta)}
        rest = [pair for pair in description.delta if not self._declared.concern(pair[0])]
        # A key that interpolates an added one may be as new as it is.
        written = [pair for pair in rest if "${" not in str(description.config.get(pair[0]))]
        for keys, by_delta in self._index.items():
            if all(key in today for key in keys):
                ours = [(key, today[key]) for key in keys]
                for text in dict.fromkeys(delta_text(pairs + ours) for pairs in (rest, written)):
                    yield from by_delta.get(text, [])


@dataclass
class Change:
    on_disk: Record | None  # What was there when it was decided.
    config: bytes | None = None  # Encoded, since 10,000 configs as dicts would fill the memory.
    is_new: bool = False
    # False for what only spares a later command some work. A read-only registry may refuse that.
    matters: bool = False
    notes: list[str] = field(default_factory=list)


class StagedRecords:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.changes: dict[str, Change] = {}
        self._records: dict[str, Record | None] = {}
        self._configs: dict[str, Config] = {}  # A few at a time: see `prefetch_configs`.
        self._families: dict[str, list[str]] | None = None
        self._index: TwinIndex | None = None

    def prefetch(self, sigs: Iterable[str]) -> None:
        def read(sig: str) -> None:
            with suppress(files.DamagedFile):
                if record := records.read_record(self.registry, sig):
                    self._records[sig] = record

        files.overlapped(read, sigs)

    def prefetch_configs(self, digests: Mapping[str, str]) -> None:
        """Read the records of these XPs, and each config whose `exact` digest differs."""

        def read(sig: str) -> Config | None:
            with suppress(files.DamagedFile):
                return records.read_whole_config(self.registry, sig)
            return None

        self.prefetch(sig for sig in digests if sig not in self._records and self.is_taken(sig))
        sigs = [s for s in digests if (old := self._records.get(s)) and old.exact != digests[s]]
        configs = zip(sigs, files.overlapped(read, sigs), strict=True)
        self._configs = {sig: config for sig, config in configs if config}

    def record(self, sig: str) -> Record | None:
        """Raises DamagedFile for one that cannot be read, nor rebuilt."""
        if sig not in self._records:
            if self._families is not None and not self.is_taken(sig):
                return None
            try:
                self._records[sig] = records.read_record(self.registry, sig)
            except files.NewerFormat:
                raise
            except files.DamagedFile:
                # One that the disk would not give us may be sound, so this must raise too.
                files.read_bytes(self.registry.own_file(sig, records.RECORD))
                if not self.rebuild(sig):
                    raise
        return self._records[sig]

    def rebuild(self, sig: str) -> Record | None:
        """A record from the config file. It loses only choices, which will be asked for again."""
        config = records.read_whole_config(self.registry, sig)
        if config is None:
            return None
        program, file = config.program or ("", "")
        record = Record(config.argv, config.delta, {}, "", "", program=program, program_file=file)
        record = for_config(replace(record, extends=config.values.get(EXTENDS, "")), config)
        self.stage(sig, record, note="a damaged record was rebuilt from the recorded config")
        return record

    def config(self, sig: str) -> Config:
        change = self.changes.get(sig)
        if change and change.config:
            stored = json.loads(change.config)
            return msgspec.convert(stored, Config)
        config = self._configs.get(sig) or records.read_whole_config(self.registry, sig)
        if config is None:
            raise files.DamagedFile(f"{self.registry.own_file(sig, records.CONFIG)} is missing.")
        return config

    def family(self, sig: str) -> list[str]:
        """The folders that have this signature, or are its forks."""
        return self._listing().get(sig[:SIGNATURE_DIGITS], [])

    def is_taken(self, sig: str) -> bool:
        return sig in self.family(sig)

    def _listing(self) -> dict[str, list[str]]:
        if self._families is None:
            self._families = {}
            for sig in self.registry.sigs():
                self._families.setdefault(sig[:SIGNATURE_DIGITS], []).append(sig)
        return self._families

    def _listed(self) -> list[str]:
        return [sig for family in self._listing().values() for sig in family]

    def all_records(self) -> dict[str, Record]:
        self.prefetch(sig for sig in self._listed() if sig not in self._records)
        return {sig: record for sig, record in self._records.items() if record}

    def index(self) -> TwinIndex:
        if self._index is None:
            self._index = TwinIndex(self.registry, self._listed())
            for sig in self.changes:
                self._index.add(sig, self._staged(sig).resolved)
        return self._index

    def twins(self, resolved: str) -> Iterator[tuple[str, Record]]:
        for sig in self.index().candidates(resolved):
            with suppress(files.DamagedFile):
                if (record := self.record(sig)) and record.resolved == resolved:
                    yield sig, record

    def _staged(self, sig: str) -> Record:
        record = self._records[sig]
        assert record is not None
        return record

    def stage(
        self,
        sig: str,
        record: Record,
        config: bytes | None = None,
        *,
        note: str = "",
        matters: bool = False,
        is_new: bool = False,
    ) -> None:
        """Change what this command sees. Nothing is written until `write`."""
        if record == self._records.get(sig) and config is None:
            return
        change = self.changes.setdefault(sig, Change(self._records.get(sig), is_new=is_new))
        change.config = config or change.config
        change.matters |= matters or is_new
        self._records[sig] = record
        if note:
            change.notes.append(note)
        if is_new:
            self._listing().setdefault(sig[:SIGNATURE_DIGITS], []).append(sig)
        if self._index:
            self._index.add(sig, record.resolved)

    def overtaken(self, sigs: Collection[str]) -> set[str]:
        """Those changes that another command has made doubtful. Call it under the lock."""
        old = [sig for sig in sigs if not self.changes[sig].is_new]
        now = files.overlapped(self._on_disk, old)
        stale = {s for s, record in zip(old, now, strict=True) if record != self.changes[s].on_disk}
        if new := {sig for sig in sigs if self.changes[sig].is_new}:
            appeared = set(self.registry.sigs()) - (set(self._listed()) - new)
            rivals = files.overlapped(self._on_disk, appeared - new)
            twins = {record.resolved for record in rivals if record}
            stale |= {sig for sig in new if sig in appeared or self._staged(sig).resolved in twins}
        return stale

    def _on_disk(self, sig: str) -> Record | None:
        try:
            return records.read_record(self.registry, sig)
        except files.NewerFormat:
            raise
        except files.DamagedFile:
            return None

    def write(self, sigs: Collection[str]) -> list[str]:
        """Write these changes, under the lock. Returns those whose folder appeared meanwhile."""

        def write_one(sig: str) -> bool:
            change, record = self.changes[sig], self._staged(sig)
            if change.is_new:
                return records.create_folder(self.registry, sig, record, change.config or b"")
            records.rewrite(self.registry, sig, record, change.config)
            return True

        if not sigs:
            return []
        files.make_folders(self.registry.xps)
        done = dict(zip(sigs, files.overlapped(write_one, sigs), strict=True))
        written = {sig: self._staged(sig) for sig in sigs if done[sig]}
        update_index(self.registry, written, self._index)
        return [sig for sig in sigs if not done[sig]]

    def forget(self, sig: str) -> None:
        """Drop a change, written or not. The record is read again if it is needed."""
        self.changes.pop(sig, None)
        self._records.pop(sig, None)
        self._configs.pop(sig, None)
