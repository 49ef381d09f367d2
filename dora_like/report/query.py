"""A query: which XPs, and in what order."""

from collections.abc import Sequence
from typing import NamedTuple

from dora_like import console
from dora_like.report.best import best_end, declared_for
from dora_like.report.entries import Entry
from dora_like.report.filters import filtered, parse_filter
from dora_like.report.keys import LATER_FIELDS, Key, Keys, column_of
from dora_like.report.rows import metric_ranking, ranking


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
        if not (self.sort and entries):
            return Found(self, keys, None, False, matching[::-1] if self.reverse else matching)
        if self.best:
            end = best_end(keys.find_metric(self.sort).name, declared_for(entries), self.reverse)
            order, descending = keys.extreme(self.sort, end), end == "max"
        else:
            order, descending = keys.find(self.sort), self.reverse
        return Found(self, keys, order, descending, _in_order(matching, order, descending))


def _in_order(entries: Sequence[Entry], order: Key, descending: bool) -> list[Entry]:
    values = column_of(order, entries)
    if order.is_metric:
        lasts = [entry.ending(order.name) for entry in entries]
        return [entries[row] for row in metric_ranking(values, lasts, descending)]
    if order.kind == "field" and order.name in LATER_FIELDS:
        # An XP with no tag, note or grid comes last, as a gap does.
        values = [None if value in ("", []) else value for value in values]
    return [entries[row] for row in ranking(values, descending)]


class Found(NamedTuple):
    query: Query
    keys: Keys
    order: Key | None
    descending: bool  # With `best`, it follows the metric's direction.
    matching: list[Entry]  # In order.

    @property
    def shown(self) -> list[Entry]:
        return self.matching[: self.query.top]

    def filters_on(self, field: str) -> bool:
        keys = (self.keys.find(parse_filter(text)[0]) for text in self.query.where)
        return self.keys.field(field) in keys

    def warn_of_hidden_labels(self) -> None:
        for word in dict.fromkeys(parse_filter(text)[0] for text in self.query.where):
            if self.keys.hides_labels(word):
                ours = f"what `xp {word.removesuffix('s')}` gave"
                console.warn(
                    f"the filter is on your program's own `{word}`. "
                    f"For {'stale XPs' if word == 'stale' else ours}, filter on xp.{word}."
                )
