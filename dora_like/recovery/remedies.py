"""Failures that a job can get away from by itself: a broken node, and too little memory."""

import math
import re
from collections.abc import Sequence

from dora_like.backends.protocol import RESTART, Change
from dora_like.errors import XPError
from dora_like.recovery import nodes
from dora_like.registry import disk
from dora_like.registry.attempts import Attempt, Outcome
from dora_like.registry.causes import OOM_KILL, Cause, cause_in
from dora_like.shepherd.diagnosis import read_log
from dora_like.worker.job import RunningJob

_MORE_MEMORY = 1.5
_TOLD_BY_THE_LOG = (Cause.COMMAND_FAILED, Cause.ABORT)
_UNSEEN = re.compile(r"(?m): (\S+) cannot see the output folder: no \S+$")


def _log(job: RunningJob, rank: int, size: int = 1 << 15) -> str:
    tail = disk.tail(job.ticket.log(job.log_name, rank), size) or b""
    return tail.decode(errors="replace").rpartition(RESTART)[2]


def away_from_bad_nodes(job: RunningJob) -> Change | None:
    """For a job that has landed on one that other XPs have failed on, and can run without."""
    bad = nodes.avoided(job.registry) if job.inside.node else {}
    here = bad and bad.keys() & set(job.inside.nodes())
    changes = (Change(sorted(bad)), Change(sorted(here))) if here else ()
    return next(filter(job.inside.could_run, changes), None)


def refuse_bad_nodes(job: RunningJob) -> None:
    if change := away_from_bad_nodes(job):
        raise XPError(f"it is to avoid {', '.join(change.avoid)}, where other XPs have failed.")


def move_pack(job: RunningJob) -> Change | None:
    """Take a pack's job away from a node that has failed one of its members, or other XPs."""
    blamed = set(nodes.blamed_by(job.registry, [one["sig"] for one in job.ticket.members]))
    here = Change(sorted(blamed.intersection(job.inside.nodes())))
    return here if here.avoid and job.inside.could_run(here) else away_from_bad_nodes(job)


def before_any_attempt(job: RunningJob) -> Change | None:
    """The roll call of a job on several nodes names one that cannot see the output folder."""
    unseen = [
        node
        for node in _UNSEEN.findall(_log(job, 0).rstrip().rpartition("\n")[2])
        if node in job.inside.nodes()
    ]
    if not unseen:
        return away_from_bad_nodes(job)
    blamed = set(_UNSEEN.findall(_log(job, 0)))
    if len(blamed) < nodes.MOST_NODES and job.inside.could_run(Change(unseen)):
        nodes.mark(job.registry, unseen[0], job.sig, "it cannot see the output folder")
        return Change(unseen)
    for node in blamed:
        nodes.acquit(job.registry, node, job.sig)
    return None


def remedy(job: RunningJob, outcome: Outcome, earlier: Sequence[Attempt]) -> Change | None:
    """If there is one, the outcome is changed to say so, and spends no budget."""
    if outcome.end != "failed" or not job.inside.node or job.slurm.dependents:
        return None
    change = _another_node(job, outcome, earlier) or _more_memory(job, outcome)
    outcome.requeued |= bool(change)
    return change


def _another_node(job: RunningJob, outcome: Outcome, earlier: Sequence[Attempt]) -> Change | None:
    cause, reason = outcome.cause, outcome.reason
    if cause in _TOLD_BY_THE_LOG:  # Only its last words: an earlier line may be a mere warning.
        log = read_log(_log(job, outcome.rank or 0), "")
        words = log.cpp_exception if cause is Cause.ABORT else log.last_words
        cause, reason = cause_in(words), f"{reason}: {words}"
    is_the_nodes = cause is Cause.BAD_GPU or (cause is Cause.NO_GPU and job.slurm.gpus)
    if not (is_the_nodes and outcome.node):
        return None
    blamed = {one.outcome.node for one in earlier if one.outcome and one.outcome.end == "bad_node"}
    if len(blamed | {outcome.node}) >= nodes.MOST_NODES:
        outcome.reason += f", and the same on {' and '.join(sorted(blamed))}"
        for node in blamed:
            nodes.acquit(job.registry, node, job.sig)
        return None
    nodes.mark(job.registry, outcome.node, job.sig, reason)
    if outcome.node in blamed or not job.inside.could_run(change := Change([outcome.node])):
        return None
    outcome.end, outcome.reason = "bad_node", reason
    return change


def _more_memory(job: RunningJob, outcome: Outcome) -> Change | None:
    if job.is_shared or not (job.slurm.max_mem_per_gpu and (now := job.inside.megabytes())):
        return None
    if not any(re.search(OOM_KILL, _log(job, rank)) for rank in {0, outcome.rank or 0}):
        return None
    shares = max(job.slurm.gpus // job.ticket.nodes, 1)
    most = math.ceil(job.slurm.max_mem_per_gpu * 1024) * shares
    change = Change(megabytes=min(math.ceil(now * _MORE_MEMORY), most))
    if change.megabytes <= now or job.restart > 100 or not job.inside.could_run(change):
        return None
    before, after = (f"{megabytes / shares / 1024:.3g} GB" for megabytes in (now, change.megabytes))
    outcome.end, outcome.cause = "out_of_memory", Cause.HOST_MEMORY
    outcome.reason = f"ran out of host memory with {before} a GPU, and asks for {after}"
    return change
