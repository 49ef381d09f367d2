"""XPs with their state and metrics, read with no user code. Damage leaves gaps, and a `problem`."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dora_like import console
from dora_like.errors import XPError
from dora_like.history import provenance
from dora_like.history.reader import History
from dora_like.history.summary import Summary
from dora_like.identity.unrecorded import guess_delta, read_group_choices, read_hydra_config
from dora_like.registry import (
    ended_cache,
    files,
    garbage,
    grids,
    labels,
    records,
)
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.records import AllDeclarations, Config
from dora_like.registry.runs import Spent, number_of
from dora_like.registry.states import ENDED, State
from dora_like.registry.store import Registry
from dora_like.report import cached_rows
from dora_like.report.differences import PROGRAM, Differences
from dora_like.report.marks import loss_has_diverged
from dora_like.report.targets import select, select_runs
from dora_like.report.values import Moment, Size
from dora_like.runtime.xp import XP, read_xp
from dora_like.shepherd.earlier import EarlierCosts, observe_run, with_freshness
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Freshness, Sheep

if TYPE_CHECKING:
    from dora_like.shepherd.ancestry import Ancestry
    from dora_like.versions.comparing.staleness import Versions

_WORTH_A_CACHE = 200  # XPs.


class Catalog:
    """What the registry holds about all its XPs together. The entries of one list share it."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self.problem, self.earlier = registry, "", EarlierCosts(registry)
        try:
            self.labels = labels.read(registry)
        except files.DamagedFile as error:
            self.labels, self.problem = labels.Labels(), str(error)

    @cached_property
    def versions(self) -> "Versions":
        from dora_like.versions.comparing.staleness import Versions  # A new grid has no use for it.

        return Versions(self._registry)

    @cached_property
    def ancestry(self) -> "Ancestry":
        from dora_like.shepherd.ancestry import Ancestry

        return Ancestry(self._registry, self.versions)

    def freshness_of(self, xp: XP, summary: Summary) -> Freshness:
        """Judge an XP whose rows are all that shows that it has run."""
        from dora_like.shepherd.ancestry import own_freshness

        return own_freshness(self.versions, xp.sig, self.versions.key(xp.sig, [], summary), xp)

    @cached_property
    def grids(self) -> dict[str, list[str]]:
        """The names of those that list each XP."""
        found: dict[str, list[str]] = {}
        for name in grids.names(self._registry):
            with suppress(XPError):  # Someone's copy of a grid's folder.
                for sig in grids.members(self._registry, name):
                    found.setdefault(sig, []).append(name)
        return found


