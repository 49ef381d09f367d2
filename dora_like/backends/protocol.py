"""What the Shepherd and the worker need of a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dora_like.conf import SlurmConfig
from dora_like.errors import XPError
from dora_like.registry.attempts import Start
from dora_like.registry.jobs import Job, Receipt, Ticket
from dora_like.registry.states import State


@dataclass(frozen=True)
class Shape:
    """A Slurm config, fitted to real nodes. None leaves the choice to the backend."""

    nodes: int
    gpus_per_node: int
    tasks_per_node: int
    cpus_per_task: int | None = None
    megabytes_per_node: int | None = None
    minutes: int | None = None


@dataclass
class Order:
    """A ticket, ready to be sent. It starts once the jobs in `after` have ended well."""

    ticket: Ticket
    shape: Shape
    after: Sequence[Job] = ()


class Seen(NamedTuple):
    """One job, as its backend reports it."""

    job_id: str
    state: State
    reason: str = ""


class Unreachable(XPError):
    """The backend could not be asked. That says nothing about the job."""


class Unclear(Unreachable):
    """The job may have been accepted."""


class QueueFull(XPError):
    """The user's queue has no room for this many jobs."""


class ArrayTooBig(XPError):
    """The site does not take an array of this size."""


class NoNodesNow(XPError):
    """A check found no nodes for the job. They may only be down, and then it could queue."""


class DoesNotFit(XPError):
    """No node can hold the job. `shape` is a guess, for a dry run."""

    def __init__(self, message: str, shape: Shape) -> None:
        super().__init__(message)
        self.shape = shape


class Backend(Protocol):
    name: str

    def cluster(self) -> str:
        """Where this backend's jobs go."""

    def largest_array(self) -> int: ...

    def fit(self, slurm: SlurmConfig) -> Shape: ...

    def script(self, order: Order) -> str: ...

    def check(self, order: Order) -> None:
        """Raise what `submit` would raise, and send nothing."""

    def submit(self, order: Order) -> Receipt: ...

    def queue(self, jobs: Sequence[Job]) -> list[list[Seen]]:
        """For each job: it and its follow-ups, if they are live or just ended. One query."""

    def past(self, jobs: Sequence[Job]) -> list[list[Seen]]:
        """The same, from the accounts, for jobs that left the queue. One query."""

    def blind_to(self, job: Job) -> str:
        """Why this job's absence from the queue would prove nothing, or an empty string."""

    def cancel(self, jobs: Sequence[Job], only_pending: bool = False) -> None:
        """Cancel the `ids` of these jobs, which `queue` has just shown to be ours."""

    def is_running(self, start: Start) -> bool | None:
        """Whether the attempt may still have a process. None if that cannot be told."""


def signal_lead(slurm: SlurmConfig, minutes: int | None) -> int:
    """Seconds between the warning and the time limit. A short job keeps most of its time."""
    return min(slurm.signal_delay_s, minutes * 60 // 4) if minutes else slurm.signal_delay_s
