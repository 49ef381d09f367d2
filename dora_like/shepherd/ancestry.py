"""Whether runs are stale: by what they used themselves, and through their parents.

A child is tied to its parents by time. It read their work as it was when its own began, so any
training of theirs that started later has replaced what it read, whichever command started that.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError
from itertools import takewhile

from dora_like.errors import XPError
from dora_like.graphs import all_parents, once_each, parents_before_children
from dora_like.history import provenance
from dora_like.history.reader import History
from dora_like.identity.variants import code_of
from dora_like.registry import files, records
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.jobs import Intent, Job, read_job
from dora_like.registry.runs import EarlierRuns
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd.sheep import Freshness
from dora_like.versions import kept_work
from dora_like.versions.staleness import RunVersion, Versions

Waited = Mapping[str, str]  # Each parent, with the token of the job that was waited for.


@dataclass
class Run:
    """The records of an XP's present run, or of the earlier one that `name` gives as SIG@N."""

    name: str
    job: Job | None
    attempts: list[Attempt]
    has_inherited: bool = False
    xp: XP | None = None  # If the caller has read its record.

    @cached_property
    def trainings(self) -> list[Attempt]:
        """Return the attempts that did its work. One by hand may end without touching any."""

        def has_worked(one: Attempt) -> bool:
            end = one.outcome
            return bool(one.start.token or not end or end.is_success or end.changed)

        trained = [one for one in self.attempts if one.has_trained]
        return list(filter(has_worked, trained)) or trained

    @cached_property
    def last_begun(self) -> tuple[float, str]:
        """Return when its latest training started or was sent, and the token of that job."""
        job, last = self.job, self.trainings[-1].start if self.trainings else None
        is_due = job and all(one.number <= job.attempts_before for one in self.attempts)
        if job and job.token and job.intent is not Intent.CANCEL and is_due:
            return job.created, job.token
        return (last.started, last.token) if last else (0.0, "")

    def had_ended_by(self, when: float) -> bool:
        end = self.trainings[-1].ending if self.trainings else None
        return bool(end and self.last_begun[0] <= end.ended <= when)


@dataclass
class _Parents:
    """What the parents of some siblings mean for each of them."""

    latest_first: list[Run]
    inherited: Freshness
    behind: dict[tuple[str, ...], frozenset[RunVersion | None]] = field(default_factory=dict)


