"""What `xp grid` was asked to do."""

from dataclasses import dataclass, field
from typing import Any

from dora_like.conf import DoraConfig


@dataclass
class RunGridArgs:
    """The flags of `xp grid`. `silent` prints nothing, and `jupyter` redraws a notebook's cell."""

    patterns: list[str] = field(default_factory=list)
    monitor: bool = True
    interval: float | None = None
    trim: int | None = None
    trim_last: bool = False
    silent: bool = False
    dry_run: bool = False
    cancel: bool = False
    clear: bool = False
    init: bool = False
    jupyter: bool = False
    folder: int | None = None
    log: int | None = None
    tail: int | None = None
    rank: int | None = None
    verbose: bool = False
    json: bool = False
    sort: str | None = None
    reverse: bool = False
    best: bool = False
    backend: str | None = None
    on_drift: str | None = None
    git_save: bool = True
    max_gpu_hours: float | None = None
    yes: bool = False
    rerun: bool = False
    where: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        DoraConfig(max_gpu_hours=self.max_gpu_hours)  # It refuses a value that guards nothing.


def opens_a_row(args: Any) -> bool:
    """To print its folder or its log, and do nothing else."""
    return (args.folder, args.log, args.tail) != (None, None, None)
