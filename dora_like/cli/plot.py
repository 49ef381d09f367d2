"""`xp plot`: learning curves, in the terminal or in a file."""

import argparse
import shutil
import sys

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.entry.project import Project
from dora_like.errors import UsageError, XPError
from dora_like.registry import files
from dora_like.report import curves, plot
from dora_like.report.rows import print_json

_POINTS = 2000
_KINDS = ("png", "svg", "pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    query_flags.add_query(parser)
    add = parser.add_argument
    add(
        "-m", "--metric", type=query_flags.words, action="extend", default=[], metavar="METRICS",
        help="one plot for each; by default that of --sort, or a loss",
    )  # fmt: skip
    add("-o", "--output", metavar="FILE", help="write a .png, .svg or .pdf")
    add("--log", action="store_true", help="use a log scale")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    kind = (args.output or "png").rpartition(".")[2].lower()
    if kind not in _KINDS:
        raise UsageError(f"cannot write {args.output}: name a .png, .svg or .pdf file.")
    path = args.output and query_flags.output_path(args.output)
    found = query_flags.find(args, project.registry)
    query_flags.warn_of_damage(found.shown)
    shown = [entry for entry in found.shown if entry.summary.rows]
    sorted_by = found.order.name if found.order and found.order.is_metric else None
    usual = sorted_by or curves.usual_metric(curves.numeric_metrics(shown))
    metrics = [found.keys.find_metric(word).name for word in args.metric or filter(None, [usual])]
    shown = [entry for entry in shown if any(metric in entry.last for metric in metrics)]
    if not shown:
        raise XPError(f"none of these XPs has {' or '.join(metrics) or 'metrics'} to plot.")
    if not (args.output or args.json) and len(shown) > len(plot.COLORS):
        console.say(
            f"Drawing the first {len(plot.COLORS)} of {len(shown):,} XPs. "
            "Choose with --sort or --where, or draw all with -o FILE."
        )
        shown = shown[: len(plot.COLORS)]
    labels = curves.labels_of(shown)
    panels: plot.Panels = {metric: {} for metric in metrics}
    points = []
    for entry, label in zip(shown, labels, strict=True):
        for metric, curve in curves.curves_of(entry.history()).items():
            if metric in panels:
                steps, values = panels[metric][label] = curves.thinned(curve, _POINTS)
                points.append(
                    {"sig": entry.sig, "metric": metric, "steps": steps, "values": values}
                )
    if args.output:
        files.write_whole(path, plot.as_image(panels, labels, args.log, kind))
        console.say(f"Wrote {args.output}.")
    if args.json:
        print_json(points)
    elif not args.output:
        width, lines = shutil.get_terminal_size()
        height = min(max((lines - len(labels) - 2) // len(panels) - 1, 12), 30)
        colored = console.is_fancy(sys.stdout)
        print(plot.in_terminal(panels, labels, args.log, max(width, 30), height, colored))
