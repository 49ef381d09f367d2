"""Reading what Slurm prints. Lines that are not Slurm's, such as banners, are passed over."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dora_like.backends.protocol import Seen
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


class Row(NamedTuple):
    name: str
    member: int | None  # Its index in an array.
    seen: Seen


def job_rows(output: str) -> Iterator[Row]:
    """Lines of `ID|STATE|REASON|NAME`, with one row for each member of an array."""
    for line in output.splitlines():
        fields = line.strip().split("|", 3)
        match = _JOB_ID.fullmatch(fields[0]) if len(fields) == 4 and fields[1] else None
        if not match:
            continue
        state, reason = job_state(fields[1], fields[2])
        base, member, ranges = match.groups()
        if member is None and ranges is None:
            yield Row(fields[3], None, Seen(base, state, reason))
            continue
        for index in indices(ranges) if ranges else [int(member)]:
            yield Row(fields[3], index, Seen(f"{base}_{index}", state, reason))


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
    """`2-00:00:00`, `4:00:00` or `30:00`. None for no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit.strip())
    if not match:
        return None
    days, hours, rest = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + rest
