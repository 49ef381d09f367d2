"""Flags that several commands share."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from dora_like import env
from dora_like.conf import DRIFT_CHOICES, SubmitRules
from dora_like.errors import UsageError


def _number(kind: type, is_fine: Callable[[float], bool], wanted: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with suppress(ValueError):
            if is_fine(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} must be {wanted}")

    return read


count = _number(int, lambda value: value >= 1, "a whole number, at least 1")
positive = _number(float, lambda value: 0 < value < float("inf"), "a number over 0")
hours = _number(float, lambda value: value >= 0, "a number, at least 0")  # NaN is refused too.


def add_submission(parser: argparse.ArgumentParser) -> None:
    def switch(*flags: str, help: str) -> None:
        group.add_argument(*flags, action="store_true", help=help)

    group = parser.add_argument_group("submit rules")
    switch("-r", "--retry", help="submit again what failed, timed out, was cancelled or lost")
    switch("-U", "--update", help="replace live jobs whose Slurm config changed")
    switch("--update_pending", help="the same, for jobs that have not started")
    switch("-R", "--replace", help="replace live jobs")
    switch("-D", "--replace_done", help="submit again what completed or was stopped")
    switch("--rerun", help="start again from nothing, and keep the old work aside")
    switch("--no_git_save", help="run the code in place, with no snapshot")
    add_on_drift(group)
    switch("--dry_run", help="print the plan and submit nothing; with -v, the scripts too")
    group.add_argument(
        "--max_gpu_hours", type=hours, metavar="H", help="ask before a plan that could use more"
    )
    switch("-y", "--yes", help="answer yes to every question")
    group = parser.add_argument_group("resources")
    group.add_argument("--backend", choices=("local", "slurm"), help="by default, Slurm if set up")
    group.add_argument("-g", "--gpus", type=int, metavar="N", help="GPUs for each XP, in all")
    group.add_argument("-p", "--partition", help="one, or a comma list")
    group.add_argument("-c", "--comment", help="the job's comment")
    group.add_argument("--constraint", help="features that the nodes must have")
    switch("--dev", help="the same as --partition devlab")


def rules(args: argparse.Namespace) -> SubmitRules:
    return SubmitRules(**{rule.name: getattr(args, rule.name) for rule in fields(SubmitRules)})


def typed_resources(args: argparse.Namespace) -> dict[str, Any]:
    if args.dev and args.partition:
        raise UsageError("--dev and --partition contradict each other. Give one.")
    values = {key: getattr(args, key) for key in ("gpus", "partition", "comment", "constraint")}
    values["partition"] = "devlab" if args.dev else args.partition
    return {key: value for key, value in values.items() if value is not None}


def resources(args: argparse.Namespace) -> dict[str, Any]:
    """Return the Slurm settings of the flags, on top of those of a remote."""
    overrides = {word.lstrip("+").partition("=")[0] for word in getattr(args, "argv", ())}
    site = {key: v for key, v in env.SITE.get().items() if f"slurm.{key}" not in overrides}
    return {**site, **typed_resources(args)}


def add_on_drift(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--on_drift", choices=DRIFT_CHOICES, help="what to do if a default changed")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")
