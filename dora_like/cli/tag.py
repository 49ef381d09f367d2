"""`xp tag`: give XPs names to find them by."""

import argparse

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.console import plural
from dora_like.errors import UsageError, XPError, did_you_mean
from dora_like.programs.project import Project
from dora_like.registry import grids, labels
from dora_like.registry.store import Registry
from dora_like.report.rows import print_json
from dora_like.report.targets import existing

_SHORTEST_PREFIX = 4


def configure(parser: argparse.ArgumentParser) -> None:
    query_flags.add_target(parser)
    parser.add_argument("names", nargs="+", metavar="NAME", help="such as paper or table2")
    parser.add_argument("--remove", action="store_true", help="take these tags away")
    options.add_json(parser)


def _refuse_second_target(registry: Registry, names: list[str]) -> None:
    """`xp tag A B paper` would leave B untagged, for `xp gc` to delete."""
    for name in names[:-1]:
        is_sig = len(name) >= _SHORTEST_PREFIX and any(s.startswith(name) for s in registry.sigs())
        if is_sig or name in grids.names(registry):
            raise UsageError(
                f"{name} names {'an XP' if is_sig else 'a grid'}, and `xp tag` takes one target at "
                f"a time. Nothing was changed.\nIf {name} is meant as a tag, give it last."
            )


def run(args: argparse.Namespace, project: Project) -> None:
    registry = project.registry
    sigs = existing(registry, args.target)
    _refuse_second_target(registry, args.names)
    if args.remove:
        tags = labels.read(registry).tags
        present = {name for sig in sigs for name in tags.get(sig, ())}
        for name in (name for name in args.names if name not in present):
            if advice := did_you_mean(name, present.difference(args.names)):
                raise XPError(f"{args.target} has no tag {name}.{advice}")
    changed = labels.tag(registry, sigs, args.names, args.remove)
    said = f"{'Untagged' if args.remove else 'Tagged'} {plural(len(changed), 'XP')}."
    if rest := len(sigs) - len(changed):
        said += f" {plural(rest, 'XP')} had {'no such tag' if args.remove else 'that already'}."
    console.say(said)
    if args.json:
        tags = labels.read(registry).tags
        print_json([{"sig": sig, "tags": tags.get(sig, [])} for sig in sigs])
