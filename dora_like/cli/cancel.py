"""`xp cancel`: end the jobs of XPs or grids, with no user code."""

import argparse
from contextlib import suppress

from dora_like import console
from dora_like.cli import options
from dora_like.entry.project import Project
from dora_like.errors import XPError
from dora_like.registry.files import DamagedFile
from dora_like.registry.states import State
from dora_like.report import entries
from dora_like.report.rows import print_json, row_json
from dora_like.shepherd import cancel, holders
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.plan import can_cancel
from dora_like.shepherd.sheep import Sheep

_MOST_LISTED = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="GRID|SIG", help="a signature also ends an `xp run` here")
    add("--force", action="store_true", help="give up an attempt that cannot be checked from here")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    registry = project.registry
    xps = [entries.read_xp(registry, sig)[0] for sig in entries.select(registry, args.targets)]
    named = {registry.find(word) for word in args.targets if not entries.is_grid(registry, word)}
    with cancel.locked_to_cancel(registry, xps):
        flock = Observer(registry).observe(xps)
        live = [sheep for sheep in flock if can_cancel(sheep) and not cancel.owners_only(sheep)]
        cancel.cancel(registry, [(sheep, "cancelled with xp") for sheep in live])
        cancel.cancel_jobs(registry, [job for s in flock if not can_cancel(s) for job in s.orphans])
        ended, left = {sheep.xp.sig for sheep in live}, []
        for sheep in flock:
            sig, freed = sheep.xp.sig, False
            with suppress(DamagedFile):
                freed = sig in named and holders.end_foreground(registry, sig)
                freed |= args.force and holders.give_up(registry, sheep)
            if freed:
                ended.add(sig)
            elif sheep.status is State.UNKNOWN or cancel.owners_only(sheep):
                left.append(sheep)
            elif sheep.in_foreground:
                console.say(
                    f"The `xp run` of {sig} goes on. On its host, `xp cancel {sig}` ends it."
                )
    console.say(f"Cancelled {console.plural(len(ended), 'XP')}.")
    if args.json:
        now = entries.load(registry, args.targets)
        print_json([{**row_json(e.sheep, e.summary), "cancelled": e.sig in ended} for e in now])
    if left:
        lines = [f"{sheep.xp.sig}: {_why(sheep, args.force)}" for sheep in left[:_MOST_LISTED]]
        raise XPError("\n".join([f"{console.plural(len(left), 'XP')} not cancelled.", *lines]))


def _why(sheep: Sheep, forced: bool) -> str:
    if why := cancel.owners_only(sheep):
        return f"{why}."
    reason = sheep.reason.rstrip(".")
    if sheep.status is State.UNKNOWN and not sheep.stuck:
        return f"{reason}. Try again when Slurm answers."
    return reason + ("." if forced else ". End it where it runs or, if it is gone, add --force.")
