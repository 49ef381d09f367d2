"""The questions that a command asks before an XP goes on from its earlier work.

A new key, a changed input file, another value from the environment or another number of ranks would
make one result out of two experiments. Changed code is no reason to ask, since a retry usually
follows a fix. A job never asks: it goes on, and its XP shows both versions.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dora_like.console import plural, say
from dora_like.history import provenance
from dora_like.history.reader import History
from dora_like.identity import messages
from dora_like.identity.earlier_work import can_resume, is_requeued
from dora_like.identity.lookup import Drift, Lookup
from dora_like.registry import files
from dora_like.registry.attempts import Attempt, own_attempt, read_attempts
from dora_like.runtime.xp import XP
from dora_like.versions.comparing.kept_work import counted
from dora_like.versions.comparing.staleness import Versions

_MOST_SHOWN = 15


class Questions:
    """Collects what differs for the XPs of one command, and raises one error about all of them.

    `root` holds the files that the XPs would run with, if it is not today's project.
    """

    def __init__(self, lookup: Lookup, root: Path | None = None) -> None:
        self._lookup, self._registry = lookup, lookup.staged.registry
        self._versions = Versions(self._registry, root)
        self._sigs_by_change: dict[str, list[str]] = {}
        self._new_keys: dict[str, None] = {}

    def about_resuming(self, xp: XP, runs_here: bool = False) -> None:
        """Only an attempt that `runs_here` is sure to get this process's environment."""
        sig = xp.sig
        with suppress(files.DamagedFile):  # The XP's state names that file.
            if not can_resume(self._registry, sig):
                return
            attempts = read_attempts(self._registry, sig)
            version = self._versions.key(sig, attempts)
            if attempts and not version:
                return
            gained, supplied, answered = self._lookup.changes_for_a_resume(sig)
            self._new_keys |= dict.fromkeys(gained)
            for key, value in gained.items():
                self._note(sig, f"{key}: never had it, and would get {json.dumps(value)}")
            for change in messages.changes(supplied) if runs_here else ():
                self._note(sig, f"{change}, from the environment")
            # A default that was read from the file has had its own question.
            names = {key.rpartition(".")[2] for key in answered}
            for edit in self._versions.of(sig, version, xp).new_inputs:
                if edit.detail.rpartition(".")[2] not in names:
                    detail = f" ({edit.detail})" if edit.detail else ""
                    self._note(sig, f"the input {edit.name}{detail} has changed")

    def about_ranks(self, sig: str, ranks_of_its_job: Callable[[], int]) -> None:
        """Check that what `xp run` has done for the XP can stand for its job's work."""
        with suppress(files.DamagedFile):
            sizes = {one.start.world_size for one in self._work_by_hand(sig)}
            ranks = ranks_of_its_job() if sizes else 0
            for size in sorted(sizes - {ranks}):
                change = f"`xp run` had {plural(size, 'rank')}, and its job has {ranks}"
                self._note_ranks(sig, size, ranks, change)

    def about_ranks_of_a_run(self, sig: str, ranks: int | None) -> None:
        """Check that a run outside a job may go on from a job's work. `ranks` is None if that is
        known only once the hosts have met."""
        with suppress(files.DamagedFile):
            attempts = read_attempts(self._registry, sig)
            sizes = [
                one.start.world_size for one in attempts if one.start.token and one.has_trained
            ]
            if sizes and sizes[-1] != ranks and can_resume(self._registry, sig):
                here = f"has {ranks}" if ranks else "may have another number"
                change = f"its job had {plural(sizes[-1], 'rank')}, and this run {here}"
                self._note_ranks(sig, ranks, sizes[-1], change)

    def _note_ranks(self, sig: str, of_a_run: int | None, of_a_job: int, change: str) -> None:
        if not self._lookup.was_accepted(sig, choice := f"ranks {of_a_run} {of_a_job}"):
            self._note(sig, change)
            if self._lookup.on_drift == "accept":
                self._lookup.accept(sig, choice)

    def _work_by_hand(self, sig: str) -> list[Attempt]:
        """Return the attempts outside a job that the XP's work comes from, since its last job's."""
        registry = self._registry
        attempts = read_attempts(registry, sig)
        last_job = max((one.number for one in attempts if one.start.token), default=0)
        runs = [one for one in attempts if one.number > last_job and one.has_trained]
        if not runs:
            return []
        summary = History(f"{registry.folder(sig)}/{registry.dora.history}").summary()
        spans = provenance.spans(registry, sig, attempts, summary)
        pushed = {span.attempt for span in spans if span.sig == sig}
        kept = counted(attempts, pushed)
        return [one for one in runs if one in kept or (one is runs[-1] and one.completes(None))]

    def _note(self, sig: str, change: str) -> None:
        self._sigs_by_change.setdefault(change, []).append(sig)

    def ask(self, rerun: str) -> None:
        """Raise if anything differs. `rerun` is the command that starts one XP, SIG, again."""
        if not self._sigs_by_change:
            return
        sigs = list(dict.fromkeys(sig for some in self._sigs_by_change.values() for sig in some))
        changes = [f"  {one}  ({messages.some(s)})" for one, s in self._sigs_by_change.items()]
        if len(changes) > _MOST_SHOWN + 1:
            changes[_MOST_SHOWN:] = [f"  and {len(changes) - _MOST_SHOWN:,} more changes"]
        if self._lookup.on_drift == "accept":
            say("\n".join(["accepted for the work so far:", *changes]), "note: ")
            return
        ways = {
            "--on_drift accept": "the change is harmless: go on from that work",
            rerun.replace(
                "SIG", "SIG" if sigs[1:] else sigs[0]
            ): "start again, and keep that work aside",
        }
        width = max(map(len, ways))
        lines = [
            f"the work of {plural(len(sigs), 'XP')} was made under other conditions:",
            *changes,
            *messages.added_lines(self._new_keys),
            "Nothing was changed. Undo the change, or use one of:",
            *(f"  {way.ljust(width)}  {effect}" for way, effect in ways.items()),
        ]
        raise Drift("\n".join(lines))


def ask_before_a_run(lookup: Lookup, xp: XP, ranks: int | None, root: Path | None = None) -> None:
    """Raise if a training that starts from this process would go on under other conditions."""
    registry = lookup.staged.registry
    if own_attempt(registry, xp.sig) or is_requeued(read_attempts(registry, xp.sig)):
        return
    questions = Questions(lookup, root)
    questions.about_resuming(xp, runs_here=True)
    questions.about_ranks_of_a_run(xp.sig, ranks)
    questions.ask("xp run -f SIG --rerun")
