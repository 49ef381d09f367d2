"""Early stopping's rules, and what each XP recorded at their rungs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import files, grids
from dora_like.registry.store import Registry


@dataclass(frozen=True)
class StopRule:
    """Rungs are at `grace`, `grace * factor`, `grace * factor ** 2`... rows of metrics."""

    metric: str
    mode: str = "min"
    grace: int = 1
    factor: int = 3

    def __post_init__(self) -> None:
        for key, wanted, fine in (
            ("metric", "a metric's dotted name", isinstance(self.metric, str) and self.metric),
            ("mode", "'min' or 'max'", self.mode in ("min", "max")),
            ("grace", "a whole number, at least 1", type(self.grace) is int and self.grace >= 1),
            ("factor", "a whole number, at least 2", type(self.factor) is int and self.factor >= 2),
        ):
            if not fine:
                raise XPError(f"early_stop_: {key}={getattr(self, key)!r} must be {wanted}.")

    def __str__(self) -> str:
        return f"({self.mode} {self.metric}, grace {self.grace}, factor {self.factor})"

    def rungs(self, rows: int) -> list[int]:
        """Those that an XP with this many rows has reached."""
        found, rung = [], self.grace
        while rung <= rows:
            found.append(rung)
            rung *= self.factor
        return found


@dataclass
class Bracket:
    """XPs that are compared with each other."""

    rule: StopRule
    sigs: list[str]


def _rules_path(registry: Registry, grid: str) -> str:
    return f"{registry.dir}/stop_rules/{grid}.json"


def read_brackets(registry: Registry, grid: str) -> list[Bracket]:
    """A damaged file stops nothing."""
    try:
        record = files.read_record(_rules_path(registry, grid)) or {"brackets": []}
        return [Bracket(StopRule(**found["rule"]), found["sigs"]) for found in record["brackets"]]
    except files.NewerFormat:
        raise
    except (XPError, KeyError, TypeError):
        return []


def write_brackets(registry: Registry, grid: str, brackets: list[Bracket]) -> None:
    if brackets:
        found = [{"rule": vars(bracket.rule), "sigs": bracket.sigs} for bracket in brackets]
        files.write_record(_rules_path(registry, grid), {"brackets": found})
    else:
        with suppress(FileNotFoundError):
            os.unlink(_rules_path(registry, grid))


def brackets_of(registry: Registry, sig: str) -> tuple[list[Bracket], bool]:
    """The XP's brackets in all grids, and whether some grid wants it in full."""
    if not files.list_folder(registry.dir / "stop_rules"):
        return [], True
    found = [
        next((bracket for bracket in read_brackets(registry, grid) if sig in bracket.sigs), None)
        for grid in grids.names(registry)
        if grids.lists(registry, grid, sig)
    ]
    return [bracket for bracket in found if bracket], None in found or not found


def read_rungs(registry: Registry, sig: str) -> dict[str, dict[str, Any]]:
    """By rule, then by rung: `value`, and once decided, `verdict` and the job's `token`."""
    with suppress(files.DamagedFile):
        return dict(
            (files.read_record(registry.own_file(sig, "rungs.json")) or {}).get("rules", {})
        )
    return {}


def write_rungs(registry: Registry, sig: str, rules: Mapping[str, Any]) -> None:
    files.write_record(registry.own_file(sig, "rungs.json"), {"rules": rules})
