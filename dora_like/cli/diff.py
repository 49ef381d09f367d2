"""`xp diff`: compare two XPs."""

import argparse
import sys

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.programs.project import Project
from dora_like.registry.runs import EarlierRuns, number_of
from dora_like.report import diff, entries
from dora_like.report.rows import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="SIG", help="a signature, or its start; SIG@1 is its first earlier run"
    )
    parser.add_argument("b", metavar="SIG", help="another")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    registry = project.registry
    find = EarlierRuns(registry).find
    names = [
        find(word) if number_of(word) is not None else registry.find(word)
        for word in (args.a, args.b)
    ]
    pair = entries.load(registry, names)
    with console.Progress("Comparing"):
        found = diff.diff(pair[0], pair[-1])
    query_flags.warn_of_problems(pair)
    for entry in pair:
        if not entry.problem and not entry.config():
            console.warn(
                f"only the arguments of {entry.sig} are known. "
                f"`xp info --sig {entry.sig}` records its whole config."
            )
    if args.json:
        print_json(found)
    else:
        print(diff.describe(found, console.is_fancy(sys.stdout)))
