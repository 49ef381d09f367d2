"""What a plan could cost, and the guard on that. Its only I/O is a question to the user."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dora_like import console
from dora_like.backends.protocol import Shape
from dora_like.conf import SlurmConfig
from dora_like.errors import XPError
from dora_like.shepherd.plan import Wanted


class Share(NamedTuple):
    """`xps` XPs like this one, which together take `runs` runs of its job."""

    wanted: Wanted
    xps: int
    runs: float


def shares_of(sent: Sequence[Wanted]) -> list[Share]:
    """A packed XP has a part of a job. Slots that stay empty cost as much as full ones."""
    packs: dict[object, list[Wanted]] = {}
    for one in (one for one in sent if one.pack):
        packs.setdefault((one.pack, one.entry, one.feed, repr(one.slurm)), []).append(one)
    parts = {
        one.xp.sig: -(-len(some) // one.pack.slots) / len(some)
        for some in packs.values()
        for one in some
        if one.pack
    }
    return [Share(one, 1, parts.get(one.xp.sig, 1)) for one in sent]


def most_gpu_hours(slurm: SlurmConfig, minutes: int | None) -> tuple[float, float]:
    """Return the cost of one run to the time limit, and that with every timeout and retry."""
    if not slurm.gpus:
        return 0.0, 0.0
    once = slurm.gpus * minutes / 60 if minutes else float("inf")
    retries = slurm.max_failures if slurm.max_failures >= 0 else float("inf")
    return once, once * (1 + (slurm.dependents or slurm.max_num_timeout) + retries)


def guard(shares: Sequence[Share], shape_of: Callable[[Wanted], Shape], limit: float) -> None:
    """Raise if they could use over `limit` GPU-hours, unless the user agrees."""
    most = sum(
        most_gpu_hours(one.slurm, shape_of(one).minutes)[1] * runs for one, _, runs in shares
    )
    if most > limit:
        count = console.plural(sum(share.xps for share in shares), "XP")
        question = (
            f"{count} could use {hours(most)} GPU-hours, with every timeout and retry. "
            f"That is over max_gpu_hours={limit:g}. Submit them?"
        )
        if not console.confirm(question):
            raise XPError("the plan is over max_gpu_hours. Nothing was submitted.")


def hours(count: float) -> str:
    return "any number of" if count == float("inf") else f"{count:,.1f}".removesuffix(".0")
