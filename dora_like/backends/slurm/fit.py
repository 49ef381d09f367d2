"""From a number of GPUs to nodes, tasks, CPUs and memory. No I/O.

A default shrinks to fit the nodes and every limit. A value that the user set is never changed.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from dora_like.backends.protocol import DoesNotFit, Shape
from dora_like.backends.slurm import parse
from dora_like.conf import Default, SlurmConfig
from dora_like.console import plural
from dora_like.errors import XPError, did_you_mean

Per = Literal["job", "node", "cpu", "minute"]  # "minute": the resource times the job's minutes.
SINFO_FORMAT = "%P|%D|%c|%m|%G|%l|%f"
_ASSUMED_GPUS_PER_NODE = 8  # Where nothing says how many a node has.
_USABLE_MEMORY = 0.95  # Sites keep some of a node's memory for the system.
MEMORY_FLAGS = {"mem", "mem-per-cpu", "mem-per-gpu"}
_UNITS = {"time": "minutes", "cpus": "CPUs", "memory": "MB", "gpus": "GPUs", "nodes": "nodes"}


class Limit(NamedTuple):
    """`resource` is time (minutes), cpus, memory (MB), gpus or nodes. It is "jobs" or
    "submissions" only where none is allowed."""

    resource: str
    per: Per
    most: int
    owner: str  # Such as "QOS short".
    field: str = ""  # Slurm's name for it.


@dataclass(frozen=True)
class Nodes:
    """The nodes of one partition that are alike."""

    partition: str
    is_default: bool
    count: int
    cpus: int
    megabytes: int
    gpus: dict[str, int]
    minutes: int | None
    features: frozenset[str]

    def usable_gpus(self, slurm: SlurmConfig) -> int:
        return self.gpus.get(slurm.gpu_type, 0) if slurm.gpu_type else sum(self.gpus.values())


def read_nodes(sinfo: str) -> list[Nodes]:
    found = []
    for line in sinfo.splitlines():
        fields = line.strip().split("|")
        numbers = [field.rstrip("+") for field in fields[1:4]]
        if len(fields) == 7 and all(number.isdecimal() for number in numbers):
            name, gres, limit, features = fields[0], *fields[4:]
            count, cpus, megabytes = map(int, numbers)
            found.append(
                Nodes(
                    name.rstrip("*"), name.endswith("*"), count, cpus, megabytes, parse.gpus(gres),
                    parse.minutes(limit), frozenset(features.split(",")),
                )
            )  # fmt: skip
    return found


def as_sent(slurm: SlurmConfig, environ: Mapping[str, str]) -> SlurmConfig:
    """The settings that are left to fit, once `additional_parameters` and the site's variables
    have had their say."""
    extra = slurm.additional_parameters
    named: dict[str, Any] = {
        key: extra.get(key, getattr(slurm, key) or environ.get(f"SBATCH_{key.upper()}")) or None
        for key in ("partition", "account", "qos", "constraint")
    }
    if any(extra.get(flag) for flag in MEMORY_FLAGS) or "mem" in extra:
        named["mem_per_gpu"] = None
    if extra.get("cpus-per-gpu") or "cpus-per-task" in extra:
        named.update(cpus_per_gpu=None, cpus_per_task=_given(slurm, "cpus-per-task"))
    if "time" in extra:
        named["time"] = parse.minutes(str(extra["time"]))
    return replace(slurm, **named)


def _given(slurm: SlurmConfig, flag: str) -> int | None:
    """The number that `additional_parameters` has for this flag. Of a range, the least."""
    found = re.match(r"[1-9]\d*", str(slurm.additional_parameters.get(flag)))
    return int(found[0]) if found else None


def partitions_of(slurm: SlurmConfig, site: Sequence[Nodes]) -> list[str]:
    defaults = sorted({nodes.partition for nodes in site if nodes.is_default})
    return slurm.partition.split(",") if slurm.partition else defaults


def fit(slurm: SlurmConfig, site: Sequence[Nodes], limits: Sequence[Limit] = ()) -> Shape:
    guess, names = guess_shape(slurm, limits), partitions_of(slurm, site)
    known = sorted({nodes.partition for nodes in site})
    for name in names:
        if name not in known:
            advice = did_you_mean(name, known) or f" It has {', '.join(known)}."
            raise DoesNotFit(f"this cluster has no partition {name!r}.{advice}", guess)
    if not names:
        raise DoesNotFit(
            f"this cluster has no default partition. It has {', '.join(known)}.", guess
        )
    if slurm.additional_parameters.get("gres", True) in (None, False):
        unlisted = {slurm.gpu_type or "": slurm.gpus_per_node or _ASSUMED_GPUS_PER_NODE}
        site = [nodes if nodes.gpus else replace(nodes, gpus=unlisted) for nodes in site]
    for needed in (len(names), 1):
        shapes = []
        for count in node_counts(slurm):
            usable = [kinds for name in names if (kinds := _usable(slurm, count, site, name))]
            if len(usable) >= needed:
                kinds = [nodes for some in usable for nodes in some]
                shapes.append(shape_on(slurm, count, kinds, limits))
        if shapes:
            return min(shapes, key=lambda shape: len(shape.over))
    raise DoesNotFit(_explain(slurm, site, names), guess)


def guess_shape(slurm: SlurmConfig, limits: Sequence[Limit] = ()) -> Shape:
    counts = node_counts(slurm)
    most = slurm.gpus_per_node or _ASSUMED_GPUS_PER_NODE
    count = next((count for count in counts if slurm.gpus <= count * most), counts[0])
    return shape_on(slurm, count, [], limits)


def node_counts(slurm: SlurmConfig) -> list[int]:
    """Those that share the GPUs evenly, best first."""
    if nodes := _given(slurm, "nodes"):
        if slurm.gpus % nodes:
            raise XPError(f"gpus={slurm.gpus} is not a multiple of nodes={nodes}.")
        return [nodes]
    if slurm.gpus and slurm.gpus_per_node:
        if slurm.gpus > slurm.gpus_per_node and slurm.gpus % slurm.gpus_per_node:
            raise XPError(
                f"gpus={slurm.gpus} is not a multiple of gpus_per_node={slurm.gpus_per_node}."
            )
        return [max(1, slurm.gpus // slurm.gpus_per_node)]
    small = [n for n in range(1, math.isqrt(slurm.gpus) + 1) if slurm.gpus % n == 0]
    counts = {1, *small, *(slurm.gpus // n for n in small)}
    return sorted(counts, reverse=slurm.placement == "spread")


def _usable(slurm: SlurmConfig, count: int, site: Sequence[Nodes], partition: str) -> list[Nodes]:
    """The partition's nodes that can take a share, if there are enough of them."""
    kinds = [
        nodes
        for nodes in site
        if nodes.partition == partition
        and nodes.usable_gpus(slurm) >= slurm.gpus // count
        and _has_features(nodes, slurm.constraint)
        and not _excess(slurm, count, nodes)
    ]
    return kinds if sum(nodes.count for nodes in kinds) >= count else []


