"""A query: which XPs, and in what order."""

from collections.abc import Sequence
from typing import NamedTuple

from dora_like import console
from dora_like.report.entries import Entry
from dora_like.report.filters import filtered, parse_filter
from dora_like.report.keys import LATER_FIELDS, Key, Keys, column_of
from dora_like.report.rows import ranking


class Query(NamedTuple):
    """What `ls`, `plot` and `report` share."""

    where: Sequence[str] = ()
    sort: str | None = None
    best: bool = False
    reverse: bool = False
    top: int | None = None

    def run(self, entries: Sequence[Entry]) -> "Found":
        keys = Keys(entries)
        matching = filtered(entries, keys, self.where)
        order = keys.order(self.sort, self.best, self.reverse) if self.sort and entries else None
        if order:
            values = column_of(order, matching)
            if order.kind == "field" and order.name in LATER_FIELDS:
                # An XP with no tag, note or grid comes last, as a gap does.
                values = [None if value in ("", []) else value for value in values]
            matching = [matching[row] for row in ranking(values, self.reverse)]
        elif self.reverse:
            matching.reverse()
        return Found(self, keys, order, matching)


class Found(NamedTuple):
    query: Query
    keys: Keys
    order: Key | None
    matching: list[Entry]  # In order.

    @property
    def shown(self) -> list[Entry]:
        return self.matching[: self.query.top]

    def warn_of_hidden_labels(self) -> None:
        for word in dict.fromkeys(parse_filter(text)[0] for text in self.query.where):
            if self.keys.hides_labels(word):
                console.warn(
                    f"the filter is on your program's own `{word}`. "
                    f"For what `xp {word.removesuffix('s')}` gave, filter on xp.{word}."
                )
