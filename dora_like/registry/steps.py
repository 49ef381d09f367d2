"""Changing a journal's rows metric by metric. It is streamed, so memory does not grow with it."""

import math
import os
from array import array
from collections.abc import Callable, Iterator, Mapping

from dora_like.early_stop import rungs
from dora_like.registry import disk, files, journal, pushes
from dora_like.registry.history import spare_name
from dora_like.registry.records import nest
from dora_like.registry.rows import Row, decode_lines, encode_line, flatten, take_step

EVERY_STEP = -math.inf  # As a cutoff, it also takes the values that have no step.
Cutoffs = Mapping[str, float]  # By metric: the first step that is to go.


def split(row: Row, step: float | None, cutoffs: Cutoffs) -> tuple[Row, Row]:
    """The part of a row that stays, and the part that goes."""
    at = EVERY_STEP if step is None else step
    going = {key: v for key, v in flatten(row).items() if at >= cutoffs.get(key, math.inf)}
    return (_without(row, going, ""), nest(going)) if going else (row, {})


def _without(row: Row, names: Row, prefix: str) -> Row:
    kept = {}
    for key, value in row.items():
        if isinstance(value, dict):
            if inner := _without(value, names, f"{prefix}{key}."):
                kept[key] = inner
        elif f"{prefix}{key}" not in names:
            kept[key] = value
    return kept


def set_aside(xp_folder: files.PathLike, path: str, cutoffs: Cutoffs) -> int:
    """Move values to a file of their own. Returns how many rows that has left empty."""
    removed, changed = array("q"), array("q")

    def going(number: int, row: Row, step: float | None) -> Row | None:
        kept, gone = split(row, step, cutoffs)
        changed.extend([number] if gone and not changed else [])
        removed.extend([number] if gone and not kept else [])
        return gone or None

    def staying(_number: int, row: Row, step: float | None) -> Row | None:
        kept, gone = split(row, step, cutoffs)
        return kept if kept or not gone else None

    journal.replace(spare := spare_name(path, "dropped"), _lines(path, going))
    if not changed:
        os.unlink(spare)
        return 0
    rungs.forget_after(xp_folder, changed[0])
    journal.replace(path, _lines(path, staying))
    pushes.close_gaps(xp_folder, removed)
    return len(removed)


def rename(path: str, names: Mapping[str, str]) -> None:
    def renamed(_number: int, row: Row, _step: float | None) -> Row:
        return nested({names.get(key, key): value for key, value in flatten(row).items()})

    journal.replace(path, _lines(path, renamed))


def nested(values: Row) -> Row:
    """Where a name is a metric and a group too, the group's names stay whole."""
    return nest(dict(sorted(values.items(), key=lambda pair: pair[0].count("."))))


def _lines(path: str, change: Callable[[int, Row, float | None], Row | None]) -> Iterator[str]:
    with open(disk.open_fresh(path), "rb") as file:
        whole = (line for line in file if line.endswith(b"\n") and line.strip())
        for number, line in enumerate(whole):
            row = decode_lines(line)[0] or {}
            step = take_step(row)
            if (new := change(number, row, step)) is not None:
                yield encode_line(new, step)
