"""What `xp grid` was asked to do."""

from dataclasses import dataclass, field
from typing import Any, Literal

from dora_like.errors import UsageError

Restart = Literal["", "deleted", "set aside"]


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


def restart_of(args: Any) -> Restart:
    """What becomes of the XPs' work before anything else: nothing, or what these flags say."""
    if args.clear and args.rerun:
        raise UsageError("--clear deletes the old work, and --rerun keeps it. Give one.")
    if args.clear:
        return "deleted"
    return "set aside" if args.rerun else ""


def opens_a_row(args: Any) -> bool:
    """To print its folder or its log, and do nothing else."""
    return (args.folder, args.log, args.tail) != (None, None, None)
