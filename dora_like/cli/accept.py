"""`xp accept`: declare that the changes so far are harmless to some XPs."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.console import plural
from dora_like.programs.entry_points import entry_points
from dora_like.programs.project import Project
from dora_like.registry.states import State
from dora_like.report import entries
from dora_like.report.filters import parse_filter
from dora_like.report.query import Query
from dora_like.report.rows import print_json, row_json
from dora_like.shepherd.sheep import Freshness, Sheep
from dora_like.shepherd.stale import causes, stale_notes
from dora_like.versions.accepting import accept
from dora_like.versions.staleness import RunVersion


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="GRID|SIG", help="the XPs whose results hold")
    query_flags.add_where(parser)
    parser.add_argument("--dry_run", action="store_true", help="only say what it would accept")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    for text in args.where:
        parse_filter(text)
    registry = project.registry
    found = Query(args.where).run(entries.load(registry, args.targets)).matching
    marks = (entry.sheep.freshness for entry in found)
    due = [(one.own, one) for one in marks if one.own and _has_something_to_accept(one.own, one)]
    lines = _describe(due, args.dry_run)
    if due and not args.dry_run:
        accept([run for run, _ in due], project.root, partial(entry_points, project))
        found = entries.load(registry, [entry.sig for entry in found])
    console.say("\n".join([*lines, *_what_remains([one.sheep for one in found], args.dry_run)]))
    if args.json:
        accepted = {run.sig for run, _ in due}
        print_json([{**row_json(e.sheep, e.summary), "accepted": e.sig in accepted} for e in found])


def _has_something_to_accept(run: RunVersion, mark: Freshness) -> bool:
    return bool(run.digests) and bool(run.is_stale or mark.rerun or run.is_unknown or run.is_mixed)


def _describe(due: Sequence[tuple[RunVersion, Freshness]], is_dry: bool) -> list[str]:
    if not due:
        return ["There is nothing to accept: none of these XPs has a change of its own."]
    verb, lines = "Would accept" if is_dry else "Accepted", []
    own = [replace(mark, changed=run.changed, stale_parents=()) for run, mark in due]
    if marks := [mark for mark in own if mark.is_stale]:
        lines.append(f"{verb} for {plural(len(marks), 'XP')}: {causes(marks)}.")
    if unknown := [run for run, _ in due if run.is_unknown]:
        lines.append(f"{verb} today's version for {plural(len(unknown), 'XP')} that had none.")
    if mixed := [run for run, _ in due if run.is_mixed and not (run.is_stale or run.is_unknown)]:
        lines.append(f"{verb} as one the versions that {plural(len(mixed), 'XP')} ran in turn.")
    return lines


def _what_remains(flock: Sequence[Sheep], is_dry: bool) -> list[str]:
    lines = [] if is_dry else stale_notes(flock)
    if queued := [one for one in flock if one.status is State.PENDING and not one.freshness.key]:
        lines.append(
            f"{plural(len(queued), 'XP')} in the queue will run the code as it was submitted. "
            "Accept again after that."
        )
    return lines
