"""The XPs that the words of a command name: grids, signatures and earlier runs."""

import re
from collections.abc import Iterable

from dora_like.registry import grids
from dora_like.registry.runs import EarlierRuns, NoSuchRun, number_of, sig_of
from dora_like.registry.store import Registry


def existing(registry: Registry, target: str) -> list[str]:
    """Less the members of a grid whose folders were deleted by hand."""
    registered = set(registry.sigs())
    return [sig for sig in select(registry, [target]) if sig in registered]


def is_grid(registry: Registry, target: str) -> bool:
    """A word that could be either is a grid's name, if there is such a grid."""
    if number_of(target) is not None:
        return False
    return not re.fullmatch("[0-9a-f]*", target) or target in grids.names(registry)


def select(registry: Registry, targets: Iterable[str]) -> list[str]:
    """The signatures that these grids and signatures name."""
    found = [
        grids.members(registry, t) if is_grid(registry, t) else [registry.find(t)] for t in targets
    ]
    return list(dict.fromkeys(sig for sigs in found for sig in sigs))


def select_runs(registry: Registry, targets: Iterable[str]) -> list[str]:
    """Return what `select` does, but also take earlier runs, as SIG@N or GRID@N."""
    earlier = EarlierRuns(registry)

    def named(target: str) -> list[str]:
        number, before = number_of(target), sig_of(target)
        if number is None:
            return select(registry, [target])
        if not is_grid(registry, before):
            return [earlier.find(target)]
        names = [name for sig in grids.members(registry, before) for name in earlier.of(sig)]
        if found := [name for name in names if number_of(name) == number]:
            return found
        numbers = sorted({number_of(name) or 0 for name in names})
        others = ", ".join(f"{before}@{one}" for one in numbers)
        advice = f"Its earlier runs are {others}." if others else "`--rerun` keeps one."
        raise NoSuchRun(f"no XP of the grid {before} has an earlier run {number}. {advice}")

    return list(dict.fromkeys(name for target in targets for name in named(target)))
