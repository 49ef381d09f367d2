"""Ending a pack's attempts, and its job."""

import signal
from contextlib import suppress
from dataclasses import replace

from dora_like import console
from dora_like.attempt import claim, verdict
from dora_like.backends import get_backend
from dora_like.backends.protocol import Situation
from dora_like.errors import XPError
from dora_like.registry import jobs
from dora_like.registry.attempts import Attempt, Outcome
from dora_like.registry.states import State
from dora_like.worker.finish import gather, tell_grids
from dora_like.worker.job import RunningJob, remedies
from dora_like.worker.pack.members import Members, members_of

# The leader's exit statuses.
WARNED, TERMINATED, OUT_OF_TIME = 128 + signal.SIGUSR2, 128 + signal.SIGTERM, 76
_MOST_IDLE_RESTARTS = 20  # A job that reaches no member spends no member's budget.


def conclude(
    job: RunningJob, attempt: Attempt, status: int, now: Situation, warned: bool = False
) -> Outcome:
    evidence = gather(job, attempt, status, warned)
    earlier = [one for one in job.own_attempts() if one.outcome] if attempt.number > 1 else []
    outcome = verdict.judge(evidence, now, job.slurm, earlier)
    remedies().remedy(job, outcome, earlier)
    claim.release(job.registry, attempt, outcome)
    console.say(f"xp: XP {job.sig}, attempt {attempt.number}: {outcome.reason or outcome.end}.")
    return outcome


def finish_pack(ticket: jobs.Ticket, status: int) -> int:
    """The job's last step. It requeues the job while members are left."""
    members = members_of(ticket)
    inside, now = members.job(0).inside, Situation()
    # Asked first: a job that is pending now has released its members before we look at them.
    queued = _queued_siblings(members)
    if status:
        with suppress(XPError):
            now = inside.situation()
        now.running &= not (status == TERMINATED and ticket.backend == "local")
    is_interrupted = status == WARNED or now.preempted or now.timed_out or now.being_requeued
    ours, are_left = members.survey() if status or queued else ([], False)
    for job, attempt in ours:
        if is_interrupted or status == TERMINATED or not now.running:
            are_left |= conclude(job, attempt, 1, now, status == WARNED).requeued
        else:  # The leader was killed, which is no fault of its members.
            members.close(job, attempt)
            are_left = True
    met_outage = status and not ours and inside.start_met_outage(ticket.log(inside.job_id, 0))
    change = remedies().move_pack(members.job(0)) if status and are_left else None
    deserves_another = is_interrupted or met_outage or change
    is_idle = not ours and inside.restart >= _MOST_IDLE_RESTARTS
    if are_left and (status == OUT_OF_TIME or (deserves_another and not is_idle)):
        inside.requeue(change)
        return 1
    if inside.restart or status:
        inside.forbid_requeue()
    if queued and not are_left:
        with suppress(XPError):
            get_backend(ticket.backend, members.registry).cancel(queued, only_pending=True)
    tell_grids(members.registry, [one["sig"] for one in ticket.members], inside.job_id)
    return int(status not in (0, OUT_OF_TIME))


def _queued_siblings(members: Members) -> list[jobs.Job]:
    ticket, array = members.ticket, jobs.job_of(members.ticket, 0).array()
    with suppress(XPError):
        rows = get_backend(ticket.backend, members.registry).queue(array) if array[1:] else [[]]
        return [
            replace(job, ids=[row[0].job_id])
            for job, row in zip(array, rows, strict=True)
            if row and row[0].state is State.PENDING and row[0].job_id != members.job(0).job_id
        ]
    return []
