"""Which end of a metric is the best for the XPs of a list, and so what `--best` sorts by."""

from collections.abc import Iterable, Sequence
from typing import Literal

from dora_like.directions import direction_in_name
from dora_like.errors import UsageError
from dora_like.registry import grids
from dora_like.registry.runs import sig_of
from dora_like.report import features
from dora_like.report.entries import Entry

Declared = set[tuple[str, str]]  # The metric and the mode of each search and stop rule.


def declared_for(entries: Sequence[Entry]) -> Declared:
    """Read the modes of the searches and stop rules that cover any of these XPs."""
    declared: Declared = set()
    for folder, registry in {entry.registry.dir: entry.registry for entry in entries}.items():
        sigs = {sig_of(entry.sheep.xp.sig) for entry in entries if entry.registry.dir == folder}
        for grid in grids.names(registry):
            declared |= features.declared_modes(registry, grid, sigs)
    return declared


def direction(metric: str, declared: Iterable[tuple[str, str]]) -> str:
    """Return "min" or "max", or "" if nothing says which is better or two modes disagree."""
    modes = {mode for name, mode in declared if name == metric}
    if len(modes) > 1:
        return ""
    return modes.pop() if modes else direction_in_name(metric)


def best_end(metric: str, declared: Declared, reverse: bool) -> Literal["min", "max"]:
    """Return the extreme that `--best` sorts by. The highest goes with a descending order.

    With `--reverse` the user says that higher is better, which must not contradict the metric.
    """
    known = direction(metric, declared)
    if reverse and known == "min":
        raise UsageError(
            f"lower is better for {metric}, and --best --reverse asks for its highest value.\n"
            "Leave out --reverse to get the best XP first.\n"
            f"For the worst first, use --sort {metric}:min --reverse, or {metric}:max --reverse."
        )
    if not (reverse or known):
        raise UsageError(
            f"--best cannot tell whether lower or higher is better for {metric}.\n"
            f"In its place, use --sort {metric}:min if lower is, "
            f"or --sort {metric}:max --reverse if higher is."
        )
    return "min" if known == "min" else "max"
