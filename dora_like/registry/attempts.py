"""The attempts of an XP: who started each, what its ranks reported, and how it ended.

Creating attempt N is one rename, which only one process can win. That is the claim.
"""

import errno
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from dora_like.registry import files
from dora_like.registry.store import Registry

End = Literal[
    "completed", "stopped", "failed", "timeout", "preempted", "node_failure", "cancelled"
]  # fmt: skip


@dataclass
class Start:
    """What rank 0 knew when it took the claim. A foreground run has no `token`."""

    host: str
    pid: int
    process_started: str  # Tells this process from a later one with the same pid.
    argv: list[str]
    excluded: dict[str, Any]
    started: float = field(default_factory=time.time)
    world_size: int = 1
    gpus: int = 0
    log: str = ""  # With `{rank}` in place of the rank; relative to the registry.
    git: dict[str, Any] = field(default_factory=dict)  # `commit` and `dirty`.
    token: str = ""
    job_id: str = ""  # For a foreground run: the allocation that it is in, if any.
    restart: int = 0
    backend: str = ""
    user: str = ""
    cluster: str = ""
    launch: str = ""  # What all ranks of one start share, so that they can find the attempt.
    forced: bool = False


@dataclass
class Report:
    """How one rank ended. `error` is one line, such as "ValueError: bad shape"."""

    rank: int
    host: str
    result: Literal["ok", "interrupted", "stopped", "error"]
    error: str = ""
    signal: str = ""  # What interrupted it, such as "SIGUSR2".
    time: float = field(default_factory=time.time)


@dataclass
class Outcome:
    """Written once every rank has ended. It releases the claim."""

    end: End
    reason: str = ""
    rank: int | None = None  # The rank to blame.
    requeued: bool = False
    ended: float = field(default_factory=time.time)


@dataclass
class Attempt:
    folder: str
    start: Start
    outcome: Outcome | None = None

    @property
    def number(self) -> int:
        return int(os.path.basename(self.folder))

    @classmethod
    def read(cls, folder: str) -> "Attempt":
        start = files.read_as(Start, f"{folder}/start.json")
        if start is None:
            raise files.DamagedFile(f"{folder}/start.json is missing.")
        return cls(folder, start, files.read_as(Outcome, f"{folder}/outcome.json"))

    def report(self, report: Report) -> None:
        files.write_record(f"{self.folder}/rank-{report.rank}.json", vars(report))

    def reports(self) -> list[Report]:
        """Those that can be read. They are opened by name, since NFS caches a folder's listing."""
        found = []
        for rank in range(self.start.world_size):
            with suppress(files.DamagedFile):
                found.append(files.read_as(Report, f"{self.folder}/rank-{rank}.json"))
        return [report for report in found if report]

    def end(self, outcome: Outcome) -> None:
        files.write_record(f"{self.folder}/outcome.json", vars(outcome))
        self.outcome = outcome


def attempt_numbers(registry: Registry, sig: str) -> list[int]:
    names = files.list_folder(registry.own_file(sig, "attempts"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_attempts(registry: Registry, sig: str) -> list[Attempt]:
    """Oldest first."""
    folder = registry.own_file(sig, "attempts")
    return [Attempt.read(f"{folder}/{number}") for number in attempt_numbers(registry, sig)]


def create_attempt(registry: Registry, sig: str, number: int, start: Start) -> Attempt | None:
    """Create attempt `number`, or return None if another process was first."""
    folder = registry.own_file(sig, f"attempts/{number}")
    temporary = files.temporary_name(folder)
    try:
        os.makedirs(temporary)
        files.write_new(f"{temporary}/start.json", files.encode_record(vars(start)))
        os.rename(temporary, folder)
    except OSError as error:
        with suppress(OSError):
            os.unlink(f"{temporary}/start.json")
        with suppress(OSError):
            os.rmdir(temporary)
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise files.cannot_write(folder, error) from None
        # NFS can repeat a rename that worked, and report the second try.
        winner = Attempt.read(folder)
        return winner if winner.start == start else None
    return Attempt(folder, start)
