"""Where an XP is on a rule's metric, and its value at a point. A point is a step or a count."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dora_like.early_stop.rungs import StopRule
from dora_like.history.reader import History
from dora_like.history.summary import Summary


class Value(NamedTuple):
    at: float
    value: float


def counts_steps(rule: StopRule, summary: Summary) -> bool:
    return (rule.prefers_steps or rule.count == "steps") and rule.metric in summary.steps


def point_reached(rule: StopRule, summary: Summary) -> float:
    if counts_steps(rule, summary):
        return summary.steps[rule.metric]
    return summary.counts.get(rule.metric, 0)


def values_of(history: History, metric: str, by_steps: bool) -> Iterator[Value]:
    count = 0
    for run in history.runs():
        blocks = (block for block in run.blocks if metric in block.columns)
        pairs = (
            pair for one in blocks for pair in zip(one.indexes, one.columns[metric], strict=True)
        )
        for index, value in sorted(pairs, key=lambda pair: pair[0]):
            at = run.steps[index] if by_steps else count + 1
            if type(value) in (int, float) and at is not None:
                count += 1
                yield Value(at, value)


def first_from(values: Iterator[Value], rung: int) -> Value | None:
    return next((one for one in values if one.at >= rung), None)


def to_compare(values: Iterator[Value], rung: int, at: float) -> float | None:
    """Return a rival's value at the point `at`, or None if it has not reached the rung.

    If it has no value there, its last before counts. A later one would be an unfair rival.
    """
    before = None
    for one in values:
        if one.at >= at:
            return one.value if one.at == at else before and before.value
        before = one
    return before.value if before and before.at >= rung else None


def place(value: float, others: Sequence[float], mode: str) -> int:
    """Count from 1 for the best. Equal values share the better place, and NaN comes last."""
    if math.isnan(value):
        return len(others) + 1
    return 1 + sum(beats(other, value, mode) for other in others)


def beats(value: float, other: float, mode: str) -> bool:
    return value < other if mode == "min" else value > other


def verdict(rule: StopRule, rung: int, value: float, others: Sequence[float]) -> str:
    """Return why to stop, or nothing."""
    position, total = place(value, others, rule.mode), len(others) + 1
    if position <= max(total // rule.factor, 1):
        return ""
    return f"ranked {position} of {total} at rung {rung} {rule}"
