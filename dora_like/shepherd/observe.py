"""Finding out where XPs stand. A look costs each backend at most two queries, and none for jobs
that have ended. Not knowing gives UNKNOWN, never a failure."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from dora_like.backends import get_backend
from dora_like.backends.protocol import Backend, Seen, Unreachable
from dora_like.registry import files, jobs
from dora_like.registry.attempts import UNKNOWN_TOKEN, Attempt, Outcome, attempt_numbers
from dora_like.registry.dora_jobs import dora_end_state, read_dora_job
from dora_like.registry.recovery import read_or_recover_job
from dora_like.registry.states import ENDED, RETRYABLE, State
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd import diagnosis, overlays, status
from dora_like.shepherd.sheep import Sheep


@dataclass
class Look:
    """One XP, while it is being observed."""

    sheep: Sheep
    attempts: list[Attempt] = field(default_factory=list)
    seen: list[Seen] = field(default_factory=list)
    open: bool = False  # Whether its job's state is still to be found.
    was_sent: bool = False
    cached: bool = False

    @property
    def job(self) -> jobs.Job:
        assert self.sheep.job
        return self.sheep.job

    @property
    def ours(self) -> list[Attempt]:
        token = self.job.token
        since = [a for a in self.attempts if a.number > self.job.attempts_before]
        return [a for a in since if token and a.start.token in (token, UNKNOWN_TOKEN)]

    @property
    def outcome(self) -> Outcome | None:
        return self.ours[-1].outcome if self.ours else None


class Observer:
    """With `for_grid`, a foreground run counts only if it completes what the grid asks for."""

    def __init__(self, registry: Registry, for_grid: bool = False) -> None:
        self.registry, self._for_grid = registry, for_grid
        self._backends: dict[str, Backend] = {}
        self._receipts: dict[str, jobs.Receipt | None] = {}

    def backend(self, name: str = "") -> Backend:
        if name not in self._backends:
            backend = get_backend(name, self.registry)
            self._backends[name] = self._backends.setdefault(backend.name, backend)
        return self._backends[name]

    def observe(self, xps: Iterable[XP]) -> list[Sheep]:
        self._receipts.clear()
        looks = files.overlapped(self._read, xps)
        asked, everyone = len(looks), {look.sheep.xp.sig: look.sheep for look in looks}
        for look in looks:  # It grows, as parents bring their own.
            for sig in look.sheep.job.parents if look.sheep.job else ():
                if sig not in everyone:
                    looks.append(self._read(XP(self.registry.dora, sig, [], [])))
                    everyone[sig] = looks[-1].sheep
        for name in {look.job.backend for look in looks if look.open}:
            self._ask(name, [look for look in looks if look.open and look.job.backend == name])
        files.overlapped(self._complete, [look for look in looks if look.attempts or look.open])
        overlays.add_parents(everyone)
        return [look.sheep for look in looks[:asked]]

    def _read(self, xp: XP) -> Look:
        """Everything that must be read before the queue is: a receipt proves that the job was in
        the queue by then."""
        look = Look(Sheep(xp))
        sheep, registry = look.sheep, self.registry
        with _damage_shown(look):
            job = read_or_recover_job(registry, xp.sig) or read_dora_job(registry, xp.sig)
            sheep.job, numbers = job, attempt_numbers(registry, xp.sig)
            sheep.last_attempt = numbers[-1] if numbers else 0
            final = jobs.read_final(registry, xp.sig) if job else None
            if job:
                self._add_receipt(look)
            if not (final and job and final.token == _cache_key(job)):
                final = None
            if final is None or final.has_foreground or final.last_attempt != sheep.last_attempt:
                look.attempts = self._read_attempts(xp.sig, numbers)
            if final and all(attempt.number <= final.last_attempt for attempt in look.ours):
                look.cached = True
                _restore(sheep, final)
            else:
                look.open = job is not None
        return look

    def _read_attempts(self, sig: str, numbers: Sequence[int]) -> list[Attempt]:
        return [Attempt.read(self.registry.own_file(sig, f"attempts/{n}")) for n in numbers]

    def _add_receipt(self, look: Look) -> None:
        job = look.job
        if job.token and job.token not in self._receipts:
            try:
                self._receipts[job.token] = jobs.read_receipt(self.registry, job.token)
            except files.NewerFormat:
                raise
            except files.DamagedFile:
                self._receipts[job.token] = jobs.Receipt([])  # It was sent. The token finds it.
        if receipt := self._receipts.get(job.token):
            job.received(receipt)
        look.was_sent = receipt is not None or not job.token

    def _ask(self, name: str, looks: list[Look]) -> None:
        """The queue first, then the attempts' own records, then the accounts."""
        backend = self.backend(name)
        sent = [look for look in looks if not look.job.held]
        earlier = [
            (look, job) for look in looks for job in (jobs.Job(**old) for old in look.job.earlier)
        ]
        asked = [look.job for look in sent] + [job for _, job in earlier if job.backend == name]
        answers = self._query(backend.queue, asked, sent)
        for look, seen in zip(sent, answers, strict=False):
            look.seen = seen
        found = iter(answers[len(sent) :])
        for look, job in earlier:
            seen = next(found, []) if job.backend == name else []
            if ids := [one.job_id for one in seen if status.current([one])]:
                look.sheep.orphans.append(replace(job, ids=ids))

        gone = [look for look in sent if not status.current(look.seen)]
        files.overlapped(self._read_again, gone)
        unexplained = [
            look
            for look in gone
            if look.open and not look.seen and status.needs_accounts(look.outcome)
        ]
        for look in unexplained:
            with _damage_shown(look):
                self._check_visible(backend, look)
        unexplained = [look for look in unexplained if look.open and not look.job.cancelled]
        if unexplained:
            # An outcome of our own can do without the accounts.
            needy = [look for look in unexplained if not look.outcome or look.outcome.requeued]
            past = self._query(backend.past, [look.job for look in unexplained], needy)
            for look, seen in zip(unexplained, past, strict=False):
                look.seen = [one for one in seen if one.state in ENDED]
                look.was_sent |= bool(seen)

    def _query(
        self,
        ask: Callable[[list[jobs.Job]], list[list[Seen]]],
        asked: list[jobs.Job],
        needy: list[Look],
    ) -> list[list[Seen]]:
        try:
            return ask(asked) if asked else []
        except Unreachable as error:
            for look in needy:
                done = look.outcome and look.outcome.end in ("completed", "stopped")
                if not done and (look.job.token or not dora_end_state(self.registry, look.job)):
                    _unknown(look, str(error), stuck="cannot run" in str(error))
                    look.sheep.stuck |= "configuration source" in str(error)
            return []

    def _read_again(self, look: Look) -> None:
        """The job may have ended since its attempts were read."""
        if look.open and (look.outcome is None or look.outcome.requeued or len(look.seen) > 1):
            with _damage_shown(look):
                sig = look.sheep.xp.sig
                look.attempts = self._read_attempts(sig, attempt_numbers(self.registry, sig))

    def _check_visible(self, backend: Backend, look: Look) -> None:
        if look.outcome is None or look.outcome.requeued:
            with suppress(Unreachable):
                if why := backend.blind_to(look.job):
                    _unknown(look, why, stuck=True)
                return
            _unknown(look, "Slurm does not say which cluster this is", stuck=False)

    def _complete(self, look: Look) -> None:
        with _damage_shown(look):
            sheep = look.sheep
            if look.open:
                self._settle(look)
            if look.attempts:
                overlays.add_totals(sheep, look.attempts, self.registry)
            if look.open and sheep.status in ENDED and sheep.status is not State.LOST:
                jobs.write_final(self.registry, sheep.xp.sig, _final(look))
            if any(not attempt.start.token for attempt in look.attempts):
                overlays.add_foreground(sheep, look.attempts, self.registry, self._for_grid)

    def _settle(self, look: Look) -> None:
        sheep, job, ours = look.sheep, look.job, look.ours
        live, last = status.current(look.seen), ours[-1] if ours else None
        sheep.ran, sheep.adopted = bool(ours), bool(look.seen) and not job.ids
        job.ids = job.ids or [one.job_id for one in look.seen]
        sheep.live_ids = [one.job_id for one in look.seen if status.current([one])]
        ran_as = last.start.job_id if last else None
        sheep.current_job_id = live.job_id if live else ran_as or job.job_id
        sheep.log_pattern = job.log or self._log_pattern(job, ran_as or sheep.current_job_id)
        if live:
            sheep.status, sheep.reason = live.state, live.reason
            sheep.pending_since = last.outcome.ended if last and last.outcome else job.created
            if job.cancelled and not job.resubmit:
                sheep.reason = "being cancelled"
            elif last and last.outcome is None and live.state is State.RUNNING:
                sheep.reason = sheep.reason or overlays.silence(sheep, last, self.registry)
            return
        outcome = self._outcome(look)
        if last and last.start.token == UNKNOWN_TOKEN and not outcome:
            raise files.DamagedFile(f"{last.damage} `xp cancel --force` gives up that attempt.")
        said = [one for one in look.seen if one.job_id == sheep.current_job_id] or look.seen
        if not job.token and look.seen:  # Dora's follow-ups leave no attempts to tell them by.
            said = [one for one in look.seen if one.state is not State.CANCELLED] or said
        was_sent = look.was_sent or bool(ours or look.seen)
        sheep.status, sheep.reason = status.ended(
            job, said[-1] if said else None, outcome, was_sent
        )
        sheep.rank = (outcome.rank or 0) if outcome else 0
        if sheep.status is State.LOST and not job.token:
            sheep.status = dora_end_state(self.registry, job) or State.LOST
            sheep.reason = "" if sheep.status is not State.LOST else sheep.reason
        if sheep.status in RETRYABLE:
            diagnosis.diagnose(sheep)

    def _outcome(self, look: Look) -> Outcome | None:
        """Also for a job that found its work done, and one that died in its last step."""
        since = [a for a in look.attempts if a.number > look.job.attempts_before and a.start.token]
        if any(attempt.completes(None) for attempt in since):
            return Outcome("completed")
        if look.ours and look.outcome is None and look.ours[-1].all_ranks_succeeded():
            return Outcome("completed")
        return look.outcome

    def _log_pattern(self, job: jobs.Job, job_id: str | None) -> str:
        return jobs.log_pattern(self.registry.dora.shep.arrays, job.token, job_id) if job_id else ""


