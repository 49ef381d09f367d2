"""Searching for the settings with which a site takes a job that it has refused.

A site refuses for one rule at a time. So a change is built upon only if it gets a new refusal.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from dora_like.backends.slurm.sizing import Sizer
from dora_like.conf import SlurmConfig

Change = dict[str, Any]
_MOST_TRIES = 150
_FLAG_CHANGES: list[Change] = [
    {"ntasks": True},
    {"mem": None},
    {"cpus-per-task": None},
    {"ntasks-per-node": None},
    {"ntasks-per-node": None, "ntasks": True},
    {"ntasks-per-node": None, "cpus-per-task": None},
    {"ntasks-per-node": None, "cpus-per-task": None, "mem": None},
    {"gpus-per-node": True},
    {"gpus": True},
    {"gpus-per-task": True},
    {"mem-per-cpu": "2G"},
    {"requeue": None},
    {"nodes": None},
    {"signal": None},
    {"chdir": None},
    {"time": None},
    {"exclusive": True},
]


def find(slurm: SlurmConfig, sizer: Sizer, refusal_of: Callable[[SlurmConfig], str]) -> Change:
    """The fewest changes that get the job accepted, or none. `refusal_of` asks Slurm."""
    changes = list(_changes(slurm, sizer))
    heard, tries = {refusal_of(slurm)}, 0
    starts: deque[Change] = deque([{}])
    while starts:
        start = starts.popleft()
        for change in (_merged(start, change) for change in changes):
            if (tries := tries + 1) > _MOST_TRIES:
                return {}
            refusal = refusal_of(slurm.updated(_merged(slurm.asked(), change)))
            if not refusal:
                return _merged({"additional_parameters": slurm.additional_parameters}, change)
            if refusal not in heard:
                heard.add(refusal)
                starts.append(change)
    return {}


def _changes(slurm: SlurmConfig, sizer: Sizer) -> Iterator[Change]:
    limits, with_gpus = sizer.limits, [nodes for nodes in sizer.nodes if nodes.gpus]
    yield from ({"additional_parameters": flags} for flags in _FLAG_CHANGES)
    yield from ({"account": name} for name in limits.accounts())
    kinds = dict.fromkeys(kind for nodes in with_gpus for kind in nodes.gpus if kind)
    yield from ({"gpu_type": kind} for kind in kinds)
    yield from ({"partition": name} for name in [None, *limits.partitions()])
    yield from ({"qos": name} for name in limits.qos_names())
    if slurm.gpus and not with_gpus:  # Elsewhere this would only get a job with no GPU.
        yield {"additional_parameters": {"gres": None}}


def _merged(first: Change, second: Change) -> Change:
    key = "additional_parameters"
    flags = {**first.get(key, {}), **second.get(key, {})}
    others = {name: value for name, value in {**first, **second}.items() if name != key}
    return {**others, key: flags} if flags else others
