"""Which rows of the history a checkpoint covers.

Most programs push a step's row and then save, and a checkpoint covers the rows before it. Others
save first, and it covers the next row too. The order of calls and the metrics tell which.
"""

import json

from dora_like.registry.checkpoint_files import Record
from dora_like.registry.rows import Row, flatten
from dora_like.runtime.annotations import ANNOTATION


def _same_step(row: Row, metrics: Row) -> bool:
    """Whether one holds all the values of the other, under whatever names."""
    ours, theirs = ({json.dumps(value) for value in flatten(r).values()} for r in (row, metrics))
    return bool(ours and theirs) and (ours <= theirs or theirs <= ours)


def _same_row(row: Row, metrics: Row) -> bool:
    bare = {key: value for key, value in row.items() if key != ANNOTATION}
    return json.dumps(bare) == json.dumps(metrics)  # As text, since NaN is not equal to itself.


def _owns_next_row(record: Record, history: list[Row]) -> bool:
    """Whether the first row pushed after a checkpoint describes the step that it saved."""
    if len(history) <= record.rows:
        return False
    row, metrics = history[record.rows], record.metrics
    if record.push_follows:
        return not metrics or _same_step(row, metrics)
    # A program that saves first, but not at every step, looks like one that pushes first.
    pushed_before = record.rows > 0 and _same_step(history[record.rows - 1], metrics)
    return bool(metrics) and not pushed_before and _same_row(row, metrics)


def push_follows(previous: Record | None, history: list[Row], metrics: Row) -> bool:
    """Whether the row of the step that is being saved is still to come."""
    if previous is None:
        return not history
    in_last_row = bool(history) and _same_step(history[-1], metrics)
    if in_last_row and not _same_step(previous.metrics, metrics):
        return False
    if len(history) == previous.rows:
        # Two saves and no push: it saves by iteration, unless both are of one step.
        return previous.push_follows and _same_step(previous.metrics, metrics)
    if not _owns_next_row(previous, history):
        return False
    return len(history) == previous.rows + 1 or bool(metrics and not in_last_row)


def ends_on_a_presumption(record: Record, history: list[Row], rows: list[Row]) -> bool:
    """Whether only the order of earlier calls says that the last of `rows` is the checkpoint's.
    The calls after the resume then show whether it is."""
    return len(rows) > record.rows and (not record.metrics or len(rows) > len(history))


def rows_up_to(record: Record, history: list[Row]) -> list[Row]:
    """The history as it should be when the program resumes from this checkpoint."""
    if _owns_next_row(record, history):
        return history[: record.rows + 1]
    if record.push_follows and record.metrics and len(history) == record.rows:
        return [*history, record.metrics]  # Killed between the save and the push.
    return history[: record.rows]
