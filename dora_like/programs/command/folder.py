"""Where a command works, and how it finds the project's files from there."""

import os
from collections.abc import Sequence
from pathlib import Path

from dora_like import env
from dora_like.programs.command.line import COMMAND_MAIN, CommandLine
from dora_like.registry.attempts import Attempt
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.versions.working import working_folder
from dora_like.versions.working.borrowing import FolderRequest

_SCRIPTS = (".py", ".sh", ".bash", ".R", ".jl", ".js", ".lua", ".pl", ".rb")


def wish_of(main: str, argv: Sequence[str], root: str, code: str) -> FolderRequest:
    """Return what a program, which may be a command, asks of its working folder."""
    if main != COMMAND_MAIN:
        return FolderRequest(root, code)
    line = CommandLine.parse(argv)
    return FolderRequest(root, code, True, line.options.cwd, (*line.words, *line.raw, *line.last))


def provide_folder(xp: XP, root: Path) -> None:
    """Give a command under `xp run` its working folder, which borrows from the checkout."""
    registry, attempt = Registry(xp.dora), Attempt.read(env.ATTEMPT.get())
    if working_folder.is_wanted(registry, attempt):
        working_folder.provide(registry, attempt, wish_of(COMMAND_MAIN, xp.argv, str(root), ""))


def naming_the_working_files(words: list[str], cwd: Path, xp: XP) -> list[str]:
    """A script that is given by its path in the checkout must run as it was submitted too. In the
    XP's folder, a command must still find the project's files that it names."""
    words, work = list(words), working_folder.current()
    for index, word in enumerate(words if work else []):
        if os.path.isabs(word) and (index == 0 or word.endswith(_SCRIPTS)):
            parent, name = os.path.split(word)
            inside = os.path.relpath(f"{os.path.realpath(parent)}/{name}", work["checkout"])
            saved = f"{work['source']}/{inside}"
            if not inside.startswith("..") and os.path.realpath(saved) == saved:
                words[index] = f"{work['top']}/{inside}" if os.path.isfile(saved) else word
    for index, word in enumerate(words if xp.dora.work_in_folder else []):
        flag, equals, name = word.rpartition("=") if word.startswith("-") else ("", "", word)
        if (index or "/" in word) and os.path.isfile(cwd / name):
            words[index] = f"{flag}{equals}{cwd / name}"
    return words
