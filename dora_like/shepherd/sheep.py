"""An XP with its current job and state."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Intent, Job
from dora_like.registry.states import ENDED, LIVE, State
from dora_like.runtime.xp import XP

if TYPE_CHECKING:
    from dora_like.versions.comparing.staleness import Edit, RunVersion


@dataclass(frozen=True)
class Freshness:
    """A run's version, and why it is stale if it is. Its ancestors' causes are its own too."""

    changed: tuple["Edit", ...] = ()
    rerun: tuple[str, ...] = ()  # The ancestors that were run again after their child had begun.
    stale_parents: tuple[str, ...] = ()
    own: "RunVersion | None" = None  # A run that has not begun has none, and nor has a copy.
    key: list[str] = field(default_factory=list)  # What `own` was found from.
    pulled_version: str = ""  # The name that a copy's version had on its host.
    trained_on: tuple[str, ...] = ()  # Those of `rerun` that had not ended when they were read.

    @property
    def is_stale(self) -> bool:
        return bool(self.changed or self.rerun or self.stale_parents)


@dataclass(frozen=True)
class Sheep:
    xp: XP
    job: Job | None = None
    status: State = State.NEW
    reason: str = ""
    hint: str = ""  # What to try.
    cause: Cause = Cause.NONE
    stopped_by: list[str] = field(default_factory=list)  # Early stopping's rules.
    current_job_id: str | None = None
    log_pattern: str = ""  # Relative to the registry, with `{rank}`.
    rank: int = 0  # The one to blame, if any.
    attempts: int = 0
    last_attempt: int = 0
    gpu_hours: float = 0.0
    failed_gpu_hours: float = 0.0
    ran: bool = False  # Whether this job has had an attempt.
    pending_since: float = 0.0
    expected_start: float | None = None  # Of its pending job, if the backend has planned one.
    live_ids: list[str] = field(default_factory=list)
    orphans: list[Job] = field(default_factory=list)  # Superseded jobs that are still live.
    adopted: bool = False  # Its job was found by its token, with no receipt.
    damage: str = ""  # Why its job had to be recovered from the tickets.
    in_foreground: bool = False  # An `xp run` holds it, or may.
    done_by_hand: bool = False  # An `xp run` completed it, and not its job.
    stuck: bool = False  # It has not ended, and waiting will not change that.
    freshness: Freshness = Freshness()  # Only a look that asks for it finds it.

    def state(self) -> State:
        """A string, such as "RUNNING"."""
        return self.status

    def is_done(self) -> bool:
        return self.status in ENDED

    @property
    def is_stale(self) -> bool:
        """Return True if something that it used has changed, or a parent is stale or ran again."""
        return self.freshness.is_stale

    @property
    def version(self) -> str | None:
        """Return the name of what it used, such as "3fa9c1", or None if it has no work yet."""
        own = self.freshness.own
        return (own.name if own else self.freshness.pulled_version) or None

    @property
    def may_change(self) -> bool:
        """Whether it is worth watching."""
        waits = self.status in LIVE or self.status in (State.WAITING, State.UNKNOWN)
        return waits and not self.stuck

    @property
    def is_under_way(self) -> bool:
        """Return True if its live job has started, even if it is back in the queue for now."""
        is_leaving = self.job and self.job.intent is Intent.CANCEL
        return bool(self.live_ids) and not is_leaving and (self.ran or self.status != State.PENDING)

    @property
    def was_dropped_unstarted(self) -> bool:
        """Return True if its job left the queue before it had started, and not by our doing."""
        is_wanted = self.job and self.job.intent is Intent.RUN
        return bool(is_wanted) and not self.ran and self.status in (State.CANCELLED, State.LOST)

    @property
    def may_be_sent(self) -> bool:
        """By a monitor. A pack that has given up, or was cancelled, would be sent for ever."""
        return self.status is State.WAITING and self.cause is not Cause.PACK_ENDED

    @property
    def work_token(self) -> str:
        """What a child records of its parent, so as to see later that it has another job."""
        if self.done_by_hand:
            return "xp run"
        return self.job.token if self.job else ""

    @property
    def log(self) -> Path | None:
        return self.log_of(self.rank)

    def log_of(self, rank: int) -> Path | None:
        if not self.log_pattern:
            return None
        return self.xp.dora.dir / self.log_pattern.replace("{rank}", str(rank))
