"""What each grid listed when it was last run.

`grids/NAME/` holds one link for each XP and nothing else, because real grid files list it.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from dora_like import console
from dora_like.errors import XPError, did_you_mean
from dora_like.registry import disk, files
from dora_like.registry.store import Registry


@dataclass
class Grid:
    sigs: list[str] = field(default_factory=list)  # In the grid file's order.
    found: dict[str, str] = field(default_factory=dict)  # The signature of each set of arguments.
    dropped: list[str] = field(default_factory=list)  # No longer listed, and maybe still live.
    parents: list[str] = field(default_factory=list)  # XPs of other grids that ours come after.
    asked: dict[str, int] = field(default_factory=dict)  # Checksums of each XP's job and parents.


def check_name(name: str) -> str:
    """Names are dotted, as modules are, so that none can point outside the registry."""
    parts = name.split(".")
    if not all(part and part.replace("-", "").replace("_", "").isalnum() for part in parts):
        raise XPError(f"{name!r} is not a grid's name. Name grids/sub/file.py as sub.file.")
    return name


def names(registry: Registry) -> list[str]:
    return sorted(files.list_folder(registry.dir / "grids"))


def lists(registry: Registry, name: str, sig: str) -> bool:
    return disk.exists(f"{registry.dir}/grids/{name}/{sig}")


def in_no_other(registry: Registry, name: str, sigs: Sequence[str]) -> list[str]:
    """Return those of these XPs that no grid but this one lists."""
    others = [other for other in names(registry) if other != name] if sigs else []
    listed = files.overlapped(lambda sig: any(lists(registry, one, sig) for one in others), sigs)
    return [sig for sig, is_listed in zip(sigs, listed, strict=True) if not is_listed]


def linked(registry: Registry, name: str) -> list[str]:
    return sorted(files.list_folder(f"{registry.dir}/grids/{name}"))


def _path(registry: Registry, name: str) -> str:
    return f"{registry.dir}/grid_records/{check_name(name)}.json"


def read_grid(registry: Registry, name: str) -> Grid:
    """The links stand in for a record that is damaged, or that Dora never wrote."""
    path = _path(registry, name)
    try:
        grid = files.read_as(Grid, path)
    except files.NewerFormat:
        raise
    except files.DamagedFile as error:
        console.warn(f"{error} Going by the links in {registry.dir}/grids/{name}.")
        grid = None
    return grid or Grid(linked(registry, name))


def members(registry: Registry, name: str) -> list[str]:
    """Return the signatures of a grid that has been run."""
    if check_name(name) not in (known := names(registry)):
        advice = did_you_mean(name, known) or f" `xp grid {name}` runs it."
        raise XPError(f"no grid named {name} has been run in {registry.dir}.{advice}")
    return list(dict.fromkeys([*read_grid(registry, name).sigs, *linked(registry, name)]))


def write_grid(registry: Registry, name: str, grid: Grid) -> None:
    """Links first: they are what keeps another grid from cancelling these XPs."""

    def unlink(sig: str) -> None:
        with suppress(OSError):
            os.unlink(f"{registry.dir}/grids/{name}/{sig}")

    link(registry, name, grid.sigs)
    files.write_record(_path(registry, name), vars(grid))
    files.overlapped(unlink, set(linked(registry, name)).difference(grid.sigs))


def link(registry: Registry, name: str, sigs: Iterable[str]) -> None:
    folder = f"{registry.dir}/grids/{check_name(name)}"
    xps = os.path.relpath(registry.xps, folder)

    def make(sig: str) -> None:
        with suppress(FileExistsError):
            os.symlink(f"{xps}/{sig}", f"{folder}/{sig}")

    try:
        disk.make_folders(folder)
        files.overlapped(make, set(sigs).difference(linked(registry, name)))
    except OSError as error:
        raise files.cannot_write(folder, error) from None
