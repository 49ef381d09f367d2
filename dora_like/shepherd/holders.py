"""Ending what holds an XP and is no job in a queue that we can ask."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

from dora_like.backends import get_backend
from dora_like.errors import XPError
from dora_like.registry import jobs, processes
from dora_like.registry.attempts import Outcome, create_attempt, read_attempts
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.shepherd.sheep import Sheep
from dora_like.worker import claim

_GIVEN_UP = "given up with `xp cancel --force`"


def end_foreground(registry: Registry, sig: str) -> bool:
    """Send SIGTERM to each `xp run` of this XP on this host. Returns whether there was one."""
    found = False
    for start in (attempt.start for attempt in claim.unfinished(read_attempts(registry, sig))):
        if not start.token and processes.is_alive(start.host, start.pid, start.process_started):
            try:
                with suppress(ProcessLookupError):
                    os.kill(start.pid, signal.SIGTERM)
            except PermissionError:
                raise XPError(f"XP {sig} is run by {start.user}, as process {start.pid}.") from None
            found = True
    return found


def give_up(registry: Registry, sheep: Sheep) -> bool:
    """Record as ended what cannot be checked from here. The caller holds the lock.

    A controller that is down for now is no reason: its jobs most likely still run.
    """
    if sheep.status is State.UNKNOWN and not sheep.stuck:
        return False
    sig, job = sheep.xp.sig, sheep.job
    attempts = read_attempts(registry, sig)
    lost = [one for one in claim.unfinished(attempts) if claim.is_alive(registry, one) is None]
    if sheep.status is State.UNKNOWN and job and job.token and _is_out_of_sight(registry, job):
        jobs.write_job(
            registry, sig, replace(job, cancelled=_GIVEN_UP)
        )  # Should it start, it stops.
        ours = [one for one in attempts if one.start.token == job.token]
        if not ours or (ours[-1].outcome and ours[-1].outcome.requeued):
            # A job that was waiting has no attempt to hold its outcome.
            start = claim.start_here([], job.excluded, token=job.token, job_id=job.job_id or "")
            number = attempts[-1].number + 1 if attempts else 1
            lost += filter(None, [create_attempt(registry, sig, number, start)])
    for attempt in lost:
        ended = attempt.last_sign_of_life(registry) or time.time()
        attempt.end(Outcome("cancelled", _GIVEN_UP, ended=ended))
    return bool(lost)


def _is_out_of_sight(registry: Registry, job: jobs.Job) -> bool:
    try:
        return bool(get_backend(job.backend, registry).blind_to(job))
    except XPError:
        return True
