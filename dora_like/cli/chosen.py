"""Which program the words of `xp run` or `xp launch` are for."""

import argparse
import os
import shutil
from collections.abc import Sequence

from dora_like.errors import XPError
from dora_like.programs.command.line import CommandLine, checked
from dora_like.programs.command.overriding import overridden
from dora_like.programs.command.schema import main_for
from dora_like.programs.location import NoProject
from dora_like.programs.main import DecoratedMain
from dora_like.programs.project import Project
from dora_like.registry.attempts import read_attempts
from dora_like.runtime.xp import COMMAND


def program(args: argparse.Namespace, project: Project) -> tuple[DecoratedMain, list[str]]:
    """Return the program and its arguments."""
    main, argv = _program(args, project)
    if project.variant:
        main.name_xps_by(project.variant)
    return main, argv


def _program(args: argparse.Namespace, project: Project) -> tuple[DecoratedMain, list[str]]:
    if args.from_sig and COMMAND in dict((earlier := project.xp(args.from_sig)).delta):
        # Its options may have changed since it was registered.
        starts = [one.start for one in read_attempts(project.registry, earlier.sig)]
        argv = next((s.argv for s in reversed(starts) if s.argv and not s.evaluates), earlier.argv)
        line = overridden(CommandLine.parse(argv), args.argv)
        return main_for(project.host.dora, project.root, line), line.argv()
    if args.from_sig:
        main = project.main
        # A new variant gets the defaults of its own code, and not those that SIG has recorded.
        is_new_variant = getattr(args, "variant", False)
        argv = earlier.argv if is_new_variant else main.get_argv_from_sig(args.from_sig)
        return main, main.schema.merge(argv, args.argv)
    if not _is_command(args.argv, project):
        return project.main, args.argv
    project.start_here_if_none()
    options = {**project.host.command_options, "cwd": os.path.relpath(".", project.root)}
    line = checked(args.argv, **options)
    return main_for(project.host.dora, project.root, line), line.argv()


def _is_command(words: Sequence[str], project: Project) -> bool:
    """Words that the project's `main` accepts are its own."""
    if not words or words[0].startswith(("-", "+", "~")) or "=" in words[0]:
        return False
    try:
        if not project.has_main:
            return True
    except NoProject:
        return True
    if not shutil.which(words[0]):
        return False
    schema = project.main.schema
    try:
        return not (schema.bypasses(words) or schema.describe(words))
    except XPError:
        return True
