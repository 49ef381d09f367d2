"""Asking before work is ended or deleted, with a question that names it."""

from collections.abc import Collection, Sequence

from dora_like import console
from dora_like.identity.names import name_of
from dora_like.registry import grids, labels
from dora_like.registry.store import Registry
from dora_like.shepherd.sheep import Sheep

_MOST_NAMED = 20


def ask(registry: Registry, flock: Sequence[Sheep], question: str, grid: str = "") -> bool:
    """List these XPs with what makes each worth keeping, and return True if the user agrees.

    `grid` is the one that the command is about, which need not be named.
    """
    tags = labels.read(registry).tags
    others = [name for name in grids.names(registry) if name != grid]

    def listing(sig: str) -> list[str]:
        return [name for name in others if grids.lists(registry, name, sig)]

    ordered = sorted(flock, key=lambda one: (one.xp.sig not in tags, not one.is_under_way))
    lines = [
        _line(one, tags.get(one.xp.sig, ()), listing(one.xp.sig)) for one in ordered[:_MOST_NAMED]
    ]
    if rest := ordered[_MOST_NAMED:]:
        tagged = sum(one.xp.sig in tags for one in rest)
        lines.append(f"  and {len(rest):,} more" + (f", {tagged:,} of them tagged" * bool(tagged)))
    return console.confirm("\n".join([*lines, question]))


def _line(sheep: Sheep, tags: Collection[str], listed_by: Collection[str]) -> str:
    facts = [str(sheep.status)]
    facts += [f"{sheep.gpu_hours:,.1f} GPU-hours"] if sheep.gpu_hours >= 0.05 else []
    facts += [f"tagged {', '.join(tags)}"] if tags else []
    facts += [f"in the grid {', '.join(listed_by)}"] if listed_by else []
    name = console.printable(name_of(sheep.xp.delta) or "(defaults)")
    return f"  {sheep.xp.sig}  {name}  ({'; '.join(facts)})"
