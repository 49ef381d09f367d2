"""How an attempt ended, and whether its job goes back in the queue. No I/O."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from dora_like.backends.slurm.inside import Situation
from dora_like.conf import SlurmConfig
from dora_like.registry.attempts import Attempt, End, Outcome, Report

# What a healthy rank says when another one dies.
_ECHO = re.compile(
    r"connection (closed|reset|refused)|broken pipe|remote process exited|ncclRemoteError"
    r"|socket closed|DistNetworkError|failed to recv|never came|left the rendezvous|SIGABRT",
    re.IGNORECASE,
)
_MOST_NODE_FAILURES = 100  # They spend no budget, but a broken network must not loop for ever.


@dataclass
class Evidence:
    world_size: int
    reports: Sequence[Report]
    status: int  # Of the step that ran the ranks.
    signalled: bool = False  # SIGUSR2 came, though no rank may have lived to report it.
    cancelled: str = ""  # Why xp cancelled or superseded the job.
    lost_node: bool = False

    @property
    def warned(self) -> bool:
        return self.signalled or any(report.signal == "SIGUSR2" for report in self.reports)

    @property
    def silent(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {report.rank for report in self.reports})

    @property
    def suggests_lost_node(self) -> bool:
        blamed = culprit(self.reports)
        return bool(self.silent) and not self.warned and (not blamed or is_echo(blamed.error))

    @property
    def is_clear(self) -> bool:
        """Whether the outcome is known without asking the backend."""
        results = [report.result for report in self.reports]
        return (
            bool(self.cancelled) or "stopped" in results or results.count("ok") == self.world_size
        )


def is_echo(error: str) -> bool:
    return bool(_ECHO.search(error))


def describe_status(status: int) -> str:
    """As in "exit status 3". A negative one is a signal."""
    names = {-number.value: number.name for number in signal.Signals}
    died = f"killed by {names.get(status, f'signal {-status}')}"
    return died if status < 0 else f"exit status {status}"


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
    if outcome.end in ("completed", "stopped", "cancelled"):
        return outcome
    if outcome.end == "timeout":
        spent = ends.count("timeout") > slurm.max_num_timeout and not slurm.dependents
        used_up = f"max_num_timeout={slurm.max_num_timeout}" if spent else ""
    elif _too_many_failures(ends, slurm):
        used_up = f"max_failures={slurm.max_failures}"
    else:
        spent = outcome.end == "node_failure" and ends.count(outcome.end) > _MOST_NODE_FAILURES
        used_up = f"the allowance of {_MOST_NODE_FAILURES} node failures" if spent else ""
    follows = outcome.end == "timeout" and slurm.dependents
    outcome.requeued = now.being_requeued or not (used_up or follows)
    if used_up and outcome.end != "failed":
        outcome.reason += f", and {used_up} is used up"
    return outcome


def _cause(evidence: Evidence, now: Situation) -> Outcome:
    reports = evidence.reports
    if [report.result for report in reports].count("ok") == evidence.world_size:
        return Outcome("completed")
    if stopped := [report for report in reports if report.result == "stopped"]:
        return Outcome("stopped", stopped[0].error)
    if evidence.cancelled:
        return Outcome("cancelled", evidence.cancelled)
    if now.preempted:
        return _interrupted("preempted", "preempted", reports)
    if now.timed_out:
        return _interrupted("timeout", "reached its time limit", reports)
    if not now.running and not now.being_requeued:
        return Outcome("cancelled", "cancelled from outside xp")
    if evidence.lost_node or (now.being_requeued and reports and evidence.silent):
        return Outcome("node_failure", "a node stopped answering")
    if now.being_requeued:
        return _interrupted("preempted", "preempted, or requeued by hand", reports)
    return _cause_within(evidence)


def _cause_within(evidence: Evidence) -> Outcome:
    """For a job that the backend has left alone."""
    reports, blamed = evidence.reports, culprit(evidence.reports)
    if not blamed or is_echo(blamed.error):  # A rank that lost its peers has not failed.
        if evidence.warned:
            return _interrupted("timeout", "reached its time limit", reports)
        if silent := evidence.silent:
            reason = f"rank {silent[0]} died, or never started (exit status {evidence.status})"
            return Outcome("failed", reason, silent[0])
        if not blamed or any(report.result == "interrupted" for report in reports):
            return Outcome("cancelled", "ended by a SIGTERM from outside xp")
    return Outcome("failed", f"rank {blamed.rank} on {blamed.host}: {blamed.error}", blamed.rank)


def _interrupted(end: End, reason: str, reports: Sequence[Report]) -> Outcome:
    """An error on the way out spends no budget, but it may mean that nothing was saved."""
    for report in sorted(reports, key=lambda report: report.time):
        if report.error and not is_echo(report.error):
            return Outcome(end, f"{reason} (rank {report.rank}: {report.error})", report.rank)
    return Outcome(end, reason)


def vanished(evidence: Evidence, when: float) -> Outcome:
    """For an attempt that wrote no outcome, and whose job has started again."""
    if evidence.silent:
        return Outcome("node_failure", "a node failed, or the job was killed", None, True, when)
    return Outcome("preempted", "killed before it had left", None, True, when)


def over_budget(attempts: Sequence[Attempt], slurm: SlurmConfig) -> bool:
    """For a job that Slurm requeued without asking us."""
    ends = _ends(attempts)
    return bool(ends) and ends[-1] != "failed" and _too_many_failures(ends, slurm)


def _ends(attempts: Sequence[Attempt]) -> list[str]:
    return [attempt.outcome.end for attempt in attempts if attempt.outcome]


def _too_many_failures(ends: Sequence[str], slurm: SlurmConfig) -> bool:
    counted = ["failed", *(["preempted", "node_failure"] * slurm.count_preemption_as_failure)]
    spent = sum(end in counted for end in ends)
    return ends[-1] in counted and 0 <= slurm.max_failures < spent
