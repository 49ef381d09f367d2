"""The programs whose XPs a grid lists: the project's `main`, other ones, and command lines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.lookup import Lookup
from dora_like.programs.command import files
from dora_like.programs.command.line import CommandLine, checked
from dora_like.programs.command.schema import main_for
from dora_like.programs.main import DecoratedMain
from dora_like.registry.states import State
from dora_like.runtime.xp import COMMAND, XP
from dora_like.shepherd.plan import Action, Entry, Wanted, wanted_of

_OF_A_PROGRAM = ("metrics", "wandb", "devices", "shutdown_timeout", "silent_minutes")


@dataclass(eq=False)
class Program:
    """Its XPs' arguments start with `argv`. The project's own `main` needs no `entry`."""

    main: DecoratedMain
    lookup: Lookup
    argv: list[str] = field(default_factory=list)
    entry: Entry | None = None


class Programs:
    def __init__(self, main: DecoratedMain, lookup: Lookup, root: Path) -> None:
        self.first, self._root = Program(main, lookup), root
        self._known: dict[object, Program] = {main: self.first}

    def get(self, program: Any, options: dict[str, Any]) -> Program:
        if not isinstance(program, DecoratedMain):
            options = {**self.first.main.command_options, **options}
            return self._of_command(checked(program, **options))
        if options:
            raise XPError(f"{next(iter(options))} is for a command. A decorated main has settings.")
        if program.target.startswith("__main__:"):
            raise XPError("a job imports `main` by name. Define it in a module of your project.")
        if program.dora.git_save and not self.first.main.dora.git_save:
            raise XPError(
                f"{program.target} sets git_save, but a grid's jobs go by the project's setting. "
                "Set it there too."
            )
        return self._known.get(program) or self._add(program, program, [])

    def of_xp(self, xp: XP) -> Program:
        """The one that an XP belongs to."""
        if COMMAND in dict(xp.delta):
            line = CommandLine.parse(xp.argv)
            return self._of_command(CommandLine(line.words, line.options))
        known = (one for one in self._known.values() if one.lookup.program == xp.origin.program)
        return next(known, self.first)

    def _of_command(self, line: CommandLine) -> Program:
        if known := self._known.get(key := tuple(line.argv())):
            return known
        return self._add(key, main_for(self.first.main.dora, self._root, line), line.argv())

    def _add(self, key: object, main: DecoratedMain, argv: list[str]) -> Program:
        lookup = main.lookup_beside(self.first.lookup)
        settings = {name: getattr(main.dora, name) for name in _OF_A_PROGRAM}
        entry = Entry(main.target, main.defaults_digest(), settings)
        self._known[key] = Program(main, lookup, argv, entry)
        return self._known[key]


def commands_of(wanted: Sequence[Wanted]) -> list[tuple[CommandLine, list[Wanted]]]:
    by_entry: dict[Entry | None, list[Wanted]] = {}
    for one in wanted:
        if one.xp.delta and one.xp.delta[0][0] == COMMAND:
            by_entry.setdefault(one.entry, []).append(one)
    return [(CommandLine.parse(some[0].xp.argv), some) for some in by_entry.values()]


def check_owners(actions: Sequence[Action]) -> None:
    """A job completes its XP, so one that borrows the XP may only follow a completed training."""
    for action in actions:
        xp = wanted_of(action).xp
        is_done = action.sheep.status is State.COMPLETED and not action.restarts
        if xp.is_borrowed and not is_done:
            raise XPError(
                f"only its own program, {xp.dora.share_xps_with}, can train XP {xp.sig}. "
                "Nothing was submitted.\nEvaluate it with `xp run`, or once it has completed."
            )


def check_commands(wanted: Sequence[Wanted], root: Path) -> None:
    for line, some in commands_of(wanted):
        if not all(one.slurm.setup or one.slurm.python for one in some):
            files.check_exists(line, root)