def _has_features(nodes: Nodes, constraint: str | None) -> bool:
    if not constraint or any(sign in constraint for sign in "[(*"):
        return True  # Slurm judges the richer forms.
    options = constraint.replace(",", "&").split("|")
    return any(nodes.features.issuperset(option.split("&")) for option in options)


def _excess(slurm: SlurmConfig, count: int, nodes: Nodes) -> str:
    """Which of the user's values is too much for these nodes, and what would fit."""
    shape = shape_on(slurm, count, [nodes])
    shares = max(shape.gpus_per_node, 1)
    if (shape.cpus_per_task or 1) * shape.tasks_per_node > nodes.cpus:
        key = "cpus_per_task" if slurm.cpus_per_task else "cpus_per_gpu"
        most = nodes.cpus // (shape.tasks_per_node if slurm.cpus_per_task else shares)
        return f"{key}={getattr(slurm, key)} is too many: at most {most} would fit"
    if (shape.megabytes_per_node or 0) > nodes.megabytes:
        most = nodes.megabytes // shares // 1024
        return f"mem_per_gpu={slurm.mem_per_gpu:g} is too much: at most {most} GB would fit"
    may_be_lifted = slurm.qos or "time" in slurm.additional_parameters
    if nodes.minutes and (shape.minutes or 0) > nodes.minutes and not may_be_lifted:
        return f"time={slurm.time} is too long: the limit is {nodes.minutes} minutes"
    return ""


