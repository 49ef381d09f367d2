"""What must be said beside a value that is not the result of a sound, completed run."""

import sys
from typing import Any, NamedTuple

from dora_like.registry.states import State
from dora_like.state.sheep import Sheep


def is_unfinished(sheep: Sheep) -> bool:
    """A STOPPED XP is unfinished too: its values are from an earlier point of training."""
    return sheep.status is not State.COMPLETED


def has_diverged(last: Any, value: Any) -> bool:
    """Return True if a metric's last value, or the one that is shown, is NaN or infinite.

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


def marked(sheep: Sheep, last: Any, value: Any) -> Any:
    """Return a metric's value, as a `Marked` if it needs a mark. NaN speaks for itself."""
    unfinished = is_unfinished(sheep)
    diverged = is_not_finite(last) and not is_not_finite(value)
    return (
        Marked(value, unfinished, diverged)
        if value is not None and (unfinished or diverged)
        else value
    )


def bare(value: Any) -> Any:
    return value.value if type(value) is Marked else value


def legend_of(label: str, sheep: Sheep) -> str:
    """Return the name of an XP's curve, which says so if the XP is unfinished."""
    return f"{label} (unfinished: {sheep.status})" if is_unfinished(sheep) else label
