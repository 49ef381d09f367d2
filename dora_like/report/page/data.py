"""All that the page is told about its XPs."""

import re
import time
from collections.abc import Iterable, Sequence
from itertools import combinations, islice
from typing import Any

from dora_like import console
from dora_like.process.forks import in_forks
from dora_like.registry import disk
from dora_like.registry.runs import number_of, sig_of
from dora_like.registry.states import RETRYABLE, State
from dora_like.report import best, curves, features, means
from dora_like.report.command import command_of
from dora_like.report.conflicts import VersionSplit
from dora_like.report.entries import Entry, differences, earlier_cost
from dora_like.report.formats import cell
from dora_like.report.keys import Key, values_of, varying
from dora_like.report.lineage import Lineage
from dora_like.report.marks import is_unfinished, legend_of
from dora_like.report.page.columns import Columns, Row, row_of, written
from dora_like.report.page.thinning import packed
from dora_like.report.query import Found
from dora_like.report.table import cause_of
from dora_like.runtime.xp import EXTENDS
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.stale import why_stale

_ALL_POINTS = 600_000  # About 9 MB. plotly takes 5 more.
_FEWEST_POINTS, _MOST_POINTS = 16, 1500
_WORTH_PROCESSES = 500_000  # Rows.
_ROWS_AN_XP = 200  # Its config and attempts take as long to read as this many rows.
_LOG_BYTES, _LOG_LINES, _MOST_LOGS = 3000, 15, 50
_MOST_CHOICES = 32  # Of keys to average over. Each costs a text for every XP that has parents.
_COLOR = re.compile(r"\x1b\[[\d;]*[mK]")


def page_data(found: Found, title: str, metric: str | None, x: str | None) -> dict[str, Any]:
    shown, order = found.shown, found.order
    arguments, shared = varying(found.matching)
    measured = [key.name for key in found.keys.metrics(shown)]
    # A metric that was always NaN has no lowest value.
    numeric = {name for e in shown for name, v in e.last.items() if type(v) is float}
    numeric.update(curves.numeric_metrics(shown))
    metrics = [name for name in measured if name in numeric]
    wanted = {"config": arguments, "last": metrics, "min": metrics, "max": metrics}
    columns = Columns(found, wanted)
    xps = [_outline(entry) for entry in found.matching]
    for xp, details in zip(xps, _details(found, columns, metrics, x), strict=False):
        xp.update(details)
    _add_failures(xps, found.matching)
    _add_earlier_hours(xps, found.matching)
    progress = features.searches_of(found.matching)
    ranked = order if order and order.is_metric and order.name in metrics else None
    suggested = [metric, ranked and ranked.name, *(one.metric for one in progress)]
    opened = next((name for name in suggested if name in metrics), curves.usual_metric(metrics))
    if metric and metric != opened:
        console.warn(f"none of these XPs has a number for {metric}: the page cannot open on it.")
    if x and x not in metrics:
        console.warn(f"none of these XPs has a number for {x}: no curve can be drawn over it.")
    return {
        "title": console.printable(title),
        "made": time.strftime("%Y-%m-%d %H:%M %Z"),
        "shared": [f"{cell(key)}={cell(value, exact=True)}" for key, value in shared.items()],
        "where": list(map(cell, found.query.where)),
        "stale": why_stale([entry.sheep for entry in found.matching]),
        "x": cell(x or curves.usual_axis(shown)),
        "states": list(State.__members__),
        "arguments": arguments,
        "measured": measured,
        "lengths": [key.name for key in found.keys.lengths(shown)],
        "metrics": metrics,
        "directions": _directions(found, metrics),
        "opening": {
            "metric": opened or "",
            "value": ranked.kind if ranked and ranked.name == opened else "last",
            "sort": order.label if order else "",
            "reverse": found.descending,
        },
        "grouping": _grouping(found, arguments) if len(shown) == len(xps) else None,
        "columns": columns.json(),
        "xps": xps[: len(shown)],
        "leftOut": xps[len(shown) :],
        "searches": list(map(_search, progress)),
    }


def _directions(found: Found, metrics: list[str]) -> list[str]:
    """`--best` vouches for a direction. `--sort` alone may as well ask for the worst XPs first."""
    declared, order = best.declared_for(found.matching), found.order
    asked = {order.name: order.kind} if order and found.query.best else {}
    return [asked.get(name) or best.direction(name, declared) for name in metrics]


def _outline(entry: Entry) -> dict[str, Any]:
    """What the totals need, also of an XP that --top leaves out."""
    sheep = entry.sheep
    return {
        "sig": entry.sig,
        "state": sheep.status.value,
        "unfinished": is_unfinished(sheep),
        "diverged": entry.has_diverged,
        "stale": sheep.is_stale,
        "reason": console.printable(sheep.reason),
        "hours": sheep.gpu_hours,
        "failedHours": sheep.failed_gpu_hours,
        "problem": console.printable(entry.problem),
    }


