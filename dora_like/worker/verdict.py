"""How an attempt ended, and whether its job goes back in the queue. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dora_like.backends.slurm.inside import Situation
from dora_like.conf import SlurmConfig
from dora_like.registry.attempts import Attempt, Outcome, Report

# What a healthy rank says when another one dies.
_ECHO = re.compile(
    r"connection (closed|reset|refused)|broken pipe|remote process exited|ncclRemoteError"
    r"|socket closed|DistNetworkError|failed to recv|never came|SIGABRT",
    re.IGNORECASE,
)
_MOST_NODE_FAILURES = 100  # They spend no budget, but a broken network must not loop for ever.


@dataclass
class Evidence:
    world_size: int
    reports: Sequence[Report]
    status: int  # Of the step that ran the ranks.
    signal: str = ""  # What the job's script itself got.
    cancelled: str = ""  # Why xp cancelled or superseded the job.
    lost_node: bool = False

    @property
    def signals(self) -> set[str]:
        return {self.signal, *(report.signal for report in self.reports)} - {""}

    @property
    def is_clear(self) -> bool:
        """Whether the outcome is known without asking the backend."""
        results = [report.result for report in self.reports]
        return (
            bool(self.cancelled) or "stopped" in results or results.count("ok") == self.world_size
        )


def is_echo(error: str) -> bool:
    return bool(_ECHO.search(error))


def culprit(reports: Sequence[Report]) -> Report | None:
    """The first rank that failed on its own account, else the first that failed."""
    failed = [report for report in reports if report.result == "error"]
    return min(failed, key=lambda report: (is_echo(report.error), report.time), default=None)


def judge(
    evidence: Evidence, now: Situation, slurm: SlurmConfig, earlier: Sequence[Attempt]
) -> Outcome:
    """`earlier` holds this job's earlier attempts, which have spent its budgets."""
    outcome = _cause(evidence, now)
    ends = [*_ends(earlier), outcome.end]
    if now.being_requeued:
        outcome.requeued = outcome.end not in ("completed", "stopped", "cancelled")
    elif outcome.end == "timeout":
        outcome.requeued = ends.count("timeout") <= slurm.max_num_timeout and not slurm.dependents
        if not outcome.requeued and not slurm.dependents:
            outcome.reason += f", and max_num_timeout={slurm.max_num_timeout} is used up"
    elif outcome.end in ("failed", "preempted", "node_failure"):
        outcome.requeued = (
            not _too_many_failures(ends, slurm)
            and ends.count("node_failure") <= _MOST_NODE_FAILURES
            and (now.running or now.preempted)
        )
    return outcome


def _cause(evidence: Evidence, now: Situation) -> Outcome:
    reports, blamed = evidence.reports, culprit(evidence.reports)
    if [report.result for report in reports].count("ok") == evidence.world_size:
        return Outcome("completed")
    if stopped := [report for report in reports if report.result == "stopped"]:
        return Outcome("stopped", stopped[0].error)
    if evidence.cancelled:
        return Outcome("cancelled", evidence.cancelled)
    if now.preempted:
        return Outcome("preempted", "preempted")
    if evidence.lost_node:
        return Outcome("node_failure", "a node stopped answering")
    if now.being_requeued:
        return Outcome("preempted", "requeued by Slurm")
    if now.timed_out:
        return Outcome("timeout", "reached its time limit")
    if not now.running:
        return Outcome("cancelled", "cancelled from outside xp")
    # After a signal, a rank that lost its peers has not failed.
    if blamed and not (evidence.signals and is_echo(blamed.error)):
        return Outcome(
            "failed", f"rank {blamed.rank} on {blamed.host}: {blamed.error}", blamed.rank
        )
    if "SIGUSR2" in evidence.signals:
        return Outcome("timeout", "reached its time limit")
    if evidence.signals:
        return Outcome("cancelled", "ended by a SIGTERM from outside xp")
    silent = sorted(set(range(evidence.world_size)) - {report.rank for report in reports}) or [0]
    return Outcome("failed", f"rank {silent[0]} died with exit status {evidence.status}", silent[0])


def vanished(when: float) -> Outcome:
    """For an attempt that wrote no outcome, and whose job has started again."""
    return Outcome("node_failure", "its node failed, or it was killed", requeued=True, ended=when)


def over_budget(attempts: Sequence[Attempt], slurm: SlurmConfig) -> bool:
    """For a job that Slurm requeued without asking us."""
    return slurm.count_preemption_as_failure and _too_many_failures(_ends(attempts), slurm)


def _ends(attempts: Sequence[Attempt]) -> list[str]:
    return [attempt.outcome.end for attempt in attempts if attempt.outcome]


def _too_many_failures(ends: Sequence[str], slurm: SlurmConfig) -> bool:
    counted = ["failed", *(["preempted", "node_failure"] * slurm.count_preemption_as_failure)]
    spent = sum(end in counted for end in ends)
    return ends[-1] in counted and 0 <= slurm.max_failures < spent
