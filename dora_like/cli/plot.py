"""`xp plot`: learning curves, in the terminal or in a file."""

import argparse
import shutil
import sys
from contextlib import suppress
from typing import TypeVar

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.errors import UsageError, XPError
from dora_like.programs.project import Project
from dora_like.registry import files
from dora_like.report import curves, figure, listing, means, plot
from dora_like.report.entries import Entry
from dora_like.report.for_others import for_others
from dora_like.report.panels import Panels
from dora_like.report.query import Found
from dora_like.report.rows import print_json

T = TypeVar("T")
_USUAL_WEIGHT = 0.6
_KINDS = ("png", "svg", "pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    query_flags.add_query(parser)
    add = parser.add_argument
    add(
        "-m", "--metric", type=query_flags.words, action="extend", default=[], metavar="METRICS",
        help="one plot for each; by default that of --sort, or a loss",
    )  # fmt: skip
    add("-o", "--output", metavar="FILE", help="write a .png, .svg or .pdf")
    query_flags.add_axis(parser)
    add("--log", action="store_true", help="use a log scale")
    query_flags.add_mean_over(parser)
    add(
        "--smooth", type=_weight, nargs="?", const=_USUAL_WEIGHT, default=0.0, metavar="WEIGHT",
        help=f"a moving average: from 0, for none, to under 1 (alone: {_USUAL_WEIGHT})",
    )  # fmt: skip
    options.add_json(parser)


def _weight(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} must be a weight from 0 to under 1, such as 0.9")


def run(args: argparse.Namespace, project: Project) -> None:
    kind = (args.output or "png").rpartition(".")[2].lower()
    if kind not in _KINDS:
        raise UsageError(f"cannot write {args.output}: name a .png, .svg or .pdf file.")
    path = args.output and query_flags.output_path(args.output)
    found = query_flags.find(args, project.registry)
    panels = _panels(args, for_others(found) if args.output else found)
    for note in panels.notes():
        console.say(note)
    if args.output:
        with console.Progress("Drawing"):
            files.write_whole(path, figure.as_image(panels, kind))
        console.say(f"Wrote {args.output}.")
    if args.json:
        print_json([points for series in panels.series for points in series.json])
    elif not args.output:
        with console.Progress("Drawing"):
            text = _in_terminal(panels)
        print(text)


def _in_terminal(panels: Panels) -> str:
    drawn: dict[str, dict[str, curves.Curve | curves.Band]] = {m: {} for m in panels.metrics}
    for series in panels.series:
        for metric, line in series.lines.items():
            drawn[metric][series.label] = line.band or line.curve
    labels, (width, lines) = [series.label for series in panels.series], shutil.get_terminal_size()
    height = min(max((lines - len(labels) - 2) // len(drawn) - 1, 12), 30)
    colored = console.is_fancy(sys.stdout)
    return plot.in_terminal(
        drawn, labels, panels.log, max(width, 30), height, colored, panels.x, panels.caption()
    )


def _panels(args: argparse.Namespace, found: Found) -> Panels:
    chosen = found.matching if args.mean_over else found.shown  # --top then counts means.
    query_flags.say_why_stale(args, chosen)
    query_flags.warn_of_problems(chosen)
    sorted_by = found.order.name if found.order and found.order.is_metric else None
    usual = sorted_by or curves.usual_metric(curves.numeric_metrics(chosen))
    metrics = [found.keys.find_metric(word).name for word in args.metric or filter(None, [usual])]

    def has_metric(entry: Entry) -> bool:
        return any(metric in entry.last for metric in metrics)

    if not any(map(has_metric, chosen)):
        raise XPError(f"none of these XPs has {' or '.join(metrics) or 'metrics'} to plot.")
    x = query_flags.axis(args, found)
    panels = Panels(list(dict.fromkeys(metrics)), x, args.log, args.smooth, args.mean_over)
    if args.mean_over:
        arguments, _, groups = means.grouped(chosen, found.keys, args.mean_over)
        groups = [group for group in groups if any(map(has_metric, group.entries))]
        order = [key for key in [found.order] if key and key not in arguments]
        groups = [group for group, _ in listing.ranked_means(found, groups, order)]
        panels.add_means(_that_fit(args, groups, "means"), arguments)
    else:
        panels.add_xps(_that_fit(args, list(filter(has_metric, chosen)), "XPs"))
    return panels


def _that_fit(args: argparse.Namespace, series: list[T], noun: str) -> list[T]:
    if args.output or args.json or len(series) <= len(plot.COLORS):
        return series
    console.say(
        f"Drawing the first {len(plot.COLORS)} of {len(series):,} {noun}. "
        "Choose with --sort or --where, or draw all with -o FILE."
    )
    return series[: len(plot.COLORS)]
