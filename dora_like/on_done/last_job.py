"""A job that ends may be the last of a grid that has asked to be told."""

from collections.abc import Sequence

from dora_like import console
from dora_like.registry import files, grids
from dora_like.registry.store import Registry


def from_a_job(registry: Registry, sigs: Sequence[str], job_id: str) -> None:
    try:
        for name in files.list_folder(registry.dir / "on_done"):
            grid = grids.read_grid(registry, name)
            if not set(sigs).isdisjoint([*grid.sigs, *grid.parents]):
                from dora_like.on_done.command import tell_if_done  # Few jobs need all that.

                tell_if_done(registry, name, job_id)
    except Exception as error:
        console.say(f"xp: cannot see whether the grid has ended: {error}")
