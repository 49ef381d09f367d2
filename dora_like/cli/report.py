"""`xp report`: one page to send to a colleague."""

import argparse

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.errors import XPError
from dora_like.programs.project import Project
from dora_like.registry import files
from dora_like.report import page
from dora_like.report.rows import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    query_flags.add_query(parser)
    add = parser.add_argument
    add("-m", "--metric", help="the one that the page opens on; by default that of --sort")
    query_flags.add_axis(parser)
    add("-o", "--output", default="report.html", metavar="FILE", help="by default report.html")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    path = query_flags.output_path(args.output)
    found = query_flags.find(args, project.registry)
    if not found.shown:
        raise XPError("there is no XP to report on. `xp ls` lists them.")
    metric = args.metric and found.keys.find_metric(args.metric).name
    title = " ".join(args.targets) or project.root.name
    x = query_flags.axis(args, found)
    content = page.render(found, title, metric, x, project.dora.is_excluded).encode()
    files.write_whole(path, content)
    query_flags.say_why_stale(args, found.shown)
    query_flags.warn_of_problems(found.shown)
    if args.json:
        print_json({"path": path, "bytes": len(content), "xps": len(found.shown)})
    else:
        count = console.plural(len(found.shown), "XP")
        console.say(f"Wrote {args.output}: {count}, {len(content) / 1e6:.1f} MB.")
