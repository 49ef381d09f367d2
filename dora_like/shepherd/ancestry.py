"""Whether runs are stale: by what they used themselves, and through their parents.

A child is tied to its parents by time. It read their work as it was when its own began, so any
training of theirs that started later has replaced what it read, whichever command started that.

A source is an XP whose work a run has read with no `after`. It is a parent too, from the moment of
that read. It may not have ended by then, and going on with that training does not run it again.
"""

from collections.abc import Collection, Iterable, Mapping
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
from dora_like.registry.attempts import Attempt, WorkRead, read_attempts
from dora_like.registry.jobs import Intent, Job, read_job
from dora_like.registry.runs import EarlierRuns
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd.sheep import Freshness
from dora_like.versions.comparing import kept_work
from dora_like.versions.comparing.staleness import RunVersion, Versions
from dora_like.versions.recording import sources

Waited = Mapping[str, str]  # Each parent, with the token of the job that was waited for.


@dataclass
class RunRecords:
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

    @property
    def has_ended(self) -> bool:
        """Whether its training is over, until someone starts it again."""
        end = self.trainings[-1].ending if self.trainings else None
        return bool(end and not end.requeued and self.had_ended_by(end.ended))

    def was_unfinished_at(self, when: float) -> bool:
        begun = [one for one in self.trainings if one.start.started <= when]
        end = begun[-1].ending if begun else None
        return bool(begun) and not (end and end.is_success and end.ended <= when)


@dataclass
class _Parents:
    """What the parents of some siblings mean for each of them."""

    latest_first: list[RunRecords]
    inherited: Freshness
    as_read: dict[tuple[str, ...], "ParentsAsRead"] = field(default_factory=dict)


@dataclass(eq=False)
class ParentsAsRead:
    """The parents of some siblings, as they were when those read them."""

    runs: list[RunRecords]


_NO_FAMILY = ParentsAsRead([])


