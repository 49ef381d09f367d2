"""`xp launch`: submit one XP, outside any grid."""

import argparse

from dora_like import console
from dora_like.cli import options
from dora_like.entry.project import Project
from dora_like.errors import XPError
from dora_like.grid.submission import Submission
from dora_like.registry.states import SUCCEEDED
from dora_like.report import logs
from dora_like.report.details import describe, details
from dora_like.report.rows import print_json
from dora_like.shepherd.plan import Wanted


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
    lookup.check()
    wanted = [Wanted(xp, main.schema.slurm(argv).updated(options.resources(args)), in_full=False)]
    submission = Submission(
        main, lookup, project.root, wanted, wanted, "", args.backend or "", not args.no_git_save
    )
    if args.dry_run:
        return _preview(args, submission)
    if args.clear:
        if not (args.yes or console.confirm(f"Delete the checkpoints and metrics of {xp.sig}?")):
            raise XPError("nothing was cleared.")
        submission.shepherd.clear([xp])
    if args.cancel:
        console.say("Cancelled." if submission.shepherd.cancel([xp]) else "It has no live job.")
        submission.observe()
    else:
        limit = main.dora.max_gpu_hours if args.max_gpu_hours is None else args.max_gpu_hours
        submission.apply(options.rules(args), limit, args.yes)
        if not args.json:
            console.say(describe(details(submission.flock[0])))
        if submission.flock[0].may_change and (args.attach or not (args.no_tail or args.json)):
            _follow(args, submission)
    [sheep] = submission.flock
    if args.json:
        print_json(details(sheep))
    return int(args.check and sheep.status not in SUCCEEDED)


def _preview(args: argparse.Namespace, submission: Submission) -> int:
    from dora_like.grid.preview import Preview

    preview = Preview(submission, submission.plan(options.rules(args)))
    text = "\n".join(filter(None, [args.verbose and preview.scripts(), preview.text()]))
    submission.lookup.commit()
    if args.json:
        print_json({**details(submission.flock[0]), **preview.fields(preview.actions[0])})
    else:
        print(text)
    return 0


def _follow(args: argparse.Namespace, submission: Submission) -> None:
    from dora_like.grid.monitor import follow

    [sheep] = submission.flock
    try:
        if args.no_tail:
            follow(submission, lambda _: None, None)
        else:
            logs.tail(sheep, None, lambda: submission.tend() if not sheep.live_ids else None)
    except KeyboardInterrupt:
        if args.attach:
            submission.shepherd.cancel([sheep.xp], "its `xp launch --attach` was interrupted")
            console.say("\nThe job is cancelled.")
        else:
            console.say(f"\nThe job goes on. `xp info --sig {sheep.xp.sig} -t` follows it again.")
        raise
    submission.observe()
    [sheep] = submission.flock
    console.say(": ".join(filter(None, [f"XP {sheep.xp.sig} is {sheep.status}", sheep.reason])))
