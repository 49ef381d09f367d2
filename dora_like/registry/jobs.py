"""Tickets, and each XP's current job.

A ticket and its XPs' job records are written before the job is sent, and a receipt after.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dora_like.registry import files
from dora_like.registry.store import Registry

TOKEN = re.compile(r"[0-9a-f]{16}")
_REFERENCE = (
    "token", "index", "backend", "user", "host", "cluster", "created", "remote", "names", "ids",
)  # fmt: skip


def new_token() -> str:
    return os.urandom(8).hex()


def log_pattern(arrays: str, token: str, job_id: str) -> str:
    """Relative to the registry."""
    return f"{arrays}/{token}/{job_id}_{{rank}}_log.out"


@dataclass
class Ticket:
    """All that a job needs. `members` holds `sig`, `argv` and `excluded`, by array index."""

    token: str
    backend: str
    user: str
    host: str
    cluster: str
    main: str  # MODULE:NAME
    root: str  # The project's folder.
    typed_in: str
    dora: dict[str, Any]
    slurm: dict[str, Any]
    members: list[dict[str, Any]]
    name: str  # The job's. It ends with the token.
    parents: dict[str, str] = field(default_factory=dict)  # Signature to the token waited for.
    code: str = ""  # The snapshot, if there is one.
    defaults: str = ""  # The digest of the code whose defaults were checked at submission.
    git: dict[str, Any] = field(default_factory=dict)
    created: float = field(default_factory=time.time)

    @property
    def folder(self) -> str:
        return f"{self.dora['dir']}/tickets/{self.token}"

    @property
    def path(self) -> str:
        return f"{self.folder}/ticket.json"

    @property
    def logs(self) -> str:
        return f"{self.dora['dir']}/{self.dora['shep']['arrays']}/{self.token}"

    def log_pattern(self, job_id: str) -> str:
        return log_pattern(self.dora["shep"]["arrays"], self.token, job_id)

    def log(self, job_id: str, rank: int) -> str:
        return f"{self.dora['dir']}/{self.log_pattern(job_id).replace('{rank}', str(rank))}"

    def write(self) -> None:
        files.write_record(self.path, vars(self))
        try:
            os.makedirs(self.logs, exist_ok=True)
        except OSError as error:
            raise files.cannot_write(self.logs, error) from None


@dataclass
class Receipt:
    """The backend's answer. Ids after the first are follow-up jobs."""

    ids: list[str]
    remote: str = ""  # The cluster that `sbatch` named, if it named one.


@dataclass
class Job:
    """An XP's current job. It repeats what it needs of the ticket, so that a damaged ticket
    spoils no row. A job that Dora sent has no token, and is known by `ids` and `names`."""

    token: str
    index: int | None  # In its array.
    backend: str
    user: str
    host: str
    cluster: str
    created: float
    slurm: dict[str, Any]
    parents: dict[str, str] = field(default_factory=dict)
    git: dict[str, Any] = field(default_factory=dict)
    code: str = ""
    attempts_before: int = 0  # How the attempts up to this one ended is nothing to this job.
    earlier: list[dict[str, Any]] = field(default_factory=list)  # Superseded, and maybe live.
    cancelled: str = ""  # Why we cancelled it.
    resubmit: bool = False  # It was cancelled in order to be replaced.
    held: str = ""  # Why it was never sent.
    ids: list[str] = field(default_factory=list)  # Filled from the receipt.
    remote: str = ""
    names: list[str] = field(default_factory=list)
    excluded: dict[str, Any] = field(default_factory=dict)
    log: str = ""  # Dora's, with `{rank}`.

    @property
    def job_id(self) -> str | None:
        return self.ids[0] if self.ids else None

    def reference(self) -> dict[str, Any]:
        """Enough to ask a backend about it: `Job(**reference)`."""
        return {**{key: getattr(self, key) for key in _REFERENCE}, "slurm": {}}

    def with_earlier(self) -> list["Job"]:
        return [self, *(files.build(Job, reference) for reference in self.earlier)]

    def received(self, receipt: Receipt) -> None:
        suffix = "" if self.index is None else f"_{self.index}"
        self.ids, self.remote = [base + suffix for base in receipt.ids], receipt.remote


def job_of(ticket: Ticket, position: int) -> Job:
    index = position if len(ticket.members) > 1 else None
    return Job(
        ticket.token, index, ticket.backend, ticket.user, ticket.host, ticket.cluster,
        ticket.created, ticket.slurm, ticket.parents, ticket.git, ticket.code,
        names=[ticket.name], excluded=ticket.members[position]["excluded"],
    )  # fmt: skip


def read_job(registry: Registry, sig: str, fresh: bool = False) -> Job | None:
    """`fresh` is for a reader that will act on it, and so must see what another host just wrote."""
    if fresh:
        files.refresh(registry.own_file(sig, ""))
    return files.read_as(Job, registry.own_file(sig, "job.json"))


def write_job(registry: Registry, sig: str, job: Job) -> None:
    files.write_record(registry.own_file(sig, "job.json"), vars(job))


def read_ticket(registry: Registry, token: str) -> Ticket | None:
    return files.read_as(Ticket, f"{registry.tickets}/{token}/ticket.json")


def read_receipt(registry: Registry, token: str) -> Receipt | None:
    return files.read_as(Receipt, f"{registry.tickets}/{token}/receipt.json")


def write_receipt(registry: Registry, token: str, receipt: Receipt) -> None:
    files.write_record(f"{registry.tickets}/{token}/receipt.json", vars(receipt))


def tokens(registry: Registry) -> list[str]:
    return [name for name in files.list_folder(registry.tickets) if TOKEN.fullmatch(name)]


def withdraw(ticket: Ticket) -> None:
    """Remove a ticket that was certainly never accepted."""
    import shutil

    shutil.rmtree(ticket.folder, ignore_errors=True)
    shutil.rmtree(ticket.logs, ignore_errors=True)


@dataclass
class Final:
    """A cache of how an XP ended. It holds while `token` and `last_attempt` are current."""

    token: str
    last_attempt: int
    state: str
    reason: str
    hint: str
    job_id: str | None
    log: str
    rank: int
    ran: bool
    has_foreground: bool  # Such attempts count for some grids only, so they are read each time.
    attempts: int
    gpu_hours: float
    failed_gpu_hours: float


def read_final(registry: Registry, sig: str) -> Final | None:
    try:
        return files.read_as(Final, registry.own_file(sig, "final.json"))
    except files.NewerFormat:
        raise
    except files.DamagedFile:
        return None


def write_final(registry: Registry, sig: str, final: Final) -> None:
    """Any reader may write it, and one that cannot loses only time."""
    if os.path.isdir(registry.folder(sig)):
        with suppress(files.CannotWrite):
            files.write_record(registry.own_file(sig, "final.json"), vars(final))
