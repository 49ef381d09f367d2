"""An XP with its current job and state."""

from dataclasses import dataclass, field
from pathlib import Path

from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Intent, Job
from dora_like.registry.states import ENDED, LIVE, State
from dora_like.runtime.xp import XP


@dataclass(frozen=True)
class Sheep:
    xp: XP
    job: Job | None = None
    status: State = State.NEW
    reason: str = ""
    hint: str = ""  # What to try.
    cause: Cause = Cause.NONE
    stopped_by: list[str] = field(default_factory=list)  # Early stopping's rules.
    out_of_date: bool = False  # It succeeded, and an ancestor has been submitted again since.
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

    def state(self) -> State:
        """A string, such as "RUNNING"."""
        return self.status

    def is_done(self) -> bool:
        return self.status in ENDED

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
        """What a child records of its parent, so as to see later that it was run again."""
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
