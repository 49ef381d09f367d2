"""The members of a search: when none is left to take, the job proposes one."""

import time
from collections.abc import Callable
from typing import Any

from dora_like.backends import signal_lead
from dora_like.registry import disk, jobs
from dora_like.registry.attempts import Attempt, Outcome
from dora_like.search import records as searches
from dora_like.versions.working.enter import enter_code
from dora_like.worker.job import RunningJob
from dora_like.worker.take import Members

_EARLY_WARNING = 60  # Seconds by which Slurm may send its signal too soon.


class SearchMembers(Members):
    def __init__(self, ticket: jobs.Ticket) -> None:
        super().__init__(ticket)
        self._proposer: Any = None
        self._has_given_up = False
        self._taken_at: dict[str, float] = {}
        self._longest, self._began = 0.0, time.monotonic()

    def slots(self) -> int:
        """The search's `parallel` may leave some of the last job's empty."""
        slots, search = super().slots(), searches.read(self.registry, self.ticket.search)
        share = search.parallel - self.job(0).inside.index * slots if search else slots
        return min(max(share, 1), slots)

    def take(self, fields: Callable[[], dict[str, Any]]) -> tuple[RunningJob, Attempt] | None:
        self.wants_more_time = not self._has_time_for_a_trial()
        if self.wants_more_time:
            return None
        self._read_new_members()
        while not (taken := super().take(fields)):
            if (position := self._propose()) is None:
                return None
            self._read_new_members()
            self._offer({position}.difference(self._next))
        self._taken_at[taken[0].sig] = time.monotonic()
        return taken

    def _propose(self) -> int | None:
        if self._has_given_up or not self._may_grow():
            return None
        if self._proposer is None:
            from dora_like.search.proposer import Proposer  # A job's last step needs none.

            self._proposer = Proposer(self.ticket, self._enter_code)
        position: int | None = self._proposer.propose()
        self._has_given_up = position is None and self._may_grow()
        return position

    def _may_grow(self) -> bool:
        is_fed = searches.is_fed_by(self.registry, self.ticket.search, self.ticket.token)
        return is_fed and not self._awaits_a_parent(self.job(0))

    def _enter_code(self) -> None:
        if not self.is_in_the_code:
            enter_code(self.ticket)

    def _has_time_for_a_trial(self) -> bool:
        """One that cannot resume would lose its work, and a requeue, to its predecessors' time."""
        if not (minutes := self.ticket.minutes) or not self._longest:
            return True
        usable = minutes * 60 - signal_lead(self.job(0).slurm, minutes)
        usable -= min(_EARLY_WARNING, usable // 3)
        return time.monotonic() - self._began + self._longest < usable

    def note_end(self, job: RunningJob, outcome: Outcome) -> None:
        self._longest = max(self._longest, time.monotonic() - self._taken_at.pop(job.sig))
        super().note_end(job, outcome)

    def _read_new_members(self) -> None:
        """Those that any of the search's jobs has added."""
        disk.refresh(self.ticket.folder)
        if ticket := jobs.read_ticket(self.registry, self.ticket.token):
            had = len(self.ticket.members)
            self.ticket.members += ticket.members[had:]
            self._offer(set(range(had, len(self.ticket.members))))

    def survey(self) -> tuple[list[tuple[RunningJob, Attempt]], bool]:
        may_grow = self._may_grow()
        self._read_new_members()
        ours, are_left = super().survey()
        return ours, are_left or may_grow
