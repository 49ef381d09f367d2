"""Cancelling jobs, under the registry's lock. The record comes first: a cancelled array member
that was pending leaves no trace in Slurm, and a running job must know not to requeue itself."""

import os
import signal
import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dora_like import console, hooks
from dora_like.attempt import claim, effects
from dora_like.backends import get_backend
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.process.machine import username
from dora_like.registry import files, jobs, packs
from dora_like.registry.attempts import Outcome, create_attempt, read_attempts
from dora_like.registry.jobs import Intent, SentBy
from dora_like.registry.lock import check_still_held
from dora_like.registry.states import LIVE, State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.plan import Action, Verb, can_cancel
from dora_like.shepherd.sheep import Sheep
from dora_like.versions.recording import closing

_GIVEN_UP = "given up with `xp cancel --force`"
_MOST_LISTED = 5
_END_WAIT = 600  # Seconds for cancelled jobs to leave their nodes.

Observe = Callable[[Iterable[XP]], dict[str, Sheep]]


@dataclass(frozen=True)
class Cancellation:
    ended: list[Sheep]  # These had a job or a run, and it was ended.
    others: list[Sheep]
    forced: bool = False

    def check(self) -> None:
        """Raise if an XP may go on, with no way for us to end it."""
        left = [s for s in self.others if s.status is State.UNKNOWN or owners_only(s)]
        if left:
            lines = [f"{sheep.xp.sig}: {self._why(sheep)}" for sheep in left[:_MOST_LISTED]]
            raise XPError("\n".join([f"{plural(len(left), 'XP')} could not be cancelled.", *lines]))

    def _why(self, sheep: Sheep) -> str:
        reason = (owners_only(sheep) or sheep.reason).rstrip(".")
        if sheep.status is State.UNKNOWN and not sheep.stuck:
            return f"{reason}. Try again when Slurm answers."
        if sheep.status is State.UNKNOWN and not self.forced:
            return f"{reason}. End it where it runs or, if it is gone, use `xp cancel --force`."
        return f"{reason}."


def cancel(
    registry: Registry,
    xps: Sequence[XP],
    reason: str = "cancelled with xp",
    end_runs_of: Container[str] = (),
    force: bool = False,
) -> Cancellation:
    """Every command cancels through this. An `xp run` is no job, and ends only if its XP is in
    `end_runs_of`. `force` gives up what cannot be checked from here."""
    try:
        with registry.lock():
            flock = Observer(registry).observe(xps)
            mend(registry, flock)
            live = [sheep for sheep in flock if can_cancel(sheep) and not owners_only(sheep)]
            record_and_cancel(registry, [Action(Verb.CANCEL, sheep, reason) for sheep in live])
            ended = {sheep.xp.sig for sheep in live}
            for sheep in flock:
                with suppress(files.DamagedFile):
                    if sheep.xp.sig in end_runs_of and _end_foreground(registry, sheep.xp.sig):
                        ended.add(sheep.xp.sig)
                    if force and _give_up(registry, sheep):
                        ended.add(sheep.xp.sig)
    except files.CannotWrite as error:  # A full disk must not keep anyone from ending their jobs.
        cancel_jobs(registry, live_jobs(Observer(registry).observe(xps)))
        raise XPError(f"{error}\nYour live jobs were cancelled all the same.") from None
    others = [sheep for sheep in flock if sheep.xp.sig not in ended]
    return Cancellation([sheep for sheep in flock if sheep.xp.sig in ended], others, force)


def mend(registry: Registry, flock: Sequence[Sheep]) -> None:
    """Finish what a command that died left undone, and rewrite what was damaged."""
    for token, job in {s.job.token: s.job for s in flock if s.adopted and s.job}.items():
        bases = [job_id.partition("_")[0] for job_id in job.ids]
        jobs.write_receipt(registry, token, jobs.Receipt(bases, job.remote))
    cancel_jobs(registry, [orphan for sheep in flock for orphan in sheep.orphans])
    for sheep in flock:
        if sheep.damage and sheep.job:
            jobs.write_job(registry, sheep.xp.sig, sheep.job)


def is_ours(job: jobs.Job) -> bool:
    return os.getuid() == 0 or job.user in ("", username())


def owners_only(sheep: Sheep) -> str:
    """Return why this user must leave the XP's live job alone, or an empty string."""
    if not (sheep.job and sheep.live_ids) or is_ours(sheep.job):
        return ""
    return f"job {sheep.current_job_id} is {sheep.job.user}'s, and only {sheep.job.user} can end it"


def live_jobs(flock: Iterable[Sheep]) -> list[jobs.Job]:
    found = []
    for sheep in flock:
        found += [replace(sheep.job, ids=sheep.live_ids)] if sheep.job and sheep.live_ids else []
        found += sheep.orphans
    return found


def cancel_jobs(registry: Registry, live: Sequence[jobs.Job], only_pending: bool = False) -> None:
    """A colleague's orphan is left: it refuses to start, or holds the claim until it ends."""
    ours = list(filter(is_ours, live))
    packed = {job.token: job for job in ours if job.pack}
    ours = [job for job in ours if not job.pack]
    for job in packed.values():
        ours += _left_over(registry, job, only_pending)
    for name in {job.backend for job in ours}:
        get_backend(name, registry).cancel([j for j in ours if j.backend == name], only_pending)


