"""Where an XP's program would begin today, for an XP whose own records do not say what it used."""

import os
import re

from dora_like.programs.command.line import CommandLine
from dora_like.programs.project import Project
from dora_like.runtime.xp import COMMAND, XP
from dora_like.versions.comparing.accepting import EntryPoints
from dora_like.versions.recording import named


def entry_points(project: Project, xp: XP) -> EntryPoints:
    """This imports the project's `main`, unless the XP is a command's."""
    root = str(project.root)
    if COMMAND in dict(xp.delta):
        line = CommandLine.parse(xp.argv)
        folder = os.path.normpath(f"{root}/{line.options.cwd}")
        values = list(named.in_command(line.to_run(str(xp.folder), xp.sig), folder, root))
        declared = [*project.dora.inputs, *line.options.inputs]
        return EntryPoints([], [*named.paths(values, [folder]), *declared], _words(values))
    main = project.main
    module = xp.origin.program.partition(":")[0] or main.main.__module__
    typed = EntryPoints([module], list(main.dora.inputs), _words([*xp.argv, *xp.delta]))
    if module not in (main.main.__module__, main.target.partition(":")[0]):
        return typed
    if not (today := main.get_xp_from_sig(xp.sig.partition("@")[0])).has_program_cfg:
        return typed
    found = list(main.schema.all_values(today))
    paths = [*named.paths(found, [root]), *main.dora.inputs]
    return EntryPoints([module], paths, _words(found), main.schema.layers(today))


def _words(values: object) -> list[str]:
    """Return the dotted names among these values."""
    return re.findall(r"\b\w+(?:[.:]\w+)+", str(values))
