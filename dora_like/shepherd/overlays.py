"""What bears on an XP's row besides its job: its costs, foreground runs, silence and parents."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from dora_like.registry.attempts import Attempt, Outcome, read_attempts
from dora_like.registry.files import CannotWrite, DamagedFile
from dora_like.registry.history import History
from dora_like.registry.states import LIVE, RETRYABLE, SUCCEEDED, State
from dora_like.registry.store import Registry
from dora_like.shepherd.diagnosis import hint_for
from dora_like.shepherd.sheep import Sheep
from dora_like.worker import claim

_OUT_OF_DATE = "out of date"


def add_totals(sheep: Sheep, attempts: Sequence[Attempt], registry: Registry) -> None:
    sheep.attempts, sheep.last_attempt = len(attempts), attempts[-1].number
    sheep.gpu_hours = sheep.failed_gpu_hours = 0.0
    for attempt in attempts:
        running = attempt is attempts[-1] and sheep.status is State.RUNNING
        if attempt.outcome:
            end, failed = attempt.outcome.ended, attempt.outcome.end in ("failed", "node_failure")
        else:
            end = time.time() if running else attempt.last_sign_of_life(registry)
            failed = sheep.status in RETRYABLE and bool(attempt.start.token)
        hours = attempt.start.gpus * max(end - attempt.start.started, 0) / 3600
        sheep.gpu_hours += hours
        sheep.failed_gpu_hours += hours * failed


def silence(sheep: Sheep, attempt: Attempt, registry: Registry) -> str:
    """A mark for a running XP whose log and metrics have not moved for long."""
    limit = registry.dora.silent_minutes * 60
    if not limit or time.time() - attempt.start.started < limit:
        return ""
    last = max(attempt.last_sign_of_life(registry), History(sheep.xp.history).modified() or 0)
    quiet = time.time() - last
    return f"silent for {quiet / 60:.0f} min" if quiet >= limit else ""


def add_foreground(
    sheep: Sheep, attempts: Sequence[Attempt], registry: Registry, for_grid: bool
) -> None:
    """`xp run` shows while it runs. Afterwards it counts for a grid only if it did the work."""
    for attempt in claim.unfinished(list(attempts)):
        if not attempt.start.token and _shows_as_running(sheep, attempt, registry):
            return
    job = sheep.job
    runs = [
        a for a in attempts if not a.start.token and (not job or a.number > job.attempts_before)
    ]
    if not runs or sheep.live_ids or sheep.status in (State.UNKNOWN, State.COMPLETED):
        return
    excluded = sheep.xp.excluded if for_grid else job.excluded if job else None
    done = [attempt for attempt in runs if attempt.completes(excluded)]
    if done:
        sheep.status, sheep.reason, sheep.hint = State.COMPLETED, "", ""
        sheep.log_pattern, sheep.rank = done[-1].start.log, 0
        sheep.done_by_hand = True
    elif not for_grid and not job and (outcome := runs[-1].outcome):
        sheep.status = State.CANCELLED if outcome.end == "cancelled" else State.FAILED
        sheep.reason, sheep.hint = outcome.reason, hint_for(outcome.reason)
        sheep.log_pattern, sheep.rank = runs[-1].start.log, outcome.rank or 0


def _shows_as_running(sheep: Sheep, attempt: Attempt, registry: Registry) -> bool:
    alive, start = claim.is_alive(registry, attempt), attempt.start
    if alive is False:
        attempt.outcome = Attempt.read(attempt.folder).outcome  # It may have just ended.
        if attempt.outcome is None:  # Jobs on other hosts cannot see that it is dead: tell them.
            when = attempt.last_sign_of_life(registry)
            attempt.outcome = Outcome("failed", "its process was killed", ended=when)
            with suppress(CannotWrite):
                attempt.end(attempt.outcome)
        return False
    sheep.in_foreground, sheep.log_pattern, sheep.rank = True, start.log, 0
    if alive:
        sheep.status, sheep.reason, sheep.hint = State.RUNNING, f"`xp run` on {start.host}", ""
    elif sheep.status not in LIVE | SUCCEEDED:
        sheep.status, sheep.stuck = State.UNKNOWN, True
        sheep.reason = f"`xp run` on {start.host} cannot be checked from here"
        sheep.hint = "Look from that host. If the run is gone, `xp cancel --force` frees the XP."
    return True


def add_parents(everyone: Mapping[str, Sheep], registry: Registry) -> None:
    """A child whose job died with its parent's is WAITING, not failed."""
    done: set[str] = set()

    @cache
    def completed_at(sig: str) -> float:
        with suppress(DamagedFile):
            if everyone[sig].status is State.COMPLETED:
                outcomes = (attempt.outcome for attempt in read_attempts(registry, sig))
                return max((outcome.ended for outcome in outcomes if outcome), default=0)
        return time.time()

    def visit(sheep: Sheep) -> None:
        if sheep.job and sheep.job.parents and sheep.xp.sig not in done:
            done.add(sheep.xp.sig)
            parents = [everyone[sig] for sig in sheep.job.parents]
            for parent in parents:
                visit(parent)
            _follow(sheep, parents)
            if sheep.status is State.PENDING:  # It queues only once it is free to start.
                ends = map(completed_at, sheep.job.parents)
                sheep.pending_since = max(sheep.pending_since, *ends)

    for sheep in everyone.values():
        visit(sheep)


def _follow(sheep: Sheep, parents: list[Sheep]) -> None:
    job = sheep.job
    assert job
    rerun = [p for p in parents if job.parents[p.xp.sig] != p.version]
    stale = [f"parent {p.xp.sig} was submitted again" for p in rerun]
    stale += [f"so is parent {p.xp.sig}" for p in parents if _OUT_OF_DATE in p.reason]
    if sheep.status in SUCCEEDED and stale:  # The plan reads a stopped XP's own reason.
        sheep.reason = "; ".join(filter(None, [sheep.reason, f"{_OUT_OF_DATE}: {stale[0]}"]))
    unfinished = [p for p in parents if p.status is not State.COMPLETED]
    if sheep.reason == "Dependency" and job.backend == "local" and not unfinished:
        sheep.reason = "Resources"
    broken = [p for p in unfinished if not p.may_change]
    jobless = [p for p in unfinished if not p.live_ids and p.status is not State.UNKNOWN]
    died_unstarted = sheep.status in RETRYABLE and not sheep.ran and not job.cancelled
    if not (sheep.status is State.WAITING or (died_unstarted and (broken or jobless or rerun))):
        return
    sheep.status, sheep.hint, sheep.stuck = State.WAITING, "", bool(broken)
    waits_for_parents = died_unstarted or sheep.reason.startswith("parent ")  # Not a full queue.
    if late := broken or jobless or (waits_for_parents and unfinished):
        sheep.reason = f"parent {late[0].xp.sig} is {late[0].status}"
    elif waits_for_parents:
        sheep.reason = "its parents have completed"