def _details(
    found: Found, columns: Columns, metrics: list[str], x: str | None
) -> list[dict[str, Any]]:
    """It fills `columns` too. Curves go by position, so that no name is a key in JavaScript."""
    shown, labels = found.shown, curves.labels_of(found.shown)
    count = sum(len(entry.summary.min) for entry in shown)
    points = min(max(_ALL_POINTS // max(count, 1), _FEWEST_POINTS), _MOST_POINTS)
    is_long = sum(entry.summary.rows + _ROWS_AN_XP for entry in shown) > _WORTH_PROCESSES

    def describe(number: int) -> tuple[Row, dict[str, Any]]:
        entry = shown[number]
        row, whole = row_of(entry, found.order), curves.along(entry, x)
        drawn = {name for name, curve in whole.items() if curve.steps}
        lines = [packed(whole[name], points) if name in drawn else (None, 0) for name in metrics]
        return row, {
            "label": console.printable(legend_of(labels[number], entry.sheep)),
            "command": command_of(entry, for_others=True),
            "length": entry.summary.step or entry.summary.rows,
            "curves": [curve for curve, _ in lines],
            "strides": [stride for _, stride in lines],
            "problem": console.printable(entry.problem),  # Its config has been read by now.
        }

    details = []
    with console.Progress("Reading metrics", len(shown)) as progress:
        described = (in_forks if is_long else map)(describe, range(len(shown)))
        for number, (row, xp) in enumerate(described):
            columns.add(number, row)
            details.append(xp)
            progress.advance()
    return details


def _grouping(found: Found, arguments: list[str]) -> dict[str, Any]:
    """What the page needs to group XPs as `--mean_over` does: the arguments that split groups,
    those that do once a config group is averaged over, what stands for an XP's parents, and the
    versions that must stay apart."""
    shown, differing, lineage = found.shown, differences(found.shown), Lineage(found.shown)

    def splitting(*over: str) -> list[str]:
        apart = means.grouped_by_config(shown, found.keys, over, lineage)
        return [key.name for key in apart.arguments if key.kind == "config"]

    names = splitting()
    groups = [[name, splitting(name)] for name in arguments if differing.is_group(name)]
    split = VersionSplit(shown)
    labels = split.label_of_each() if split.parts[1:] else {}
    versions = {
        entry.sig: [number, written(labels[entry]) if entry in labels else None]
        for number, part in enumerate(split.parts if labels else ())
        for entry in part
    }
    return {
        "splitting": names, "groups": groups, "after": found.keys.field(means.AFTER).label,
        "lineages": _lineages(found, arguments, names, lineage), "versions": versions,
    }  # fmt: skip


def _lineages(
    found: Found, arguments: list[str], names: list[str], lineage: Lineage
) -> list[dict[str, Any]]:
    """For each choice of keys to average over, return what stands for the values that point to
    parents, and for the parents themselves. A choice that is not here goes by a part of it."""
    shown, keys = found.shown, [found.keys.config(name) for name in names]
    if not (lineage.parents or EXTENDS in names):
        return []
    relevant = [found.keys.config(name) for name in arguments if name in lineage.keys]
    choices = (some for size in range(len(relevant) + 1) for some in combinations(relevant, size))
    columns = list(zip(*(values_of(entry, keys) for entry in shown), strict=True))

    def by_sig(values: Iterable[Any]) -> dict[str, Any]:
        return {entry.sig: written(value) for entry, value in zip(shown, values, strict=True)}

    def for_choice(over: Sequence[Key]) -> dict[str, Any]:
        parents = means.describing(lineage, over)
        meant = {
            key.name: by_sig(values)
            for key, column in zip(keys, columns, strict=True)
            if (values := means.meant_values(key, shown, column, parents)) is not column
        }
        after = {
            entry.sig: written(text) for entry, text in means.parents_of(shown, parents).items()
        }
        return {"over": [key.name for key in over], "meant": meant, "after": after}

    return list(map(for_choice, islice(choices, max(_MOST_CHOICES, len(relevant) + 1))))


def _add_failures(xps: list[dict[str, Any]], entries: Sequence[Entry]) -> None:
    """Each failed XP gets the number of its cause, and the first with each cause its log."""
    causes: dict[tuple[State, str], int] = {}
    for xp, entry in zip(xps, entries, strict=True):
        sheep = entry.sheep
        if sheep.status in RETRYABLE or sheep.status is State.UNKNOWN:
            cause = cause_of(sheep)
            if cause not in causes and len(causes) < _MOST_LOGS:
                xp["log"] = _log_end(sheep)
            xp["cause"] = causes.setdefault(cause, len(causes))
            xp["hint"] = console.printable(sheep.hint)


def _add_earlier_hours(xps: list[dict[str, Any]], entries: Sequence[Entry]) -> None:
    """A run that the page lists has its own hours, and must not count twice."""
    runs = [entry for entry in entries if number_of(entry.sheep.xp.sig) is not None]
    of_xp: dict[str, list[Entry]] = {}
    for run in runs:
        of_xp.setdefault(sig_of(run.sig), []).append(run)
    for xp, entry in zip(xps, entries, strict=True):
        earlier = earlier_cost([entry, *of_xp.get(entry.sheep.xp.sig, ())])
        xp["hours"] += earlier.gpu_hours
        xp["failedHours"] += earlier.failed_gpu_hours


def _log_end(sheep: Sheep) -> str:
    tail = disk.tail(sheep.log or "", _LOG_BYTES) or b""
    lines = _COLOR.sub("", tail.decode(errors="replace")).splitlines()
    return "\n".join(console.printable(line.expandtabs()) for line in lines[-_LOG_LINES:])


def _search(progress: features.SearchStanding) -> dict[str, Any]:
    points = [
        {**point._asdict(), "time": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(point.time))}
        for point in progress.points
    ]
    names = {"grid": cell(progress.grid), "metric": cell(progress.metric)}
    return {**names, "line": progress.line, "points": points}