def shape_on(
    slurm: SlurmConfig, count: int, kinds: Sequence[Nodes], limits: Sequence[Limit] = ()
) -> Shape:
    """On `count` nodes, each of which may be of any of these kinds."""
    per_node = slurm.gpus // count
    shares = max(per_node, 1)  # A CPU job gets what one GPU would.
    tasks = _given(slurm, "ntasks-per-node") or -(-(_given(slurm, "ntasks") or 0) // count)
    tasks = tasks or (1 if slurm.one_task_per_node else shares)
    caps = list(limits)
    for nodes in kinds:
        # A default takes no more than its GPU's part, or the node's other GPUs would sit idle.
        parts = max(sum(nodes.gpus.values()), 1)
        memory = int(nodes.megabytes * _USABLE_MEMORY) // parts
        caps.append(Limit("cpus", "node", nodes.cpus // parts * shares, ""))
        caps.append(Limit("memory", "node", memory * shares, ""))
        caps += [Limit("time", "job", nodes.minutes, "")] if nodes.minutes else []

    def most(resource: str, **amounts: int) -> list[int]:
        """What each cap leaves for one node. `amounts` has what it may be counted against."""
        ours = [cap for cap in caps if cap.resource == resource]
        by_node = [cap.most // count for cap in ours if cap.per == "job"]
        return by_node + [cap.most * amounts[cap.per] for cap in ours if amounts.get(cap.per)]

    cpus = (slurm.cpus_per_gpu or 0) * shares
    if isinstance(slurm.cpus_per_gpu, Default):
        cpus = min([cpus, *most("cpus", node=1)])
    cpus_per_task = slurm.cpus_per_task or (max(cpus // tasks, 1) if slurm.cpus_per_gpu else None)
    cpus = (cpus_per_task or 1) * tasks
    megabytes = math.ceil((slurm.mem_per_gpu or 0) * 1024) * shares
    if isinstance(slurm.mem_per_gpu, Default):
        megabytes = min([megabytes, *most("memory", node=1, cpu=cpus)])
    on_a_node = {"cpus": cpus, "memory": megabytes, "gpus": per_node, "nodes": 1}
    minutes = slurm.time
    if minutes and isinstance(slurm.time, Default):
        for cap in caps:
            if cap.resource == "time":
                minutes = min(minutes, cap.most)
            elif cap.per == "minute" and (used := on_a_node[cap.resource] * count):
                minutes = min(minutes, max(cap.most // used, 1))
    over = dict(_exceeded(limits, on_a_node, count, minutes or 0))
    return Shape(count, per_node, tasks, cpus_per_task, megabytes or None, minutes, over)


def _exceeded(
    limits: Sequence[Limit], on_a_node: Mapping[str, int], count: int, minutes: int
) -> Iterator[tuple[str, str]]:
    """For memory over a limit for each CPU, Slurm adds CPUs."""
    for resource, per, most, owner, _ in limits:
        if resource in ("jobs", "submissions"):
            yield resource, f"{owner} allows no {resource}"
            continue
        times = {"node": 1, "job": count, "minute": count * minutes, "cpu": 0}[per]
        if (minutes if resource == "time" else on_a_node[resource] * times) > most:
            unit = _UNITS[resource] + {"node": " a node", "minute": " times minutes"}.get(per, "")
            yield "time" if per == "minute" else resource, f"{owner} allows {most:,} {unit}"


def _explain(slurm: SlurmConfig, site: Sequence[Nodes], names: list[str]) -> str:
    def describe(name: str) -> str:
        kinds = [nodes for nodes in site if nodes.partition == name]
        return f"{name} ({'; '.join(sorted(set(map(_describe, kinds))))})"

    def fits(config: SlurmConfig, name: str) -> bool:
        return any(_usable(config, count, site, name) for count in node_counts(config))

    asked = " and ".join(map(describe, names))
    ours = [nodes for nodes in site if nodes.partition in names]
    bare = replace(slurm, cpus_per_task=None, cpus_per_gpu=None, mem_per_gpu=None, time=None)
    for count in node_counts(slurm):
        for nodes in (nodes for name in names for nodes in _usable(bare, count, site, name)):
            if excess := _excess(slurm, count, nodes):
                return f"{excess} in partition {asked}."
    if not any(_has_features(nodes, slurm.constraint) for nodes in ours):
        return f"no node of partition {asked} has constraint={slurm.constraint!r}."

    most = sum(nodes.count * nodes.usable_gpus(slurm) for nodes in ours)
    nearest = sorted(range(1, most + 1), key=lambda gpus: abs(gpus - slurm.gpus))[:64]
    free = replace(bare, gpus_per_node=None)
    sizes = [n for n in nearest if any(fits(replace(free, gpus=n), name) for name in names)]
    *some, last = [str(size) for size in sorted(sizes[:6])] or ["none"]
    advice = f"It can give {', '.join(some)} or {last}." if some else f"It can give {last}."
    if not any(nodes.gpus for nodes in ours):
        advice = "A CPU job has gpus=0."
    if not any(nodes.gpus for nodes in site):
        advice += (
            " If the nodes have GPUs that Slurm does not list, set gpus_per_node, and "
            'additional_parameters={"gres": None}.'
        )
    others = sorted({nodes.partition for nodes in site} - set(names))
    if other := next((name for name in others if fits(slurm, name)), None):
        advice += f" Partition {describe(other)} can give {slurm.gpus}."
    what = plural(slurm.gpus, f"{slurm.gpu_type} GPU" if slurm.gpu_type else "GPU")
    what += f" at {slurm.gpus_per_node} a node" if slurm.gpus_per_node else ""
    return f"{what} {'does' if slurm.gpus == 1 else 'do'} not fit partition {asked}.\n{advice}"


def _describe(nodes: Nodes) -> str:
    gpus = " and ".join(f"{count} {kind or 'GPUs'}" for kind, count in nodes.gpus.items())
    return f"{plural(nodes.count, 'node')} " + (f"of {gpus}" if gpus else "with no GPU")
