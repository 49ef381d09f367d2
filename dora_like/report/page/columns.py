"""What `xp ls` knows of each XP, by key, in a form from which the page's script gets the same
answers. JSON's numbers would not do: they have no NaN, and JavaScript rounds large integers."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from dora_like.errors import XPError
from dora_like.report.differences import PROGRAM
from dora_like.report.entries import Entry
from dora_like.report.formats import cell
from dora_like.report.keys import FIELDS, Key, Keys
from dora_like.report.query import Found
from dora_like.report.values import Moment, Names, Size, short_commits

Row = dict[str, dict[str, str]]  # An XP's written values, by their key's kind and name.
_Column = tuple[dict[str, int], list[int]]  # The distinct values, and which of them each XP has.
# `disk` would take a walk through every XP's folder.
_FIELDS = [name for name in FIELDS if name != "disk"]
_LETTERS = {int: "i", float: "f", str: "s"}
_PREFIXES = {"config": "config.", "excluded": "config.", "field": "xp."}


def written(value: Any) -> str:
    """A letter for its kind, then Python's text for it, or JSON. `script/values.js` reads it."""
    kind = type(value)
    if value is None:
        return ""
    if kind in _LETTERS and (kind is not str or value.isprintable()):
        return _LETTERS[kind] + str(value)
    parts: dict[str, Any] = {"text": str(value), "shown": cell(value)}
    if kind is Names:
        parts["names"] = value
    elif kind in (Moment, Size):
        parts |= {"number": value, "isMoment": kind is Moment}
    elif kind is not str:
        parts["json"] = json.dumps(value)
    return _as_json(parts)


def _as_json(parts: dict[str, Any]) -> str:
    return f"j{json.dumps(parts, separators=(',', ':'))}"


def row_of(entry: Entry, order: Key | None) -> Row:
    """Excluded arguments stay off a page that is made to be sent: tokens are often among them."""
    program = {PROGRAM: entry.program.partition(":")[0] or None}
    kinds: dict[str, dict[str, Any]] = {
        "field": {name: FIELDS[name](entry) for name in _FIELDS},
        "config": {**program, **entry.choices(), **entry.config(), **entry.delta},
        "last": entry.last,
        "min": entry.summary.min,
        "max": entry.summary.max,
    }
    if order:
        kinds[order.kind] = {**kinds.get(order.kind, {}), order.name: order.of(entry)}
    row = {kind: {name: written(v) for name, v in some.items()} for kind, some in kinds.items()}
    if commit := kinds["field"]["commit"]:  # Filters need the whole hashes, and the table does not.
        short = short_commits(cell(commit))
        row["field"]["commit"] = _as_json({"text": commit, "shown": short})
    return row


class Columns:
    """Each holds its distinct values once, since most keys of a config have only one."""

    def __init__(self, found: Found, wanted: Mapping[str, list[str]]) -> None:
        """There is a column for each key of `wanted`, even if no XP has it."""
        self._found, count = found, len(found.shown)
        self._columns: defaultdict[str, defaultdict[str, _Column]] = defaultdict(
            lambda: defaultdict(lambda: ({written(None): 0}, [0] * count))
        )
        self.add(0, {kind: dict.fromkeys(names, written(None)) for kind, names in wanted.items()})

    def add(self, number: int, row: Row) -> None:
        for kind, cells in row.items():
            columns = self._columns[kind]
            for name, value in cells.items():
                values, rows = columns[name]
                rows[number] = values.setdefault(value, len(values))

    def json(self) -> list[dict[str, Any]]:
        return [self._json(kind, name) for kind, some in self._columns.items() for name in some]

    def _json(self, kind: str, name: str) -> dict[str, Any]:
        (values, rows), key = self._columns[kind][name], self._key(kind, name)
        return {
            **key._asdict(),
            "shown": cell(key.label),
            "words": list(_words(self._found.keys, key)),
            "values": list(values),
            "rows": rows if len(set(rows)) > 1 else rows[0],
        }

    def _key(self, kind: Any, name: str) -> Key:
        keys, order = self._found.keys, self._found.order
        if order and order[1:] == (kind, name):
            return order
        if kind in ("field", "config"):
            return (keys.field if kind == "field" else keys.config)(name)
        return keys.metric(name, kind)


def _words(keys: Keys, key: Key) -> Iterator[str]:
    """Those that mean this key in `xp ls`, which so decides every collision of names."""
    name = f"{key.name}:{key.kind}" if key.kind in ("min", "max") else key.name
    for word in (name, _PREFIXES.get(key.kind, "metrics.") + name):
        with suppress(XPError):
            if keys.find(word)[1:] == key[1:]:
                yield word
