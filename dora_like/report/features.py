"""What features add to a list of XPs. Each is asked only if the registry has its folder."""

from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from dora_like import hooks
from dora_like.history.summary import Summary
from dora_like.registry import disk
from dora_like.registry.store import Registry
from dora_like.report import entries
from dora_like.report.entries import Entry
from dora_like.shepherd.sheep import Sheep

Seen = Mapping[str, tuple[Sheep, Summary]]  # The XPs that the caller has read already.


class TrialEnd(NamedTuple):
    """A trial's value when it ended, and the best value of its search by then."""

    time: float
    sig: str
    value: float | None
    best: float | None


class SearchStanding(Protocol):
    """How far a search has come."""

    grid: str
    metric: str
    mode: str
    planned: int

    @property
    def has_fallen_short(self) -> bool: ...

    @property
    def line(self) -> str: ...

    @property
    def points(self) -> list[TrialEnd]: ...


def has_remotes(registry: Registry) -> bool:
    return disk.refresh(f"{registry.dir}/remotes")


def load_with_pulled(registry: Registry, targets: Sequence[str] = ()) -> list[Entry]:
    """Read this registry's XPs, and those that were pulled from remotes."""
    load = hooks.load("remote", "list XPs").load if has_remotes(registry) else entries.load
    found: list[Entry] = load(registry, targets)
    if any("@" in target for target in targets):
        entries.tell_runs_apart(found)
    return found


def _has_searches(registry: Registry, grid: str = "") -> bool:
    return disk.refresh(f"{registry.dir}/searches/{grid}")


def searches_of_grid(
    registry: Registry, grid: str, listed: Iterable[Entry] = ()
) -> list[SearchStanding]:
    if not (grid and _has_searches(registry, grid)):
        return []
    return list(hooks.load("search", "lines").of_grid(registry, grid, listed))


def search_lines(registry: Registry, grid: str, seen: Seen) -> list[str]:
    if not (grid and _has_searches(registry, grid)):
        return []
    return list(hooks.load("search", "lines").lines(registry, grid, seen))


def searches_of(listed: Sequence[Entry]) -> list[SearchStanding]:
    """Return the searches that these XPs are trials of. Each remote's is judged by its own XPs."""
    by_registry: dict[Path, list[Entry]] = {}
    for entry in listed:
        by_registry.setdefault(entry.registry.dir, []).append(entry)
    return [
        search
        for some in by_registry.values()
        if _has_searches(some[0].registry)
        for search in hooks.load("search", "lines").of_entries(some[0].registry, some)
    ]


def declared_modes(registry: Registry, grid: str, sigs: Container[str]) -> set[tuple[str, str]]:
    """Return the metric and the mode of the grid's searches and rules that cover these XPs."""
    keys = ["search"] if _has_searches(registry, grid) else []
    keys += ["early_stop"] if disk.refresh(f"{registry.dir}/stop_rules") else []
    return {mode for key in keys for mode in hooks.load(key, "lines").modes(registry, grid, sigs)}
