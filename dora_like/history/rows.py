"""Rows of metrics: as plain data, as lines of JSON, and as columns."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from itertools import repeat
from numbers import Integral, Real
from operator import is_, itemgetter
from typing import Any, NamedTuple

from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.records import flatten, nest

Row = dict[str, Any]
Number = int | float  # In a record, so that a whole number is read back as one.
STEP = "xp.step"  # In a line of a log, and never in the row that readers get.
_SCALARS = frozenset({float, int, str, bool, type(None)})


def plain_row(metrics: Any) -> Row:
    """A copy that JSON can hold. A tensor or an array becomes a number if it has one element."""
    if not isinstance(metrics, dict | Mapping):
        raise XPError(
            f"a row of metrics must be a dict, such as {{'loss': 0.3}}, "
            f"not {type(metrics).__name__}."
        )
    row: Row = _plain(metrics, "")
    return row


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, dict | Mapping):
        return {
            key if type(key) in (str, int) else str(key): (
                item if type(item) in _SCALARS else _plain(item, f"{name}.{key}")
            )
            for key, item in value.items()
        }
    if type(value) in _SCALARS:
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item, name) for item in value]
    if hasattr(value, "tolist") and type(converted := value.tolist()) is not type(value):
        single = converted
        while isinstance(single, list) and len(single) == 1:
            single = single[0]
        return _plain(converted if isinstance(single, list) else single, name)
    raise XPError(
        f"the metric {name[1:]} is of type {type(value).__name__}, which cannot be stored. "
        "Give a number, text, a tensor, or a list or dict of those."
    )


def plain_step(step: Any) -> float:
    number = _plain(step, ".step") if hasattr(step, "tolist") else step
    if type(number) not in (int, float) or not math.isfinite(number):
        raise XPError(f"a step must be a finite number, not {step!r}.")
    return int(number) if number == int(number) else float(number)


def encode_line(row: Row, step: float | None) -> str:
    return json.dumps(row if step is None else {**row, STEP: step})


def decode_lines(lines: list[bytes]) -> list[Row | None]:
    """Return the row of each line, or None where a line is damaged."""
    rows = decode(b"[%s]" % b",".join(lines))  # This is much faster than line by line.
    if not isinstance(rows, list) or len(rows) != len(lines):
        rows = list(map(decode, lines))
    if {*map(type, rows)} == {dict}:
        return rows
    return [row if type(row) is dict else None for row in rows]


def decode(content: bytes) -> Any:
    """Return None if the content is not JSON."""
    try:
        return files.decode(content)
    except (ValueError, RecursionError):
        return None


def take_steps(rows: list[Row]) -> list[float | None]:
    """Remove the steps from rows that were just decoded, and return them."""
    steps: list[Any] = list(map(dict.pop, rows, repeat(STEP), repeat(None)))
    if {*map(type, steps)} <= {int, float, type(None)}:
        return steps
    return [step if type(step) in (int, float) else None for step in steps]


def nested(values: Row) -> Row:
    """Undo `flatten`. Where a name is a metric and a group too, the group's names stay whole."""
    return nest(dict(sorted(values.items(), key=lambda pair: pair[0].count("."))))


def edited(row: Row, changes: Mapping[str, Any], prefix: str = "") -> Row:
    """Return the row with new values under these dotted names. `...` removes a value."""
    kept = {}
    for key, value in row.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and value:
            if inner := edited(value, changes, f"{name}."):
                kept[key] = inner
        elif (value := changes.get(name, value)) is not ...:
            kept[key] = value
    return kept


class Block(NamedTuple):
    """Rows that have the same metrics, as columns. Either all of them have a step, or none has.

    Long histories are handled block by block, because a loop over their values would be slow.
    """

    indexes: Sequence[int]
    steps: list[float] | None
    columns: dict[str, list[Any]]


def blocks_of(rows: list[Row], steps: list[Any]) -> list[Block]:
    """Sort the rows into blocks, in the order of each block's first row."""
    found = []
    for indexes in _groups(list(zip(map(tuple, rows), map(is_, steps, repeat(None)), strict=True))):
        some, their_steps = _picked(rows, indexes), _picked(steps, indexes)
        if (columns := _columns(some, "")) is not None:
            found.append(Block(indexes, None if their_steps[0] is None else their_steps, columns))
            continue
        flat = list(map(flatten, some))
        for inner in _groups(list(map(tuple, flat))):
            columns = {name: [flat[n][name] for n in inner] for name in flat[inner[0]]}
            inner_steps = None if their_steps[0] is None else _picked(their_steps, inner)
            found.append(Block([indexes[n] for n in inner], inner_steps, columns))
    return sorted(found, key=lambda block: block.indexes[0])


def _groups(keys: list[Any]) -> list[Sequence[int]]:
    """Return the indexes of each distinct key."""
    if keys and keys.count(keys[0]) == len(keys):
        return [range(len(keys))]
    groups: dict[Any, list[int]] = {key: [] for key in keys}
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def _picked(items: list[Any], indexes: Sequence[int]) -> list[Any]:
    return items if len(indexes) == len(items) else list(map(items.__getitem__, indexes))


def _columns(rows: list[Row], prefix: str) -> dict[str, list[Any]] | None:
    """Return None unless all the rows have the same names, at every depth."""
    if sum(map(len, rows)) != len(rows) * len(rows[0]):
        return None
    columns = {}
    for key in rows[0]:
        try:
            column = list(map(itemgetter(key), rows))
        except KeyError:
            return None
        kinds = {*map(type, column)}
        if dict not in kinds:
            columns[f"{prefix}{key}"] = column
        elif len(kinds) == 1 and (inner := _columns(column, f"{prefix}{key}.")) is not None:
            columns.update(inner)
        else:
            return None
    return columns


def by_name(blocks: list[Block]) -> dict[str, list[Block]]:
    """Return the blocks that hold each metric."""
    found: dict[str, list[Block]] = {}
    for block in blocks:
        for name in block.columns:
            found.setdefault(name, []).append(block)
    return found
