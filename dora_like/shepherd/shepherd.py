"""The Shepherd: observes, plans, and applies the plan under the registry's lock."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dora_like import console
from dora_like.backends.protocol import NoNodesNow, QueueFull
from dora_like.conf import SubmitRules
from dora_like.errors import XPError
from dora_like.registry import jobs
from dora_like.registry.states import LIVE, State
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd import cancel as cancelling
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.plan import SENDS, Action, Verb, Wanted, can_cancel, plan
from dora_like.shepherd.sheep import Sheep

if TYPE_CHECKING:
    from dora_like.shepherd.send import Sender

_END_WAIT = 600  # Seconds for cancelled jobs to leave their nodes.


class Shepherd:
    """`registry` may also be a decorated `main`. `damaged` holds, by signature, the XPs whose
    identity could not be checked: nothing is done to them."""

    def __init__(
        self, registry: Any, backend: str = "", damaged: Mapping[str, str] | None = None
    ) -> None:
        self.registry: Registry = getattr(registry, "registry", registry)
        self._observer, self._backend = Observer(self.registry, for_grid=True), backend
        self._damaged = damaged or {}
        self._spared: set[str] = set()

    @property
    def backend(self) -> Any:
        return self._observer.backend(self._backend)

    def observe(self, xps: Iterable[XP]) -> dict[str, Sheep]:
        flock = {sheep.xp.sig: sheep for sheep in self._observer.observe(xps)}
        for sig in self._damaged.keys() & flock.keys():
            flock[sig] = Sheep(flock[sig].xp, None, State.UNKNOWN, self._damaged[sig], stuck=True)
        return flock

    def plan(
        self,
        wanted: Sequence[Wanted],
        observed: Mapping[str, Sheep],
        rules: SubmitRules,
        dropped: Iterable[str] = (),
    ) -> list[Action]:
        backend = self.backend.name if any(one.parents for one in wanted) else ""
        actions = plan(wanted, observed, rules, dropped, backend, time.time())
        for action in actions:
            if action.verb is not Verb.KEEP and (why := cancelling.owners_only(action.sheep)):
                action.verb, action.reason = Verb.KEEP, why
                if action.sheep.xp.sig not in self._spared:
                    self._spared.add(action.sheep.xp.sig)
                    console.warn(f"XP {action.sheep.xp.sig} is kept: {why}.")
        return actions

    def check(self, actions: Sequence[Action], sender: "Sender") -> None:
        """Let the backend refuse a config before anything is written, cancelled or sent."""
        from dora_like.shepherd.send import wanted_of

        coming = [action for action in actions if action.verb in (*SENDS, Verb.HOLD)]
        distinct = {repr(wanted_of(b[0]).slurm): b[0] for b in sender.batches(coming)}
        # Unless a live job is at stake, only the real submission may say that no nodes will do.
        replaces = any(action.sheep.live_ids for action in coming)
        for order in [sender.order([action]) for action in distinct.values()]:
            with suppress(QueueFull, *([] if replaces else [NoNodesNow])):
                sender.backend.check(order)

    def apply(
        self, actions: Sequence[Action], observed: dict[str, Sheep], sender: "Sender | None"
    ) -> None:
        """The caller holds the lock, and observed under it."""
        registry, flock = self.registry, list(observed.values())
        self._mend(flock)
        cancelling.cancel(registry, [(a.sheep, a.reason) for a in actions if a.verb is Verb.CANCEL])
        if sender is None:
            return
        self._cancel_pending([a for a in actions if a.verb is Verb.REPLACE_PENDING], observed)
        sender.send([action for action in actions if action.verb in SENDS], observed)
        for action in actions:
            if action.verb is Verb.HOLD and action.wanted:
                parents = [observed[sig] for sig in action.wanted.parents]
                sender.hold([action], action.reason, parents)

    def _mend(self, flock: Sequence[Sheep]) -> None:
        """Finish what a command that died left undone, and rewrite what was damaged."""
        registry = self.registry
        for token, job in {s.job.token: s.job for s in flock if s.adopted and s.job}.items():
            bases = [job_id.partition("_")[0] for job_id in job.ids]
            jobs.write_receipt(registry, token, jobs.Receipt(bases, job.remote))
        cancelling.cancel_jobs(registry, [orphan for sheep in flock for orphan in sheep.orphans])
        for sheep in flock:
            if sheep.damage and sheep.job:
                jobs.write_job(registry, sheep.xp.sig, sheep.job)

    def _cancel_pending(self, actions: list[Action], observed: dict[str, Sheep]) -> None:
        """A job that has started since it was observed is kept after all."""
        if not actions:
            return
        cancelling.cancel(self.registry, [(a.sheep, a.reason) for a in actions], to_replace=True)
        observed.update(self.observe(action.sheep.xp for action in actions))
        for action in actions:
            action.sheep = observed[action.sheep.xp.sig]
            if action.sheep.status is not State.WAITING:
                action.verb, action.reason = Verb.KEEP, "it has just started"
        cancelling.unmark(self.registry, [a.sheep for a in actions if a.sheep.live_ids])

    def cancel(self, xps: Sequence[XP], reason: str = "cancelled with xp") -> list[Sheep]:
        """Returns those that had a job to cancel. An `xp run` is not a job."""
        with cancelling.locked_to_cancel(self.registry, xps):
            return self._cancel(xps, reason)

    def _cancel(self, xps: Sequence[XP], reason: str) -> list[Sheep]:
        with self.registry.lock():
            flock = self._observer.observe(xps)
            live = [s for s in flock if can_cancel(s) and not cancelling.owners_only(s)]
            self._mend(flock)
            cancelling.cancel(self.registry, [(sheep, reason) for sheep in live])
        if left := [s for s in flock if _obstacle(s) and not s.in_foreground]:
            raise XPError(
                f"{console.plural(len(left), 'XP')} could not be cancelled, such as "
                f"{left[0].xp.sig}: {_obstacle(left[0])}"
            )
        return live

    def clear(self, xps: Sequence[XP]) -> None:
        """Cancel, wait until no process is left, then delete all but the XPs' identities."""
        from dora_like.registry.removal import clear_folder

        _refuse_if_held(self.observe(xps).values())
        self._cancel(xps, "cleared")
        deadline, pause = time.monotonic() + _END_WAIT, 0.2
        while True:
            with self.registry.lock():
                flock = self.observe(xps).values()
                _refuse_if_held(flock)
                live = [sheep for sheep in flock if sheep.status in LIVE or sheep.orphans]
                if not live:
                    with console.Progress("Clearing", len(xps)) as progress:
                        for xp in xps:
                            clear_folder(self.registry, xp.sig)
                            progress.advance()
                    return
            if time.monotonic() > deadline:
                raise XPError(f"job {live[0].current_job_id} has not ended. Nothing was deleted.")
            if pause == 0.2:
                console.say(f"Waiting for {console.plural(len(live), 'job')} to end.")
            time.sleep(pause)
            pause = min(pause * 1.5, 5)


def _obstacle(sheep: Sheep) -> str:
    """Why the XP may be running, with no way for us to end it."""
    if sheep.in_foreground or sheep.status is State.UNKNOWN:
        return sheep.reason or "`xp run` may hold it"
    return cancelling.owners_only(sheep)


def _refuse_if_held(flock: Iterable[Sheep]) -> None:
    for sheep in flock:
        if why := _obstacle(sheep):
            raise XPError(f"XP {sheep.xp.sig} may be running ({why}). Nothing was deleted.")


def has_effect(actions: Iterable[Action], flock: Iterable[Sheep]) -> bool:
    """Whether applying would write or cancel anything. If not, no lock is needed."""

    def is_news(action: Action) -> bool:
        return action.verb is not Verb.HOLD or action.sheep.status is not State.WAITING

    acts = any(action.verb is not Verb.KEEP and is_news(action) for action in actions)
    return acts or any(s.orphans or s.adopted or (s.damage and s.job) for s in flock)