class Ancestry:
    """It serves one look at one registry, and reads the runs that it was not given."""

    def __init__(self, registry: Registry, versions: Versions, known: Iterable[Run] = ()) -> None:
        self._registry, self._versions = registry, versions
        self._runs = {run.name: run for run in known}
        self._waited: dict[str, Waited] = {}
        self._found: dict[str, Freshness] = {}
        self._run_versions: dict[tuple[str, int], RunVersion | None] = {}
        self._parents = once_each(self._read_parents)

    def freshness(self, names: Iterable[str]) -> dict[str, Freshness]:
        """Return that of these runs, and of their ancestors."""
        waited, names = dict[str, Waited](), list(names)
        while names:
            files.overlapped(self._run, [name for name in names if name not in self._runs])
            waited |= {name: self._waited_by(self._runs[name]) for name in names}
            names = [sig for sig in all_parents(waited[n] for n in names) if sig not in waited]
        order = list(waited)
        with suppress(CycleError):  # Jobs from two versions of a grid.
            order = parents_before_children(waited) if any(waited.values()) else order
        for name in order:
            self._found[name] = self._freshness_of(self._runs[name], waited[name])
        return self._found

    def _run(self, name: str) -> Run:
        if name not in self._runs:
            run = Run(name, None, [], provenance.has_inherited(self._registry, name))
            with suppress(XPError):  # Its state names the damaged file.
                run.attempts = read_attempts(self._registry, name)
                run.job = read_job(self._registry, name)
            self._runs[name] = run
        return self._runs[name]

    def _waited_by(self, run: Run) -> Waited:
        """An extended XP has its parent even if it was run by hand."""
        if run.name not in self._waited:
            waited = run.job.parents if run.job else {}
            if run.has_inherited and not waited and (record := self._record(run)):
                waited = {record.extends: ""} if record.extends else {}
            self._waited[run.name] = waited
        return self._waited[run.name]

    def _freshness_of(self, run: Run, waited: Waited) -> Freshness:
        key = self._versions.key(run.name, run.attempts)
        own = own_freshness(self._versions, run.name, key, run.xp)
        if not (waited and run.trainings):
            return own
        parents = self._parents(waited)
        theirs, rerun = parents.inherited, self._run_again(run, waited, parents)
        if not (rerun or theirs.is_stale) or self._is_a_variant(run):
            return own
        return replace(
            own,
            changed=tuple(dict.fromkeys([*own.changed, *theirs.changed])),
            rerun=tuple(dict.fromkeys([*rerun, *theirs.rerun])) if rerun else theirs.rerun,
            stale_parents=theirs.stale_parents,
        )

    def _is_a_variant(self, run: Run) -> bool:
        record = self._record(run)
        return bool(record and code_of(record.delta))

    def _record(self, run: Run) -> records.Record | None:
        with suppress(XPError):
            return records.read_record(self._registry, run.name)
        return None

    def _read_parents(self, waited: Waited) -> _Parents:
        stale = {sig: one for sig in waited if (one := self._found.get(sig)) and one.is_stale}
        inherited = Freshness(
            tuple(dict.fromkeys(edit for one in stale.values() for edit in one.changed)),
            tuple(all_parents(one.rerun for one in stale.values())),
            tuple(stale),
        )
        runs = sorted(map(self._run, waited), key=lambda run: run.last_begun, reverse=True)
        return _Parents(runs, inherited)

    def _run_again(self, run: Run, waited: Waited, parents: _Parents) -> list[str]:
        """Return the parents whose work has been replaced since this run read it."""
        if (
            not run.trainings
            or parents.latest_first[0].last_begun[0] <= run.trainings[0].start.started
        ):
            return []
        first = self._first_that_counts(run).start
        later = takewhile(lambda one: one.last_begun[0] > first.started, parents.latest_first)
        # The clocks of two hosts may differ, but a job that was waited for surely came first.
        came_first = waited if run.job and run.job.token == first.token else {}
        accepted_at = self._versions.accepted_at(run.name)
        return sorted(
            one.name
            for one in later
            if not one.had_ended_by(accepted_at)
            if not (one.last_begun[1] and came_first.get(one.name) == one.last_begun[1])
        )

    def _first_that_counts(self, run: Run) -> Attempt:
        """Return the oldest attempt whose work is still in the run, or else its last training."""
        if len(run.attempts) == 1 or run.has_inherited:
            return run.trainings[0]
        registry, pushers = self._registry, {one.number for one in run.attempts}
        with suppress(XPError):
            summary = History(f"{registry.folder(run.name)}/{registry.dora.history}").summary()
            spans = provenance.spans(registry, run.name, run.attempts, summary)
            pushers = {span.attempt for span in spans}
        return next(iter(kept_work.counted(run.attempts, pushers)), run.trainings[-1])

    def versions_behind(self, name: str) -> frozenset[RunVersion | None]:
        """Return the versions of the ancestors' work that this run read. None stands for work
        that has no record, or has been deleted since."""
        return self._behind(self._run(name), ())

    def _behind(self, run: Run, descendants: tuple[str, ...]) -> frozenset[RunVersion | None]:
        waited = self._waited_by(run)
        if not (waited and run.trainings) or run.name in descendants[:-1]:
            return frozenset()
        parents = self._parents(waited)
        rerun = self._run_again(run, waited, parents)
        began = self._first_that_counts(run).start.started if rerun else 0.0
        then = {sig: self._as_it_was(sig, began) for sig in rerun}
        key = tuple(f"{one.name} {len(one.attempts)}" for one in then.values())
        if key not in parents.behind:
            found: set[RunVersion | None] = set()
            for parent in (then.get(one.name, one) for one in parents.latest_first):
                found.add(self._version_of(parent))
                found |= self._behind(parent, (*descendants, parent.name))
            parents.behind[key] = frozenset(found)
        return parents.behind[key]

    def version_of(self, name: str) -> RunVersion:
        return self._versions.of(name, self._versions.key(name, self._run(name).attempts))

    def _version_of(self, run: Run) -> RunVersion | None:
        if (known := (run.name, len(run.attempts))) not in self._run_versions:
            key = self._versions.key(run.name, run.attempts) if run.attempts else []
            self._run_versions[known] = self._versions.of(run.name, key) if key else None
        return self._run_versions[known]

    def _as_it_was(self, sig: str, when: float) -> Run:
        for name in (sig, *reversed(EarlierRuns(self._registry).of(sig))):
            run = self._run(name)
            if before := [one for one in run.attempts if one.start.started <= when]:
                return replace(run, attempts=before)
        return Run(sig, None, [])


def own_freshness(versions: Versions, name: str, key: list[str], xp: XP | None) -> Freshness:
    """Judge a run by what it used itself."""
    version = versions.of(name, key, xp)
    return Freshness(version.changed, own=version, key=key)