@dataclass(eq=False, slots=True)
class Entry:
    """One that comes from the cache has no `sheep.job`."""

    registry: Registry
    sheep: Sheep
    summary: Summary
    last: dict[str, Any]
    delta: dict[str, Any]
    problem: str
    declared: AllDeclarations
    read_config: Callable[[str], Config]
    catalog: Catalog
    suffix: str = ""  # What tells it from another entry with its signature, such as @REMOTE.
    _has_diverged: bool | None = field(default=None, init=False)
    _disk: Size | None = field(default=None, init=False)
    _read_attempts: list[Attempt] | None = field(default=None, init=False)
    _resources: dict[str, dict[str, float]] | None = field(default=None, init=False)

    @property
    def sig(self) -> str:
        """Return the name that is its own in a list."""
        return self.sheep.xp.sig + self.suffix

    @property
    def xp(self) -> XP:
        """Return the XP with `sig` for its signature."""
        if not self.suffix:
            return self.sheep.xp
        xp = XP(self.registry.dora, self.sig, [], self.sheep.xp.delta)
        xp.origin = self.sheep.xp.origin
        return xp

    @property
    def program(self) -> str:
        return self.sheep.xp.origin.program

    @property
    def tags(self) -> list[str]:
        return sorted(self.catalog.labels.tags.get(self.sheep.xp.sig, ()))

    @property
    def note(self) -> str:
        return self.catalog.labels.notes.get(self.sheep.xp.sig, "")

    @property
    def grids(self) -> list[str]:
        return self.catalog.grids.get(self.sheep.xp.sig, [])

    def relative(self, sheep: Sheep) -> "Entry":
        """Return an entry with no metrics for another XP of this one's registry."""
        entry = _entry(
            self.registry, sheep, Summary(), "", self.declared, self.read_config, self.catalog
        )
        entry.suffix = self.suffix
        return entry

    def has_numbers(self, metric: str) -> bool:
        """The summary has no minimum for a metric that is always NaN."""
        return metric in self.summary.min or type(self.last.get(metric)) is float

    @property
    def has_diverged(self) -> bool:
        """Return True if its loss has diverged, so that none of its metrics can be trusted."""
        if self._has_diverged is None:
            found = loss_has_diverged(self.summary, self.last, lambda: self.history()[0])
            self._has_diverged = found
        return self._has_diverged

    def ending(self, metric: str) -> Any:
        """Return what shows whether the metric has diverged: its last value, or else NaN."""
        return math.nan if self.has_diverged else self.last.get(metric)

    def disk(self) -> Size:
        """Of its folder, which may be a link to a larger disk."""
        if self._disk is None:
            self._disk = Size(garbage.size(os.path.realpath(self.registry.folder(self.sig))))
        return self._disk

    def _attempts(self) -> list[Attempt]:
        if self._read_attempts is None:
            try:
                self._read_attempts = read_attempts(self.registry, self.sig)
            except files.DamagedFile:
                self._read_attempts = []
        return self._read_attempts

    def started(self) -> Moment | None:
        """When its first attempt did."""
        times = [one.start.started for one in self._attempts()[:1]]
        return Moment(times[0]) if any(times) else None

    def ended(self) -> Moment | None:
        """When its last attempt did, unless the XP is to go on."""
        attempts = self._attempts() if self.sheep.status in ENDED else []
        if not attempts:
            return None
        last = attempts[-1]
        when = last.outcome.ended if last.outcome else last.last_sign_of_life(self.registry)
        return Moment(when) if when else None

    def excluded(self) -> dict[str, Any]:
        """The excluded arguments that its last training was given."""
        attempts = [one for one in self._attempts() if one.has_trained]
        return attempts[-1].start.excluded if attempts else {}

    def spans(self) -> list[provenance.Span]:
        """Which attempts pushed its metrics."""
        with suppress(files.DamagedFile):
            return provenance.spans(self.registry, self.sig, self._attempts(), self.summary)
        return []

    def resource(self, kind: str, key: str) -> float | None:
        """What the last attempt that measured it has "used", or has "asked" for."""
        if self._resources is None:
            each = ({"used": a.usage(), "asked": a.start.asked} for a in reversed(self._attempts()))
            self._resources = next((one for one in each if one["used"]), {})
        return self._resources.get(kind, {}).get(key)

    def config(self) -> dict[str, Any]:
        """Read on each call, since 10,000 configs would fill the memory."""
        try:
            return self.read_config(self.sig).shown(self.declared.of(self.program))
        except files.DamagedFile as error:
            self.problem = self.problem or str(error)
        except XPError:
            return read_hydra_config(self.registry, self.sig)  # All that Dora recorded.
        return {}

    def choices(self) -> dict[str, Any]:
        """Of Hydra's config groups, which no config holds."""
        with suppress(XPError):
            if groups := self.read_config(self.sig).groups:
                return self.declared.of(self.program).translated(groups)
        return read_group_choices(self.registry, self.sig)

    def arguments(self, keys: Sequence[str]) -> list[Any]:
        """Their values, defaults included. None where there is none."""
        delta = self.delta
        with suppress(KeyError):
            return [delta[key] for key in keys]
        config = self.config()
        if not all(key in delta or key in config for key in keys):
            config = {PROGRAM: self.program.partition(":")[0] or None, **self.choices(), **config}
        return [delta[key] if key in delta else config.get(key) for key in keys]

    def history(self) -> tuple[list[dict[str, Any]], list[float | None]]:
        """The rows, and the step of each."""
        history = _history(self.registry, self.sig)
        return history.rows(), history.steps


def read_any_xp(registry: Registry, sig: str) -> tuple[XP, str]:
    """The XP, as well as it can be read, and what is wrong with it."""
    problem, argv = "", None
    try:
        return read_xp(registry, sig), ""
    except records.NoRecord:
        pass
    except XPError as error:
        problem = str(error)
    with suppress(files.DamagedFile):
        argv = records.read_dora_argv(registry, sig)
    if argv is None:
        problem = problem or f"{registry.folder(sig)} has no record of its arguments."
    return XP(registry.dora, sig, argv or [], guess_delta(argv or [], registry.dora)), problem


def load(registry: Registry, targets: Sequence[str] = ()) -> list[Entry]:
    """Read the XPs and the earlier runs that the targets name. With none, read every XP."""
    if not any("@" in target for target in targets):
        return _load_xps(registry, select(registry, targets) if targets else registry.sigs())
    names = select_runs(registry, targets)
    found = _load_xps(registry, [name for name in names if number_of(name) is None])
    found += _load_runs(registry, [name for name in names if number_of(name) is not None])
    by_name = {entry.sig: entry for entry in found}
    return [by_name[name] for name in names]


def _load_runs(registry: Registry, names: Sequence[str]) -> list[Entry]:
    declared, read_config = (
        records.read_declarations(registry),
        partial(records.read_config, registry),
    )
    catalog = Catalog(registry)

    def read(name: str) -> Entry:
        run, problem = read_any_xp(registry, name)
        entry = _with_metrics(registry, observe_run(registry, run), declared, read_config, catalog)
        entry.problem = problem or entry.problem
        return entry

    found = console.tracked("Reading earlier runs", read, names)
    for entry, run in zip(found, with_freshness(registry, [e.sheep for e in found]), strict=True):
        entry.sheep = run
    return found


