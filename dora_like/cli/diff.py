"""`xp diff`: compare two XPs, or one with the project as it is today."""

import argparse
import sys

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.errors import UsageError
from dora_like.programs.project import Project
from dora_like.registry.runs import sig_of
from dora_like.registry.store import Registry
from dora_like.report import diff, features, targets
from dora_like.report.entries import Entry
from dora_like.report.rows import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="SIG", help="a signature, or its start; SIG@1 is its first earlier run"
    )
    parser.add_argument("b", metavar="SIG", nargs="?", help="another; by default, today's project")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    registry = project.registry
    chosen = [_entry(registry, word) for word in (args.a, args.b) if word is not None]
    with console.Progress("Comparing"):
        if len(chosen) == 1:
            found = diff.since(chosen[0], registry, project.root)
        else:
            found = diff.diff(chosen[0], chosen[1], registry, project.root)
    query_flags.warn_of_problems(chosen)
    for entry in chosen if args.b is not None else ():
        if not entry.problem and not entry.config():
            console.warn(
                f"only the arguments of {entry.sig} are known. "
                f"`xp info --sig {entry.sig}` records its whole config."
            )
    if args.json:
        print_json(found)
    else:
        print(diff.describe(found, console.is_fancy(sys.stdout)))


def _entry(registry: Registry, word: str) -> Entry:
    """Return the run that this word names. A pulled one may end in @REMOTE, and must if it has the
    signature of another."""
    name, at, remote = word.rpartition("@")
    name, remote = (name, remote) if at and not remote.isdecimal() else (word, "")
    if not sig_of(name) or targets.is_grid(registry, sig_of(name)):
        raise UsageError(f"`xp diff` takes signatures, and {word!r} is not one. See `xp ls`.")
    found = features.load_with_pulled(registry, [name])
    places = ", ".join(entry.registry.remote or "local" for entry in found)
    fitting = [
        entry for entry in found if (entry.registry.remote or "local") == (remote or "local")
    ]
    if len(found := fitting if fitting or remote else found) != 1:
        raise UsageError(f"{name} is on {places}. Name one, as in {name}@{places.split(', ')[-1]}.")
    # A list adds arguments such as `run` and `remote`, which are no part of the config.
    [entry] = found
    entry.delta = entry.declared.of(entry.program).translated(dict(entry.sheep.xp.delta))
    return entry
