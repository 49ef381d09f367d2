"""Finding the XPs of argument lists, then registering them together."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dora_like import console
from dora_like.conf import DRIFT_CHOICES
from dora_like.entry import notes
from dora_like.entry.recorded import Recorded, RunnableXP
from dora_like.errors import UsageError, XPError
from dora_like.registry import files, identity, records
from dora_like.registry.identity import Candidate, Decision, Request
from dora_like.registry.ledger import Ledger
from dora_like.registry.signature import SIGNATURE_DIGITS, delta_text, digest, signature
from dora_like.registry.store import SIGNATURE
from dora_like.registry.xp import XP


class Drift(XPError):
    """Arguments that no longer give the config of their XP."""


class Lookup:
    """`found` maps each set of arguments to its signature: a grid passes it back as `previous`.
    `damaged` says, by signature, why a record could not be checked."""

    def __init__(
        self,
        recorded: Recorded,
        on_drift: str | None = None,
        previous: Mapping[str, str] | None = None,
    ) -> None:
        if on_drift not in (None, *DRIFT_CHOICES):
            raise UsageError(f"on_drift must be keep, accept or fork, not {on_drift!r}.")
        self.found: dict[str, str] = {}
        self.damaged: dict[str, str] = {}
        self._recorded, self.on_drift = recorded, on_drift
        self._previous = {
            key: sig for key, sig in (previous or {}).items() if SIGNATURE.fullmatch(str(sig))
        }
        self._ledger: Ledger | None = None
        self._requests: dict[tuple[str, ...], Request] = {}
        self._drifts: dict[str, Candidate] = {}
        self._asked: dict[str, list[list[str]]] = {}

    @property
    def ledger(self) -> Ledger:
        """Opened late, since a grid file may still set `main.dora.dir`."""
        if self._ledger is None:
            self._ledger = Ledger(self._recorded.registry())
            self._ledger.prefetch(set(self._previous.values()))
        return self._ledger

    def read_ahead(self, argvs: Iterable[Sequence[str]]) -> None:
        """Read together the files that `find` would read one by one for these arguments."""
        self._requests = {}
        with suppress(XPError):  # `find` raises it again, for the arguments at fault.
            for argv in argvs:
                self._requests[tuple(argv)] = self._recorded.request(argv)
        requests = self._requests.values()
        self.ledger.prefetch_configs({self._likely_sig(one): one.config for one in requests})

    def _previous_sig(self, request: Request) -> str | None:
        reproduced = self._recorded.reproduced.get(request.arguments)
        return reproduced or self._previous.get(request.arguments)

    def _likely_sig(self, request: Request) -> str:
        meaning = request.meaning
        return self._previous_sig(request) or meaning.sig or signature(meaning.delta)

    def find(self, argv: Sequence[str]) -> XP:
        """The XP of these arguments. Writes nothing. Drift is kept for `check`."""
        request = self._requests.pop(tuple(argv), None) if self._requests else None
        request = request or self._recorded.request(argv)
        previous, sig = self._previous_sig(request), self._likely_sig(request)
        xp: XP
        try:
            record = self.ledger.record(sig)
            if record and request.is_settled(record):
                xp = self._recorded.xp(sig, request.meaning, record.delta)
            else:
                xp = self._search(request, previous)
        except _Unchecked as unchecked:
            xp = self._give_up(request, *unchecked.args)
        except files.DamagedFile as error:
            xp = self._give_up(request, sig, error)
        self.found[request.arguments] = xp.sig
        self._asked.setdefault(xp.sig, []).append(request.meaning.argv)
        return xp

    def argv_of(self, sig: str) -> list[str] | None:
        """The first arguments that found this XP, which may not be registered yet."""
        return self._asked[sig][0] if sig in self._asked else None

    def _give_up(self, request: Request, sig: str, error: files.DamagedFile) -> XP:
        self.damaged[sig] = notes.damage(self.ledger.registry, sig, error)
        xp = self._recorded.xp(sig, request.meaning, request.meaning.delta)
        xp.damage = self.damaged[sig]
        return xp

    def _search(self, request: Request, previous: str | None) -> XP:
        ledger, meaning = self.ledger, request.meaning
        delta = delta_text(meaning.delta)
        sig = meaning.sig or digest(delta)[:SIGNATURE_DIGITS]
        candidates = self._candidates(request, sig, delta, previous)
        resolved = request.resolved()
        decision = identity.decide(
            request,
            sig,
            candidates,
            previous=previous,
            on_drift=self.on_drift,
            find_twin=lambda: ledger.twin(resolved),
            is_taken=ledger.is_taken,
        )
        found = decision.candidate
        if decision.step in ("twin", "fork", "new"):
            return self._start_afresh(request, decision, candidates, resolved)
        assert found is not None
        if decision.step == "keep":
            return self._keep(request, found)
        if decision.step == "drift":
            self._drifts[found.sig] = found
        else:
            self._agree(request, found, accept=decision.step == "accept")
        return self._recorded.xp(found.sig, meaning, found.record.delta)

    def _candidates(
        self, request: Request, sig: str, delta: str, previous: str | None
    ) -> list[Candidate]:
        sigs = self.ledger.family(sig)
        if previous and previous not in sigs and self.ledger.is_taken(previous):
            sigs = [previous, *sigs]
        candidates, unchecked = [], None
        for each in sigs:
            try:
                record = self.ledger.record(each) or self._recorded.adopt(
                    self.ledger, each, request if each == sig else None
                )
                if record and (each == previous or _may_have_delta(each, record, delta)):
                    difference = self._recorded.compare(self.ledger, each, request)
                    # A rebuilt record has forgotten its arguments, so assume the worst.
                    record = self.ledger.record(each) or record
                    if not record.arguments:
                        record = replace(record, arguments={request.arguments: ""})
                    candidates.append(Candidate(each, record, difference))
            except files.DamagedFile as error:
                unchecked = unchecked or _Unchecked(each, error)
        if unchecked and not any(candidate.difference.agrees for candidate in candidates):
            raise unchecked
        return sorted(candidates, key=lambda each: (each.sig != previous, -each.record.created))

    def _agree(self, request: Request, found: Candidate, accept: bool) -> None:
        self._recorded.revise(self.ledger, found.sig, request, found.difference, accept=accept)
        self._settle(found.sig, request)

    def _settle(self, sig: str, request: Request, note: str = "") -> records.Record:
        record = self.ledger.record(sig)
        assert record is not None
        note = "" if request.arguments in record.arguments else note
        self.ledger.stage(sig, identity.settled(request, record), note=note)
        return record

    def _keep(self, request: Request, found: Candidate) -> RunnableXP:
        self._remember(request, found, "keep")
        xp, kept = self._recorded.reproduce(self.ledger, found.sig, request, found.difference)
        difference = self._recorded.compare(self.ledger, found.sig, kept)
        if difference.agrees:
            self._recorded.revise(self.ledger, found.sig, kept, difference)
        return xp

    def _remember(self, request: Request, found: Candidate, choice: str) -> None:
        record, drift, drifted = found.record, found.drift(request), found.difference.drifted
        if record.choices.get(drift) == choice:
            return
        declined = {identity.default_digest(key, new) for key, (_, new) in drifted.items()}
        record = replace(
            record,
            choices={**record.choices, drift: choice},
            arguments={**record.arguments, request.arguments: ""},
            declined=sorted({*record.declined, *(declined if choice == "keep" else ())}),
        )
        note = f"keeping the recorded {notes.values(drifted)}" if choice == "keep" else ""
        self.ledger.stage(found.sig, record, note=note, matters=True)

    def _start_afresh(
        self, request: Request, decision: Decision, candidates: list[Candidate], resolved: str
    ) -> XP:
        sig, left, meaning = decision.sig, decision.candidate, request.meaning
        if left:
            self._remember(request, left, "fork")
            self._asked.setdefault(left.sig, [])
        if decision.step == "twin":
            note = f"`{shlex.join(meaning.argv)}` gives the same config, so it is the same XP"
            return self._recorded.xp(sig, meaning, self._settle(sig, request, note).delta)
        record, config = request.first_record(resolved)
        note = notes.fork(sig, left, candidates) if left or decision.step == "fork" else ""
        self.ledger.stage(sig, record, config.encode(request.config_text), note=note, is_new=True)
        return self._recorded.xp(sig, meaning, meaning.delta)

    def check(self) -> None:
        """Raise one error that lists every drift."""
        if self._drifts:
            raise Drift(notes.drift(list(self._drifts.values())))

    def commit(self, xps: Iterable[XP] | None = None) -> None:
        """Register these XPs, or all that were found, and say what was noticed about them."""
        self.check()
        ledger = self.ledger
        chosen = self._asked.keys() if xps is None else {xp.sig for xp in xps}
        # A change to an XP that nothing led to, such as one left by a fork, goes with the rest.
        sigs = [sig for sig in ledger.changes if sig in chosen or not self._asked.get(sig)]
        if sigs:
            matters = any(ledger.changes[sig].matters for sig in sigs)
            with suppress(*(() if matters else (files.CannotWrite,))), ledger.registry.lock():
                self._write(sigs)
        if ledger.registry.dora.shared:
            from dora_like.registry import shared

            shared.publish(ledger.registry, chosen)

    def _write(self, sigs: list[str]) -> None:
        ledger = self.ledger
        stale = ledger.overtaken(sigs)
        again = self._find_again(stale) if stale else None
        lost = ledger.write([sig for sig in sigs if sig not in stale])
        said = {s: ledger.changes[s].notes for s in sigs if s not in stale and s not in lost}
        if lost:  # NFS showed an old listing.
            again = self._find_again({*stale, *lost})
        if again:
            again.ledger.write(list(again.ledger.changes))
            said.update({sig: change.notes for sig, change in again.ledger.changes.items()})
        for sig in sigs:
            ledger.forget(sig)
        for message in notes.summary(said):
            console.say(message, "note: ")

    def _find_again(self, sigs: set[str]) -> "Lookup":
        again = Lookup(self._recorded, self.on_drift, self._previous)
        for sig in sorted(sigs):
            for argv in self._asked.get(sig, []):
                if (now := again.find(argv).sig) != sig:
                    raise XPError(
                        f"another command has just registered XPs, and `{shlex.join(argv)}` is "
                        f"now XP {now}, not {sig}. Nothing was started. Run the command again."
                    )
        again.check()
        return again


class _Unchecked(Exception):
    """A signature and its DamagedFile: the arguments may or may not be that XP."""


def _may_have_delta(sig: str, record: records.Record, delta: str) -> bool:
    """The delta of a Dora folder is unknown if its arguments hash to something else today."""
    return delta_text(record.delta) == delta or not sig.startswith(signature(record.delta))
