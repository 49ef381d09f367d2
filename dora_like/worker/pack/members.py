"""Which member a pack's job takes next: the first in the grid's order that it can claim."""

import heapq
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dora_like import console, hooks
from dora_like.attempt import claim, verdict
from dora_like.backends import get_backend
from dora_like.errors import XPError
from dora_like.registry import files, jobs, packs
from dora_like.registry.attempts import Attempt, Outcome
from dora_like.registry.causes import Cause
from dora_like.registry.states import LIVE, State
from dora_like.registry.store import Registry
from dora_like.worker.job import RunningJob, has_completed

_FEW_PARENTS = 16
_LOOK_AGAIN_AFTER = 30  # Seconds, at members that were passed over.


def members_of(ticket: jobs.Ticket) -> "Members":
    """A search supplies a subclass, which adds a member when none is left."""
    kind: type[Members] = Members
    if ticket.search:
        kind = hooks.load("search", "next member").SearchMembers
    return kind(ticket)


class Members:
    """Each is looked at once, in turn. One that cannot be taken yet is kept for `later`."""

    def __init__(self, ticket: jobs.Ticket) -> None:
        self.ticket, self.registry = ticket, Registry(ticket.dora_config())
        self.held_outside: set[int] = set()  # By an `xp run`, or a job that this pack replaces.
        self.is_in_the_code = False  # Whether this process has entered it.
        self.wants_more_time = False  # It holds back an XP that the time left would not do for.
        self._next, self._later = list(range(len(ticket.members))), set[int]()
        self._looked_again = time.monotonic()
        self._running_jobs: set[str] | None = None
        self._awaited: dict[int, list[str]] = {}  # By family.
        self._free_until: dict[int, float] = {}
        self._waiting_for: dict[str, set[int]] = {}

    def slots(self) -> int:
        """How many of them this job fills."""
        return self.ticket.pack["slots"]

    def job(self, position: int) -> RunningJob:
        job = RunningJob(self.ticket, position)
        job.registry = self.registry
        return job

    def take(self, fields: Callable[[], dict[str, Any]]) -> tuple[RunningJob, Attempt] | None:
        """`fields` gives those of the attempt's start."""
        if time.monotonic() - self._looked_again > _LOOK_AGAIN_AFTER:
            self.look_again()
        while self._next:
            job = self.job(heapq.heappop(self._next))
            self.held_outside.discard(job.position)
            try:
                if attempt := self._try(job, fields):
                    return job, attempt
            except claim.Busy:
                self._later.add(job.position)
                self.held_outside.add(job.position)
            except files.CannotWrite:
                raise
            except XPError as error:
                console.say(f"xp: passing over XP {job.sig}: {error}")
        return None

    def look_again(self) -> None:
        self._offer(self._later)
        self._running_jobs, self._looked_again = None, time.monotonic()

    def note_end(self, job: RunningJob, outcome: Outcome) -> None:
        again = self._waiting_for.pop(job.sig, set()) & self._later
        self._offer(again | {job.position} if outcome.requeued else again)

    def _offer(self, positions: set[int]) -> None:
        for position in list(positions):
            self._later.discard(position)
            heapq.heappush(self._next, position)

    def _try(self, job: RunningJob, fields: Callable[[], dict[str, Any]]) -> Attempt | None:
        standing, last = packs.standing(self.registry, self.ticket.token, job.sig)
        if standing == "open" and last and self._is_dead(last):
            self.close(job, Attempt.read(last.folder))  # It may have ended properly meanwhile.
            standing, last = packs.standing(self.registry, self.ticket.token, job.sig)
        if standing == "open" or (standing == "waiting" and self._awaits_a_parent(job)):
            self._later.add(job.position)
        elif standing == "waiting":
            start = job.new_start(os.getpid(), **fields())
            attempt = claim.take_if(self.registry, job.sig, start, lambda seen: _is_due(job, seen))
            if not attempt:
                self._later.add(job.position)
            return attempt
        return None

    def _is_dead(self, attempt: Attempt) -> bool:
        if self._running_jobs is None:
            with suppress(XPError):  # A container may lack Slurm's commands.
                array = jobs.job_of(self.ticket, 0).array()
                rows = get_backend(self.ticket.backend, self.registry).queue(array)
                busy = LIVE - {State.PENDING}
                self._running_jobs = {
                    one.job_id for row in rows for one in row if one.state in busy
                }
        if self._running_jobs is None or attempt.start.job_id in self._running_jobs:
            return False
        if claim.is_alive(self.registry, attempt) is False:
            return True
        self._running_jobs.add(attempt.start.job_id)
        return False

    def close(self, job: RunningJob, attempt: Attempt) -> None:
        """For an attempt whose job is gone, or has started again."""
        if attempt.outcome is None:
            outcome = job.close_dead(attempt)
            if verdict.over_budget(job.own_attempts(), job.slurm):
                reason = f"{outcome.reason}, and max_failures={job.slurm.max_failures} is used up"
                cause = Cause.FAILURES_USED_UP
                attempt.end(replace(outcome, requeued=False, reason=reason, cause=cause))

    def _awaits_a_parent(self, job: RunningJob) -> bool:
        """A parent may be run again, so an answer is kept only for many, and only for a while."""
        family, began = self.ticket.members[job.position].get("family"), time.monotonic()
        if family is None or began < self._free_until.get(family, 0):
            return False
        if not self._awaited.get(family):
            self._awaited[family] = list(self.ticket.families[family])
        awaited = self._awaited[family]
        while awaited and has_completed(self.registry, awaited[-1]):
            awaited.pop()
        if not awaited and len(self.ticket.families[family]) > _FEW_PARENTS:
            self._free_until[family] = time.monotonic() + _LOOK_AGAIN_AFTER
        if awaited:
            self._waiting_for.setdefault(awaited[-1], set()).add(job.position)
        return bool(awaited)

    def survey(self) -> tuple[list[tuple[RunningJob, Attempt]], bool]:
        """The attempts of this job that have no outcome, and whether any member is left to run."""

        def look(member: jobs.Member) -> tuple[packs.Standing, Attempt | None]:
            with suppress(files.DamagedFile):
                return packs.standing(self.registry, self.ticket.token, member["sig"])
            return "over", None

        found, job_id = files.overlapped(look, self.ticket.members), self.job(0).job_id
        ours = [
            (self.job(position), last)
            for position, (standing, last) in enumerate(found)
            if standing == "open" and last and last.start.job_id == job_id
        ]
        waiting = [
            position for position, (standing, _) in enumerate(found) if standing == "waiting"
        ]
        is_busy = any(standing == "open" for standing, _ in found)  # Else no parent will complete.
        return ours, any(is_busy or not self._awaits_a_parent(self.job(n)) for n in waiting)


def _is_due(job: RunningJob, attempts: list[Attempt]) -> bool:
    """Another job may have taken it, and even ended it, since it was looked at."""
    own = [one for one in attempts if one.start.token == job.ticket.token]
    is_left_to_run = not own or bool(own[-1].outcome and own[-1].outcome.requeued)
    return is_left_to_run and job.may_start(attempts)
