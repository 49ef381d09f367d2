"""Which rows of the history a checkpoint covers.

Most programs push a step's row and then save, and a checkpoint covers the rows before it. Others
save first, and it covers the next row too. The order of calls and the metrics tell which. A row
that has a step counts here only if it shares a metric with the checkpoint.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from dora_like.history.annotations import ANNOTATION
from dora_like.history.checkpoint_files import Record
from dora_like.history.log import Log, Run
from dora_like.history.recorder import Recorder, Resume
from dora_like.history.rows import Row
from dora_like.registry.history_files import CONVERTED
from dora_like.registry.records import flatten


class Order:
    """Learns from a program's calls whether it pushes a step's row before or after it saves."""

    def __init__(self) -> None:
        self._previous: Record | None = None
        self._carried: list[Row] = []  # The row of the resumed checkpoint, from an earlier log.

    def record(self, recorder: Recorder, metrics: Row) -> Record:
        """Return the record of a checkpoint that is saved now."""
        record, previous = Record(metrics, recorder.save(), recorder.writer), self._previous
        own = _related(recorder.own_runs((previous and previous.mark) or 0), metrics)
        count, first, last, is_known = 0, Row(), Row(), False
        shapes: set[frozenset[str]] = set()
        for last in chain(self._carried, (row for _, row in own)):
            count, first = count + 1, first if count else last
            if previous is None and metrics and not is_known:
                is_known = _same_step(last, metrics) or _is_rounded(last, metrics)
                shapes.add(frozenset(_names(last)))
        in_last_row = _same_step(last, metrics)
        record.was_pushed = in_last_row or bool(
            not count and previous and previous.was_pushed and _same_step(previous.metrics, metrics)
        )
        if previous is None:
            # Its metrics may be those of a new row, if the program saves only at some steps.
            names = _names(metrics)
            fits = names in shapes or all(map(names.isdisjoint, shapes))
            record.push_follows = not count
            record.push_may_follow = bool(metrics) and not is_known and fits
        elif in_last_row and not _same_step(previous.metrics, metrics):
            record.push_follows = False
        elif (
            not count
        ):  # Two saves and no push: it saves by iteration, unless both are of one step.
            record.push_follows = previous.push_follows and _same_step(previous.metrics, metrics)
        elif _owns(previous, first):
            record.push_follows = count == 1 or bool(metrics and not in_last_row)
        if previous and count and previous.metrics and not _same_step(first, previous.metrics):
            recorder.note_that_it_pushes_first()
        return record

    def saved(self, record: Record) -> None:
        self._previous, self._carried = record, []

    def resume(self, recorder: Recorder, record: Record | None) -> Resume:
        """Return what the history keeps when the program goes on from this checkpoint."""
        self._previous, self._carried = None, []
        if record is None or recorder.history is None:
            return Resume()
        logs = [one for one in recorder.history.opened_logs() if not one.name.is_read]
        record = _with_a_mark(record, logs) if record.mark is None else record
        mark = record.mark or 0
        self._previous = replace(record, mark=recorder.end())
        if not (record.push_follows or (record.metrics and not record.was_pushed)):
            return Resume(mark)
        logs = [one for one in logs if one.name.writer == record.log_writer and one.end > mark]
        later = _related(logs[0].runs(mark) if logs else (), record.metrics)
        at, row = next(later, (0, None))
        if row is None and record.metrics and (record.push_follows or record.push_may_follow):
            return Resume(mark, restored=record.metrics, is_a_guess=not record.push_follows)
        if row is None or not _owns(record, row):
            return Resume(mark)
        self._carried = [row]
        if not record.metrics:
            return Resume(at + 1, presumed_at=at)
        left = _names(record.metrics) - _names(row)
        for next_at, row in later:  # The program may push the checkpoint's metrics in several rows.
            if not (_names(row) <= left and _same_step(row, record.metrics)):
                break
            at, left = next_at, left - _names(row)
        return Resume(at + 1)


def _owns(record: Record, row: Row) -> bool:
    """Return True if the first row pushed after a checkpoint describes the step that it saved."""
    if record.push_follows:
        return not record.metrics or _same_step(row, record.metrics)
    # They are compared as text, since NaN is not equal to itself.
    is_same = json.dumps(_bare(row)) == json.dumps(record.metrics)
    return bool(record.metrics) and not record.was_pushed and is_same


def _with_a_mark(record: Record, logs: list[Log]) -> Record:
    """Find the position of a checkpoint that has counted the rows before it."""
    mark, left, before = 0, record.rows, Row()
    for run in logs[0].runs() if logs and logs[0].name.writer == CONVERTED else ():
        if taken := min(left, len(run.rows)):
            mark, left, before = run.bounds[taken], left - taken, run.rows[taken - 1]
    was_pushed = _same_step(before, record.metrics)
    push_follows = record.push_follows and not left
    return replace(
        record, mark=mark, log_writer=CONVERTED, was_pushed=was_pushed, push_follows=push_follows
    )


def _related(runs: Iterable[Run], metrics: Row) -> Iterator[tuple[int, Row]]:
    names = _names(metrics)
    for run in runs:
        blocks = [one for one in run.blocks if not (one.steps and names.isdisjoint(one.columns))]
        for index in sorted(index for block in blocks for index in block.indexes):
            yield run.bounds[index], run.rows[index]


def _same_step(row: Row, metrics: Row) -> bool:
    """Return True if one holds all the values of the other, under whatever names."""
    ours, theirs = ({json.dumps(v) for v in flatten(_bare(r)).values()} for r in (row, metrics))
    return bool(ours and theirs) and (ours <= theirs or theirs <= ours)


def _is_rounded(row: Row, metrics: Row) -> bool:
    """Return True if the two hold the same metrics, and one has them with fewer digits."""

    def are_alike(one: Any, other: Any) -> bool:
        if not (isinstance(one, float) and isinstance(other, float)):
            return bool(one == other)
        return any(round(one, n) == other or round(other, n) == one for n in range(2, 9))

    ours, theirs = flatten(_bare(row)), flatten(metrics)
    return ours.keys() == theirs.keys() and all(are_alike(ours[k], theirs[k]) for k in ours)


def _names(row: Row) -> set[str]:
    return set(flatten(_bare(row)))


def _bare(row: Row) -> Row:
    return {key: value for key, value in row.items() if key != ANNOTATION}
