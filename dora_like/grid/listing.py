"""The XPs that a grid file has listed.

A call only notes its arguments. They are looked up when a signature is read, or when the grid
file is done, so that a slip in a loop is refused before it has cost any time.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dora_like import console, hooks
from dora_like.conf import OF_A_WORKING_FOLDER, SlurmConfig
from dora_like.errors import XPError
from dora_like.graphs import once_each
from dora_like.identity.lookup import Lookup
from dora_like.identity.schema import NO_SLURM_CHANGES, SlurmChanges
from dora_like.programs.command.line import CommandLine, checked
from dora_like.programs.command.schema import main_for
from dora_like.programs.main import DecoratedMain
from dora_like.registry.packs import Pack, gpus_of_an_xp
from dora_like.runtime.xp import COMMAND, XP
from dora_like.shepherd.plan import EntryPoint, Feed, StoppingRule, Wanted

_READ_AHEAD = 250  # XPs. Their whole configs are in memory together.
_A_SIG = re.compile(r"(?<![.\w])[0-9a-f]{8,}\b")
_OF_A_PROGRAM = ("metrics", "wandb", "devices", "shutdown_timeout", "silent_minutes")


def located(error: XPError, line: str) -> XPError:
    return XPError(f"{_relative(line)}: {error}")


def _relative(line: str) -> str:
    return line.removeprefix(os.getcwd() + os.sep)


@dataclass
class Binding:
    """One `bind`, on top of those before it."""

    before: "Binding | None"
    values: list[Any]
    line: str
    argv: list[str] | None = None

    def chain(self) -> list["Binding"]:
        chain = [self]
        while chain[-1].before:
            chain.append(chain[-1].before)
        return chain

    def to_argv(self, main: DecoratedMain) -> list[str]:
        argv: list[str] = []
        for binding in reversed(self.chain()):
            if binding.argv is None:
                binding.argv = argv
                try:
                    for value in binding.values:
                        binding.argv = main.schema.merge(binding.argv, main.value_to_argv(value))
                except XPError as error:
                    raise located(error, binding.line) from None
            argv = binding.argv
        if hooks.SENT_FOLDER in " ".join(argv):
            argv = hooks.load("remote", "arguments").arguments_without_tree(argv)
        return argv

    def on(self, argv: list[str]) -> "Binding":
        """Return the same values, for a program whose arguments start with these."""
        binding = Binding(None, [], self.line, list(argv))
        for one in reversed(self.chain()):
            binding = Binding(binding, one.values, one.line)
        return binding

    def blame(self, error: XPError) -> str:
        """Return the line that bound the key which the error names first."""
        lines = {}
        for binding in reversed(self.chain()):
            for value in binding.values:
                keys = (
                    value if isinstance(value, Mapping) else re.findall(r"[\w.]+(?==)", str(value))
                )
                lines.update(dict.fromkeys(map(str, keys), binding.line))
        words = (word.rstrip(".") for word in re.findall(r"\w[\w./@]*", str(error)))
        return next((lines[word] for word in words if word in lines), self.line)


@dataclass(eq=False)
class ListedProgram:
    """Its XPs' arguments start with `argv`. The project's own `main` needs no `entry`."""

    main: DecoratedMain
    lookup: Lookup
    argv: list[str] = field(default_factory=list)
    entry: EntryPoint | None = None


class Programs:
    def __init__(self, main: DecoratedMain, lookup: Lookup, root: Path) -> None:
        self.first, self._root = ListedProgram(main, lookup), root
        self._known: dict[object, ListedProgram] = {main: self.first}

    def get(self, program: Any, options: dict[str, Any]) -> ListedProgram:
        if not isinstance(program, DecoratedMain):
            options = {**self.first.main.command_options, **options}
            return self._of_command(checked(program, **options))
        if options:
            raise XPError(f"{next(iter(options))} is for a command. A decorated main has settings.")
        if program.target.startswith("__main__:"):
            raise XPError("a job imports `main` by name. Define it in a module of your project.")
        return self._known.get(program) or self._add(program, program, [])

    def of_xp(self, xp: XP) -> ListedProgram:
        """Return the program that an XP belongs to."""
        if COMMAND in dict(xp.delta):
            line = CommandLine.parse(xp.argv)
            return self._of_command(CommandLine(line.words, line.options))
        known = (one for one in self._known.values() if one.lookup.program == xp.origin.program)
        return next(known, self.first)

    def _of_command(self, line: CommandLine) -> ListedProgram:
        if known := self._known.get(key := tuple(line.argv())):
            return known
        return self._add(key, main_for(self.first.main.dora, self._root, line), line.argv())

    def _add(self, key: object, main: DecoratedMain, argv: list[str]) -> ListedProgram:
        lookup = main.lookup_beside(self.first.lookup)
        settings = {
            name: getattr(main.dora, name) for name in (*_OF_A_PROGRAM, *OF_A_WORKING_FOLDER)
        }
        entry = EntryPoint(main.target, main.defaults_digest(), settings)
        self._known[key] = ListedProgram(main, lookup, argv, entry)
        return self._known[key]


@dataclass
class Handle:
    """An XP that a grid has listed."""

    _listing: "GridListing" = field(repr=False)
    _template: "Template" = field(repr=False)
    _xp: XP | None = None

    @property
    def xp(self) -> XP:
        if self._xp is None:
            self._listing.look_up()
        assert self._xp
        return self._xp

    @property
    def sig(self) -> str:
        return self.xp.sig

    @property
    def folder(self) -> Path:
        return self.xp.folder

    def __deepcopy__(self, _memo: object) -> "Handle":
        return self


class Template(NamedTuple):
    """All that a launcher gives the XPs that it lists."""

    program: ListedProgram
    binding: Binding
    slurm: SlurmConfig
    fixed: frozenset[str]  # The keys of `slurm` that the launcher or the command has set.
    parents: tuple[Handle | str, ...] = ()
    extends: str = ""
    stop_rule: StoppingRule | None = None  # XPs are compared if they share this very object.
    pack: Pack | None = None
    feed: Feed | None = None

    @property
    def argv(self) -> list[str]:
        return self.binding.to_argv(self.program.main)


class GridListing:
    """All that one grid has listed, each XP once."""

    def __init__(
        self, name: str, main: DecoratedMain, lookup: Lookup, slurm: SlurmConfig, root: Path,
        typed: Iterable[str] = (),
    ) -> None:  # fmt: skip
        """`typed` has the keys of `slurm` that the command has set."""
        self.main, self.programs = main, Programs(main, lookup, root)
        self.start = Template(self.programs.first, Binding(None, [], ""), slurm, frozenset(typed))
        self.name, self.root = name, root
        self.wanted: dict[str, Wanted] = {}
        self.calls: dict[str, list[Any]] = {}  # By a feature's key: what the grid asked of it.
        # What `after` was last called on, with what, and the parents that came of it.
        self.last_after: tuple[Any, tuple[Any, ...], Any] = None, (), ()
        self._handles: list[Handle] = []
        self._looked_up = 0
        self._lines: dict[str, str] = {}  # Where each XP was first listed.
        self._changed = once_each(_changed)
        self._signatures = once_each(_signatures)
        self._joined = once_each(lambda old, new: tuple(sorted({*old, *new})))

    def add(self, template: Template) -> Handle:
        if len(self._handles) >= (limit := self.main.schema.dora.max_grid_size):
            problem = f"this grid lists over {limit:,} XPs. If you mean it, raise `max_grid_size`."
            raise located(XPError(problem), template.binding.line)
        self._handles.append(Handle(self, template))
        return self._handles[-1]

    def look_up(self) -> None:
        """Find the XPs in the grid's order, since the first of two twins gives the signature."""
        with console.Progress("Reading the grid", len(self._handles) - self._looked_up) as progress:
            while self._looked_up < len(self._handles):
                handles = self._handles[self._looked_up : self._looked_up + _READ_AHEAD]
                templates = [handle._template for handle in handles]
                for program in dict.fromkeys(one.program for one in templates):
                    program.lookup.read_ahead(
                        [one.argv for one in templates if one.program is program]
                    )
                for handle in handles:
                    self._look_up(handle)
                    self._looked_up += 1
                    progress.advance()

    def counterparts(self, earlier: "GridListing") -> list[tuple[str, str]]:
        """Pair the signatures that two runs of one grid function got, call by call."""

        def calls(listing: GridListing) -> list[str]:
            # A fork changes the arguments that name it.
            return [_A_SIG.sub("", " ".join(one._template.argv)) for one in listing._handles]

        if calls(earlier) != calls(self):
            raise XPError(
                f"the grid {self.name} lists other XPs each time that its function is called, so "
                "--on_drift cannot be limited to some. Leave out the patterns and filters."
            )
        pairs = zip(earlier._handles, self._handles, strict=True)
        return [(old.sig, new.sig) for old, new in pairs]

    def _look_up(self, handle: Handle) -> None:
        template = handle._template
        argv = template.argv
        try:
            handle._xp = template.program.lookup.find(argv, template.extends)
        except XPError as error:
            raise located(error, template.binding.blame(error)) from None
        try:
            self.want(template, handle._xp)
        except XPError as error:
            raise located(error, template.binding.line) from None

    def want(self, template: Template, xp: XP) -> Wanted:
        program = template.program
        argv = xp.argv if xp.sig in program.lookup.differing else template.argv
        slurm = self.slurm_of(template, argv).consistent()
        if template.pack:
            template.pack.check(slurm)
        parents = self._signatures(template.parents)
        first = self.wanted.get(xp.sig)
        if first is None:
            first = self.wanted[xp.sig] = Wanted(
                xp, slurm, (), template.stop_rule, entry=program.entry, pack=template.pack,
                feed=template.feed,
            )  # fmt: skip
            self._lines[xp.sig] = template.binding.line
        else:
            self._refuse_other_gpus(first, slurm, template)
            if not template.stop_rule:  # It is listed again, to run in full.
                first.stop_rule = None
        if parents:
            first.parents = self._joined(first.parents, parents)
        return first

    def slurm_of(self, template: Template, argv: list[str]) -> SlurmConfig:
        """Return the launcher's settings, with what these arguments say about them."""
        changes = template.program.main.schema.slurm_changes(argv)
        if changes is NO_SLURM_CHANGES:
            return template.slurm
        return self._changed(template.slurm, template.fixed, changes)

    def _refuse_other_gpus(self, first: Wanted, slurm: SlurmConfig, template: Template) -> None:
        """A search may come upon a listed XP, and then takes it as it is."""
        before, now = gpus_of_an_xp(first.slurm, first.pack), gpus_of_an_xp(slurm, template.pack)
        if before != now and not (first.feed or template.feed):
            raise XPError(
                f"XP {first.xp.sig} is listed here with gpus={now}, and with gpus={before} at "
                f"{_relative(self._lines[first.xp.sig])}.\nThe number of GPUs is no part of a "
                "signature, so these are one XP. Drop one of them, or give each an argument of its "
                "own."
            )


def _changed(slurm: SlurmConfig, fixed: frozenset[str], changes: SlurmChanges) -> SlurmConfig:
    implied = {key: value for key, value in changes.implied.items() if key not in fixed}
    return slurm.updated({**implied, **changes.named})


def _signatures(parents: tuple[Handle | str, ...]) -> tuple[str, ...]:
    return tuple(one if isinstance(one, str) else one.sig for one in parents)
