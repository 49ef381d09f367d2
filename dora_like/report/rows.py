"""An XP as one row of JSON, and the order of rows."""

import json
from collections.abc import Sequence
from typing import Any

from dora_like import console
from dora_like.history.summary import Summary
from dora_like.identity.names import name_of
from dora_like.report.marks import has_diverged
from dora_like.report.values import Moment, Size
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.stale import stale_fields


def row_json(sheep: Sheep, summary: Summary | None = None) -> dict[str, Any]:
    return {
        "sig": sheep.xp.sig,
        "name": name_of(sheep.xp.delta),
        "state": sheep.status.value,
        "reason": sheep.reason,
        "hint": sheep.hint,
        "job_id": sheep.current_job_id,
        "attempts": sheep.attempts,
        "gpu_hours": round(sheep.gpu_hours, 6),
        "failed_gpu_hours": round(sheep.failed_gpu_hours, 6),
        "steps": summary.rows if summary else 0,
        "last_step": summary.step if summary else None,
        "metrics": summary.last if summary else {},
        **stale_fields(sheep),
    }


def length_of(summary: Summary) -> dict[str, float]:
    """Return the cell that says how far an XP has come: its own step, or else its count of rows."""
    return {"rows": summary.rows} if summary.step is None else {"step": summary.step}


def print_json(document: Any) -> None:
    """Strict JSON, which has no NaN or infinity: they become null."""
    try:
        text = json.dumps(document, allow_nan=False)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None))
    print(text, file=console.results(), flush=True)


def is_number(value: Any) -> bool:
    """One that can be ranked, so not NaN."""
    return type(value) in (float, int, Moment, Size) and value == value


def ranking(values: Sequence[Any], reverse: bool, diverged: Sequence[bool] = ()) -> list[int]:
    """Return the rows' numbers: numbers first, then text. In either direction, the rows that have
    `diverged` come after those, and gaps and NaN at the very end."""
    gaps = [row for row, value in enumerate(values) if value is None or value != value]
    numbers = [row for row, value in enumerate(values) if is_number(value)]
    texts = sorted(set(range(len(values))).difference(gaps, numbers))
    numbers.sort(key=values.__getitem__, reverse=reverse)
    texts.sort(key=lambda row: str(values[row]), reverse=reverse)
    if not any(diverged):
        return numbers + texts + gaps
    sound = [row for row in numbers + texts if not diverged[row]]
    rest = [row for row in numbers + texts + gaps if diverged[row]]
    return sound + rest + [row for row in gaps if not diverged[row]]


def metric_ranking(values: Sequence[Any], lasts: Sequence[Any], reverse: bool) -> list[int]:
    """Rank XPs by some value of one metric. `lasts` has each XP's `Entry.ending` of that metric."""
    return ranking(values, reverse, list(map(has_diverged, lasts, values)))
