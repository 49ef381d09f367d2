"""Reading what Slurm prints. Lines that are not Slurm's, such as banners, are passed over."""

import re
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dora_like.backends.protocol import JobStatus
from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Receipt
from dora_like.registry.states import State

_JOB_ID = re.compile(r"(\d+)(?:_(\d+)|_\[([\d,:-]+)(?:%\d+)?\]|\+\d+)?")
_RANGE = re.compile(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?")
_SAME_END = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY")
_OTHER_ENDS = ("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE")
_WAITS = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_SUBMITTED = re.compile(r"^Submitted batch job (\d+)(?: on cluster (\S+))?\s*$", re.MULTILINE)
_PARSABLE = re.compile(r"^(\d+)(?:;(\S+))?\s*$", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)(?=$|[,(])")
# Reasons for which a job pends on a limit, as in QOSMaxCpuPerJobLimit or AssocGrpGRES.
_LIMIT = re.compile(r"(?:QOS|Assoc|Partition|Max)\w*")
_ON_ONE_JOB = re.compile(r"PerJob|PerNode|^QOSMin|^MaxMemPerLimit|^Partition(?:Time|Node)Limit")
_RESOURCES = {
    "Wall|Time|Minutes": "time", "Cpu": "cpus", "Mem": "memory", "GRES": "gpus",
    "Billing": "billing", "(?<!Per)Node": "nodes", "(Max|Grp)Jobs": "jobs",
}  # fmt: skip
_CAUSES = {"Dependency": Cause.DEPENDENCY, "COMPLETING": Cause.ENDING}
_NEVER = {
    "PartitionConfig": "size", "BadConstraints": "size", "QOSNotAllowed": "qos",
    "AccountNotAllowed": "account",
}  # fmt: skip


class Row(NamedTuple):
    name: str
    member: int | None  # Its index in an array.
    seen: JobStatus


def job_rows(output: str) -> Iterator[Row]:
    """Lines of `ID|STATE|REASON|NAME`, with one row for each member of an array. A space and the
    job's start may follow the state."""
    for line in output.splitlines():
        fields = line.strip().split("|", 3)
        match = _JOB_ID.fullmatch(fields[0]) if len(fields) == 4 and fields[1] else None
        if not match:
            continue
        word, _, start = fields[1].partition(" ")
        state, reason = job_state(word, fields[2])
        expected = moment(start) if state is State.PENDING else None
        limit = awaited_limit(reason if state is State.PENDING else "")
        said = (state, reason, *limit, _CAUSES.get(reason, Cause.NONE), expected)
        base, member, ranges = match.groups()
        if member is None and ranges is None:
            yield Row(fields[3], None, JobStatus(base, *said))
            continue
        for index in indices(ranges) if ranges else [int(member)]:
            yield Row(fields[3], index, JobStatus(f"{base}_{index}", *said))


@lru_cache
def moment(text: str) -> float | None:
    """Slurm's commands print times in the caller's zone, and N/A where there is none."""
    try:
        return time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S"))
    except (ValueError, OverflowError):
        return None


def indices(ranges: str) -> Iterator[int]:
    """`1,3-15:4` is 1, 3, 7, 11 and 15."""
    for first, last, step in _RANGE.findall(ranges):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


@lru_cache
def job_state(text: str, reason: str) -> tuple[State, str]:
    """Only the listed end states are final. A state that we have never heard of is alive."""
    name = text.split()[0].rstrip("+") if text.strip() else ""
    name = "OUT_OF_MEMORY" if name.startswith("OUT_OF_ME") else name
    reason = "" if reason in ("None", "(null)") else reason
    if name in _SAME_END:
        return State(name), reason
    if name in _OTHER_ENDS:
        return State.FAILED, name
    if name in _WAITS:
        return State.PENDING, reason or ("" if name == "PENDING" else name)
    if name in ("SUSPENDED", "STOPPED"):
        return State.SUSPENDED, ""
    return State.RUNNING, "" if name == "RUNNING" else name


@lru_cache
def awaited_limit(reason: str) -> tuple[str, bool]:
    """The resource whose limit a pending job waits on, and whether waiting is hopeless."""
    if reason in _NEVER:
        return _NEVER[reason], True
    named = (name for words, name in _RESOURCES.items() if re.search(words, reason))
    resource = next(named, "") if _LIMIT.fullmatch(reason) else ""
    return resource, bool(resource and _ON_ONE_JOB.search(reason))


def partition_of_trial(said: str) -> str:
    """Where `sbatch --test-only` says that the job would run."""
    found = re.search(r"to start at .* in partition (\S+)", said)
    return found[1] if found else ""


def receipt(output: str) -> Receipt | None:
    """The id in sbatch's output, unless a banner leaves any doubt."""
    found = _SUBMITTED.findall(output) or _PARSABLE.findall(output)
    return Receipt([found[0][0]], found[0][1]) if len(found) == 1 else None


def gpus(gres: str) -> dict[str, int]:
    """`gpu:a100:4(S:0-1),gpu:v100:2` as counts by type. An untyped GPU has the type ''."""
    counts: dict[str, int] = {}
    for kind, count in _GPUS.findall(gres.strip()):
        counts[kind] = counts.get(kind, 0) + int(count)
    return counts


def minutes(limit: str) -> int | None:
    """`90`, `30:00`, `4:00:00`, `2-0` or `2-00:00:00`. None for no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", limit.strip())
    if not match:
        return None
    days, first, second, _ = (int(part or 0) for part in match.groups())
    has_hours = match[1] or match[4]
    return ((days * 24 + first) * 60 + second if has_hours else first) or None


def pairs(line: str) -> dict[str, str]:
    """The `Key=value` words of one of scontrol's records."""
    return dict(word.split("=", 1) for word in line.split() if "=" in word)
