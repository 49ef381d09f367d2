"""What `xp rm` and `xp gc` share: show what would go, ask, then delete it."""

import argparse
import os
from collections.abc import Callable

from dora_like import console
from dora_like.cli import options
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.identity.names import name_of
from dora_like.registry import files, garbage
from dora_like.registry.runs import name_of_folder
from dora_like.registry.store import Registry
from dora_like.report import entries
from dora_like.report.rows import print_json
from dora_like.report.values import Size
from dora_like.shepherd import cleanup
from dora_like.shepherd.cleanup import Item, Plan, Survey

_MOST_OF_A_KIND = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument("--dry_run", action="store_true", help="only show what would go")
    options.add_json(parser)


def run(args: argparse.Namespace, survey: Survey, make_plan: Callable[[Survey], Plan]) -> None:
    with console.Progress("Finding what can go"):
        plan = make_plan(survey)
    paths = [item.path for item in plan.items]
    measured = console.tracked("Measuring", garbage.contents, paths, files.overlapped)
    sizes = dict(zip(plan.items, garbage.freed(measured), strict=True))
    lines = _describe(survey, plan, sizes, args.verbose)
    if not args.json:
        print("".join(f"{console.printable(line)}\n" for line in lines), end="", flush=True)
    total, gone = f"{plural(len(sizes), 'item')}, {Size(sum(sizes.values()))}", []
    if not sizes:
        console.say("Nothing to delete.")
    elif args.dry_run:
        console.say(f"Dry run: {total} would go.")
    else:
        if args.json and not args.yes:
            console.say("\n".join(lines))
        if not (args.yes or console.confirm(f"Delete {total}?")):
            raise XPError("nothing was deleted.")
        gone = cleanup.delete(survey.registry, plan, make_plan)
        console.say(f"Deleted {plural(len(gone), 'item')}, {Size(sum(sizes[i] for i in gone))}.")
    if args.json:
        deleted = set(gone)
        items = [{**i._asdict(), "bytes": n, "deleted": i in deleted} for i, n in sizes.items()]
        print_json({"items": items, "bytes": sum(sizes.values()), "kept": plan.kept})
    if not args.dry_run and (spared := len(sizes) - len(gone)):
        raise XPError(f"{plural(spared, 'item')} stayed: the registry changed. Run this again.")


def _describe(survey: Survey, plan: Plan, sizes: dict[Item, int], in_full: bool) -> list[str]:
    most, lines = None if in_full else _MOST_OF_A_KIND, []
    tags = entries.Catalog(survey.registry).labels.tags
    for kind in dict.fromkeys(item.kind for item in sizes):
        items = sorted((item for item in sizes if item.kind == kind), key=lambda i: -sizes[i])
        lines += [f"{Size(sizes[i])!s:>9}  {kind:<9}  {_label(survey, i)}" for i in items[:most]]
        if rest := items[len(items[:most]) :]:
            size = Size(sum(sizes[item] for item in rest))
            lines.append(f"{size!s:>9}  {kind:<9}  {len(rest):,} more, which -v lists")
    going = {os.path.basename(item.path) for item in sizes if item.kind == "xp"}
    lines += [f"{sig} is tagged {', '.join(tags[sig])}." for sig in sorted(going & tags.keys())]
    kept = [f"Keeping {sig}: {why}." for sig, why in plan.kept.items()]
    lines += kept[:most]
    if more := len(kept) - len(kept[:most]):
        lines.append(f"Keeping {more:,} more, which -v lists.")
    return lines


def _label(survey: Survey, item: Item) -> str:
    registry: Registry = survey.registry
    if item.kind == "earlier" and (name := name_of_folder(item.path)):
        return name
    if item.kind != "xp":
        return os.path.relpath(item.path, registry.dir)
    sig = os.path.basename(item.path)
    name = name_of(entries.read_any_xp(registry, sig)[0].delta) or "(defaults)"
    return f"{sig}  {survey.flock[sig].status}  {name}"
