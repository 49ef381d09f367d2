"""The job that this process belongs to, and whether it may start."""

import os
from dataclasses import dataclass

from dora_like import console, env
from dora_like.backends.shell import REFUSAL
from dora_like.backends.slurm import inside
from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.dora_jobs import read_dora_job
from dora_like.registry.jobs import Job, Ticket, read_job
from dora_like.registry.store import Registry


@dataclass
class Here:
    """One start of one member of a ticket."""

    ticket: Ticket
    index: int
    job_id: str
    restart: int

    def __post_init__(self) -> None:
        member = self.ticket.members[self.index]
        self.sig, self.argv, self.excluded = member["sig"], member["argv"], member["excluded"]
        self.registry = Registry(DoraConfig().update(self.ticket.dora))
        self.slurm = SlurmConfig(**self.ticket.slurm)
        self.launch = f"{self.ticket.token}:{self.job_id}:{self.restart}"

    @classmethod
    def find(cls, ticket_path: str) -> "Here":
        ticket = files.read_as(Ticket, ticket_path)
        if ticket is None:
            raise XPError(f"{os.uname().nodename} cannot see the output folder: no {ticket_path}.")
        if ticket.backend == "local":
            job_id, index, restart, _ = env.LOCAL_JOB.get().split(",")
            return cls(ticket, int(index), job_id, int(restart))
        return cls(ticket, inside.array_index(), inside.job_id(), inside.restart_count())

    def current_job(self) -> Job | None:
        """The XP's job record, if it is still ours."""
        from dora_like.registry.recovery import read_or_recover_job

        job = read_or_recover_job(self.registry, self.sig)
        return job if job and job.token == self.ticket.token else None

    def attempts(self) -> list[Attempt]:
        return read_attempts(self.registry, self.sig, fresh=True)

    def may_start(self) -> bool:
        """False if the work is done already. Raises if this job must not run."""
        job = self.current_job()
        if job is None:
            raise XPError(f"a newer job has taken its place for XP {self.sig}.")
        if job.cancelled and not job.resubmit:
            raise XPError(f"it was cancelled ({job.cancelled}).")
        since = [attempt for attempt in self.attempts() if attempt.number > job.attempts_before]
        if any(attempt.completes(self.excluded) for attempt in since):
            return False
        for attempt in since:
            end = attempt.outcome.end if attempt.outcome else None
            if end == "stopped":
                raise XPError("the XP was stopped early.")
            # A follow-up job starts after an `scancel` too. A requeue by hand is meant to run.
            if end == "cancelled" and attempt.start.token == job.token and self.slurm.dependents:
                raise XPError("it was cancelled.")
        has_started = any(attempt.start.token == job.token for attempt in since)
        for parent in () if has_started else self.ticket.parents:
            if not _has_completed(self.registry, parent):
                raise XPError(f"its parent {parent} has not completed.")
        return True


def _has_completed(registry: Registry, sig: str) -> bool:
    job, attempts = read_job(registry, sig, fresh=True), read_attempts(registry, sig, fresh=True)
    if job is None and read_dora_job(registry, sig):
        return True  # Dora ran it, and the plan saw it completed.
    since = [attempt for attempt in attempts if not job or attempt.number > job.attempts_before]
    return any(
        attempt.completes(job.excluded if job else None)
        or (attempt.start.token and not attempt.outcome and attempt.all_ranks_succeeded())
        for attempt in since
    )


def run_step(step: str, ticket_path: str, *arguments: str) -> int:
    try:
        here = Here.find(ticket_path)
        if step == "rank":
            from dora_like.worker.supervisor import run_rank

            return run_rank(here)
        if step == "local":
            from dora_like.worker.local_job import run_local_job

            return run_local_job(here, int(arguments[0]))
        from dora_like.worker.finish import finish_slurm_job

        return finish_slurm_job(here, int(arguments[0]))
    except XPError as error:
        console.say(" ".join(str(error).split("\n")), REFUSAL)
        return 1
