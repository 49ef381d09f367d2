"""Which XPs share a ticket. No I/O."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from dora_like.errors import XPError
from dora_like.graphs import all_parents, once_each
from dora_like.shepherd.plan import Action, Wanted, wanted_of
from dora_like.shepherd.sheep import Sheep


def batches(
    actions: Sequence[Action], kind_of: Callable[[Wanted], Hashable], largest: int
) -> list[list[Action]]:
    """`actions` and the result have parents before their children.

    An array's members have the same parents. A pack's need not, and may be each other's, but two
    tickets must never wait for each other: so an XP lies deeper than its parents in other tickets.
    """
    groups: dict[tuple[int, Hashable], list[Action]] = {}
    places: dict[str, tuple[int, Hashable]] = {}
    families: dict[tuple[str, ...], int] = {}
    family_of = once_each(lambda parents: families.setdefault(parents, len(families)))
    above = once_each(lambda parents: {places.get(sig, (0, None)) for sig in parents})
    for action in actions:
        one = wanted_of(action)
        key = kind_of(one), one.entry, one.feed, None if one.pack else family_of(one.parents)
        depth = max((deep + (theirs != key) for deep, theirs in above(one.parents)), default=0)
        places[one.xp.sig] = depth, key
        groups.setdefault((depth, key), []).append(action)
    found = []
    for place in sorted(groups, key=lambda place: place[0]):
        group, first = groups[place], wanted_of(groups[place][0])
        largest_array = 1 if first.slurm.dependents else largest
        size = len(group) if first.pack else largest_array
        found += [group[start : start + size] for start in range(0, len(group), size)]
    return found


def parents_of(batch: Sequence[Action]) -> list[str]:
    """Those that are not in it."""
    if len(batch) == 1 or not batch or not wanted_of(batch[0]).pack:
        return [sig for action in batch[:1] for sig in wanted_of(action).parents]
    inside = {action.sheep.xp.sig for action in batch}
    return [sig for sig in all_parents(wanted_of(a).parents for a in batch) if sig not in inside]


def check_waits(batches: list[list[Action]], observed: Mapping[str, Sheep], most: int) -> None:
    """Refuse a child that would have to wait for more jobs than the backend allows."""
    jobs_of: dict[str, Sequence[object]] = {
        sig: [job_id.partition("_")[0] for job_id in sheep.live_ids]
        for sig, sheep in observed.items()
    }
    for number, batch in enumerate(batches):
        first = wanted_of(batch[0])
        count = len({one for sig in parents_of(batch) for one in jobs_of[sig]})
        if count > most:
            raise XPError(
                f"XP {first.xp.sig} would wait for {count:,} jobs or arrays, and Slurm takes "
                f"{most:,}. Nothing was submitted.\nGive its parents the same Slurm settings, "
                "so that they share arrays, or list it once most of them have completed."
            )
        coming = [(number, n) for n in range(1 + first.slurm.dependents)]
        jobs_of.update({action.sheep.xp.sig: coming for action in batch})
