"""Putting a command in the code of a variant: the present code, or that of `-f SIG`.

A process can import a program only once, and this one must import it from the snapshot. So
whatever needs the checkout's program, such as finding the registry, happens in a child.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from dora_like import console
from dora_like.conf import DoraConfig
from dora_like.errors import UsageError, XPError
from dora_like.identity.messages import some
from dora_like.identity.variants import Variant, code_of
from dora_like.process.tracebacks import show_error
from dora_like.programs.project import Project
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP, read_xp


def enter_present_code(args: argparse.Namespace, project: Project) -> None:
    _enter(project, partial(_save, args, project))


def _save(args: argparse.Namespace, project: Project) -> Variant:
    from dora_like.cli import chosen
    from dora_like.grid.explorer import grid_folders
    from dora_like.programs.command.line import CommandLine
    from dora_like.versions import variants

    main, argv = chosen.program(args, project)
    if main.schema.bypasses(argv):
        raise UsageError("these arguments name no XP, so there is no variant to launch.")
    grids = grid_folders(project, main.dora.grid_package).values()
    line = CommandLine.parse(argv) if main.schema.program else None
    scripts = [project.root / line.options.cwd / word for word in line.words[:2]] if line else []
    return variants.save(main.dora, project.root, list(grids), scripts)


def warn_of_unnamed_changes(project: Project, registry: Registry, xp: XP) -> None:
    """A user who has edited only data may expect a new variant."""
    from dora_like.versions import variants

    assert project.variant
    with suppress(XPError):  # It is new, or its state names a damaged file.
        if names := variants.unnamed_changes(registry, xp, project.variant, project.root):
            console.warn(
                f"{some(names)} changed since XP {xp.sig} was submitted, but only source and "
                "config files make a new variant.\n"
                "--rerun starts this one again, and keeps its old run."
            )


def enter_code_of(prefix: str, project: Project) -> None:
    """Do nothing unless this XP is a variant."""
    _ = project.root  # It raises if there is no project.
    with suppress(XPError):  # The usual case needs no second import.
        registry = Registry(project.dora_as_last_seen())
        if not code_of(read_xp(registry, registry.find(prefix)).delta):
            return
    _enter(project, partial(_variant_of, prefix, project))


def _variant_of(prefix: str, project: Project) -> Variant | None:
    from dora_like.versions import variants

    xp = project.xp(prefix)
    return variants.of_xp(project.registry, xp, project.root) if code_of(xp.delta) else None


def _enter(project: Project, find: Callable[[], Variant | None]) -> None:
    """Enter the variant that a child finds. If the child fails, it shows the error itself."""
    sys.stdout.flush()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        _answer(project, find, writer)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.readline()  # A process that the import has started may hold the pipe open.
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status or not answer:
        raise SystemExit(max(status, 1))
    variant, settings = json.loads(answer)
    if variant:
        project.enter_variant(Variant(**variant), DoraConfig().update(settings))


def _answer(project: Project, find: Callable[[], Variant | None], writer: int) -> NoReturn:
    status = 1
    try:
        variant = find()
        with open(writer, "w") as pipe:
            print(json.dumps([variant and vars(variant), project.dora.to_json()]), file=pipe)
        status = 0
    except (Exception, SystemExit) as error:
        show_error(error)
        status = error.exit_code if isinstance(error, XPError) else 1
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
