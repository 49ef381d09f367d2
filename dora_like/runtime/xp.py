"""One experiment, and the one that this process is running."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dora_like import env
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.registry import records
from dora_like.registry.store import Registry
from dora_like.runtime import stop

if TYPE_CHECKING:
    from dora_like.history.checkpoints import Checkpoints
    from dora_like.history.link import Link

_entered: list["XP"] = []
_is_joining = False


EXTENDS = "xp.extends"  # In the delta and the config of an XP that starts from another's work.
CODE = "xp.code"  # In those of a variant, whose code is part of its name.
COMMAND = "xp.command"  # In those of an XP whose program is a command line.


class Origin(NamedTuple):
    """The fields of an XP's record that tables need."""

    basis: str = ""
    program: str = ""


class XP:
    """A config and the folder that holds its work. Building one touches no file.

    `delta` is in the order of the XP's name. `excluded` holds the excluded arguments that differ
    from their defaults, as JSON. `make_cfg` is called when `cfg` is first read.
    """

    __module__ = "dora_like"  # Pickles name it by its public module, so that it can move.

    origin = Origin()
    has_program_cfg = False  # Its `cfg` is the program's own object, and not recorded data.
    values: Mapping[str, Any] = {}  # These recorded values replace today's in that object.
    damage = ""  # Why its config could not be checked against its record. It must not run then.
    is_inherited = False  # An ancestor of this process has entered it.
    is_borrowed = False  # The program that found it shares the XPs of another.

    def __init__(
        self,
        dora: DoraConfig,
        sig: str,
        argv: list[str],
        delta: list[tuple[str, Any]],
        excluded: dict[str, Any] | None = None,
        make_cfg: Callable[[], Any] | None = None,
    ) -> None:
        self.dora, self.sig, self.argv, self.delta = dora, sig, argv, delta
        self.excluded = excluded or {}
        self._make_cfg = make_cfg

    def __repr__(self) -> str:
        return f"XP({self.sig}, {self.argv})"

    def __getstate__(self) -> dict[str, Any]:
        """Users keep pickles for years, so our private classes go in as plain data."""
        state = {**vars(self), "cfg": self.cfg, "_make_cfg": None, "origin": tuple(self.origin)}
        if checkpoints := state.pop("checkpoints", None):
            state["checkpoints_kept"] = checkpoints.__getstate__()["kept"]
        if isinstance(self.cfg, records.Nested):
            state["flat_cfg"] = records.unnest(state.pop("cfg"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"excluded": {}, **state})  # Dora's pickles have none.
        self.origin = Origin(*self.origin)
        if kept := vars(self).pop("checkpoints_kept", None):
            self.checkpoints.keep(**{**kept, "mode": kept["mode"] or None})
        if "flat_cfg" in state:
            self.cfg = records.nest(vars(self).pop("flat_cfg"))

    @cached_property
    def cfg(self) -> Any:
        return self._make_cfg() if self._make_cfg else None

    @property
    def folder(self) -> Path:
        if "@" in self.sig:  # An earlier run.
            return Path(Registry(self.dora).folder(self.sig))
        return self.dora.dir / self.dora.xps / self.sig

    @property
    def code_folder(self) -> Path:
        return link if (link := self.folder / "code").is_symlink() else Path(".")

    @property
    def history(self) -> Path:
        return self.folder / self.dora.history

    @property
    def rendezvous_file(self) -> Path:
        return self.folder / self.dora.rendezvous_file

    @property
    def submitit(self) -> Path:
        return self.folder / self.dora.shep.submitit_folder

    @cached_property
    def link(self) -> "Link":
        from dora_like.history.link import Link

        return Link(self.history, annotate=self.dora.annotate_metrics)

    @cached_property
    def checkpoints(self) -> "Checkpoints":
        from dora_like.history.checkpoints import Checkpoints

        return Checkpoints(self.folder / "checkpoints", self.link)

    def should_stop(self) -> bool:
        """Whether to save and return. Every rank must call it, and all get the same answer."""
        return stop.should_stop()

    @contextmanager
    def enter(self, stack: bool = False) -> Iterator[None]:
        """Make this the XP that `get_xp` returns. `stack` allows that inside another XP."""
        if _entered and not stack and not _entered[-1].is_inherited:
            raise XPError(f"XP {_entered[-1].sig} is running. Use `enter(stack=True)` inside it.")
        _entered.append(self)
        try:
            yield
        finally:
            _entered.pop()


def is_xp() -> bool:
    return bool(_entered or _join_ancestors_xp())


def get_xp() -> XP:
    """The XP that is running."""
    if not is_xp():
        raise NotInXP("Not in a xp!")
    return _entered[-1]


def running_main() -> Any:
    """The decorated `main` that an ancestor of this process is running."""
    module, _, name = env.PARENT.get().split(" ")[1].partition(":")
    return getattr(import_module(module), name)


def _join_ancestors_xp() -> bool:
    """A command, or a child that multiprocessing has not forked, has inherited no memory."""
    global _is_joining
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = env.SIG.get() or (multiprocessing and multiprocessing.parent_process())
    is_ours = env.PARENT.get().partition(" ")[0] in ("", str(os.getpid()))
    if is_child and not is_ours and not _is_joining:
        _is_joining = True  # The program's import may ask too.
        try:
            _entered.extend(filter(None, [running_main().running_xp()]))
        finally:
            _is_joining = False
    return bool(_entered)


class NotInXP(XPError, RuntimeError):
    """Programs written for Dora catch RuntimeError here, and know it by its text."""

    advice = " Call `get_xp` under a decorated `main` or `xp.enter()`."


def to_absolute_path(path: Any) -> Any:
    """`path`, taken from where the command was typed. A string gives a string."""
    absolute = Path(env.ORIGINAL_DIR.get() or os.getcwd(), path)
    return str(absolute) if isinstance(path, str) else absolute


def read_xp(registry: Registry, sig: str) -> XP:
    """The XP as it was recorded. Its `cfg` is plain nested data, read on first use."""
    record = records.read_record(registry, sig)
    if record is None:
        raise records.missing(registry, sig)

    def make_cfg() -> records.Nested:
        declared = records.read_declarations(registry).of(record.program)
        return records.nest(records.read_config(registry, sig).amounts_to(declared, resolved=True))

    xp = XP(registry.dora, sig, record.argv, record.delta, record.excluded, make_cfg)
    xp.origin = Origin(record.basis, record.program)
    return xp
