"""Ending live jobs so that new ones can take their place, without losing work by accident.

Both steps run under the lock, and return the actions as they then stand.
"""

from collections.abc import Sequence
from dataclasses import replace

from dora_like.backends.protocol import QueueFull
from dora_like.errors import XPError
from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Hold
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.shepherd import cancel
from dora_like.shepherd.cancel import Observe
from dora_like.shepherd.plan import SENDS, Action, Verb, wanted_of
from dora_like.shepherd.send import Flock, Sender


def make_room_to_check(
    sender: Sender, observe: Observe, actions: Sequence[Action], flock: Flock
) -> list[Action]:
    """At a user's cap, Slurm says nothing else about a job. So one of the jobs to be replaced
    leaves first, and a bad setting then costs no other."""
    changing = list(filter(_replaces_settings, actions))
    distinct = {repr(one.slurm): one for one in map(wanted_of, changing)}
    requests = [sender.request([one]) for one in distinct.values()]

    def is_capped() -> bool:
        try:
            for request in requests:
                sender.backend.check(request)
        except QueueFull:
            return True
        return False

    if not is_capped():
        return list(actions)
    first = min(changing, key=lambda action: action.sheep.status is not State.PENDING)
    if first.verb is Verb.REPLACE_PENDING:
        [first] = cancel_pending(sender.registry, observe, [first], flock)
    else:
        sender.hold([first], Hold("its job was cancelled to be replaced", Cause.OTHER), flock)
    if first.verb is not Verb.KEEP:
        cancel.await_end(observe, [first.sheep.xp])
    if is_capped():
        raise XPError(
            "the new Slurm settings cannot be checked while your queue is full. "
            f"XP {first.sig} is WAITING, and the others keep their jobs.\n"
            "Run this again when there is room."
        )
    return [first if action.sig == first.sig else action for action in actions]


def _replaces_settings(action: Action) -> bool:
    sheep = action.sheep
    if action.verb not in SENDS or not (sheep.job and sheep.live_ids):
        return False
    return sheep.job.slurm != wanted_of(action).slurm.asked()


def cancel_pending(
    registry: Registry, observe: Observe, actions: Sequence[Action], flock: Flock
) -> list[Action]:
    """Cancel for each REPLACE_PENDING. A job that has started meanwhile is kept after all."""
    due = [action for action in actions if action.verb is Verb.REPLACE_PENDING]
    cancel.record_and_cancel(registry, due)
    now = observe(action.sheep.xp for action in due)
    flock.update(now)
    cancel.unmark(registry, [sheep for sheep in now.values() if sheep.live_ids])

    def updated(action: Action) -> Action:
        if now[action.sig].status is State.WAITING:
            return replace(action, sheep=now[action.sig])
        return Action(Verb.KEEP, now[action.sig], "it has just started", action.wanted)

    return [updated(action) if action.sig in now else action for action in actions]
