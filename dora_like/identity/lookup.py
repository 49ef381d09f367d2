"""Finding the XPs of argument lists, then registering them together."""

import shlex
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from dora_like.conf import DRIFT_CHOICES
from dora_like.errors import UsageError, XPError
from dora_like.identity import comparison, messages
from dora_like.identity.comparison import Candidate, Decision, Difference, Request
from dora_like.identity.recorded_values import Recorded, ResumeChanges
from dora_like.identity.schema import Description
from dora_like.identity.signature import SIGNATURE_DIGITS, delta_text, digest, signature
from dora_like.identity.staged_records import Relatives, StagedRecords
from dora_like.registry import files, records
from dora_like.registry.attempts import attempt_numbers, read_attempts
from dora_like.registry.store import SIGNATURE, Registry
from dora_like.runtime.xp import XP


class Drift(XPError):
    """Arguments that no longer give the config of their XP."""


class _Asked(NamedTuple):
    recorded: Recorded
    argv: list[str]
    extends: str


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
        self.differing: set[str] = set()  # The XPs that it found with other values than today's.
        self.created: set[str] = set()  # The XPs whose folders it has made.
        self.submitted: Mapping[str, Any] = {}  # In a job: the defaults that its command saw.
        # If set, only these XPs get the answer `on_drift`, and only their drift stops the command.
        self.selected: set[str] | None = None
        self.accepted: set[str] = set()  # The XPs that take new values once it is committed.
        self._recorded, self.on_drift = recorded, on_drift
        self._previous = {
            key: sig for key, sig in (previous or {}).items() if SIGNATURE.fullmatch(str(sig))
        }
        self._relatives: dict[frozenset[str], Relatives] = {}  # By the keys that they pass over.
        self._grids_own = set(self._previous.values())
        # Only others refer to the first. With a cycle, a finished lookup would linger in `main`.
        self._first: Lookup | None = None
        self._prefix, self._programs = "", [recorded]
        self._staged: StagedRecords | None = None
        self._requests: dict[tuple[str, ...], Request] = {}
        self._drifts: dict[str, Candidate] = {}
        self._asked: dict[str, list[_Asked]] = {}

    def beside(self, recorded: Recorded) -> "Lookup":
        """For another program. What it finds is checked and committed with ours."""
        if recorded is self._recorded:
            return self
        other = copy(self)
        other._recorded, other._relatives, other._requests = recorded, {}, {}
        other._first, other._prefix = self._first or self, f"{recorded.program.name} "
        self._programs += [] if recorded in self._programs else [recorded]
        return other

    @property
    def staged(self) -> StagedRecords:
        """Opened late, since a grid file may still set `main.dora.dir`."""
        if self._first:
            return self._first.staged
        if self._staged is None:
            self._staged = StagedRecords(self._recorded.registry())
            self._staged.prefetch(set(self._previous.values()))
        return self._staged

    @property
    def declared(self) -> records.Declarations:
        return self._recorded.setting.declared

    @property
    def program(self) -> str:
        return self._recorded.program.name

    def all_declared(self) -> records.AllDeclarations:
        """Every program's, as they will be once this lookup is committed."""
        stored = records.read_declarations(self.staged.registry)
        for one in self._programs:
            if not one.registry().dora.share_xps_with:
                stored.programs[one.setting.program.partition(":")[0]] = one.for_queries
        return stored

    def read_ahead(self, argvs: Iterable[Sequence[str]]) -> None:
        """Read together the files that `find` would read one by one for these arguments."""
        self._requests = {}
        with suppress(XPError):  # `find` raises it again, for the arguments at fault.
            for argv in argvs:
                self._requests[tuple(argv)] = self._recorded.request(argv)
        requests = self._requests.values()
        self.staged.prefetch_configs({self._likely_sig(one): one.exact for one in requests})

    def _previous_sig(self, request: Request) -> str | None:
        reproduced = self._recorded.reproduced.get(request.arguments)
        plain = self._prefix + request.arguments
        if not reproduced and request.description.excluded:
            reproduced = self._previous.get(self._with_excluded(request))
        return reproduced or self._previous.get(plain)

    def _with_excluded(self, request: Request) -> str:
        """Return a key of `found` that tells apart XPs which signed a key before its exclusion."""
        excluded = delta_text(request.description.excluded.items())
        return f"{self._prefix}{request.arguments} {digest(excluded)[:8]}"

    def _may_be_another(self, request: Request) -> bool:
        """Before a key was excluded, these arguments may have led the grid to another XP."""
        excluded = request.description.excluded
        if not excluded or self._grids_signed_keys.isdisjoint(excluded):
            return False
        return self._with_excluded(request) not in self._previous

    @cached_property
    def _grids_signed_keys(self) -> set[str]:
        keys: set[str] = set()
        for sig in self._grids_own:
            with suppress(files.DamagedFile):
                keys.update(dict(record.delta) if (record := self.staged.record(sig)) else ())
        return keys

    def _likely_sig(self, request: Request) -> str:
        description = request.description
        return self._previous_sig(request) or description.sig or signature(description.delta)

    def find(self, argv: Sequence[str], extends: str = "") -> XP:
        """The XP of these arguments. Writes nothing. Drift is kept for `check`."""
        request = self._requests.pop(tuple(argv), None) if self._requests and not extends else None
        request = request or self._recorded.request(argv, extends)
        if self.submitted:
            request = request.as_submitted(self.submitted)
        previous, sig = self._previous_sig(request), self._likely_sig(request)
        try:
            record = self.staged.record(sig)
            if record and request.is_settled(record) and not self._may_be_another(request):
                xp = self._recorded.xp(sig, request.description, record)
            else:
                xp = self._search(request, previous)
        except _Unchecked as unchecked:
            xp = self._give_up(request, *unchecked.args)
        except files.DamagedFile as error:
            xp = self._give_up(request, sig, error)
        if self._recorded.program.is_borrower:
            xp.is_borrowed = True
        excluded = request.description.excluded
        was_signed = excluded and any(key in excluded for key, _ in xp.delta)
        key = self._with_excluded(request) if was_signed else self._prefix + request.arguments
        self.found[key] = xp.sig
        self._asked.setdefault(xp.sig, []).append(
            _Asked(self._recorded, request.description.argv, extends)
        )
        return xp

    def describe(self, argv: Sequence[str], extends: str = "") -> Description:
        return self._recorded.request(argv, extends).description

    def changes_for_a_resume(self, sig: str) -> ResumeChanges:
        if not self.has_found(sig) or sig in self.damaged:
            return ResumeChanges({}, {}, [])
        recorded, argv, extends = self._asked[sig][0]
        return recorded.changes_for_a_resume(self.staged, sig, recorded.request(argv, extends))

    def accept(self, sig: str, change: str) -> None:
        """Remember that this change is harmless to a found XP."""
        if record := self.staged.record(sig):
            choices = {**record.choices, change: "accept"}
            self.staged.stage(sig, replace(record, choices=choices), matters=True)

    def was_accepted(self, sig: str, change: str) -> bool:
        return bool((record := self.staged.record(sig)) and record.choices.get(change) == "accept")

    def own_argv(self, public: Sequence[str]) -> list[str]:
        return self._recorded.own_argv(public)

    def has_found(self, sig: str) -> bool:
        """It may not be registered yet."""
        return bool(self._asked.get(sig))

    def find_again(self, sig: str) -> XP:
        recorded, argv, extends = self._asked[sig][0]
        return (self._first or self).beside(recorded).find(argv, extends)

    def _give_up(self, request: Request, sig: str, error: files.DamagedFile) -> XP:
        self.damaged[sig] = messages.damage(self.staged.registry, sig, error)
        xp = self._recorded.xp(sig, request.description, None)
        xp.damage = self.damaged[sig]
        return xp

    def _search(self, request: Request, previous: str | None) -> XP:
        staged, description = self.staged, request.description
        delta = delta_text(description.delta)
        sig = description.sig or digest(delta)[:SIGNATURE_DIGITS]
        candidates = self._candidates(request, sig, delta, previous)
        resolved = request.resolved()
        decide = partial(
            comparison.decide, request, sig, candidates,
            find_twin=lambda: self._twin(request, resolved), is_taken=staged.is_taken,
        )  # fmt: skip
        is_answered = self.selected is None or decide(on_drift=None).sig in self.selected
        decision = decide(on_drift=self.on_drift if is_answered else None)
        found = decision.candidate
        if decision.step in ("twin", "fork", "new"):
            return self._start_afresh(request, decision, candidates, resolved)
        assert found is not None
        if decision.step == "drift" and found.difference.is_only_environment:
            from dora_like.identity import earlier_work

            if earlier_work.is_requeued(read_attempts(staged.registry, found.sig)):
                return self._recorded.xp(found.sig, description, found.record)
            if not self.has_found(found.sig) and earlier_work.is_blank(staged.registry, found.sig):
                decision.step = "accept"
        if decision.step in ("keep", "drift"):
            self.differing.add(found.sig)
        if decision.step == "keep":
            return self._keep(request, found)
        if decision.step == "drift":
            self._drifts[found.sig] = found
        else:
            self._agree(request, found, accept=decision.step == "accept")
        return self._recorded.xp(found.sig, description, staged.record(found.sig))

    def _twin(self, request: Request, resolved: str) -> str | None:
        """An equal digest only suggests a twin, so the configs are compared too."""
        for sig, record in self.staged.twins(resolved):
            if not (self._recorded.program.is_rival(record) or self._gone_program(sig, record)):
                with suppress(files.DamagedFile):
                    found = self._recorded.compare(self.staged, sig, request)
                    if not (found.gained or found.lost or found.contradicted or found.drifted):
                        return sig
        return None

    def _gone_program(self, sig: str, record: records.Record) -> str:
        """Return the program that made an XP which has no rival, unless it is ours, renamed."""
        is_ours = not self._recorded.program.is_another(record)
        return "" if is_ours or self._recorded.was_renamed(sig, record) else record.program

    def _candidates(
        self, request: Request, sig: str, delta: str, previous: str | None
    ) -> list[Candidate]:
        staged, declared = self.staged, request.setting.declared
        related = []
        once_signed = frozenset(filter(request.excludes, staged.index().signed_keys))
        former = request.description.former_sig
        # The hash of an XP from an earlier release holds where the registry then was.
        may_have_moved = former and former == signature(request.description.delta)
        if declared or once_signed or may_have_moved:
            if once_signed not in self._relatives:
                found = Relatives(staged.all_records(), declared, once_signed)
                self._relatives[once_signed] = found
            related = list(self._relatives[once_signed].of(request.description))
        related += [previous] if previous and staged.is_taken(previous) else []
        candidates, unchecked = [], None
        for each in dict.fromkeys([*staged.family(sig), *staged.family(former), *related]):
            try:
                record = staged.record(each) or self._recorded.adopt(
                    staged, each, request if each in (sig, former) else None
                )
                if not record or self._recorded.program.is_rival(record):
                    continue
                record = self._recorded.without_secrets(staged, each, record, request)
                if each in related or _may_have_delta(each, record, delta):
                    difference = self._recorded.compare(staged, each, request)
                    difference.gone_program = self._gone_program(each, record)
                    was_theirs = each == previous or _led_to(request, record, delta, once_signed)
                    was_theirs |= bool(former) and delta_text(record.delta) == delta
                    candidates.append(Candidate(each, record, difference, was_theirs))
            except files.DamagedFile as error:
                unchecked = unchecked or _Unchecked(each, error)
        if unchecked and not any(candidate.difference.agrees for candidate in candidates):
            raise unchecked
        agreeing = [candidate for candidate in candidates if candidate.difference.agrees]
        for candidate in agreeing if len(agreeing) > 1 else ():
            candidate.has_run = bool(attempt_numbers(staged.registry, candidate.sig))

        def order(one: Candidate) -> tuple[Any, ...]:
            signed = {key: value for key, value in one.record.delta if key in once_signed}
            given = {k: v for k, v in request.description.excluded.items() if k in once_signed}
            is_own, is_like = one.sig in self._grids_own, signed == given
            preferred = (is_own and is_like, one.sig == previous, is_own, is_like)
            return [not fact for fact in preferred], -one.record.created

        return sorted(candidates, key=order)

    def _agree(self, request: Request, found: Candidate, accept: bool) -> None:
        staged, record, program = self.staged, found.record, self._recorded.program
        from_variables = found.difference.by_environment if accept else []
        has_work = bool(from_variables) and not _is_blank(staged.registry, found.sig)
        notes = list(messages.revision(found.difference, accept, has_work))
        notes += messages.own_values(request, found.difference, record.machine_dependent)
        is_renamed = program.is_another(record)
        if accept or is_renamed or not record.basis:
            config = staged.config(found.sig)
            if is_renamed:
                notes.append(f"its program {record.program} is gone, so it is now {program.name}'s")
                former = [(record.program, record.program_file), *record.former_programs]
                record = replace(
                    record, program=program.name, program_file=program.file, former_programs=former
                )
                config = replace(config, program=[program.name, program.file])
            if accept:
                self.accepted.add(found.sig)
                record, config = comparison.accepted(
                    request, record, config, found.difference, has_work
                )
            content = config.encode() if accept or is_renamed else None
            record = replace(record, basis=comparison.basis_of(config))
            staged.stage(found.sig, record, content, matters=accept)
        is_news = record.arguments.get(request.arguments) != request.stamp
        staged.stage(found.sig, comparison.settled(request, record, found.difference))
        if found.sig in staged.changes and (is_news or found.difference.machine_dependent):
            staged.changes[found.sig].notes += notes

    def _keep(self, request: Request, found: Candidate) -> XP:
        self._remember(request, found, "keep")
        return self._recorded.reproduce(self.staged, found.sig, request)[0]

    def _remember(self, request: Request, found: Candidate, choice: str) -> None:
        record, drift, drifted = found.record, found.drift(request), found.difference.drifted
        if record.choices.get(drift) == choice:
            return
        declined = {comparison.default_digest(key, new) for key, (_, new) in drifted.items()}
        declined |= {found.difference.exchange} if found.difference.exchanged else set()
        record = replace(
            record,
            choices={**record.choices, drift: choice},
            arguments={**record.arguments, request.arguments: ""},
            declined=sorted({*record.declined, *(declined if choice == "keep" else ())}),
        )
        kept = messages.values({**found.difference.regrouped, **drifted}) or "config"
        note = f"keeping the recorded {kept}" if choice == "keep" else ""
        self.staged.stage(found.sig, record, note=note, matters=True)

    def _start_afresh(
        self, request: Request, decision: Decision, candidates: list[Candidate], resolved: str
    ) -> XP:
        sig, left, description = decision.sig, decision.candidate, request.description
        if left:
            self._remember(request, left, "fork")
            self._asked.setdefault(left.sig, [])
        if decision.step == "twin":
            twin = self.staged.record(sig)
            assert twin
            note = f"`{shlex.join(description.argv)}` gives the same config, so it is the same XP"
            note = "" if request.arguments in twin.arguments else note
            self.staged.stage(sig, comparison.settled(request, twin, Difference()), note=note)
            return self._recorded.xp(sig, description, twin)
        record, config = request.first_record(resolved)
        note = messages.fork(sig, left, candidates) if left or decision.step == "fork" else ""
        if note and not left:
            with suppress(files.DamagedFile):
                first = self.staged.record(sig[:SIGNATURE_DIGITS])
                if first and self._recorded.program.is_rival(first):
                    note = messages.rival(sig[:SIGNATURE_DIGITS], first.program)
        self.staged.stage(sig, record, config.encode(request.config_text), note=note, is_new=True)
        return self._recorded.xp(sig, description, record)

    def check(self, restarts: bool = False) -> None:
        """Raise one error that lists every drift. A command that `restarts` keeps no old work."""
        drifts = [
            one
            for sig, one in self._drifts.items()
            if self.selected is None or sig in self.selected
        ]
        if drifts:
            raise Drift(messages.drift(drifts, restarts))

    def commit(self, xps: Iterable[XP] | None = None) -> None:
        """Register these XPs, or all that were found, and the project's declarations."""
        self.check()
        self.register(xps)
        for one in self._programs:
            one.store_declarations()

    def commit_a_preview(self, restarts: bool) -> None:
        """Values that were accepted for a new start must not pass for those of the old work."""
        for sig in self.accepted if restarts else ():
            self.staged.forget(sig)
        self.commit()

    def register(self, xps: Iterable[XP] | None) -> None:
        """And say what was noticed about them."""
        staged = self.staged
        chosen = self._asked.keys() if xps is None else {xp.sig for xp in xps}
        # A change to an XP that nothing led to, such as one left by a fork, goes with the rest.
        sigs = [sig for sig in staged.changes if sig in chosen or not self._asked.get(sig)]
        if sigs:
            matters = any(staged.changes[sig].matters for sig in sigs)
            with suppress(*(() if matters else (files.CannotWrite,))), staged.registry.lock():
                self._write(sigs)
        if staged.registry.dora.shared:
            from dora_like.registry import shared

            asked = {sig: some[0] for sig in chosen if (some := self._asked.get(sig))}
            shared.publish(
                staged.registry,
                {s: partial(a.recorded.public_argv, sig=s) for s, a in asked.items()},
            )

    def _write(self, sigs: list[str]) -> None:
        staged = self.staged
        stale = staged.overtaken(sigs)
        again = self._after_rivals(stale) if stale else None
        lost = staged.write([sig for sig in sigs if sig not in stale])
        said = {s: staged.changes[s].notes for s in sigs if s not in stale and s not in lost}
        if lost:  # NFS showed an old listing.
            again = self._after_rivals({*stale, *lost})
        if again:
            again.staged.write(list(again.staged.changes))
            said.update({sig: change.notes for sig, change in again.staged.changes.items()})
        self.created.update(sig for sig in sigs if staged.changes[sig].is_new)
        self.created.difference_update(stale, lost)
        for sig in sigs:
            staged.forget(sig)
        if any(said.values()):
            messages.say_notes(said)

    def _after_rivals(self, sigs: set[str]) -> "Lookup":
        again = Lookup(self._recorded, self.on_drift, self._previous)
        again.submitted, again.selected = self.submitted, self.selected
        twins = {recorded: again.beside(recorded) for recorded in self._programs}
        for sig in sorted(sigs):
            for recorded, argv, extends in self._asked.get(sig, []):
                if (now := twins[recorded].find(argv, extends).sig) != sig:
                    raise XPError(
                        f"another command has just registered XPs, and `{shlex.join(argv)}` is "
                        f"now XP {now}, not {sig}. Nothing was started. Run the command again."
                    )
        again.check()
        return again


class _Unchecked(Exception):
    """A signature and its DamagedFile: the arguments may or may not be that XP."""


def _is_blank(registry: Registry, sig: str) -> bool:
    from dora_like.identity.earlier_work import is_blank  # Few commands need it.

    return is_blank(registry, sig)


def _led_to(request: Request, record: records.Record, delta: str, excluded: Container[str]) -> bool:
    """A rebuilt record has forgotten its arguments, and a renamed or excluded key hides them."""
    if request.arguments in record.arguments or not record.arguments:
        return True
    recorded = dict(record.delta)
    translated = request.setting.declared.translated(
        {key: value for key, value in recorded.items() if key not in excluded}
    )
    return translated != recorded and delta_text(translated.items()) == delta


def _may_have_delta(sig: str, record: records.Record, delta: str) -> bool:
    """The delta of a Dora folder is unknown if its arguments hash to something else today."""
    return delta_text(record.delta) == delta or not sig.startswith(signature(record.delta))
