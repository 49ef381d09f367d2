"""`xp top`: a live view of the whole registry."""

import argparse
import gc
import os
import shlex
import sys

from dora_like.errors import XPError
from dora_like.programs.project import Project
from dora_like.registry import grids
from dora_like.report.extras import require
from dora_like.report.filters import parse_filter

_TURN = 0.001  # Seconds for which a thread that reads may keep a key waiting, each time.


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("grid", nargs="?", default="", metavar="GRID", help="open on this grid's XPs")
    add(
        "-w", "--where", action="append", default=[], metavar="FILTER",
        help="as in `xp ls`; may be repeated",
    )  # fmt: skip
    add("-s", "--sort", default="", metavar="KEY", help="a metric or an argument, ascending")
    add("--reverse", action="store_true", help="descending")


def run(args: argparse.Namespace, project: Project) -> int | None:
    for text in args.where:
        parse_filter(text)
    for library in ("textual", "plotext"):
        require(library, "top")
    if not (sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()):
        raise XPError(
            "`xp top` needs a terminal. Over ssh, use `ssh -t`. In a script, use `xp ls`."
        )
    if os.environ.get("TERM") == "dumb":
        raise XPError("`xp top` cannot draw on a terminal with TERM=dumb. Use `xp ls`.")
    from dora_like.dashboard.app import Dashboard
    from dora_like.dashboard.overview import Wish

    if args.grid:
        grids.members(project.registry, args.grid)  # Raises if there is none.
    where = " ".join(shlex.quote(w) if set(w) & set(" '\"") else w for w in args.where)
    sort = args.sort and "-" * args.reverse + args.sort
    sys.setswitchinterval(_TURN)
    # A search of all objects would hold up a key whenever many XPs are read. The app has a timer.
    gc.set_threshold(20_000, 1 << 30)
    dashboard = Dashboard(project.registry, Wish(args.grid, where, sort))
    dashboard.run()
    return dashboard.return_code
