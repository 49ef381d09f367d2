"""`xp pull`: copy a remote's results, to read them offline."""

import argparse

import msgspec

from dora_like import console
from dora_like.cli import options
from dora_like.programs.project import Project
from dora_like.remote import inventory
from dora_like.remote.proxy import Proxy
from dora_like.remote.pull import pull
from dora_like.report.rows import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("remote", metavar="REMOTE", help="its name under [tool.xp.remotes]")
    add("targets", nargs="*", metavar="GRID|SIG", help="by default, every XP")
    add("--checkpoints", action="store_true", help="also all else in the XPs' folders")
    add("--list", action="store_true", help=argparse.SUPPRESS)  # What the remote is asked.
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    if args.list:
        console.reserve_stdout()
        found = inventory.take(project.registry, args.targets, args.checkpoints)
        return print_json(msgspec.to_builtins(found))
    proxy = Proxy(args.remote, project)
    summary = pull(proxy, project.registry, project.flags(), args.targets, args.checkpoints)
    if args.json:
        return print_json(vars(summary))
    xps, files = console.plural(len(summary.xps), "XP"), console.plural(summary.files, "new file")
    console.say(f"Pulled {xps} into {summary.dir}: {files}, {summary.bytes / 1e6:,.1f} MB.")
