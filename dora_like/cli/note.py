"""`xp note`: write a note on XPs."""

import argparse

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.programs.project import Project
from dora_like.registry import labels
from dora_like.report.rows import print_json
from dora_like.report.targets import existing


def configure(parser: argparse.ArgumentParser) -> None:
    query_flags.add_target(parser)
    parser.add_argument("text", nargs="+", metavar="TEXT", help="replaces the note; '' removes it")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    registry, text = project.registry, " ".join(args.text).strip()
    sigs = existing(registry, args.target)
    replaced = labels.note(registry, sigs, text)
    holders: dict[str, list[str]] = {}
    for sig, old in replaced.items():
        holders.setdefault(old, []).append(sig)
    for old, some in holders.items():  # In full, so that a slip loses nothing.
        who = some[0] if len(some) == 1 else console.plural(len(some), "XP")
        console.say(f"The note of {who} was: {old}")
    count = console.plural(len(sigs if text else replaced), "XP")
    console.say(f"Wrote the note of {count}." if text else f"Removed the note of {count}.")
    if args.json:
        print_json([{"sig": sig, "note": text} for sig in sigs])
