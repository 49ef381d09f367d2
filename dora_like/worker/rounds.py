"""The first agent's books. Each start of the workers is a round, and an attempt of the XP."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dora_like.errors import XPError
from dora_like.registry.attempts import Attempt, Outcome, Report, attempt_numbers, create_attempt
from dora_like.registry.store import Registry
from dora_like.worker import claim, foreground, verdict
from dora_like.worker.order import Order


@dataclass
class Member:
    """One agent. The first has position -1, and those that no plan placed have none."""

    host: str
    position: int | None
    workers: int
    gpus: int
    endpoint: str = ""  # Where it finds torch's rendezvous, if the file told it.
    first_at: str = ""  # The address at which it reached the first.


@dataclass
class Decision:
    """`status` is None if there is to be another round."""

    status: int | None
    reason: str = ""


class Rounds:
    def __init__(self, order: Order) -> None:
        self._order, self._registry = order, Registry(order.xp.dora)
        self.attempt: Attempt | None = None  # None on any host but the first.
        self._outcome: Outcome | None = None  # Withheld until the next attempt holds the claim.
        self._restarts = 0  # Those that a failure has spent.
        self.number = 0  # Of the current round.

    def claim(self, launch: str, me: Member) -> None:
        order = self._order
        start = foreground.new_start(
            self._registry, order.xp, order.git, launch=launch, forced=order.force,
            world_size=me.workers,
        )  # fmt: skip
        self.attempt = claim.take(self._registry, order.sig, start)
        claim.link_latest(self._registry, order.sig)

    def open(self, members: Sequence[Member]) -> Attempt:
        assert self.attempt
        size, gpus = sum(m.workers for m in members), sum(m.gpus for m in members)
        start = replace(self.attempt.start, world_size=size, gpus=gpus)
        if not self._outcome:
            self.attempt.amend(start)
            return self.attempt
        start.started, start.log = time.time(), foreground.new_log(self._order.xp)
        number = attempt_numbers(self._registry, self._order.sig)[-1] + 1
        following = create_attempt(self._registry, self._order.sig, number, start)
        if following is None:
            raise XPError(f"another run of XP {self._order.sig} started during a restart.")
        self.attempt.end(self._outcome)
        self.attempt, self._outcome = following, None
        self.number += 1
        return following

    def decide(
        self,
        members: Sequence[Member],
        lost: Sequence[Member],
        failures: dict[int, int],
        all_done: bool,
    ) -> Decision:
        """`failures` maps ranks to exit statuses. A host that comes or goes spends no restart."""
        config, status = self._order.xp.dora.elastic, 1
        if all_done:
            outcome, again, status = Outcome("completed"), False, 0
        elif lost:
            outcome = Outcome("node_failure", f"lost {', '.join(m.host for m in lost)}")
            again = len(members) - len(lost) >= (config.min_nodes or 1)
            outcome.reason += "" if again else f", and min_nodes is {config.min_nodes}"
        elif failures:
            outcome = self._blame(members, failures)
            code = failures.get(-1 if outcome.rank is None else outcome.rank, 1)
            status = code if code > 0 else 128 - code
            self._restarts += 1
            again = self._restarts <= config.max_restarts
        else:
            outcome, again = Outcome("preempted", "a host joined"), True
        if again:
            self._outcome = replace(outcome, requeued=True)
        else:
            self.close(outcome)
        return Decision(None if again else status, outcome.reason)

    def _blame(self, members: Sequence[Member], failures: dict[int, int]) -> Outcome:
        assert self.attempt
        hosts = [member.host for member in members for _ in range(member.workers)]
        reports = {report.rank: report for report in self.attempt.reports()}
        for rank, code in failures.items():
            if rank not in reports or reports[rank].result != "error":
                # A rank that died without a word most likely went first.
                how, when = verdict.describe_status(code), self.attempt.start.started
                reports[rank] = Report(rank, hosts[rank], "error", how, time=when)
                self.attempt.report(reports[rank])
        return replace(
            foreground.judge([replace(r, signal="") for r in reports.values()], len(hosts)),
            end="failed",
        )

    def close(self, outcome: Outcome) -> None:
        """Release the claim, if this agent holds it."""
        if self.attempt and not self.attempt.outcome:
            claim.release(self._registry, self._order.sig, self.attempt, outcome)
