"""`xp gc`: delete what no XP uses."""

import argparse

from dora_like.cli import deleting
from dora_like.programs.project import Project
from dora_like.shepherd.cleanup import Survey, plan_gc


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unlisted", action="store_true", help="also the XPs that no grid lists or needs"
    )
    deleting.configure(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    survey = Survey(project.registry_to_change())
    if not args.dry_run:
        survey.tidy_working_folders()
    deleting.run(args, survey, lambda survey: plan_gc(survey, args.unlisted))
