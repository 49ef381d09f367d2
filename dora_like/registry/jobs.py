"""Tickets, and each XP's current job.

A ticket and its XPs' job records are written before the job is sent, and a receipt after.
"""

import os
import re
import time
from dataclasses import dataclass, field
from typing import Any

from dora_like.registry import files
from dora_like.registry.store import Registry

TOKEN = re.compile(r"[0-9a-f]{16}")


def new_token() -> str:
    return os.urandom(8).hex()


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
    parents: list[str] = field(default_factory=list)
    code: str = ""  # The snapshot, if there is one.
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
    parents: list[str] = field(default_factory=list)
    git: dict[str, Any] = field(default_factory=dict)
    code: str = ""
    earlier: list[list[Any]] = field(default_factory=list)  # [token, index] of jobs it supersedes.
    cancelled: str = ""  # Why we cancelled it.
    resubmit: bool = False  # It was cancelled in order to be replaced.
    held: str = ""  # Why it was never sent.
    ids: list[str] = field(default_factory=list)  # Filled from the receipt.
    remote: str = ""
    names: list[str] = field(default_factory=list)
    log: str = ""  # Dora's, with `{rank}`.

    @property
    def job_id(self) -> str | None:
        return self.ids[0] if self.ids else None


def job_of(ticket: Ticket, position: int) -> Job:
    index = position if len(ticket.members) > 1 else None
    return Job(
        ticket.token, index, ticket.backend, ticket.user, ticket.host, ticket.cluster,
        ticket.created, ticket.slurm, ticket.parents, ticket.git, ticket.code,
    )  # fmt: skip


def read_job(registry: Registry, sig: str) -> Job | None:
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
