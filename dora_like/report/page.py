"""`xp report`'s page: one file that holds its data, its script and plotly, and fetches nothing."""

import json
import math
import re
import time
from collections.abc import Sequence
from importlib import resources
from typing import Any

from dora_like import console
from dora_like.registry.states import RETRYABLE, State
from dora_like.report import curves
from dora_like.report.entries import Entry
from dora_like.report.extras import require
from dora_like.report.formats import cell
from dora_like.report.query import Found, varying
from dora_like.report.rows import is_number
from dora_like.report.table import cause_of
from dora_like.shepherd.sheep import Sheep

_ALL_POINTS = 600_000  # About 9 MB. plotly takes 5 more.
_FEWEST_POINTS, _MOST_POINTS = 8, 1500
_LOG_BYTES, _LOG_LINES, _MOST_LOGS = 3000, 15, 50
_COLOR = re.compile(r"\x1b\[[\d;]*[mK]")


def render(found: Found, title: str, metric: str | None) -> str:
    plotly = require("plotly.offline", "plot").get_plotlyjs()
    folder = resources.files(__package__)
    data = json.dumps(_data(found, title, metric), separators=(",", ":"), allow_nan=False)
    parts = {
        "PLOTLY": plotly,
        "DATA": data.replace("<", "\\u003c"),  # So that no text can end its <script>.
        "SCRIPT": folder.joinpath("page.js").read_text("utf-8"),
    }
    template = folder.joinpath("page.html").read_text("utf-8")
    return re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], template)


def _data(found: Found, title: str, metric: str | None) -> dict[str, Any]:
    shown, order = found.shown, found.order
    arguments, shared = varying(shown)
    metrics = curves.numeric_metrics(shown)
    count = sum(len(entry.summary.min) for entry in shown)
    points = min(max(_ALL_POINTS // max(count, 1), _FEWEST_POINTS), _MOST_POINTS)
    xps = []
    with console.Progress("Reading metrics", len(shown)) as progress:
        for entry, label in zip(shown, curves.labels_of(shown), strict=True):
            xps.append(_xp(entry, label, arguments, metrics, points))
            progress.advance()
    ranked = order if order and order.is_metric and order.name in metrics else None
    metric = metric or (ranked.name if ranked else curves.usual_metric(metrics))
    return {
        "title": console.printable(title),
        "made": time.strftime("%Y-%m-%d %H:%M %Z"),
        "shared": [f"{cell(key)}={cell(value, exact=True)}" for key, value in shared.items()],
        "where": list(map(cell, found.query.where)),
        "arguments": list(map(cell, arguments)),
        "metrics": list(map(cell, metrics)),
        "metric": metrics.index(metric) if metric in metrics else 0,
        "value": ranked.kind if ranked else "last",
        "reverse": found.query.reverse,
        "xps": xps,
        "failures": _failures(shown),
    }


def _xp(
    entry: Entry, label: str, arguments: list[str], metrics: list[str], points: int
) -> dict[str, Any]:
    """Metrics go by position, so that no name is ever a key in JavaScript."""
    sheep, summary, whole = entry.sheep, entry.summary, curves.curves_of(entry.history())
    values = {"last": entry.last, "min": summary.min, "max": summary.max}
    return {
        "sig": entry.sig,
        "label": console.printable(label),
        "state": sheep.status.value,
        "reason": console.printable(sheep.reason or entry.problem),
        "steps": summary.rows,
        "hours": sheep.gpu_hours,
        "failedHours": sheep.failed_gpu_hours,
        "arguments": [
            value if value is None or _finite(value) is not None else cell(value)
            for value in entry.arguments(arguments)
        ],
        **{kind: [_finite(of.get(name)) for name in metrics] for kind, of in values.items()},
        "curves": [_packed(whole[name], points) if name in whole else None for name in metrics],
    }


def _finite(value: Any) -> float | None:
    return value if is_number(value) and abs(value) < 1e300 else None


def _packed(curve: curves.Curve, points: int) -> list[Any]:
    """Values are rounded, but for the lowest and the highest."""
    steps, values = curves.thinned(curve, points)
    numbers = [value for value in values if not math.isnan(value)]
    exact = (min(numbers), max(numbers)) if numbers else ()
    return [steps, [v if v in exact else _finite(float(f"{v:.6g}")) for v in values]]


def _failures(shown: Sequence[Entry]) -> list[dict[str, Any]]:
    """Grouped by cause. The commonest is first."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in shown:
        state = entry.sheep.status
        if state in RETRYABLE or state is State.UNKNOWN:
            groups.setdefault(cause_of(entry.sheep), []).append(entry)
        if entry.problem:
            groups.setdefault(("DAMAGED", ""), []).append(entry)
    failures: list[dict[str, Any]] = []
    for (kind, _), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        first, damaged = group[0], kind == "DAMAGED"
        failures.append(
            {
                "state": kind,
                "reason": console.printable(first.problem if damaged else first.sheep.reason),
                "hint": "" if damaged else first.sheep.hint,
                "sigs": [entry.sig for entry in group],
                "log": "" if damaged or len(failures) >= _MOST_LOGS else _log_end(first.sheep),
            }
        )
    return failures


def _log_end(sheep: Sheep) -> str:
    try:
        with open(sheep.log or "", "rb") as log:
            log.seek(max(log.seek(0, 2) - _LOG_BYTES, 0))
            lines = _COLOR.sub("", log.read().decode(errors="replace")).splitlines()
    except OSError:
        return ""
    return "\n".join(console.printable(line.expandtabs()) for line in lines[-_LOG_LINES:])
