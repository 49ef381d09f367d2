"""An XP as one row of JSON, and the order of rows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dora_like import console
from dora_like.errors import XPError, did_you_mean
from dora_like.identity.names import name_of
from dora_like.registry.rows import Summary
from dora_like.report.values import Moment, Size
from dora_like.state.sheep import Sheep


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
        "metrics": summary.last if summary else {},
    }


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


def ranking(values: Sequence[Any], reverse: bool) -> list[int]:
    """Row numbers: numbers first, then text. Gaps and NaN come last either way."""
    gaps = [row for row, value in enumerate(values) if value is None or value != value]
    numbers = [row for row, value in enumerate(values) if is_number(value)]
    texts = sorted(set(range(len(values))).difference(gaps, numbers))
    numbers.sort(key=values.__getitem__, reverse=reverse)
    texts.sort(key=lambda row: str(values[row]), reverse=reverse)
    return numbers + texts + gaps


def sorted_rows(
    metrics: Sequence[Mapping[str, Any]], key: str | None, reverse: bool = False
) -> list[int]:
    """Row numbers, in the `ranking` of a metric."""
    rows = list(range(len(metrics)))
    if key is None:
        return rows[::-1] if reverse else rows
    known = {name for row in metrics for name in row}
    if known and key not in known:
        advice = did_you_mean(key, known) or f" There are: {', '.join(sorted(known)[:12])}."
        raise XPError(f"no XP has the metric {key}.{advice}")
    return ranking([row.get(key) for row in metrics], reverse)
