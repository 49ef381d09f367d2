"""What must be said beside a value that is not the result of a sound, completed, current run."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from dora_like.directions import direction_in_name, words_in
from dora_like.history.fold import EVALUATION
from dora_like.history.rows import Row
from dora_like.history.summary import Summary
from dora_like.registry.records import flatten
from dora_like.registry.states import State
from dora_like.shepherd.sheep import Sheep

_LOSS = {"loss", "nll"}
_HELD_OUT = {"val", "valid", "validation", "dev", "eval", "evaluation", "test"}
# Any other word makes a loss a part of the whole, as in `loss_mask`, which an empty batch lacks.
_OF_A_WHOLE_LOSS = {
    *_LOSS, *_HELD_OUT, "train", "training", "tr", "total", "mean", "avg", "epoch", "step",
    "batch", "metrics", "losses",
}  # fmt: skip


def is_unfinished(sheep: Sheep) -> bool:
    """A STOPPED XP is unfinished too: its values are from an earlier point of training."""
    return sheep.status is not State.COMPLETED


def loss_has_diverged(summary: Summary, last: Row, read_rows: Callable[[], Iterable[Row]]) -> bool:
    """Return True if the XP's loss ended in NaN or an infinity, which spoils all its metrics.

    Other metrics are NaN in healthy runs too. So is a held-out loss, where it was not measured.
    """
    losses = [name for name in last if _is_loss(name)]
    if not any(is_not_finite(last[name]) for name in losses):
        return False
    losses = [name for name in losses if words_in(name) <= _OF_A_WHOLE_LOSS] or losses
    broken = [name for name in losses if is_not_finite(last[name])]

    def is_a_gap(name: str) -> bool:
        if broken == losses or words_in(name).isdisjoint(_HELD_OUT) or last[name] == last[name]:
            return False
        if name not in summary.min:
            return True
        values = (row[name] for row in map(flatten, read_rows()) if name in row)
        return any(one != one and later == later for one, later in pairwise(values))

    return not all(map(is_a_gap, broken))


@cache
def _is_loss(name: str) -> bool:
    is_a_loss = not words_in(name).isdisjoint(_LOSS) and direction_in_name(name) == "min"
    return is_a_loss and not name.startswith(f"{EVALUATION}.")


def has_diverged(last: Any, value: Any) -> bool:
    """Return True if a metric's `Entry.ending`, or the value that is shown, is NaN or infinite.

    The lowest or highest value of a run that diverged often looks fine.
    """
    return is_not_finite(last) or is_not_finite(value)


def is_not_finite(value: Any) -> bool:
    return type(value) in (float, int) and not abs(value) <= sys.float_info.max


class Marked(NamedTuple):
    """A metric's value, in a listing, that no format may show bare."""

    value: Any
    unfinished: bool
    diverged: bool = False
    stale: bool = False


def marked(sheep: Sheep, last: Any, value: Any) -> Any:
    """Return a metric's value, as a `Marked` if it needs a mark. NaN speaks for itself."""
    unfinished = is_unfinished(sheep)
    diverged = is_not_finite(last) and not is_not_finite(value)
    needs_one = value is not None and (unfinished or diverged or sheep.is_stale)
    return Marked(value, unfinished, diverged, sheep.is_stale) if needs_one else value


def bare(value: Any) -> Any:
    return value.value if type(value) is Marked else value


def legend_of(label: str, sheep: Sheep) -> str:
    """Return the name of an XP's curve, which says so if the XP is stale or unfinished."""
    words = ["stale"] * sheep.is_stale + [f"unfinished: {sheep.status}"] * is_unfinished(sheep)
    return f"{label} ({', '.join(words)})" if words else label
