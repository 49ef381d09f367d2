"""`xp rm`: delete XPs."""

import argparse

from dora_like import console
from dora_like.cli import deleting
from dora_like.errors import XPError
from dora_like.programs.project import Project
from dora_like.registry import grids
from dora_like.registry.runs import number_of
from dora_like.report.targets import is_grid, select, select_runs
from dora_like.shepherd.cleanup import Survey, plan_rm


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets", nargs="+", metavar="GRID|SIG", help="what to delete; SIG@1 is an earlier run"
    )
    deleting.configure(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    registry = project.registry_to_change()
    targets = [word for word in args.targets if number_of(word) is None]
    runs = select_runs(registry, [word for word in args.targets if word not in targets])
    sigs = select(registry, targets)
    names = [word for word in targets if is_grid(registry, word)]
    named = [registry.find(word) for word in targets if word not in names]
    survey = Survey(registry)
    if held := [sig for sig in sigs if sig in survey.protected]:
        raise XPError(
            f"cannot delete {held[0]}: {survey.protected[held[0]]}. Nothing was deleted.\n"
            "Wait for what is live to end, or end it with `xp cancel`."
        )
    for name in sorted(set(grids.names(registry)).difference(names)):
        if listed := [sig for sig in named if grids.lists(registry, name, sig)]:
            console.say(f"The grid {name} lists {' '.join(listed)}: its next run starts that anew.")
    deleting.run(args, survey, lambda survey: plan_rm(survey, named, names, runs))
