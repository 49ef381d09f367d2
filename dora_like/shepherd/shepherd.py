"""The Shepherd: observes, plans, and applies the plan under the registry's lock."""

import time
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from dora_like import console
from dora_like.backends.protocol import Backend, NoNodesNow, QueueFull
from dora_like.conf import SubmitRules
from dora_like.errors import XPError
from dora_like.registry.causes import Cause
from dora_like.registry.copies import shared_with_original
from dora_like.registry.states import LIVE, State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd import cancel
from dora_like.shepherd.batches import check_waits
from dora_like.shepherd.earlier import clear_all
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.plan import SENDS, Action, Verb, Wanted, coming, plan, wanted_of
from dora_like.shepherd.send import Sender
from dora_like.shepherd.sheep import Sheep

_END_WAIT = 600  # Seconds for cancelled jobs to leave their nodes.


class Shepherd:
    """`registry` may also be a decorated `main`. `damaged` holds, by signature, the XPs whose
    identity could not be checked: nothing is done to them."""

    def __init__(
        self, registry: Any, backend: str = "", damaged: Mapping[str, str] | None = None
    ) -> None:
        self.registry: Registry = getattr(registry, "registry", registry)
        self.observer, self._backend = Observer(self.registry, for_grid=True), backend
        self._damaged = damaged or {}
        self._spared: set[str] = set()
        self._met_a_cap = False

    @property
    def backend(self) -> Backend:
        return self.observer.backend(self._backend)

    def observe(self, xps: Iterable[XP]) -> dict[str, Sheep]:
        flock = {sheep.xp.sig: sheep for sheep in self.observer.observe(xps)}
        for sig in self._damaged.keys() & flock.keys():
            flock[sig] = Sheep(flock[sig].xp, None, State.UNKNOWN, self._damaged[sig], stuck=True)
        return flock

    def plan(
        self,
        wanted: Sequence[Wanted],
        observed: Mapping[str, Sheep],
        rules: SubmitRules,
        dropped: Iterable[str] = (),
        may_end: Container[str] = (),
    ) -> list[Action]:
        backend = self.backend.name if any(one.parents for one in wanted) else ""
        actions = plan(wanted, observed, rules, dropped, backend, time.time(), may_end)
        for action in actions:
            ends_a_job = action.verb is not Verb.KEEP and action.sheep.live_ids
            if ends_a_job and (why := cancel.owners_only(action.sheep)):
                action.verb, action.reason = Verb.KEEP, why
                if action.sheep.xp.sig not in self._spared:
                    self._spared.add(action.sheep.xp.sig)
                    console.warn(f"XP {action.sheep.xp.sig} is kept: {why}.")
        return actions

    def check(
        self, actions: Sequence[Action], observed: Mapping[str, Sheep], sender: Sender
    ) -> None:
        """Let the backend refuse a config before anything is written, cancelled or sent."""
        batches = sender.batches(coming(actions))
        check_waits(batches, observed, sender.backend.most_awaited)
        distinct = {sender.kind_of(wanted_of(batch[0])): batch[0] for batch in batches}
        # Unless a live job is at stake, only the real submission may say that no nodes will do.
        replaces = any(action.sheep.live_ids for action in coming(actions))
        for request in [sender.request([action]) for action in distinct.values()]:
            try:
                sender.backend.check(request)
            except QueueFull:
                self._met_a_cap = True
            except NoNodesNow:
                if replaces:
                    raise

    def apply(
        self, actions: Sequence[Action], observed: dict[str, Sheep], sender: Sender | None
    ) -> None:
        """The caller holds the lock, and observed under it."""
        registry, flock = self.registry, list(observed.values())
        if any(map(_needs_mending, flock)):
            cancel.mend(registry, flock)
        if dropped := [(a.sheep, a.reason) for a in actions if a.verb is Verb.CANCEL]:
            cancel.record_and_cancel(registry, dropped)
        if sender is None:
            return
        if self._met_a_cap:
            self._make_room_to_check(list(filter(_replaces_settings, actions)), observed, sender)
        self._cancel_pending([a for a in actions if a.verb is Verb.REPLACE_PENDING], observed)
        sender.send([action for action in actions if action.verb in SENDS], observed)
        held: dict[str, list[Action]] = {}
        for action in actions:
            if action.verb is Verb.HOLD:
                held.setdefault(action.reason, []).append(action)
        for reason, some in held.items():
            for batch in sender.batches(some):
                sender.hold(batch, reason, Cause.PARENT, observed)

    def _make_room_to_check(
        self, actions: list[Action], observed: dict[str, Sheep], sender: Sender
    ) -> None:
        """At a user's cap, Slurm says nothing else about a job. So one of the jobs to be replaced
        leaves first, and a bad setting then costs no other."""
        distinct = {repr(wanted_of(action).slurm): action for action in actions}
        requests = [sender.request([action]) for action in distinct.values()]

        def is_capped() -> bool:
            try:
                for request in requests:
                    sender.backend.check(request)
            except QueueFull:
                return True
            return False

        if not is_capped():
            return
        first = min(actions, key=lambda action: action.sheep.status is not State.PENDING)
        if first.verb is Verb.REPLACE_PENDING:
            self._cancel_pending([first], observed)
        else:
            sender.hold([first], "its job was cancelled to be replaced", Cause.OTHER, observed)
        if first.verb is not Verb.KEEP:
            self._await_end([first.sheep.xp])
        if is_capped():
            raise XPError(
                "the new Slurm settings cannot be checked while your queue is full. "
                f"XP {first.sheep.xp.sig} is WAITING, and the others keep their jobs.\n"
                "Run this again when there is room."
            )

    def _await_end(self, xps: Sequence[XP]) -> None:
        """For jobs that were cancelled."""
        deadline, pause = time.monotonic() + _END_WAIT, 0.2
        while live := list(filter(_is_live, self.observe(xps).values())):
            if time.monotonic() > deadline:
                raise XPError(f"the job of XP {live[0].xp.sig} has not ended. Run this again.")
            if pause == 0.2:
                console.say(f"Waiting for {console.plural(len(live), 'job')} to end.")
            with console.Progress("Waiting for the cancelled jobs to end"):
                time.sleep(pause)
            pause = min(pause * 1.5, 5)

    def _cancel_pending(self, actions: list[Action], observed: dict[str, Sheep]) -> None:
        """A job that has started since it was observed is kept after all."""
        if not actions:
            return
        cancel.record_and_cancel(
            self.registry, [(a.sheep, a.reason) for a in actions], to_replace=True
        )
        observed.update(self.observe(action.sheep.xp for action in actions))
        for action in actions:
            action.sheep = observed[action.sheep.xp.sig]
            if action.sheep.status is not State.WAITING:
                action.verb, action.reason = Verb.KEEP, "it has just started"
        cancel.unmark(self.registry, [a.sheep for a in actions if a.sheep.live_ids])

    def clear(self, xps: Sequence[XP], keep: bool = False) -> None:
        """Cancel, wait until no process is left, then delete their work, or `keep` it aside."""
        self._refuse_to_clear(self.observe(xps).values())
        with self.registry.lock():  # If nothing can be written, nothing is cancelled either.
            cancel.cancel(self.registry, xps, "cleared").check()
        self._await_end(xps)
        with self.registry.lock():
            flock = self.observe(xps).values()
            self._refuse_to_clear(flock)
            if live := list(filter(_is_live, flock)):
                raise XPError(f"XP {live[0].xp.sig} has a job again. Nothing was deleted.")
            clear_all(self.registry, flock, keep)

    def _refuse_to_clear(self, flock: Iterable[Sheep]) -> None:
        for sheep in flock:
            sig, recorded = sheep.xp.sig, sheep.job.registry if sheep.job else ""
            if why := _obstacle(sheep):
                raise XPError(f"XP {sig} may be running ({why}). Nothing was deleted.")
            if why := shared_with_original(self.registry, sig, recorded):
                raise XPError(f"XP {sig} cannot be cleared: {why}. Nothing was deleted.")


def _needs_mending(sheep: Sheep) -> bool:
    return bool(sheep.orphans or sheep.adopted or (sheep.damage and sheep.job))


def _is_live(sheep: Sheep) -> bool:
    return sheep.status in LIVE or bool(sheep.orphans)


def _replaces_settings(action: Action) -> bool:
    sheep = action.sheep
    if action.verb not in SENDS or not (sheep.job and sheep.live_ids):
        return False
    return sheep.job.slurm != wanted_of(action).slurm.asked()


def _obstacle(sheep: Sheep) -> str:
    """Why the XP may be running, with no way for us to end it."""
    if sheep.in_foreground or sheep.status is State.UNKNOWN:
        return sheep.reason or "`xp run` may hold it"
    return cancel.owners_only(sheep)


def has_effect(actions: Iterable[Action], flock: Iterable[Sheep]) -> bool:
    """Whether applying would write or cancel anything. If not, no lock is needed."""

    def is_news(action: Action) -> bool:
        return action.verb is not Verb.HOLD or action.sheep.status is not State.WAITING

    acts = any(action.verb is not Verb.KEEP and is_news(action) for action in actions)
    return acts or any(map(_needs_mending, flock))
