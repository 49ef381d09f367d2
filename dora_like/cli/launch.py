"""`xp launch`: submit one XP, outside any grid."""

import argparse
import time
from contextlib import suppress
from dataclasses import replace

from dora_like import console
from dora_like.cli import chosen, options, variants
from dora_like.conf import SlurmConfig
from dora_like.errors import UsageError, XPError
from dora_like.grid.ending import Ending
from dora_like.grid.monitor import Monitor
from dora_like.programs.main import DecoratedMain
from dora_like.programs.project import Project
from dora_like.registry.by_tickets import read_or_recover_job
from dora_like.registry.dora_jobs import read_dora_job
from dora_like.registry.jobs import Job
from dora_like.registry.states import SUCCEEDED
from dora_like.registry.store import Registry
from dora_like.report import logs
from dora_like.report.details import describe, details
from dora_like.report.rows import print_json
from dora_like.shepherd.cancel import cancel
from dora_like.shepherd.plan import Goal, Wanted, clearing_of
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.submit import (
    ProjectCode,
    Roster,
    Shepherd,
    goal_of,
    submit,
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "argv",
        nargs="*",
        metavar="ARG",
        help="Hydra overrides; or after `--`, flags or a command",
    )
    add("-f", "--from_sig", "--sig", metavar="SIG", help="start from this XP's arguments")
    add("--variant", action="store_true", help="make the present code part of the XP's name")
    add("-a", "--attach", action="store_true", help="cancel the job when you press Ctrl-C")
    add("--no_tail", action="store_true", help="do not follow the log")
    add("-C", "--cancel", action="store_true", help="cancel the XP's job")
    add("--clear", action="store_true", help="delete the XP's work first; asks first")
    add(
        "--check",
        action="store_true",
        help="exit 1 if the XP is stale, or did not end COMPLETED or STOPPED",
    )
    options.add_json(parser)
    options.add_submission(parser)


def run(args: argparse.Namespace, project: Project) -> int:
    if args.variant:
        variants.enter_present_code(args, project)
    elif args.from_sig:
        variants.enter_code_of(args.from_sig, project)
    if project.variant and args.no_git_save:
        raise UsageError("a variant always runs from its snapshot. Leave out --no_git_save.")
    started = time.time()
    main, argv = chosen.program(args, project)
    lookup = main.lookup(args.on_drift)
    xp = lookup.find(argv, extends := main.extended_by(args.from_sig))
    if clearing_of(args) or not args.cancel:  # Drift must not keep anyone from stopping a job.
        lookup.check(restarts=bool(clearing_of(args)))
    slurm, rules = _slurm(args, main, argv, xp.sig), options.rules(args)
    parents = tuple(sorted({*_parents(main.registry, xp.sig), extends} - {""}))
    roster = Roster(lookup, [Wanted(xp, slurm, parents, from_a_grid=False)])
    code = ProjectCode(main, project.root, may_save=not args.no_git_save, variant=project.variant)
    shepherd = Shepherd(main.registry, args.backend or "", lookup.damaged, code)
    goal = goal_of(args, rules, main, roster)
    if args.variant and goal.only_submits:
        variants.warn_of_unnamed_changes(project, main.registry, xp)
    if args.dry_run:
        return _preview(args, shepherd, roster, goal)
    monitor = Monitor(shepherd, roster, submit(shepherd, roster, goal))
    if not (args.cancel or args.json):
        [sheep] = monitor.seen.flock
        console.say(describe(details(sheep)))
        if sheep.is_done() and goal.only_submits and not (args.retry or args.replace_done):
            again = "--rerun" if sheep.is_stale else "--replace_done"
            flag = again if sheep.status in SUCCEEDED else "--retry"
            console.say(f"It has ended. {flag} submits it again.")
    follows = args.attach or not (args.no_tail or args.json)
    if follows and not args.cancel and monitor.may_progress():
        _follow(args, main.registry, monitor)
    [sheep] = monitor.seen.flock
    if args.json:
        print_json(details(sheep))
    return int(args.check and not Ending([sheep], shepherd, started, goal).passes_check())


def _slurm(args: argparse.Namespace, main: DecoratedMain, argv: list[str], sig: str) -> SlurmConfig:
    """An XP that is sent again keeps its last job's settings, apart from those that are typed."""
    todays, job = main.schema.slurm(argv).updated(options.resources(args)), None
    again = args.from_sig or args.retry or args.replace or args.replace_done or clearing_of(args)
    if again and not (args.update or args.update_pending):
        with suppress(XPError):  # The XP's state will name a damaged file.
            job = _last_job(main.registry, sig)
            if job is None and args.from_sig:
                job = _last_job(main.registry, main.registry.find(args.from_sig))
    if job is None:
        return todays.consistent()
    keys = [word.lstrip("+").partition("=")[0] for word in args.argv]
    typed = [key.split(".")[1] for key in keys if key.startswith("slurm.")]
    typed += options.typed_resources(args)
    slurm = job.slurm_of_one_xp().updated({k: v for k, v in vars(todays).items() if k in typed})
    if kept := [f"{k}={v}" for k, v in vars(slurm).items() if v != getattr(todays, k)]:
        console.say(f"As in its last job: {', '.join(kept)}. --update takes the project's instead.")
    return slurm


def _last_job(registry: Registry, sig: str) -> Job | None:
    return read_or_recover_job(registry, sig) or read_dora_job(registry, sig)


def _parents(registry: Registry, sig: str) -> tuple[str, ...]:
    """An XP of a pipeline stays in it."""
    with suppress(XPError):  # The XP's state will name the damaged file.
        if job := read_or_recover_job(registry, sig):
            return tuple(job.parents)
    return ()


def _preview(args: argparse.Namespace, shepherd: Shepherd, roster: Roster, goal: Goal) -> int:
    from dora_like.grid.preview import Preview

    preview = Preview(shepherd, roster, goal)
    text = "\n".join(filter(None, [args.verbose and preview.scripts(), preview.text()]))
    roster.lookup.commit_a_preview(restarts=bool(goal.clearing))
    if args.json:
        print_json({**details(preview.flock[0]), **preview.fields(preview.actions[0])})
    else:
        print(text)
    return 0


def _follow(args: argparse.Namespace, registry: Registry, monitor: Monitor) -> None:
    def look() -> Sheep:
        monitor.poll()
        monitor.tend()
        return replace(monitor.seen.flock[0], stuck=not monitor.may_progress())

    [sheep] = monitor.seen.flock
    try:
        if args.no_tail:
            monitor.follow(None, None)
        else:
            logs.tail(sheep, None, look)
    except KeyboardInterrupt:
        if not args.attach:
            again = f"`xp info --sig {sheep.xp.sig} -t` follows it again"
            raise KeyboardInterrupt(f"The job goes on. {again}.") from None
        cancel(registry, [sheep.xp], "its `xp launch --attach` was interrupted").check()
        raise KeyboardInterrupt("The job is cancelled.") from None
    [sheep] = monitor.seen.flock
    console.say(": ".join(filter(None, [f"XP {sheep.xp.sig} is {sheep.status}", sheep.reason])))