def _load_xps(registry: Registry, sigs: Sequence[str]) -> list[Entry]:
    declared, read_config = (
        records.read_declarations(registry),
        partial(records.read_config, registry),
    )
    catalog = Catalog(registry)

    def read(some: Sequence[str]) -> list[Entry]:
        found = console.tracked(
            "Reading records", partial(read_any_xp, registry), some, files.overlapped
        )
        xps, are_cached = [xp for xp, _ in found], len(some) >= _WORTH_A_CACHE
        loaded = of_xps(registry, xps, declared, read_config, are_cached, catalog)
        for entry, (_, problem) in zip(loaded, found, strict=True):
            entry.problem = problem or entry.problem
        return loaded

    def restored(sig: str) -> Entry | None:
        if cached := cached_rows.restored(
            registry, sig, rows.get(sig), stamps[sig], catalog.versions
        ):
            return _entry(registry, *cached, "", declared, read_config, catalog)
        return None

    if len(sigs) < _WORTH_A_CACHE:
        return read(sigs)
    # Before anything is read, so that a change from now on shows in the next stamp.
    stamps, rows = ended_cache.stamps(registry, sigs), ended_cache.read(registry)
    known = {sig: restored(sig) for sig in sigs}
    fresh = read([sig for sig in sigs if not known[sig]])
    new = {
        e.sig: cached_rows.row_of(e.sheep, e.summary, stamps[e.sig])
        for e in fresh
        if stamps[e.sig] and not e.problem and cached_rows.is_settled(registry, e.sheep)
    }
    if len(new) >= _WORTH_A_CACHE:
        ended_cache.write(registry, {**rows, **new})
    known.update({entry.sig: entry for entry in fresh})
    return list(filter(None, known.values()))


def of_xps(
    registry: Registry,
    xps: Sequence[XP],
    declared: AllDeclarations,
    read_config: Callable[[str], Config],
    are_cached: bool = False,
    catalog: Catalog | None = None,
) -> list[Entry]:
    shared = catalog or Catalog(registry)

    entry = partial(
        _with_metrics, registry, declared=declared, read_config=read_config, catalog=shared
    )
    observer = Observer(registry, caches_successes=are_cached)
    observer.versions = shared.versions
    flock = observer.observe(xps, with_freshness=True)
    return console.tracked("Reading metrics", entry, flock, files.overlapped)


def _with_metrics(
    registry: Registry, sheep: Sheep, declared: AllDeclarations,
    read_config: Callable[[str], Config], catalog: Catalog,
) -> Entry:  # fmt: skip
    history = _history(registry, sheep.xp.sig)
    summary = history.summary()
    problem = history.problem or sheep.damage
    if summary.rows and not sheep.attempts and sheep.status is State.NEW:  # As after `dora run`.
        sheep = replace(sheep, freshness=catalog.freshness_of(sheep.xp, summary))
    return _entry(registry, sheep, summary, problem, declared, read_config, catalog)


def _entry(
    registry: Registry, sheep: Sheep, summary: Summary, problem: str, declared: AllDeclarations,
    read_config: Callable[[str], Config], catalog: Catalog,
) -> Entry:  # fmt: skip
    delta = declared.of(sheep.xp.origin.program).translated(dict(sheep.xp.delta))
    problem = problem or catalog.problem
    return Entry(
        registry, sheep, summary, summary.last, delta, problem, declared, read_config, catalog
    )


def earlier_cost(entries: Iterable[Entry]) -> Spent:
    """Return what the earlier runs of these XPs have cost, except those that are listed too."""
    by_registry: dict[Path, list[Entry]] = {}
    for entry in entries:
        by_registry.setdefault(entry.registry.dir, []).append(entry)
    return Spent.total(
        some[0].catalog.earlier.of_xps(entry.sheep.xp.sig for entry in some)
        for some in by_registry.values()
    )


def unused_key(entries: Sequence[Entry], name: str) -> str:
    """Return a name for an argument that we add to these entries, since the program may have it.

    To be quick, one config is read for each registry.
    """
    one_of_each = {entry.registry.dir: entry for entry in entries}.values()
    in_a_config = any(name in entry.config() for entry in one_of_each)
    in_a_delta = any(name in entry.delta for entry in entries)
    return f"xp.{name}" if in_a_config or in_a_delta else name


def tell_runs_apart(entries: Sequence[Entry]) -> None:
    """Give each entry the argument `run`, so that no mean mixes an earlier run with later ones."""
    key = unused_key(entries, "run")
    for entry in entries:
        entry.delta = {**entry.delta, key: number_of(entry.sheep.xp.sig) or "current"}


def differences(entries: Sequence[Entry]) -> Differences:
    xps, readers = [e.xp for e in entries], {e.sig: e.read_config for e in entries}
    return Differences(xps, entries[0].declared, lambda sig: readers[sig](sig))


def problems(entries: Iterable[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.problem for entry in entries if entry.problem))


def _history(registry: Registry, sig: str) -> History:
    return History(f"{registry.folder(sig)}/{registry.dora.history}")
