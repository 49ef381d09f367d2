"""What a refusal by sbatch means: wait, send fewer, or give up."""

from collections.abc import Callable
from typing import TypeVar

from dora_like.backends.protocol import (
    ArrayTooBig,
    JobRequest,
    NoNodesNow,
    QueueFull,
    Unreachable,
    patiently,
)
from dora_like.backends.slurm import commands, parse
from dora_like.backends.slurm.commands import Address
from dora_like.errors import XPError
from dora_like.registry.jobs import Ticket

T = TypeVar("T")


def is_a_cap(refusal: commands.Refused) -> bool:
    caps = ("MaxSubmit", "GrpSubmit", "MaxJobCount", "temporarily unavailable")
    return any(words in str(refusal) for words in (*caps, commands.CLUSTER_FULL))


def explained(call: Callable[[], T], request: JobRequest) -> T:
    for _ in range(2):  # Our last job may end between the refusal and our look at the queue.
        try:
            return patiently(call)
        except commands.Refused as error:
            said = str(error)
            if "Invalid job array specification" in said:
                raise ArrayTooBig(said) from None
            if not is_a_cap(error):
                kind = NoNodesNow if "not available" in said else XPError
                raise kind(f"Slurm refused the job. {said}") from None
            if limit := request.shape.over.get("submissions"):
                said += f"\nWaiting cannot help: {limit}."
                raise XPError(f"Slurm refused the job. {said}") from None
            if request.ticket.size > 1 or _has_jobs(request.ticket, "Submit" not in said):
                raise QueueFull(said) from None
    raise XPError(
        f"Slurm refused the job. {said}\nNone of your jobs is queued, so their ending cannot make "
        "room. The cluster or your group may be full, or the site may need an `account` or a `qos`."
    )


def _has_jobs(ticket: Ticket, ended_too: bool) -> bool:
    """Jobs that have ended count against MaxJobCount until the controller forgets them."""
    squeue = ["squeue", "--all", "--noheader", "--format=%i|%T|%r|%j"]
    squeue += commands.user_flag({ticket.user})
    if ended_too:
        squeue.append("--states=all")
    try:
        output = commands.ask(*squeue, at=Address(ticket.remote))
    except Unreachable:
        return True
    return any(parse.job_rows(output))
