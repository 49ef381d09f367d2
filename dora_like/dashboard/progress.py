"""How far a grid has come, and how long it may still take."""

import time
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from dora_like.registry import files
from dora_like.registry.attempts import read_attempts
from dora_like.registry.states import SUCCEEDED, State
from dora_like.registry.store import Registry
from dora_like.report.entries import Entry, earlier_cost
from dora_like.report.features import searches_of_grid

QUEUED = frozenset({State.PENDING, State.WAITING, State.SUSPENDED})
_SAMPLE = 16  # XPs whose attempts are read, of those that have succeeded and of those that run.


@dataclass
class GridStanding:
    entries: Sequence[Entry]
    counts: Counter[State]
    gpu_hours: float
    planned: int = 0  # Trials that its searches have still to propose.
    searching: Sequence[str] = ()  # The grids of those searches.
    searches: Sequence[str] = ()  # A line for each.
    seconds_left: float | None = None

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "GridStanding":
        counts = Counter([entry.sheep.status for entry in entries])
        hours = sum(entry.sheep.gpu_hours for entry in entries) + earlier_cost(entries).gpu_hours
        return cls(entries, counts, hours)

    @property
    def total(self) -> int:
        return len(self.entries) + self.planned

    def count(self, states: frozenset[State]) -> int:
        return sum(self.counts[state] for state in states)


class TimedRun(NamedTuple):
    seconds: float
    rows: int  # Of metrics.


def time_left(
    done: Sequence[TimedRun], live: Sequence[TimedRun], running: int, queued: int
) -> float | None:
    """From samples of the XPs that have succeeded and that run. Each is taken to need as many
    rows as those that are done and got as far, at its own pace, and as many to run at once as now.
    Of an XP that has gone further than any, nothing is known."""
    seconds, totals = fmean(run.seconds for run in done), []
    for run in live:
        lengths = [one.rows for one in done if one.rows >= run.rows]
        if not lengths:
            return None
        at_its_pace = run.seconds * fmean(lengths) / run.rows if run.rows else seconds
        totals.append(max(at_its_pace, run.seconds))
    rests = [total - run.seconds for total, run in zip(totals, live, strict=True)]
    usual = fmean([seconds, fmean(totals)])  # The quick ones end first, so both count.
    shared_out = fmean(rests) + usual * queued / running
    return max(shared_out, max(rests), min(rests) + usual if queued else 0)


def standing_of(registry: Registry, grid: str, entries: Sequence[Entry]) -> GridStanding:
    standing, found = GridStanding.of(entries), searches_of_grid(registry, grid, entries)
    standing.planned = sum(search.planned for search in found)
    standing.searching = [grid] if standing.planned else []
    standing.searches = [search.line for search in found]
    running = standing.counts[State.RUNNING]
    if running and standing.count(SUCCEEDED):
        done, live = _sample(entries, SUCCEEDED), _sample(entries, {State.RUNNING})
        waiting = (entry.sheep for entry in entries if entry.sheep.status in QUEUED)
        queued = sum(not sheep.stuck for sheep in waiting) + standing.planned
        standing.seconds_left = time_left(done, live, running, queued) if done and live else None
    return standing


def _sample(entries: Sequence[Entry], states: Container[State]) -> list[TimedRun]:
    some = [entry for entry in entries if entry.sheep.status in states]
    runs = files.overlapped(_run_of, some[:: len(some) // _SAMPLE + 1])
    return [run for run in runs if run.seconds]


def _run_of(entry: Entry) -> TimedRun:
    """Over all its attempts. One that was lost has no end, and does not count."""
    try:
        attempts = read_attempts(entry.registry, entry.sig)
    except files.DamagedFile:
        attempts = []
    ends = [one.outcome.ended if one.outcome else 0 for one in attempts]
    if ends and not ends[-1] and entry.sheep.status is State.RUNNING:
        ends[-1] = time.time()
    spans = zip(attempts, ends, strict=True)
    seconds = sum(max(end - one.start.started, 0) for one, end in spans if not one.damage)
    return TimedRun(seconds, entry.summary.rows)
