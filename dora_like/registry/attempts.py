"""The attempts of an XP: who started each, what its ranks reported, and how it ended.

Creating attempt N is one rename, which only one process can win. That is the claim.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from dora_like.registry import files
from dora_like.registry.store import Registry

UNKNOWN_TOKEN = "?"  # Of an attempt whose start cannot be read.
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
    """How one rank ended. `error` is one line, such as "ValueError: bad shape".
    An "aborted" rank was ended because another one had failed."""

    rank: int
    host: str
    result: Literal["ok", "interrupted", "stopped", "error", "aborted"]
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
    damage: str = ""

    @property
    def number(self) -> int:
        return int(self.folder.rpartition("/")[2])

    @classmethod
    def read(cls, folder: str) -> "Attempt":
        """A damaged file is noted in `damage`, so that it does not stop later attempts."""
        attempt = cls(folder, Start("an unknown host", 0, "", [], {}, 0.0, token=UNKNOWN_TOKEN))
        with attempt._noting_damage():
            start = files.read_as(Start, f"{folder}/start.json")
            if start is None:
                raise files.DamagedFile(f"{folder}/start.json is missing.")
            attempt.start = start
        # An outcome that cannot be read still shows that the attempt ended.
        attempt.outcome = Outcome("failed", f"{folder}/outcome.json is damaged", ended=0.0)
        with attempt._noting_damage():
            attempt.outcome = files.read_as(Outcome, f"{folder}/outcome.json")
        if attempt.outcome and not attempt.outcome.ended and attempt.all_ranks_succeeded():
            attempt.outcome = Outcome("completed", ended=attempt.reports()[0].time)
        return attempt

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except files.DamagedFile as error:
            may_be_sound = isinstance(error, files.NewerFormat | files.Unreadable)
            if may_be_sound or not os.path.isdir(self.folder):
                raise
            self.damage = str(error)

    def all_ranks_succeeded(self) -> bool:
        return [report.result for report in self.reports()] == ["ok"] * self.start.world_size

    def completes(self, excluded: dict[str, Any] | None) -> bool:
        """Whether it did the work of a job with these excluded arguments (None: with any).
        A foreground run with others, such as `show=true`, may have exited at once."""
        same = bool(self.start.token) or excluded is None or self.start.excluded == excluded
        return same and self.outcome is not None and self.outcome.end == "completed"

    def last_sign_of_life(self, registry: Registry) -> float:
        """When its log was last written: all that is known of an attempt with no outcome."""
        with suppress(OSError):
            log = registry.dir / self.start.log.replace("{rank}", "0")
            return max(log.stat().st_mtime if self.start.log else 0, self.start.started)
        return self.start.started

    def amend(self, start: Start) -> None:
        """For the holder alone. An elastic run learns its size only after it has the claim."""
        files.write_record(f"{self.folder}/start.json", vars(start))
        self.start = start

    def report(self, report: Report) -> None:
        files.write_record(f"{self.folder}/rank-{report.rank}.json", vars(report))

    def reports(self) -> list[Report]:
        """Those that can be read. They are opened by name, since NFS caches a folder's listing."""
        found = []
        for rank in range(self.start.world_size):
            with suppress(files.DamagedFile):
                found.append(files.read_as(Report, f"{self.folder}/rank-{rank}.json"))
        return [report for report in found if report]

    def mark_failed(self) -> None:
        """One file that every rank can look for, in place of every other rank's report."""
        with suppress(OSError), open(f"{self.folder}/failed", "a"):
            pass

    def is_marked_failed(self) -> bool:
        return os.path.exists(f"{self.folder}/failed")

    def end(self, outcome: Outcome) -> None:
        files.write_record(f"{self.folder}/outcome.json", vars(outcome))
        self.outcome = outcome


def attempt_numbers(registry: Registry, sig: str) -> list[int]:
    names = files.list_folder(registry.own_file(sig, "attempts"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_attempts(registry: Registry, sig: str, fresh: bool = False) -> list[Attempt]:
    """Oldest first. `fresh` also finds an outcome that this host has looked for in vain before."""
    folder = registry.own_file(sig, "attempts")
    for number in attempt_numbers(registry, sig)[-1:] if fresh else ():
        files.refresh(f"{folder}/{number}")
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
