"""`xp accept`: declare that the changes so far are harmless to some XPs."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from dora_like import console
from dora_like.cli import options, query_flags
from dora_like.console import plural
from dora_like.programs.entry_points import entry_points
from dora_like.programs.project import Project
from dora_like.registry import grids
from dora_like.registry.states import State
from dora_like.report import entries
from dora_like.report.filters import parse_filter
from dora_like.report.query import Query
from dora_like.report.rows import print_json, row_json
from dora_like.shepherd.sheep import Freshness, Sheep
from dora_like.shepherd.stale import causes, stale_notes
from dora_like.versions.comparing.accepting import VariableValue, accept, other_settings
from dora_like.versions.comparing.staleness import RunVersion
from dora_like.versions.comparing.usage import Ingredient, spelt


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="GRID|SIG", help="the XPs whose results hold")
    query_flags.add_where(parser)
    parser.add_argument("--dry_run", action="store_true", help="only say what it would accept")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    for text in args.where:
        parse_filter(text)
    registry = project.registry
    named = entries.load(registry, args.targets)
    found = Query(args.where).run(named).matching
    marks = (entry.sheep.freshness for entry in found)
    due = [(one.own, one) for one in marks if one.own and _has_something_to_accept(one.own, one)]
    runs = _versions(found)
    variables = other_settings(runs, _versions(named))
    reads_any = any(usage.record.variables for run in runs for usage in run.own)
    if reads_any and not (due or variables or set(args.targets) & set(grids.names(registry))):
        programs = {entry.program for entry in found}
        others = [entry for entry in entries.load(registry, []) if entry.program in programs]
        variables = other_settings(runs, _versions(others))
    lines = _describe(due, variables, args.dry_run)
    runs = list(dict.fromkeys([*(run for run, _ in due), *variables]))
    if runs and not args.dry_run:
        accept(runs, project.root, partial(entry_points, project), variables)
        found = entries.load(registry, [entry.sig for entry in found])
    console.say("\n".join([*lines, *_what_remains([one.sheep for one in found], args.dry_run)]))
    if args.json:
        accepted = {run.sig for run in runs}
        print_json([{**row_json(e.sheep, e.summary), "accepted": e.sig in accepted} for e in found])


def _versions(found: Sequence[entries.Entry]) -> list[RunVersion]:
    return [run for entry in found if (run := entry.sheep.freshness.own)]


def _has_something_to_accept(run: RunVersion, mark: Freshness) -> bool:
    return bool(run.digests) and bool(run.is_stale or mark.rerun or run.is_unknown or run.is_mixed)


def _describe(
    due: Sequence[tuple[RunVersion, Freshness]],
    variables: Mapping[RunVersion, list[VariableValue]],
    is_dry: bool,
) -> list[str]:
    if not (due or variables):
        return ["There is nothing to accept: none of these XPs has a change of its own."]
    verb, lines = "Would accept" if is_dry else "Accepted", []
    own = [replace(mark, changed=run.changed, stale_parents=()) for run, mark in due]
    if marks := [mark for mark in own if mark.is_stale]:
        lines.append(f"{verb} for {plural(len(marks), 'XP')}: {causes(marks)}.")
    if unknown := [run for run, _ in due if run.is_unknown]:
        lines.append(f"{verb} today's version for {plural(len(unknown), 'XP')} that had none.")
    if mixed := [run for run, _ in due if run.is_mixed and not (run.is_stale or run.is_unknown)]:
        lines.append(f"{verb} as one the versions that {plural(len(mixed), 'XP')} ran in turn.")
    for name in sorted({one.name for some in variables.values() for one in some}):
        runs = [run for run, some in variables.items() if name in dict(some)]
        values = {spelt(one.value) for run in runs for one in variables[run] if one.name == name}
        values.update(
            value for run in runs for value in run.values(Ingredient(name, is_variable=True))
        )
        listed = console.printable(f"{name} ({', '.join(sorted(values))})")
        lines.append(f"{verb} as equal for {plural(len(runs), 'XP')}: the values of {listed}.")
    return lines


def _what_remains(flock: Sequence[Sheep], is_dry: bool) -> list[str]:
    lines = [] if is_dry else stale_notes(flock)
    if queued := [one for one in flock if one.status is State.PENDING and not one.freshness.key]:
        lines.append(
            f"{plural(len(queued), 'XP')} in the queue will run the code as it was submitted. "
            "Accept again after that."
        )
    return lines
