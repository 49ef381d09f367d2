"""`xp ls`: list, filter, rank and average XPs."""

import argparse
import shutil
import sys

from dora_like import console
from dora_like.cli import query_flags
from dora_like.errors import UsageError
from dora_like.programs.project import Project
from dora_like.report import features, formats, latex, listing, table
from dora_like.report.entries import earlier_cost
from dora_like.report.for_others import for_others
from dora_like.report.query import Found
from dora_like.report.rows import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    query_flags.add_query(parser)
    parser.add_argument(
        "-c", "--columns", type=query_flags.words, action="extend", default=[], metavar="KEYS",
        help="show these, such as lr,valid.loss:min",
    )  # fmt: skip
    query_flags.add_mean_over(parser)
    parser.add_argument("--grids", action="store_true", help="one row a grid, with its GPU-hours")
    output = parser.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print one JSON document")
    output("--csv", action="store_true", help="print CSV")
    output("--markdown", action="store_true", help="print a Markdown table")
    output("--latex", action="store_true", help="print a LaTeX table, for booktabs")


def run(args: argparse.Namespace, project: Project) -> None:
    if args.grids and (args.targets or args.sort or args.top or args.columns or args.mean_over):
        raise UsageError("--grids lists every grid. It goes only with --where and a format.")
    found = query_flags.find(args, project.registry)
    if args.csv or args.markdown or args.latex:
        found = for_others(found, project.dora.is_excluded)
    if args.grids:
        listed = listing.list_grids(project.registry, found.matching)
    elif args.mean_over:
        listed = listing.list_means(found, args.mean_over, args.columns)
    else:
        listed = listing.list_xps(found, args.columns, for_scripts=args.csv)
    if args.json:
        print_json(listed.json())
    elif args.csv:
        print(formats.as_csv(listed), end="")
    elif not found.matching:
        console.say("No XP matches." if args.where else f"No XP is in {project.registry.dir}.")
    elif args.latex:
        print("\n".join(latex.as_latex(listed)))
    elif args.markdown:
        print("\n".join(formats.as_markdown(listed)))
    else:
        print("\n".join(_table(listed, found, query_flags.why_stale(args, found.matching))))
    if args.json or args.csv or args.latex or args.markdown:
        query_flags.say_why_stale(args, found.matching)
    for note in listed.notes:
        console.say(note)
    query_flags.warn_of_problems(found.matching)


def _table(listed: listing.Listing, found: Found, stale: list[str]) -> list[str]:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    lines = formats.as_table(listed, width)
    if console.is_fancy(sys.stdout):
        lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
    if shared := " ".join(f"{key}={value}" for key, value in listed.shared.items()):
        lines.insert(0, f"All have: {console.printable(shared)}")
    flock = [entry.sheep for entry in found.matching]
    searched = features.searches_of(found.matching)
    totals = table.totals(flock, earlier_cost(found.matching))
    return [*lines, *table.notes(flock), *stale, totals, *(one.line for one in searched)]
