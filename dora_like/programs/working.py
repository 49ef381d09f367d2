"""What each kind of program asks of its working folder."""

from collections.abc import Sequence

from dora_like.programs.command.line import COMMAND_MAIN, CommandLine
from dora_like.versions.working_folder import Wish


def wish_of(main: str, argv: Sequence[str], root: str, code: str) -> Wish:
    """Return what a program, which may be a command, asks of its working folder."""
    if main != COMMAND_MAIN:
        return Wish(root, code)
    return Wish(root, code, is_a_command=True, cwd=CommandLine.parse(argv).options.cwd)
