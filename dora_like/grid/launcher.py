"""What a grid file lists its XPs with.

A call only notes its arguments. They are looked up when a signature is read, or when the grid
file is done, so that a slip in a loop is refused before it has cost any time.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dora_like import console
from dora_like.conf import SlurmConfig
from dora_like.entry.lookup import Lookup
from dora_like.entry.main import DecoratedMain
from dora_like.errors import XPError
from dora_like.registry.rungs import Bracket, StopRule
from dora_like.registry.xp import XP
from dora_like.shepherd.plan import Wanted

_IMMUTABLE = frozenset({int, float, str, bool, type(None)})
_READ_AHEAD = 250  # XPs. Their whole configs are in memory together.


def _caller() -> str:
    """The line of the grid file that called the launcher."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _located(error: XPError, line: str) -> XPError:
    return XPError(f"{line.removeprefix(os.getcwd() + os.sep)}: {error}")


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
                    raise _located(error, binding.line) from None
            argv = binding.argv
        return argv

    def blame(self, error: XPError) -> str:
        """The line that bound the key which the error names first."""
        lines = {}
        for binding in reversed(self.chain()):
            for value in binding.values:
                keys = (
                    value if isinstance(value, Mapping) else re.findall(r"[\w.]+(?==)", str(value))
                )
                lines.update(dict.fromkeys(map(str, keys), binding.line))
        words = (word.rstrip(".") for word in re.findall(r"\w[\w./@]*", str(error)))
        return next((lines[word] for word in words if word in lines), self.line)


@dataclass
class Handle:
    """An XP that a grid has listed."""

    _listing: "Listing" = field(repr=False)
    _launcher: "Launcher" = field(repr=False)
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


class Listing:
    """All that one grid has listed, each XP once."""

    def __init__(self, main: DecoratedMain, lookup: Lookup, slurm: SlurmConfig) -> None:
        self.main, self.lookup, self._slurm = main, lookup, slurm
        self.wanted: dict[str, Wanted] = {}
        self.brackets: list[Bracket] = []
        self._handles: list[Handle] = []
        self._looked_up = 0

    def add(self, launcher: "Launcher") -> Handle:
        if len(self._handles) >= (limit := self.main.schema.dora.max_grid_size):
            problem = f"this grid lists over {limit:,} XPs. If you mean it, raise `max_grid_size`."
            raise _located(XPError(problem), _caller())
        self._handles.append(Handle(self, launcher))
        return self._handles[-1]

    def look_up(self) -> None:
        """In the grid's order, since the first of two twins gives the signature."""
        with console.Progress("Reading the grid", len(self._handles) - self._looked_up) as progress:
            while self._looked_up < len(self._handles):
                handles = self._handles[self._looked_up : self._looked_up + _READ_AHEAD]
                self.lookup.read_ahead([h._launcher._binding.to_argv(self.main) for h in handles])
                for handle in handles:
                    self._look_up(handle)
                    self._looked_up += 1
                    progress.advance()

    def _look_up(self, handle: Handle) -> None:
        launcher = handle._launcher
        binding, slurm = launcher._binding, launcher._slurm
        argv = binding.to_argv(self.main)
        try:
            xp = handle._xp = self.lookup.find(argv)
            if any("slurm." in argument for argument in argv):
                slurm = self._with_arguments(slurm, argv)
        except XPError as error:
            raise _located(error, binding.blame(error)) from None
        parents = [one if isinstance(one, str) else one.sig for one in launcher._parents]
        first = self.wanted.get(xp.sig)
        if first is None:
            bracket = launcher._bracket
            first = self.wanted[xp.sig] = Wanted(xp, slurm, (), bracket.rule if bracket else None)
            if bracket:
                bracket.sigs.append(xp.sig)
        elif first.stop_rule and not launcher._bracket:  # Listed again, to run in full.
            first.stop_rule = None
            for bracket in self.brackets:
                bracket.sigs = [sig for sig in bracket.sigs if sig != xp.sig]
        if parents:
            first.parents = tuple(sorted({*first.parents, *parents}))

    def _with_arguments(self, slurm: SlurmConfig, argv: list[str]) -> SlurmConfig:
        plain, given = vars(self.main.schema.slurm()), vars(self.main.schema.slurm(argv))
        return slurm.updated({key: value for key, value in given.items() if value != plain[key]})


class Launcher:
    """Arguments are keywords, dicts, raw strings, or lists of those. A later one wins.

    Each method gives a new launcher. Its form that ends in `_` changes this one.
    """

    def __init__(self, listing: Listing) -> None:
        self._listing, self._slurm = listing, listing._slurm
        self._binding = Binding(None, [], "")
        self._parents: tuple[Handle | str, ...] = ()
        self._bracket: Bracket | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Handle:
        """List one XP."""
        return self._listing.add(self.bind(*args, **kwargs))

    def bind(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        return self._copy().bind_(*args, **kwargs)

    def bind_(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        values = list(map(_frozen, (*args, kwargs) if kwargs else args))
        self._binding = Binding(self._binding, values, _caller())
        return self

    def slurm(self, **values: Any) -> "Launcher":
        return self._copy().slurm_(**values)

    def slurm_(self, **values: Any) -> "Launcher":
        try:
            self._slurm = self._slurm.updated(values)
        except XPError as error:
            raise _located(error, _caller()) from None
        return self

    def after(self, *parents: "Handle | XP | str") -> "Launcher":
        """XPs listed with the result start once these have completed."""
        child = self._copy()
        for parent in parents:
            if not isinstance(parent, Handle | XP | str):
                problem = (
                    f"after() takes what `launcher(...)` returns, or a signature: not {parent!r}."
                )
                raise _located(XPError(problem), _caller())
            child._parents += (parent.sig if isinstance(parent, XP) else parent,)
        return child

    def early_stop(
        self, metric: str | None, mode: str = "min", grace: int = 1, factor: int = 3
    ) -> "Launcher":
        return self._copy().early_stop_(metric, mode, grace, factor)

    def early_stop_(
        self, metric: str | None, mode: str = "min", grace: int = 1, factor: int = 3
    ) -> "Launcher":
        """Compare the XPs listed from here on, and stop the worse ones. None ends that."""
        try:
            rule = None if metric is None else StopRule(metric, mode, grace, factor)
        except XPError as error:
            raise _located(error, _caller()) from None
        self._bracket = Bracket(rule, []) if rule else None
        self._listing.brackets += [self._bracket] if self._bracket else []
        return self

    @contextmanager
    def job_array(self) -> Iterator[None]:
        """For grids written for Dora. XPs go out in arrays with or without it."""
        yield

    def _copy(self) -> "Launcher":
        """Quicker than `copy.copy`, and every XP of a grid pays for one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _frozen(value: Any) -> Any:
    """The grid file may change a list or a dict after it has passed it."""
    if type(value) is dict:
        return {key: v if type(v) in _IMMUTABLE else _frozen(v) for key, v in value.items()}
    return deepcopy(value) if isinstance(value, list | tuple | set | Mapping) else value
