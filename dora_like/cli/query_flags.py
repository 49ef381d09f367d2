"""The flags with which `ls`, `plot` and `report` choose XPs."""

import argparse
import gc
import os
from collections.abc import Sequence

from dora_like import console
from dora_like.cli.options import count
from dora_like.errors import UsageError
from dora_like.registry.store import Registry
from dora_like.report import entries, features, shared_files
from dora_like.report.filters import parse_filter
from dora_like.report.query import Found, Query
from dora_like.shepherd.stale import stale_notes

_MOST_WARNINGS = 8


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def output_path(text: str) -> str:
    """The file is replaced whole, which must not happen to a device or to a link."""
    path = os.path.realpath(text)
    if os.path.exists(text) and not os.path.isfile(path):
        raise UsageError(f"cannot write {text}: it is not a plain file. Name one.")
    return path


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="GRID|SIG", help="a grid stands for the XPs that it lists"
    )


def add_where(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "-w", "--where", action="append", default=[], metavar="FILTER",
        help="such as 'lr<1e-3' or state=failed; may be repeated",
    )  # fmt: skip


def add_query(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="GRID|SIG",
        help="by default, every XP; add @1 for earlier runs",
    )
    add = (group := parser.add_argument_group("which XPs")).add_argument
    add_where(group)
    add("-s", "--sort", metavar="KEY", help="a metric or an argument, ascending")
    add("--reverse", action="store_true", help="descending")
    add("--best", action="store_true", help="sort by each XP's best value, with the best XP first")
    add("-n", "--top", type=count, metavar="N", help="only the first N")


def find(args: argparse.Namespace, registry: Registry) -> Found:
    if args.best and not args.sort:
        raise UsageError("--best needs --sort METRIC.")
    for text in args.where:
        parse_filter(text)
    gc.disable()  # What is read lives to the end, so collecting would only cost time.
    query = Query(args.where, args.sort, args.best, args.reverse, args.top)
    with console.Progress("Reading the XPs"):
        load = entries.load if getattr(args, "grids", False) else features.load_with_pulled
        found = query.run(load(registry, args.targets))
    found.warn_of_hidden_labels()
    return found


def why_stale(args: argparse.Namespace, shown: Sequence[entries.Entry]) -> list[str]:
    """Return the lines that say so. They name the grid if the query is of just one."""
    grid = args.targets[0] if len(args.targets) == 1 else ""
    flock = [entry.sheep for entry in shown if entry.sheep.is_stale]
    is_a_grid = flock and grid and any(grid in entry.grids for entry in shown)
    return stale_notes(flock, grid if is_a_grid else "")


def say_why_stale(args: argparse.Namespace, shown: Sequence[entries.Entry]) -> None:
    for line in why_stale(args, shown):
        console.say(line)


def warn_of_problems(shown: Sequence[entries.Entry]) -> None:
    problems = entries.problems(shown)
    if own := [entry for entry in shown if not entry.suffix]:
        problems += shared_files.warnings(own[0].registry, [(e.sheep, e.summary) for e in own])
    for problem in problems[:_MOST_WARNINGS]:
        console.warn(problem)
    if len(problems) > _MOST_WARNINGS:
        console.warn(f"and {len(problems) - _MOST_WARNINGS:,} more. `xp ls --json` has each.")


def add_mean_over(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mean_over", type=words, action="extend", default=[], metavar="KEYS",
        help="average the XPs that differ only in these, such as seed",
    )  # fmt: skip


def add_axis(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--x", metavar="KEY", help="a metric to draw over; by default the step")


def axis(args: argparse.Namespace, found: Found) -> str | None:
    if args.x is None or (args.x == "step" and not any("step" in e.last for e in found.shown)):
        return None
    return found.keys.find_metric(args.x).name
