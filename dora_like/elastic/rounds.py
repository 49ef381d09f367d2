"""Records each start of the workers, which is a round, as an attempt of the XP."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from dora_like.attempt import claim, foreground, verdict
from dora_like.attempt.program import report_of_status
from dora_like.elastic.run_spec import RunSpec
from dora_like.errors import XPError
from dora_like.registry.attempts import Attempt, Outcome, attempt_numbers, create_attempt
from dora_like.registry.store import Registry
from dora_like.versions.recording import closing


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
    def __init__(self, run: RunSpec) -> None:
        self._run, self._registry = run, Registry(run.xp.dora)
        self.attempt: Attempt | None = None  # None on any host but the first.
        self._outcome: Outcome | None = None  # Withheld until the next attempt holds the claim.
        self._restarts = 0  # Those that a failure has spent.
        self.number = 0  # Of the current round.

    def claim(self, launch: str, me: Member) -> None:
        run = self._run
        start = foreground.new_start(
            self._registry, run.xp, run.git, launch=launch, forced=run.force,
            world_size=me.workers, evaluates=run.evaluates, is_training=run.is_training,
        )  # fmt: skip
        self.attempt = claim.take(self._registry, run.sig, start)

    def open(self, members: Sequence[Member]) -> Attempt:
        assert self.attempt
        size, gpus = sum(m.workers for m in members), sum(m.gpus for m in members)
        start = replace(self.attempt.start, world_size=size, gpus=gpus)
        if not self._outcome:
            self.attempt.amend(start)
            return self.attempt
        claim.readers().copy_the_rest(self._registry, self.attempt, completed=False)
        start.started, start.log = time.time(), foreground.new_log(self._registry, self._run.sig)
        number = attempt_numbers(self._registry, self._run.sig)[-1] + 1
        following = create_attempt(self._registry, self._run.sig, number, start)
        if following is None:
            raise XPError(f"another run of XP {self._run.sig} started during a restart.")
        closing.close(self._registry, self.attempt, self._outcome)
        self.attempt.end(self._outcome)
        self.attempt, self._outcome = following, None
        self.number += 1
        return following

    def reading_metrics(self) -> AbstractContextManager[None]:
        return (
            claim.readers().following(self._registry, self.attempt)
            if self.attempt
            else nullcontext()
        )

    def decide(
        self,
        members: Sequence[Member],
        lost: Sequence[Member],
        failures: dict[int, int],
        all_done: bool,
    ) -> Decision:
        """`failures` maps ranks to exit statuses. A host that comes or goes spends no restart."""
        config, status = self._run.xp.dora.elastic, 1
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
                report = report_of_status(rank, hosts[rank], code)
                reports[rank] = replace(report, time=self.attempt.start.started)
                self.attempt.report(reports[rank])
        # It was we who interrupted the others.
        ended = [
            replace(report, result="aborted", signal="")
            if report.result == "interrupted"
            else report
            for report in reports.values()
        ]
        return verdict.outcome_of(verdict.Evidence(len(hosts), ended))

    def close(self, outcome: Outcome) -> None:
        """Release the claim, if this agent holds it."""
        if self.attempt and not self.attempt.outcome:
            claim.release(self._registry, self.attempt, outcome)
