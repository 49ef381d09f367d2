"""Finding out where XPs stand. A look costs each backend at most two queries, and none for jobs
that have ended. Not knowing gives UNKNOWN, never a failure."""

from collections.abc import Iterable
from dataclasses import replace

from dora_like import console
from dora_like.backends import get_backend
from dora_like.backends.protocol import Backend, Unreachable
from dora_like.registry import files
from dora_like.registry.attempts import read_attempts
from dora_like.registry.dora_jobs import dora_end_state
from dora_like.registry.states import ENDED
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd import overlays, status
from dora_like.shepherd.look import Look, Receipts, cache_if_final, read_look
from dora_like.shepherd.settle import settle
from dora_like.shepherd.sheep import Sheep

_NO_SLURM_HERE = ("cannot run", "configuration source")


class Observer:
    """With `for_grid`, a foreground run counts only if it completes what the grid asks for."""

    def __init__(self, registry: Registry, for_grid: bool = False) -> None:
        self.registry, self._for_grid = registry, for_grid
        self._backends: dict[str, Backend] = {}
        self._reported: set[str] = set()

    def backend(self, name: str = "") -> Backend:
        if name not in self._backends:
            backend = get_backend(name, self.registry)
            self._backends[name] = self._backends.setdefault(backend.name, backend)
        return self._backends[name]

    def observe(self, xps: Iterable[XP]) -> list[Sheep]:
        """The queue first, then the attempts' own records, then the accounts."""
        registry = self.registry
        receipts: Receipts = {}
        looks = files.overlapped(lambda xp: read_look(registry, xp, receipts), xps)
        asked, everyone = len(looks), {look.sheep.xp.sig: look.sheep for look in looks}
        for look in looks:  # It grows, as parents bring their own.
            for sig in look.sheep.job.parents if look.sheep.job else ():
                if sig not in everyone:
                    looks.append(read_look(registry, XP(registry.dora, sig, [], []), receipts))
                    everyone[sig] = looks[-1].sheep
            if look.sheep.damage and look.sheep.damage not in self._reported:
                self._reported.add(look.sheep.damage)
                console.warn(f"{look.sheep.damage} Going by the tickets in {registry.tickets}.")

        unsettled = [look for look in looks if look.open]
        for name in {job.backend for look in unsettled for job in look.job.with_earlier()}:
            self._ask_queue(name, unsettled)
        gone = [look for look in unsettled if look.open and not status.current(look.seen)]
        files.overlapped(self._read_again, gone)
        silent = [look for look in gone if look.open and not look.seen and not look.job.held]
        for name in {look.job.backend for look in silent}:
            self._ask_accounts(name, [look for look in silent if look.job.backend == name])
        files.overlapped(self._complete, [look for look in looks if look.attempts or look.open])
        overlays.add_parents(everyone, registry)
        return [look.sheep for look in looks[:asked]]

    def _ask_queue(self, name: str, looks: list[Look]) -> None:
        pairs = [
            (look, job)
            for look in looks
            for job in look.job.with_earlier()
            if job.backend == name and not job.held
        ]
        try:
            answers = self.backend(name).queue([job for _, job in pairs]) if pairs else []
        except Unreachable as error:
            for look, _ in pairs:
                look.in_outage = True
                if look.job.backend == name:
                    self._do_without(look, error)
            return
        for (look, job), seen in zip(pairs, answers, strict=True):
            if job is look.job:
                look.seen = seen
            elif ids := status.live_ids(seen):
                look.sheep.orphans.append(replace(job, ids=ids))

    def _read_again(self, look: Look) -> None:
        """The job may have ended since its attempts were read."""
        if not look.has_last_word or len(look.seen) > 1:
            with look.showing_damage():
                look.attempts = read_attempts(self.registry, look.sheep.xp.sig, fresh=True)

    def _ask_accounts(self, name: str, looks: list[Look]) -> None:
        """About jobs that the queue did not show."""
        backend = self.backend(name)
        looks = [look for look in looks if status.needs_accounts(look.outcome)]
        try:
            for look in looks:
                with look.showing_damage():
                    if not look.has_last_word and (why := backend.blind_to(look.job)):
                        look.give_up(why, stuck=True)
            looks = [look for look in looks if look.open and not look.job.cancelled]
            answers = backend.past([look.job for look in looks]) if looks else []
        except Unreachable as error:
            for look in looks:
                if not look.has_last_word:
                    self._do_without(look, error)
            return
        for look, seen in zip(looks, answers, strict=True):
            look.seen = [one for one in seen if one.state in ENDED]
            look.was_sent |= bool(seen)

    def _do_without(self, look: Look, error: Unreachable) -> None:
        """Only a recorded success stands when the backend cannot be asked."""
        succeeded = look.outcome and look.outcome.end in ("completed", "stopped")
        if not succeeded and (look.job.token or not dora_end_state(self.registry, look.job)):
            look.give_up(str(error), stuck=any(words in str(error) for words in _NO_SLURM_HERE))

    def _complete(self, look: Look) -> None:
        with look.showing_damage():
            if look.open:
                settle(self.registry, look)
            if look.attempts:
                overlays.add_totals(look.sheep, look.attempts, self.registry)
            if look.open:
                cache_if_final(self.registry, look)
            if any(not attempt.start.token for attempt in look.attempts):
                overlays.add_foreground(look.sheep, look.attempts, self.registry, self._for_grid)