def _left_over(registry: Registry, member: jobs.Job, only_pending: bool) -> list[jobs.Job]:
    """A pack's jobs end a cancelled member themselves. Return them if no other needs them."""

    def needs_them(sig: str) -> bool:
        with suppress(files.DamagedFile):
            standing, job = (
                packs.standing(registry, member.token, sig)[0],
                jobs.read_job(registry, sig),
            )
            is_wanted = bool(job and job.token == member.token and job.intent is Intent.RUN)
            return standing == "waiting" or (standing == "open" and (is_wanted or only_pending))
        return True

    with suppress(files.CannotWrite):  # On a full disk, only the end of the jobs can end it.
        packs.announce(registry, member.token)
        ticket = files.read_if_sound(jobs.Ticket, f"{registry.tickets}/{member.token}/ticket.json")
        if ticket is None or any(needs_them(one["sig"]) for one in reversed(ticket.members)):
            return []
        if ticket.search and hooks.load("search", "jobs").needs_its_jobs(registry, ticket):
            return []
    listed = get_backend(member.backend, registry).queue(array := member.array())
    rows = ((job, seen[0]) for job, seen in zip(array, listed, strict=True) if seen)
    return [replace(job, ids=[seen.job_id]) for job, seen in rows if seen.state in LIVE]


def record_and_cancel(registry: Registry, actions: Sequence[Action]) -> None:
    """Carry out CANCEL actions, or else the first half of REPLACE_PENDING ones.

    For those, a job that has started goes on, and one that has not is WAITING.
    """
    only_pending = any(action.verb is Verb.REPLACE_PENDING for action in actions)
    intent = Intent.REPLACE if only_pending else Intent.CANCEL

    def mark(action: Action) -> None:
        if job := action.sheep.job:
            marked = replace(job, intent=intent, why_cancelled=action.reason)
            jobs.write_job(registry, action.sig, marked)

    flock = [action.sheep for action in actions]
    check_still_held(registry.dir)
    files.overlapped(mark, actions)
    try:
        cancel_jobs(registry, live_jobs(flock), only_pending)
    except XPError:
        unmark(registry, flock)
        raise


def is_live(sheep: Sheep) -> bool:
    return sheep.status in LIVE or bool(sheep.orphans)


def await_end(observe: Observe, xps: Sequence[XP]) -> None:
    """Wait until the cancelled jobs of these XPs have left their nodes."""
    deadline, pause = time.monotonic() + _END_WAIT, 0.2
    while live := list(filter(is_live, observe(xps).values())):
        if time.monotonic() > deadline:
            raise XPError(f"the job of XP {live[0].xp.sig} has not ended. Run this again.")
        if pause == 0.2:
            console.say(f"Waiting for {plural(len(live), 'job')} to end.")
        with console.Progress("Waiting for the cancelled jobs to end"):
            time.sleep(pause)
        pause = min(pause * 1.5, 5)


def unmark(registry: Registry, spared: Sequence[Sheep]) -> None:
    for sheep in spared:
        if sheep.job:
            jobs.write_job(
                registry, sheep.xp.sig, replace(sheep.job, intent=Intent.RUN, why_cancelled="")
            )


def _end_foreground(registry: Registry, sig: str) -> bool:
    """Send SIGTERM to each `xp run` of this XP on this host. Return True if there was one."""
    found = False
    for attempt in claim.unfinished(read_attempts(registry, sig)):
        start = attempt.start
        if not start.token and claim.is_alive(registry, attempt):
            try:
                with suppress(ProcessLookupError):
                    os.kill(start.pid, signal.SIGTERM)
            except PermissionError:
                raise XPError(f"XP {sig} is run by {start.user}, as process {start.pid}.") from None
            found = True
    return found


def _give_up(registry: Registry, sheep: Sheep) -> bool:
    """Record as ended what cannot be checked from here.

    A controller that is down for now is no reason: its jobs most likely still run.
    """
    if sheep.status is State.UNKNOWN and not sheep.stuck:
        return False
    sig, job = sheep.xp.sig, sheep.job
    attempts = read_attempts(registry, sig)
    lost = [one for one in claim.unfinished(attempts) if claim.is_alive(registry, one) is None]
    lost += [one for one in attempts[-1:] if one.outcome and one.end_is_unknown]
    is_unknown = sheep.status is State.UNKNOWN
    if is_unknown and job and job.sent_by is SentBy.XP and _is_out_of_sight(registry, job):
        # Should it start after all, it stops.
        jobs.write_job(registry, sig, replace(job, intent=Intent.CANCEL, why_cancelled=_GIVEN_UP))
        ours = [one for one in attempts if one.start.token == job.token]
        if not ours or (ours[-1].outcome and ours[-1].outcome.requeued):
            # A job that was waiting has no attempt to hold its outcome.
            start = claim.new_start([], job.excluded, token=job.token, job_id=job.job_id or "")
            number = attempts[-1].number + 1 if attempts else 1
            lost += filter(None, [create_attempt(registry, sig, number, start)])
    for attempt in lost:
        ended = attempt.last_sign_of_life(registry) or time.time()
        outcome = Outcome("cancelled", _GIVEN_UP, ended=ended)
        effects.settle(registry, attempt, outcome)
        closing.close(registry, attempt, outcome)
        attempt.end(outcome)
    return bool(lost)


def _is_out_of_sight(registry: Registry, job: jobs.Job) -> bool:
    try:
        return bool(get_backend(job.backend, registry).blind_to(job))
    except XPError:
        return True
