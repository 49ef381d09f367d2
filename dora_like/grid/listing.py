"""The XPs that a grid file has listed.

A call only notes its arguments. They are looked up when a signature is read, or when the grid
file is done, so that a slip in a loop is refused before it has cost any time.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dora_like import console
from dora_like.conf import SlurmConfig
from dora_like.early_stop.rungs import Bracket
from dora_like.errors import XPError
from dora_like.graphs import once_each
from dora_like.grid.binding import Binding, located
from dora_like.grid.programs import Program, Programs
from dora_like.identity.lookup import Lookup
from dora_like.programs.main import DecoratedMain
from dora_like.registry.packs import Pack
from dora_like.runtime.xp import XP
from dora_like.search.probes import Probes
from dora_like.search.records import Search
from dora_like.shepherd.plan import Feed, Wanted

_READ_AHEAD = 250  # XPs. Their whole configs are in memory together.


@dataclass
class Handle:
    """An XP that a grid has listed."""

    _listing: "Listing" = field(repr=False)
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

    program: Program
    binding: Binding
    slurm: SlurmConfig
    parents: tuple[Handle | str, ...] = ()
    extends: str = ""
    bracket: Bracket | None = None
    pack: Pack | None = None
    feed: Feed | None = None

    @property
    def argv(self) -> list[str]:
        return self.binding.to_argv(self.program.main)


class SearchCall(NamedTuple):
    """A search that a grid has listed. `template` is that of its trials, and holds `feed`."""

    search: Search
    probes: Probes
    feed: Feed
    template: Template


class Listing:
    """All that one grid has listed, each XP once."""

    def __init__(
        self, name: str, main: DecoratedMain, lookup: Lookup, slurm: SlurmConfig, root: Path
    ) -> None:
        self.main, self.slurm, self.programs = main, slurm, Programs(main, lookup, root)
        self.name = name
        self.searches: list[SearchCall] = []
        self.wanted: dict[str, Wanted] = {}
        self.brackets: list[Bracket] = []
        self.on_done = ""
        # What `after` was last called on, with what, and the parents that came of it.
        self.last_after: tuple[Any, tuple[Any, ...], Any] = None, (), ()
        self._handles: list[Handle] = []
        self._looked_up = 0
        self._signatures = once_each(_signatures)
        self._joined = once_each(lambda old, new: tuple(sorted({*old, *new})))

    def add(self, template: Template) -> Handle:
        if len(self._handles) >= (limit := self.main.schema.dora.max_grid_size):
            problem = f"this grid lists over {limit:,} XPs. If you mean it, raise `max_grid_size`."
            raise located(XPError(problem), template.binding.line)
        self._handles.append(Handle(self, template))
        return self._handles[-1]

    def look_up(self) -> None:
        """In the grid's order, since the first of two twins gives the signature."""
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

    def _look_up(self, handle: Handle) -> None:
        template = handle._template
        argv = template.argv
        try:
            handle._xp = template.program.lookup.find(argv, template.extends)
            self.want(template, handle._xp)
        except XPError as error:
            raise located(error, template.binding.blame(error)) from None

    def want(self, template: Template, xp: XP) -> Wanted:
        slurm, program, argv = template.slurm, template.program, template.argv
        if any("slurm." in argument for argument in argv):
            slurm = _with_arguments(slurm, program.main, argv)
        slurm.consistent()
        if template.pack:
            template.pack.check(slurm)
        parents = self._signatures(template.parents)
        first = self.wanted.get(xp.sig)
        if first is None:
            bracket = template.bracket
            rule = bracket.rule if bracket else None
            first = self.wanted[xp.sig] = Wanted(
                xp, slurm, (), rule, entry=program.entry, pack=template.pack, feed=template.feed
            )
            if bracket:
                bracket.sigs.append(xp.sig)
        elif first.stop_rule and not template.bracket:  # Listed again, to run in full.
            first.stop_rule = None
            for bracket in self.brackets:
                bracket.sigs = [sig for sig in bracket.sigs if sig != xp.sig]
        if parents:
            first.parents = self._joined(first.parents, parents)
        return first


def _with_arguments(slurm: SlurmConfig, main: DecoratedMain, argv: list[str]) -> SlurmConfig:
    plain, given = vars(main.schema.slurm()), vars(main.schema.slurm(argv))
    return slurm.updated({key: value for key, value in given.items() if value != plain[key]})


def _signatures(parents: tuple[Handle | str, ...]) -> tuple[str, ...]:
    return tuple(one if isinstance(one, str) else one.sig for one in parents)
