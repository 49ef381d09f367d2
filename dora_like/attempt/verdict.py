"""How an attempt ended, and whether its job goes back in the queue. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from dora_like.backends.protocol import Situation
from dora_like.conf import SlurmConfig
from dora_like.registry.attempts import Attempt, End, Finding, Outcome, Report, success_of
from dora_like.registry.causes import Cause, cause_of_status

_MOST_HANGS = 3  # In a row, with no new progress.
_MOST_NODE_FAILURES = 100  # They spend no budget, but a broken network must not loop for ever.


@dataclass
class Evidence:
    world_size: int
    reports: Sequence[Report]
    status: int | None = None  # Of the job's step that ran the ranks. None outside a job.
    signalled: bool = False  # SIGUSR2 came, though no rank may have lived to report it.
    cancelled: str = ""  # Why xp cancelled or superseded the job.
    lost_node: bool = False
    late: Finding | None = None  # The rank that kept others waiting until they timed out.

    @property
    def signals(self) -> set[str]:
        return {report.signal for report in self.reports} - {""}

    @property
    def in_job(self) -> bool:
        return self.status is not None

    @property
    def warned(self) -> bool:
        """Of the job's time limit."""
        return self.in_job and (self.signalled or "SIGUSR2" in self.signals)

    @property
    def silent(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {report.rank for report in self.reports})

    @property
    def suggests_lost_node(self) -> bool:
        blamed = culprit(self.reports)
        return bool(self.silent) and not self.warned and (not blamed or blamed.is_echo)

    @property
    def is_clear(self) -> bool:
        """Whether the outcome is known without asking the backend."""
        return bool(self.cancelled or success_of(self.reports, self.world_size))


def culprit(reports: Sequence[Report]) -> Report | None:
    """The first rank that failed on its own account, else the first that failed."""
    failed = [report for report in reports if report.result == "error"]
    return min(failed, key=lambda report: (report.is_echo, report.time), default=None)


def judge(
    evidence: Evidence, now: Situation, slurm: SlurmConfig, earlier: Sequence[Attempt]
) -> Outcome:
    """`earlier` holds this job's earlier attempts, which have spent its budgets."""
    outcome = outcome_of(evidence, now)
    ends = [*_ends(earlier), outcome.end]
    if outcome.end in ("completed", "stopped", "cancelled"):
        return outcome
    if outcome.end == "hung":
        return _after_a_hang(outcome, now, earlier)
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
        if outcome.end != "timeout" and _too_many_failures(ends, slurm):
            outcome.cause = Cause.FAILURES_USED_UP
    return outcome


def _after_a_hang(outcome: Outcome, now: Situation, earlier: Sequence[Attempt]) -> Outcome:
    hangs = [one.outcome.cause for one in earlier if one.outcome and one.outcome.end == "hung"]
    hangs.append(outcome.cause)
    is_stuck = hangs[-_MOST_HANGS:].count(Cause.HUNG) == _MOST_HANGS
    gives_up = is_stuck or len(hangs) > _MOST_NODE_FAILURES
    outcome.requeued = now.being_requeued or not gives_up
    if gives_up:
        outcome.reason += f". It has hung {len(hangs)} times"
    return outcome


def outcome_of(evidence: Evidence, now: Situation | None = None) -> Outcome:
    """How an attempt ended. `now` is what the backend says of its job, if it has one."""
    reports, now = evidence.reports, now or Situation()
    if success := success_of(reports, evidence.world_size):
        return success
    if evidence.cancelled:
        return Outcome("cancelled", evidence.cancelled)
    if hung := [report for report in reports if report.result == "hung"]:
        rank = evidence.late.rank if evidence.late else None
        return Outcome("hung", hung[0].error, rank, cause=hung[0].cause)
    if now.preempted:
        return _interrupted("preempted", "preempted", reports)
    if now.timed_out:
        return _interrupted("timeout", "reached its time limit", reports, Cause.TIME_LIMIT)
    if not now.running and not now.being_requeued:
        return Outcome("cancelled", "cancelled from outside xp", cause=Cause.ENDED_FROM_OUTSIDE)
    if evidence.lost_node or (now.being_requeued and reports and evidence.silent):
        return Outcome("node_failure", "a node stopped answering")
    if now.being_requeued:
        return _interrupted("preempted", "preempted, or requeued by hand", reports)
    return _by_the_ranks(evidence)


def _by_the_ranks(evidence: Evidence) -> Outcome:
    """For an attempt that the backend has left alone."""
    reports, blamed = evidence.reports, culprit(evidence.reports)
    if not blamed or blamed.is_echo:  # A rank that lost its peers has not failed.
        if evidence.warned:
            return _interrupted("timeout", "reached its time limit", reports, Cause.TIME_LIMIT)
        if "SIGINT" in evidence.signals:
            return Outcome("cancelled", "interrupted with Ctrl-C")
        if evidence.silent:
            return _silent_rank(evidence, blamed)
        if not blamed or any(report.result == "interrupted" for report in reports):
            how = min(evidence.signals, default="a signal")
            reason = "ended by a SIGTERM from outside xp" if evidence.in_job else f"ended by {how}"
            return _interrupted("cancelled", reason, reports, Cause.ENDED_FROM_OUTSIDE)
    if late := evidence.late:
        reason = f"{late.text}, and kept the others waiting (rank {blamed.rank}: {blamed.error})"
        return Outcome("failed", reason, late.rank, cause=Cause.COLLECTIVE_TIMEOUT)
    is_alone = evidence.world_size == 1 and not evidence.in_job
    where = "" if is_alone else f"rank {blamed.rank} on {blamed.host}: "
    return Outcome(
        "failed", where + blamed.error, blamed.rank, cause=blamed.cause, node=blamed.node
    )


def _silent_rank(evidence: Evidence, echo: Report | None) -> Outcome:
    rank, status = evidence.silent[0], evidence.status
    if status is None:
        heard = f" (rank {echo.rank}: {echo.error})" if echo else ""
        reason = f"rank {rank} was killed, or never started{heard}"
    else:
        reason = f"rank {rank} died, or never started (exit status {status})"
    return Outcome("failed", reason, rank, cause=cause_of_status(status or 0, Cause.SILENT_RANK))


def _interrupted(
    end: End, reason: str, reports: Sequence[Report], cause: Cause = Cause.OTHER
) -> Outcome:
    """An error on the way out spends no budget, but it may mean that nothing was saved."""
    for report in sorted(reports, key=lambda report: report.time):
        if report.error and not report.is_echo:
            reason += f" (rank {report.rank}: {report.error})"
            cause = cause if report.cause is Cause.OTHER else report.cause
            return Outcome(end, reason, report.rank, cause=cause)
    return Outcome(end, reason, cause=cause)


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
    counted = ["failed"]
    if slurm.count_preemption_as_failure:
        counted += ["preempted", "node_failure"]
    spent = sum(end in counted for end in ends)
    return ends[-1] in counted and 0 <= slurm.max_failures < spent
