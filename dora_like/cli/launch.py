"""`xp launch`: submit one XP, outside any grid."""

import argparse
from contextlib import suppress

from dora_like import console
from dora_like.cli import options
from dora_like.entry.project import Project
from dora_like.errors import XPError
from dora_like.grid import acting, monitor
from dora_like.grid.submission import Submission
from dora_like.registry.recovery import read_or_recover_job
from dora_like.registry.states import SUCCEEDED
from dora_like.registry.store import Registry
from dora_like.report import logs
from dora_like.report.details import describe, details
from dora_like.report.rows import print_json
from dora_like.shepherd.plan import Wanted
from dora_like.shepherd.sheep import Sheep


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("argv", nargs="*", metavar="ARG", help="Hydra overrides, or after `--` the program's flags")
    add("-f", "--from_sig", "--sig", metavar="SIG", help="start from this XP's arguments")
    add("-a", "--attach", action="store_true", help="cancel the job when you press Ctrl-C")
    add("--no_tail", action="store_true", help="do not follow the log")
    add("-C", "--cancel", action="store_true", help="cancel the XP's job")
    add("--clear", action="store_true", help="delete the XP's work first; asks first")
    add("--check", action="store_true", help="exit 1 unless the XP ended COMPLETED or STOPPED")
    options.add_json(parser)
    options.add_submission(parser)


def run(args: argparse.Namespace, project: Project) -> int:
    main, argv = project.main, args.argv
    if args.from_sig:
        argv = main.schema.merge(main.get_argv_from_sig(args.from_sig), argv)
    lookup = main.lookup(args.on_drift)
    xp = lookup.find(argv)
    if args.clear or not args.cancel:  # Drift must not keep anyone from stopping a job.
        lookup.check()
    slurm, rules = main.schema.slurm(argv).updated(options.resources(args)), options.rules(args)
    wanted = [Wanted(xp, slurm, _parents(main.registry, xp.sig), in_full=False)]
    submission = Submission(
        main, lookup, project.root, wanted, wanted, "", args.backend or "", not args.no_git_save
    )
    if args.dry_run:
        return _preview(args, submission)
    acting.carry_out(submission, rules, args.cancel, args.clear, args.max_gpu_hours, args.yes)
    if not (args.cancel or args.json):
        console.say(describe(details(submission.flock[0])))
        if submission.flock[0].is_done() and not (args.clear or args.retry or args.replace_done):
            flag = "--replace_done" if submission.flock[0].status in SUCCEEDED else "--retry"
            console.say(f"It has ended. {flag} submits it again.")
    follows = args.attach or not (args.no_tail or args.json)
    if follows and not args.cancel and monitor.may_progress(submission):
        _follow(args, submission)
    [sheep] = submission.flock
    if args.json:
        print_json(details(sheep))
    return int(args.check and sheep.status not in SUCCEEDED)


def _parents(registry: Registry, sig: str) -> tuple[str, ...]:
    """An XP of a pipeline stays in it."""
    with suppress(XPError):  # The XP's state will name the damaged file.
        if job := read_or_recover_job(registry, sig):
            return tuple(job.parents)
    return ()


def _preview(args: argparse.Namespace, submission: Submission) -> int:
    from dora_like.grid.preview import Preview

    actions = acting.planned(submission, options.rules(args), args.cancel, args.clear)
    preview = Preview(submission, actions)
    text = "\n".join(filter(None, [args.verbose and preview.scripts(), preview.text()]))
    submission.lookup.commit()
    if args.json:
        print_json({**details(submission.flock[0]), **preview.fields(preview.actions[0])})
    else:
        print(text)
    return 0


def _follow(args: argparse.Namespace, submission: Submission) -> None:
    def look() -> Sheep:
        submission.observe()
        monitor.tend(submission)
        submission.flock[0].stuck = not monitor.may_progress(submission)
        return submission.flock[0]

    [sheep] = submission.flock
    try:
        if args.no_tail:
            monitor.follow(submission, None, None)
        else:
            logs.tail(sheep, None, look)
    except KeyboardInterrupt:
        if args.attach:
            submission.shepherd.cancel([sheep.xp], "its `xp launch --attach` was interrupted")
            console.say("\nThe job is cancelled.")
        else:
            console.say(f"\nThe job goes on. `xp info --sig {sheep.xp.sig} -t` follows it again.")
        raise
    [sheep] = submission.flock
    console.say(": ".join(filter(None, [f"XP {sheep.xp.sig} is {sheep.status}", sheep.reason])))
