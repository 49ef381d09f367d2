"""One XP while it is being observed, and what the registry's files say about it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dora_like.backends.protocol import Seen
from dora_like.registry import files, jobs
from dora_like.registry.attempts import UNKNOWN_TOKEN, Attempt, Outcome, attempt_numbers
from dora_like.registry.dora_jobs import read_dora_job
from dora_like.registry.recovery import recover_job
from dora_like.registry.states import ENDED, State
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd.sheep import Sheep

_OUTCOME_DELAY = 120  # Seconds. Slurm says FAILED for an XP that was stopped or timed out too.
Receipts = dict[str, jobs.Receipt | None]  # By token, since an array's members share theirs.


@dataclass
class Look:
    sheep: Sheep
    attempts: list[Attempt] = field(default_factory=list)
    seen: list[Seen] = field(default_factory=list)
    open: bool = False  # Whether its job's state is still to be found.
    was_sent: bool = False
    in_outage: bool = False  # The queue could not be asked.

    @property
    def job(self) -> jobs.Job:
        assert self.sheep.job
        return self.sheep.job

    @property
    def since(self) -> list[Attempt]:
        """The attempts of its job, and of those that it took the place of."""
        return [a for a in self.attempts if a.number > self.job.attempts_before and a.start.token]

    @property
    def ours(self) -> list[Attempt]:
        token = self.job.token
        return [a for a in self.since if token and a.start.token in (token, UNKNOWN_TOKEN)]

    @property
    def outcome(self) -> Outcome | None:
        return ours[-1].outcome if (ours := self.ours) else None

    @property
    def has_last_word(self) -> bool:
        """Whether the job itself has recorded how it ended."""
        return bool((outcome := self.outcome) and not outcome.requeued)

    def give_up(self, reason: str, stuck: bool) -> None:
        """`stuck` if waiting will not help."""
        sheep, self.open = self.sheep, False
        sheep.status, sheep.reason, sheep.stuck = State.UNKNOWN, reason, stuck
        sheep.current_job_id = sheep.job.job_id if sheep.job else None
        if self.attempts:
            sheep.log_pattern = self.attempts[-1].start.log

    @contextmanager
    def showing_damage(self) -> Iterator[None]:
        try:
            yield
        except files.DamagedFile as error:
            self.attempts = []
            self.give_up(str(error), stuck=True)


def read_look(registry: Registry, xp: XP, receipts: Receipts) -> Look:
    """This comes before the queue is read: a receipt proves that the job was there by then."""
    look = Look(sheep := Sheep(xp))
    with look.showing_damage():
        job = sheep.job = _read_job(registry, sheep) or read_dora_job(registry, xp.sig)
        numbers = attempt_numbers(registry, xp.sig)
        sheep.last_attempt = numbers[-1] if numbers else 0
        final = None
        if job:
            final = jobs.read_final(registry, xp.sig)
            final = final if final and final.token == _cache_key(job) else None
            look.was_sent = not job.token or _add_receipt(registry, job, receipts)
        if final is None or final.has_foreground or final.last_attempt != sheep.last_attempt:
            look.attempts = [
                Attempt.read(registry.own_file(xp.sig, f"attempts/{number}")) for number in numbers
            ]
        if final and all(attempt.number <= final.last_attempt for attempt in look.since):
            _restore(sheep, final)
        else:
            look.open = job is not None
    return look


def _read_job(registry: Registry, sheep: Sheep) -> jobs.Job | None:
    try:
        return jobs.read_job(registry, sheep.xp.sig, fresh=registry.is_locked())
    except files.DamagedFile as error:
        job = recover_job(registry, sheep.xp.sig, error)
        sheep.damage = str(error)
        return job


def _add_receipt(registry: Registry, job: jobs.Job, receipts: Receipts) -> bool:
    if job.token not in receipts:
        try:
            receipts[job.token] = jobs.read_receipt(registry, job.token)
        except files.NewerFormat:
            raise
        except files.DamagedFile:
            receipts[job.token] = jobs.Receipt([])  # It was sent, and the token finds it.
    if receipt := receipts[job.token]:
        job.received(receipt)
    return receipt is not None


def cache_if_final(registry: Registry, look: Look) -> None:
    """Not while a job may be left to cancel, nor while NFS may be hiding the job's outcome."""
    sheep = look.sheep
    if sheep.status not in ENDED or sheep.status is State.LOST or sheep.orphans or look.in_outage:
        return
    if look.ours and not look.has_last_word:
        quiet = time.time() - look.ours[-1].last_sign_of_life(registry)
        if quiet < _OUTCOME_DELAY and sheep.status is State.FAILED:
            return
    final = jobs.Final(
        _cache_key(look.job), sheep.last_attempt, sheep.status, sheep.reason, sheep.hint,
        sheep.current_job_id, sheep.log_pattern, sheep.rank, sheep.ran,
        any(not attempt.start.token for attempt in look.attempts), sheep.attempts,
        sheep.gpu_hours, sheep.failed_gpu_hours,
    )  # fmt: skip
    jobs.write_final(registry, sheep.xp.sig, final)


def _cache_key(job: jobs.Job) -> str:
    return f"{job.token or job.job_id}{' cancelled' if job.cancelled else ''}"


def _restore(sheep: Sheep, final: jobs.Final) -> None:
    sheep.status, sheep.reason, sheep.hint = State(final.state), final.reason, final.hint
    sheep.current_job_id, sheep.log_pattern, sheep.rank = final.job_id, final.log, final.rank
    sheep.ran, sheep.attempts = final.ran, final.attempts
    sheep.gpu_hours, sheep.failed_gpu_hours = final.gpu_hours, final.failed_gpu_hours
