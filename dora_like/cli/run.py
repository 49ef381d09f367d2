"""`xp run`: one XP, in the foreground."""

import argparse
import sys

from dora_like.entry.project import Project
from dora_like.worker import foreground


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("argv", nargs="*", metavar="ARG", help="Hydra overrides, or after `--` the program's flags")
    add("-f", "--from_sig", "--sig", metavar="SIG", help="start from this XP's arguments")
    add("--force", action="store_true", help="run even beside another attempt of the XP")
    add("--on_drift", choices=("keep", "accept", "fork"), help="what to do if a default changed")


def run(args: argparse.Namespace, project: Project) -> int:
    main, argv = project.main, args.argv
    if main.schema.bypasses(argv):
        main.schema.bypass(main.main, argv)
        return 0
    if args.from_sig:
        argv = main.schema.merge(main.get_argv_from_sig(args.from_sig), argv)
    lookup = main.lookup(args.on_drift)
    xp = lookup.find(argv)
    lookup.check()
    lookup.commit()
    sys.argv[1:] = xp.argv
    return foreground.exit_status(
        lambda: foreground.run(main.registry, xp, lambda: main.run_xp(xp), force=args.force),
        main.dora.shutdown_timeout,
    )