@contextmanager
def _damage_shown(look: Look) -> Iterator[None]:
    try:
        yield
    except files.DamagedFile as error:
        look.attempts = []
        _unknown(look, str(error), stuck=True)


def _unknown(look: Look, reason: str, stuck: bool) -> None:
    look.open = False
    look.sheep.status, look.sheep.reason, look.sheep.stuck = State.UNKNOWN, reason, stuck
    look.sheep.current_job_id = look.sheep.job.job_id if look.sheep.job else None
    if look.attempts:
        look.sheep.log_pattern = look.attempts[-1].start.log


def _cache_key(job: jobs.Job) -> str:
    return f"{job.token or job.job_id}{' cancelled' if job.cancelled else ''}"


def _final(look: Look) -> jobs.Final:
    sheep = look.sheep
    return jobs.Final(
        _cache_key(look.job), sheep.last_attempt, sheep.status, sheep.reason, sheep.hint,
        sheep.current_job_id, sheep.log_pattern, sheep.rank, sheep.ran,
        any(not attempt.start.token for attempt in look.attempts), sheep.attempts,
        sheep.gpu_hours, sheep.failed_gpu_hours,
    )  # fmt: skip


def _restore(sheep: Sheep, final: jobs.Final) -> None:
    sheep.status, sheep.reason, sheep.hint = State(final.state), final.reason, final.hint
    sheep.current_job_id, sheep.log_pattern, sheep.rank = final.job_id, final.log, final.rank
    sheep.ran, sheep.attempts = final.ran, final.attempts
    sheep.gpu_hours, sheep.failed_gpu_hours = final.gpu_hours, final.failed_gpu_hours
