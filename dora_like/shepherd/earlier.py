"""Setting runs aside, and then their state and their cost."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from dora_like import console
from dora_like.registry import work
from dora_like.registry.attempts import attempt_numbers
from dora_like.registry.runs import EarlierRuns, Spent, sig_of
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep

_MOST_NAMED = 4


def clear_all(registry: Registry, flock: Collection[Sheep], keep: bool) -> None:
    """Delete the work of these XPs, or `keep` it as earlier runs. The caller holds the lock."""
    runs, kept = EarlierRuns(registry), dict[str, Spent]()
    try:
        with console.Progress("Clearing", len(flock)) as progress:
            for sheep in flock:
                sig = sheep.xp.sig
                is_kept = keep and (work.has_work(registry, sig) or attempt_numbers(registry, sig))
                name = runs.next_name(sig) if is_kept else ""
                work.clear(registry, sig, name)
                if name:
                    kept[name] = Spent(sheep.gpu_hours, sheep.failed_gpu_hours)
                progress.advance()
    finally:
        if kept:
            runs.record(kept)
    if names := list(kept):
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        console.say(
            f"Kept the old work as {', '.join(names[:_MOST_NAMED])}{more}. "
            f"`xp diff {names[0]} {sig_of(names[0])}` compares it with the new."
        )


class _BeforeRerun(Registry):
    """A registry in which one XP has its old folder again. Its job knows it by signature."""

    def __init__(self, registry: Registry, name: str) -> None:
        super().__init__(registry.dora)
        self._sig, self._folder = sig_of(name), registry.folder(name)

    def folder(self, sig: str) -> str:
        return self._folder if sig == self._sig else super().folder(sig)


def observe_run(registry: Registry, run: XP) -> Sheep:
    """Return the state in which an earlier run was left. Its `sig` is SIG@N."""
    xp = XP(run.dora, sig_of(run.sig), run.argv, run.delta)
    # What has become of its parents since then says nothing about it.
    [sheep] = Observer(_BeforeRerun(registry, run.sig), heeds_parents=False).observe([xp])
    log, own = sheep.log_pattern, f"{registry.dora.xps}/{xp.sig}/"
    if log.startswith(own):
        folder = os.path.relpath(registry.folder(run.sig), os.path.realpath(registry.dir))
        log = f"{folder}/{log.removeprefix(own)}"
    # It will never go on, and nobody needs to be told to run it again.
    sheep = replace(sheep, xp=run, log_pattern=log, hint="")
    if sheep.status in (State.WAITING, State.NEW) and sheep.job:
        return replace(sheep, status=State.CANCELLED, reason="it was set aside by --rerun")
    return sheep


def with_freshness(registry: Registry, runs: Sequence[Sheep]) -> list[Sheep]:
    """Judge earlier runs as present ones are: against today's project, and their parents."""
    if not runs:
        return []
    from dora_like.shepherd.ancestry import Ancestry
    from dora_like.versions.comparing.staleness import Versions

    found = Ancestry(registry, Versions(registry)).freshness(run.xp.sig for run in runs)
    return [replace(run, freshness=found[run.xp.sig]) for run in runs]


class EarlierCosts:
    """What earlier runs have cost. It takes one read and one listing, whatever the list."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._runs = registry, EarlierRuns(registry)
        self._observed: dict[str, Spent] = {}

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        by_sig: dict[str, list[str]] = {}
        for name in dict.fromkeys([*self._runs.ledger, *self._runs.listed()]):
            by_sig.setdefault(sig_of(name), []).append(name)
        return by_sig

    def of_xps(self, sigs: Iterable[str]) -> Spent:
        """Return the cost of these XPs' earlier runs, except for runs that are in the list too."""
        listed = set(sigs)
        names = (name for sig in listed & self._names.keys() for name in self._names[sig])
        return Spent.total(self.of_run(name) for name in names if name not in listed)

    def of_run(self, name: str) -> Spent:
        if name in self._runs.ledger or self._registry.remote:  # A copy's jobs cannot be observed.
            return self._runs.ledger.get(name, Spent())
        if name not in self._observed:
            sheep = observe_run(self._registry, XP(self._registry.dora, name, [], []))
            self._observed[name] = Spent(sheep.gpu_hours, sheep.failed_gpu_hours)
        return self._observed[name]

    def record(self, names: Iterable[str]) -> None:
        """Put these runs in the ledger before their folders go. The caller holds the lock."""
        self._runs.record({name: self.of_run(name) for name in names})
