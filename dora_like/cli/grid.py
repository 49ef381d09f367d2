"""`xp grid`: submit a grid, and follow it."""

import argparse
from dataclasses import fields

from dora_like import console
from dora_like.cli import options
from dora_like.errors import UsageError
from dora_like.grid import run as running
from dora_like.grid.explorer import grid_folders, list_grids, load_explorer
from dora_like.grid.run import opens_a_row
from dora_like.programs.project import Project
from dora_like.report.features import searches_of_grid
from dora_like.report.rows import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def switch(*flags: str, help: str) -> None:
        add(*flags, action="store_true", help=help)

    add("name", nargs="?", metavar="NAME", help="the grid; with none, list the grids")
    add(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="key=value, !key=value, a word or an index",
    )
    add(
        "-w", "--where", action="append", default=[], metavar="FILTER",
        help="only these XPs, as in `xp ls`: act=gelu, or 'lr<1e-3'",
    )  # fmt: skip
    switch("-C", "--cancel", help="cancel the jobs")
    switch("--clear", help="cancel the jobs, delete their work, and start again; asks first")
    switch("--no_monitoring", help="print the table once, and leave")
    add("-i", "--interval", type=options.positive, metavar="MIN", help="the slowest refresh")
    switch("--check", help="exit 1 if an XP is stale, or did not end COMPLETED or STOPPED")
    switch("--init", help="with --dry_run: also link the XPs under grids/NAME")
    add("-T", "--trim", type=int, metavar="INDEX", help="show metrics at this row's last step")
    switch("-L", "--trim_last", help="show metrics at the last step that all XPs reached")
    add("--sort", metavar="METRIC", help="a metric, or METRIC:min or METRIC:max, ascending")
    switch("--reverse", help="reverse that order")
    switch("--best", help="sort by each XP's best value, with the best XP first")
    add("-f", "--folder", type=int, metavar="INDEX", help="print this row's folder")
    add("-l", "--log", type=int, metavar="INDEX", help="print this row's log")
    add("-t", "--tail", type=int, metavar="INDEX", help="follow this row's log")
    add("--rank", type=int, metavar="N", help="whose log; by default the rank that failed, or 0")
    options.add_json(parser)
    options.add_submission(parser)


def run(args: argparse.Namespace, project: Project) -> int:
    if args.name is None:
        return _list(args, project)
    if args.json and opens_a_row(args):
        raise UsageError("--json does not go with --folder, --log or --tail. See `xp info --json`.")
    if args.best and not args.sort:
        raise UsageError("--best needs --sort METRIC.")
    resources, main = options.resources(args), project.host
    slurm = main.get_slurm_config().updated(resources)
    explorer = load_explorer(project, args.name)
    flags = {f.name: getattr(args, f.name) for f in fields(running.RunGridArgs) if f.name in args}
    flags.update(monitor=not args.no_monitoring, git_save=not args.no_git_save)
    folders = tuple(grid_folders(project, main.dora.grid_package).values())
    ending = running.run(
        main, explorer, args.name, options.rules(args), slurm, running.RunGridArgs(**flags),
        project.root, folders, typed=resources,
    )  # fmt: skip
    if not args.check:
        return 0
    is_short = any(one.has_fallen_short for one in searches_of_grid(main.registry, args.name))
    return int(not ending.passes_check() or is_short)


def _list(args: argparse.Namespace, project: Project) -> int:
    names = sorted(list_grids(project, project.dora.grid_package))
    if args.json:
        print_json(names)
    elif names:
        print("\n".join(map(console.printable, names)))
    else:
        console.say("This project has no grids. They are Python files under grids/.")
    return 0
