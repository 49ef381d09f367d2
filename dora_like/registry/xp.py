"""One experiment, and the one that this process is running."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dora_like import env
from dora_like.conf import DoraConfig
from dora_like.errors import XPError

if TYPE_CHECKING:
    from dora_like.registry.checkpoints import Checkpoints
    from dora_like.registry.link import Link

_entered: list["XP"] = []


class XP:
    """A config and the folder that holds its work. Building one touches no file.

    `delta` is in the order of the XP's name. `excluded` holds the excluded arguments that differ
    from their defaults, as JSON. `make_cfg` is called when `cfg` is first read.
    """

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
        return {**vars(self), "cfg": self.cfg, "_make_cfg": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"excluded": {}, **state})  # Dora's pickles have none.

    @cached_property
    def cfg(self) -> Any:
        return self._make_cfg() if self._make_cfg else None

    @property
    def folder(self) -> Path:
        return self.dora.dir / self.dora.xps / self.sig

    @property
    def code_folder(self) -> Path:
        return self.folder / "code" if self.dora.git_save else Path(".")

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
        from dora_like.registry.link import Link

        return Link(self.history, annotate=self.dora.annotate_metrics)

    @cached_property
    def checkpoints(self) -> "Checkpoints":
        from dora_like.registry.checkpoints import Checkpoints

        return Checkpoints(self.folder / "checkpoints", self.link)

    def should_stop(self) -> bool:
        """Whether to save and return. Every rank must call it, and all get the same answer."""
        # By name, because the answer needs torch.distributed, which sits above the registry.
        return bool(import_module("dora_like.distrib.stop").should_stop())

    @contextmanager
    def enter(self, stack: bool = False) -> Iterator[None]:
        """Make this the XP that `get_xp` returns. `stack` allows that inside another XP."""
        if _entered and not stack:
            raise XPError(f"XP {_entered[-1].sig} is running. Use `enter(stack=True)` inside it.")
        _entered.append(self)
        try:
            yield
        finally:
            _entered.pop()


def is_xp() -> bool:
    return bool(_entered)


def get_xp() -> XP:
    """The XP that is running."""
    if not _entered:
        raise NotInXP("no XP is running. Call `get_xp` under a decorated `main` or `xp.enter()`.")
    return _entered[-1]


class NotInXP(XPError, RuntimeError):
    """Programs written for Dora catch RuntimeError here."""


def to_absolute_path(path: Any) -> Any:
    """`path`, taken from where the command was typed. A string gives a string."""
    absolute = Path(env.ORIGINAL_DIR.get() or os.getcwd(), path)
    return str(absolute) if isinstance(path, str) else absolute
