"""The states of an XP."""

from enum import Enum


class State(str, Enum):
    NEW = "NEW"
    WAITING = "WAITING"
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUSPENDED = "SUSPENDED"
    COMPLETED = "COMPLETED"
    STOPPED = "STOPPED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    TIMEOUT = "TIMEOUT"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    LOST = "LOST"
    UNKNOWN = "UNKNOWN"

    def __str__(self) -> str:
        return self.value


LIVE = frozenset({State.PENDING, State.RUNNING, State.SUSPENDED})
SUCCEEDED = frozenset({State.COMPLETED, State.STOPPED})
RETRYABLE = frozenset(
    {State.FAILED, State.CANCELLED, State.TIMEOUT, State.OUT_OF_MEMORY, State.LOST}
)
ENDED = SUCCEEDED | RETRYABLE
