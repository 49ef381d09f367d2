"""Where a program's schema meets its records: an XP gets the values that it was recorded with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from dora_like import console
from dora_like.entry import notes, secrets
from dora_like.entry.schema import Schema
from dora_like.errors import XPError
from dora_like.registry import files, identity, records
from dora_like.registry.hydra_snapshot import HYDRA_CONFIG, read_hydra_config
from dora_like.registry.identity import Difference, Request
from dora_like.registry.ledger import Ledger
from dora_like.registry.meaning import Meaning
from dora_like.registry.ranks import rank
from dora_like.registry.signature import signature
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP


class RunnableXP(XP):
    """An XP whose `cfg` is the program's own object. `values` replace today's in it."""

    values: Mapping[str, Any] = {}
    damage = ""  # Why its config could not be checked against its record. It must not run then.


class Recorded:
    def __init__(self, schema: Schema, code: Callable[[], str]) -> None:
        self._schema, self._code = schema, code
        # The arguments that `from_sig` handed out. They lead back to their XP, whatever their hash.
        self.reproduced: dict[str, str] = {}

    @cached_property
    def _secrets(self) -> frozenset[str]:
        return secrets.secrets()

    def registry(self) -> Registry:
        return Registry(self._schema.dora)

    def request(self, argv: Sequence[str]) -> Request:
        meaning = secrets.without(self._secrets, self._schema.describe(argv))
        return Request(meaning, self._code() if meaning.computed else "")

    def _request_for(self, ledger: Ledger, sig: str, argv: Sequence[str]) -> Request:
        """A recorded XP's arguments may name a key or an option that is gone."""
        try:
            return self.request(argv)
        except XPError:
            return self.request(self._schema.reproduce(argv, ledger.config(sig).values))

    def xp(
        self,
        sig: str,
        meaning: Meaning,
        delta: Sequence[Any],
        values: Mapping[str, Any] | None = None,
    ) -> RunnableXP:
        argv, pairs = list(meaning.argv), [(key, value) for key, value in delta]
        make_cfg = partial(self._schema.build, meaning.argv, values or {})
        xp = RunnableXP(self._schema.dora, sig, argv, pairs, meaning.excluded, make_cfg)
        if values:
            xp.values = values
        return xp

    def compare(self, ledger: Ledger, sig: str, request: Request) -> Difference:
        record = _record(ledger, sig)
        if record.config == request.config:
            return Difference()
        return identity.compare(request, record, ledger.config(sig))

    def revise(
        self, ledger: Ledger, sig: str, request: Request, found: Difference, accept: bool = False
    ) -> None:
        """Stage what is new in a config that agrees with the record, or is accepted."""
        old = _record(ledger, sig)
        if old.config == request.config:
            return
        record, config = identity.revised(request, old, ledger.config(sig), found, accept=accept)
        content = None if record.config == old.config else config.encode()
        ledger.stage(sig, record, content, matters=accept)
        if sig in ledger.changes:
            ledger.changes[sig].notes += notes.revision(found, old.machine_dependent, accept)

    def reproduce(
        self, ledger: Ledger, sig: str, request: Request, found: Difference
    ) -> tuple[RunnableXP, Request]:
        """The XP with its recorded values, and with arguments that give them today."""
        record, values = _record(ledger, sig), {}
        if not found.agrees:
            values = identity.recorded_values(request, ledger.config(sig), found, with_removed=True)
            request = self.request(self._schema.reproduce(request.meaning.argv, values))
            left = self.compare(ledger, sig, request)
            values = {} if left.agrees else values
        return self.xp(sig, request.meaning, record.delta, values), request

    def adopt(
        self, ledger: Ledger, sig: str, asked: Request | None = None
    ) -> records.Record | None:
        """Stage a record for a folder that has none. `asked` hashes to its signature."""
        if record := ledger.rebuild(sig):
            return record
        request, argv = asked, None
        with suppress(XPError):
            argv = records.read_dora_argv(ledger.registry, sig)
            if argv is not None and not (asked and asked.meaning.argv == argv):
                request = self.request(argv)
        if request is None:
            return None
        record, config = request.first_record(request.resolved())
        if asked and signature(record.delta) != sig:
            record.delta = config.delta = [list(pair) for pair in asked.meaning.delta]
        ledger.stage(sig, record, config.encode(request.config_text))
        last_run = read_hydra_config(ledger.registry, sig)
        if moved := {
            key: (last_run[key], value)
            for key, value in config.values.items()
            if key in last_run and not identity.same(last_run[key], value)
        }:
            console.warn(
                f"XP {sig} last ran with other values than its arguments give today, by its "
                f"{HYDRA_CONFIG} ({notes.some(notes.changes(moved))}). Today's are recorded."
            )
        return record

    def from_sig(self, sig: str) -> XP:
        """A registered XP. If its arguments no longer parse, its `cfg` is plain data."""
        ledger = Ledger(self.registry())
        try:
            record = ledger.record(sig) or self.adopt(ledger, sig)
        except files.DamagedFile as error:
            raise type(error)(notes.damage(ledger.registry, sig, error)) from None
        if record is None:
            return self._without_record(ledger.registry, sig)
        _write_if_possible(ledger, sig)
        try:
            request = self._request_for(ledger, sig, record.argv)
            xp, request = self.reproduce(ledger, sig, request, self.compare(ledger, sig, request))
        except files.DamagedFile as error:
            raise type(error)(notes.damage(ledger.registry, sig, error)) from None
        except XPError:
            return records.read_xp(ledger.registry, sig)
        self.reproduced[request.arguments] = sig
        return xp

    def _without_record(self, registry: Registry, sig: str) -> XP:
        argv = records.read_dora_argv(registry, sig)
        if argv is None:
            raise files.DamagedFile(
                f"{registry.folder(sig)} holds neither a record nor {records.ARGV_FILE}. Run the "
                "grid or the arguments that made it, to record it again."
            )
        last_run = records.nest(read_hydra_config(registry, sig))
        return XP(registry.dora, sig, argv, [], make_cfg=lambda: last_run)

    def for_job(self, sig: str, argv: Sequence[str], defaults: str = "") -> RunnableXP:
        """The XP of a ticket, whatever its arguments would hash to today. `defaults` stands for
        the code at submission: the record may have moved on to later code, and a snapshot not."""
        ledger = Ledger(self.registry())
        try:
            record = ledger.record(sig) or ledger.rebuild(sig)
            if record is None:
                raise XPError(f"XP {sig} has lost its record since it was submitted. Submit again.")
            request = self._request_for(ledger, sig, argv)
            found = self.compare(ledger, sig, request)
        except files.DamagedFile as error:
            raise type(error)(notes.damage(ledger.registry, sig, error)) from None
        if record.config == request.config:
            return self.xp(sig, request.meaning, record.delta)
        # An edit cannot be told from a default that is right for this machine and must be kept.
        unexplained = {
            key: (old, new)
            for key, (old, new) in found.drifted.items()
            if key in request.meaning.computed
            and identity.default_digest(key, new) not in record.declined
        }
        if unexplained and not (defaults and defaults == request.code):
            raise XPError(notes.job_drift(sig, unexplained))
        for key in unexplained:
            del found.drifted[key]
            found.machine_dependent.append(key)
        values = identity.recorded_values(request, ledger.config(sig), found, with_removed=True)
        if rank() == 0:
            self._note_from_job(ledger, sig, request, found, values)
        return self.xp(sig, request.meaning, record.delta, values)

    def _note_from_job(
        self, ledger: Ledger, sig: str, request: Request, found: Difference, values: dict[str, Any]
    ) -> None:
        if found.drifted:
            console.say(f"XP {sig} runs with the recorded {notes.values(found.drifted)}.", "note: ")
        if values and found.added:
            # Which keys are new depends on the recorded values, if those select a variant.
            with suppress(XPError):
                request = self.request(self._schema.reproduce(request.meaning.argv, values))
                found = self.compare(ledger, sig, request)
        if found.added or found.machine_dependent:
            self.revise(ledger, sig, request, replace(found, drifted={}))
            _write_if_possible(ledger, sig)

    def shared_argv(self, prefix: str) -> list[str] | None:
        """A colleague's arguments, if the `shared` folder has them and they give that signature."""
        from dora_like.registry import shared

        dora = self._schema.dora
        if (sig := shared.find(dora, prefix)) is None:
            return None
        request = self.request(shared.read_argv(dora, sig))
        short = request.meaning.sig or signature(request.meaning.delta)
        if not (sig.startswith(short) and identity.longest(request, short).startswith(sig)):
            raise XPError(
                f"the shared entry {shared.entry_path(dora, sig)} does not match its signature: "
                f"its arguments give {short} here. Check that you and its owner have the same "
                "code and defaults."
            )
        return request.meaning.argv


def _record(ledger: Ledger, sig: str) -> records.Record:
    record = ledger.record(sig)
    assert record is not None
    return record


def _write_if_possible(ledger: Ledger, sig: str) -> None:
    """Reading an XP, or running its job, does not fail because its record cannot be updated."""
    if sig not in ledger.changes:
        return
    with suppress(files.CannotWrite), ledger.registry.lock():
        if not ledger.overtaken([sig]):
            ledger.write([sig])
            for message in notes.summary({sig: ledger.changes[sig].notes}):
                console.say(message, "note: ")