class Ancestry:
    """It serves one look at one registry, and reads the runs that it was not given."""

    def __init__(
        self, registry: Registry, versions: Versions, known: Iterable[RunRecords] = ()
    ) -> None:
        self._registry, self._versions = registry, versions
        self._runs = {run.name: run for run in known}
        self._waited: dict[str, Waited] = {}
        self._sources: dict[str, dict[str, WorkRead]] = {}
        self._joined: dict[tuple[object, ...], Waited] = {}
        self._families: dict[tuple[str, int], ParentsAsRead] = {}
        self._widened: dict[tuple[object, ...], ParentsAsRead] = {}
        self._behind: dict[ParentsAsRead, frozenset[RunVersion | None]] = {}
        self._own: dict[str, Freshness] = {}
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
        try:
            order = parents_before_children(waited) if any(waited.values()) else list(waited)
        except CycleError:  # XPs that read each other, or jobs from two versions of a grid.
            self._spread(waited)
        else:
            for name in order:
                self._found[name] = self._freshness_of(self._runs[name], waited[name])
        return self._found

    def _spread(self, waited: Mapping[str, Waited]) -> None:
        """With no order to go by, pass the marks on until no more runs become stale."""
        before, stale = -1, 0
        while stale > before:
            self._parents = once_each(self._read_parents)
            for name in reversed(list(waited)):
                self._found[name] = self._freshness_of(self._runs[name], waited[name])
            before, stale = stale, sum(self._found[name].is_stale for name in waited)

    def _run(self, name: str) -> RunRecords:
        if name not in self._runs:
            run = RunRecords(name, None, [], provenance.has_inherited(self._registry, name))
            with suppress(XPError):  # Its state names the damaged file.
                run.attempts = read_attempts(self._registry, name)
                run.job = read_job(self._registry, name)
            self._runs[name] = run
        return self._runs[name]

    def _waited_by(self, run: RunRecords) -> Waited:
        """An extended XP has its parent even if it was run by hand."""
        if run.name not in self._waited:
            waited: Waited = run.job.parents if run.job else {}
            if run.has_inherited and not waited and (record := self._record(run)):
                waited = {record.extends: ""} if record.extends else {}
            if read := self._sources_of(run, waited):
                key = (id(waited) if run.job and waited is run.job.parents else run.name, *read)
                key = key if waited else tuple(read)  # Siblings share one, as they do a job's.
                waited = self._joined.setdefault(key, {**waited, **dict.fromkeys(read, "")})
            self._waited[run.name] = waited
        return self._waited[run.name]

    def _sources_of(self, run: RunRecords, declared: Waited) -> dict[str, WorkRead]:
        """Find the other runs that it has read. The first read that is still in its work counts."""
        found: dict[str, WorkRead] = {}
        if (own := self._own_freshness(run).own) and own.has_sources:
            found = sources.of_attempts(self._counted(run))
        self._sources[run.name] = {name: found[name] for name in found if name not in declared}
        return self._sources[run.name]

    def _own_freshness(self, run: RunRecords) -> Freshness:
        if run.name not in self._own:
            key = self._versions.key(run.name, run.attempts)
            self._own[run.name] = own_freshness(self._versions, run.name, key, run.xp)
        return self._own[run.name]

    def _freshness_of(self, run: RunRecords, waited: Waited) -> Freshness:
        own = self._own_freshness(run)
        if not (waited and (run.trainings or self._sources[run.name])):
            return own
        parents = self._parents(waited)
        theirs, trained_on = parents.inherited, self._trained_on(run)
        rerun = [*self._run_again(run, waited, parents), *trained_on]
        if not (rerun or theirs.is_stale) or self._is_a_variant(run):
            return own
        return replace(
            own,
            changed=tuple(dict.fromkeys([*own.changed, *theirs.changed])),
            rerun=tuple(dict.fromkeys([*rerun, *theirs.rerun])) if rerun else theirs.rerun,
            stale_parents=theirs.stale_parents,
            trained_on=tuple(dict.fromkeys([*trained_on, *theirs.trained_on])),
        )

    def _is_a_variant(self, run: RunRecords) -> bool:
        record = self._record(run)
        return bool(record and code_of(record.delta))

    def _record(self, run: RunRecords) -> records.Record | None:
        with suppress(XPError):
            return records.read_record(self._registry, run.name)
        return None

    def _read_parents(self, waited: Waited) -> _Parents:
        stale = {sig: one for sig in waited if (one := self._found.get(sig)) and one.is_stale}
        inherited = Freshness(
            tuple(dict.fromkeys(edit for one in stale.values() for edit in one.changed)),
            tuple(all_parents(one.rerun for one in stale.values())),
            tuple(stale),
            trained_on=tuple(all_parents(one.trained_on for one in stale.values())),
        )
        runs = sorted(map(self._run, waited), key=lambda run: run.last_begun, reverse=True)
        return _Parents(runs, inherited)

    def _run_again(self, run: RunRecords, waited: Waited, parents: _Parents) -> dict[str, float]:
        """Return the parents whose work was replaced after this run read it, with that time."""
        read = self._sources[run.name]
        found = {
            name: source.time
            for name, source in read.items()
            if self._run(name).last_begun[0] > source.time and not self._went_on(name, source)
            if not self._run(name).had_ended_by(self._versions.accepted_at(run.name))
        }
        if (
            not run.trainings
            or parents.latest_first[0].last_begun[0] <= run.trainings[0].start.started
        ):
            return found
        first = self._first_that_counts(run).start
        later = takewhile(lambda one: one.last_begun[0] > first.started, parents.latest_first)
        # The clocks of two hosts may differ, but a job that was waited for surely came first.
        came_first = waited if run.job and run.job.token == first.token else {}
        accepted_at = self._versions.accepted_at(run.name)
        found |= {
            one.name: first.started
            for one in later
            if not (one.name in read or one.had_ended_by(accepted_at))
            if not (one.last_begun[1] and came_first.get(one.name) == one.last_begun[1])
        }
        return dict(sorted(found.items()))

    def _went_on(self, name: str, source: WorkRead) -> bool:
        """Return True if the source is still the run that was read before it had completed."""
        return not source.had_completed and self._run(name).was_unfinished_at(source.time)

    def _trained_on(self, run: RunRecords) -> list[str]:
        """Return the sources that have since ended with other work than this run read.

        One that still trains marks nothing yet, since a new read would be outdated just as soon.
        """
        return [
            name
            for name, source in self._sources[run.name].items()
            if self._went_on(name, source) and (theirs := self._run(name)).has_ended
            if not theirs.had_ended_by(max(source.time, self._versions.accepted_at(run.name)))
            if not sources.is_as_read(source, self._registry.folder(name))
        ]

    def _first_that_counts(self, run: RunRecords) -> Attempt:
        """Return the oldest attempt whose work is still in the run, or else its last training."""
        if len(run.attempts) == 1 or run.has_inherited:
            return run.trainings[0]
        return next(iter(self._counted(run)), run.trainings[-1])

    def _counted(self, run: RunRecords) -> list[Attempt]:
        if len(run.attempts) == 1:
            return run.attempts
        registry, pushers = self._registry, {one.number for one in run.attempts}
        with suppress(XPError):
            summary = History(f"{registry.folder(run.name)}/{registry.dora.history}").summary()
            spans = provenance.spans(registry, run.name, run.attempts, summary)
            pushers = {span.attempt for span in spans}
        return kept_work.counted(run.attempts, pushers)

    def family(self, name: str, named: Collection[str] = ()) -> ParentsAsRead:
        """Return the run's parents. `named` adds the XPs that its config points to."""
        family = self._family_of(self._run(name))
        if others := [other for other in named if other not in self._waited[name]]:
            runs = [*family.runs, *map(self._run, others)]
            return self._widened.setdefault((family, *others), ParentsAsRead(runs))
        return family

    def _family_of(self, run: RunRecords) -> ParentsAsRead:
        if not (waited := self._waited_by(self._run(run.name))):
            return _NO_FAMILY
        if (known := (run.name, len(run.attempts))) not in self._families:
            parents = self._parents(waited)
            rerun = self._run_again(run, waited, parents)
            then = {sig: self._as_it_was(sig, when) for sig, when in rerun.items()}
            key = tuple(f"{one.name} {len(one.attempts)}" for one in then.values())
            if key not in parents.as_read:
                runs = [then.get(one.name, one) for one in parents.latest_first]
                parents.as_read[key] = ParentsAsRead(runs)
            self._families[known] = parents.as_read[key]
        return self._families[known]

    def versions_behind(self, family: ParentsAsRead) -> frozenset[RunVersion | None]:
        """Return the versions of these parents' work, and of their ancestors'. None stands for
        work that has no record, or has been deleted since."""
        if family not in self._behind:
            found: set[RunVersion | None] = set()
            seen, due = {family}, [family]
            while due:
                for parent in due.pop().runs:
                    found.add(self._version_of(parent))
                    if parent.attempts and (theirs := self._family_of(parent)) not in seen:
                        seen.add(theirs)
                        due.append(theirs)
            self._behind[family] = frozenset(found)
        return self._behind[family]

    def version_of(self, name: str) -> RunVersion:
        return self._versions.of(name, self._versions.key(name, self._run(name).attempts))

    def _version_of(self, run: RunRecords) -> RunVersion | None:
        if (known := (run.name, len(run.attempts))) not in self._run_versions:
            key = self._versions.key(run.name, run.attempts) if run.attempts else []
            self._run_versions[known] = self._versions.of(run.name, key) if key else None
        return self._run_versions[known]

    def _as_it_was(self, sig: str, when: float) -> RunRecords:
        for name in (sig, *reversed(EarlierRuns(self._registry).of(sig))):
            run = self._run(name)
            if before := [one for one in run.attempts if one.start.started <= when]:
                return replace(run, attempts=before)
        return RunRecords(sig, None, [])


def own_freshness(versions: Versions, name: str, key: list[str], xp: XP | None) -> Freshness:
    """Judge a run by what it used itself."""
    version = versions.of(name, key, xp)
    return Freshness(version.changed, own=version, key=key)
