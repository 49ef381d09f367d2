"""Early stopping's rules, and what each XP recorded at their rungs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import files, grids
from dora_like.registry.store import Registry


class BadRule(XPError, ValueError):
    """As a ValueError, it makes a record that holds such a rule count as damaged."""


@dataclass(frozen=True)
class StopRule:
    """Rungs are at `grace`, `grace * factor`, `grace * factor ** 2`... of the metric.

    They count its values, unless it has steps and `count` or `prefers_steps` asks for those.
    """

    metric: str
    mode: str = "min"
    grace: int = 1
    factor: int = 3
    count: str = "rows"
    prefers_steps: bool = False  # It is not a value of `count`, since older jobs would refuse that.

    def __post_init__(self) -> None:
        for key, wanted, fine in (
            ("metric", "a metric's dotted name", isinstance(self.metric, str) and self.metric),
            ("mode", "'min' or 'max'", self.mode in ("min", "max")),
            ("grace", "a whole number, at least 1", type(self.grace) is int and self.grace >= 1),
            ("factor", "a whole number, at least 2", type(self.factor) is int and self.factor >= 2),
            ("count", "'auto', 'rows' or 'steps'", self.count in ("rows", "steps")),
        ):
            if not fine:
                raise BadRule(f"early_stop_: {key}={getattr(self, key)!r} must be {wanted}.")

    def __str__(self) -> str:
        unit = " steps" if self.count == "steps" else ""
        return f"({self.mode} {self.metric}, grace {self.grace}{unit}, factor {self.factor})"

    def rungs(self, point: float) -> list[int]:
        """Return those that an XP has reached at this step, or with this many values."""
        found, rung = [], self.grace
        while rung <= point:
            found.append(rung)
            rung *= self.factor
        return found


@dataclass
class Bracket:
    """XPs that are compared with each other."""

    rule: StopRule
    sigs: list[str]


@dataclass
class _Rules:
    brackets: list[Bracket]


@dataclass
class _Rungs:
    rules: dict[str, dict[str, dict[str, Any]]]


def _rules_path(registry: Registry, grid: str) -> str:
    return f"{registry.dir}/stop_rules/{grid}.json"


def read_brackets(registry: Registry, grid: str) -> list[Bracket]:
    """A damaged file stops nothing."""
    rules = files.read_if_sound(_Rules, _rules_path(registry, grid))
    return rules.brackets if rules else []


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
    """By rule and rung: `value`, the point `at` which it was taken, `verdict` and `token`.

    After a stop, `beaten_by` has the digests of what the better XPs had used.
    """
    rungs = files.read_if_sound(_Rungs, registry.own_file(sig, "rungs.json"))
    return rungs.rules if rungs else {}


def write_rungs(registry: Registry, sig: str, rules: Mapping[str, Any]) -> None:
    files.write_record(registry.own_file(sig, "rungs.json"), {"rules": rules})
