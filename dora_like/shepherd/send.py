"""Sending jobs, under the registry's lock. Intent comes first: a ticket and each XP's record are
on disk before the backend hears of them, so that any later command can find the job."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from dora_like import console
from dora_like.backends.protocol import (
    ArrayTooBig,
    Backend,
    NoNodesNow,
    Order,
    QueueFull,
    Shape,
    Unclear,
    Unreachable,
)
from dora_like.backends.slurm.commands import patiently
from dora_like.conf import SlurmConfig
from dora_like.errors import XPError
from dora_like.registry import files, jobs, processes
from dora_like.registry.codes import link_code
from dora_like.registry.lock import check_still_held
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.shepherd.cancel import cancel_jobs
from dora_like.shepherd.plan import Action, Verb, Wanted
from dora_like.shepherd.sheep import Sheep

_RESENDS = 3
_LOOKS_FOR_A_TOKEN = (0, 1, 3)  # Seconds before each. A busy controller acts on a request late.
QUEUE_FULL = "the queue takes no more of your jobs"


@dataclass
class Program:
    """What jobs run."""

    main: str
    package: str
    root: str
    typed_in: str
    defaults: str = ""
    code: str = ""
    git: dict[str, Any] = field(default_factory=dict)


def wanted_of(action: Action) -> Wanted:
    assert action.wanted
    return action.wanted


class Sender:
    def __init__(self, registry: Registry, backend: Backend, program: Program) -> None:
        self.registry, self.backend, self.program = registry, backend, program
        self.sent: list[Action] = []
        self._shapes: dict[int, tuple[SlurmConfig, Shape]] = {}
        self._largest = 0

    def shape(self, slurm: SlurmConfig) -> Shape:
        if id(slurm) not in self._shapes:
            self._shapes[id(slurm)] = slurm, self.backend.fit(slurm)
        return self._shapes[id(slurm)][1]

    def batches(self, actions: Sequence[Action]) -> list[list[Action]]:
        """Those that can share an array, with parents before their children."""
        self._largest = self._largest or self.backend.largest_array()
        groups: dict[tuple[str, tuple[str, ...]], list[Action]] = {}
        texts: dict[int, str] = {}
        for action in actions:
            slurm = wanted_of(action).slurm
            text = texts.get(id(slurm)) or texts.setdefault(id(slurm), repr(slurm.asked()))
            groups.setdefault((text, wanted_of(action).parents), []).append(action)
        batches = []
        for group in groups.values():
            size = 1 if wanted_of(group[0]).slurm.dependents else self._largest
            batches += [group[first : first + size] for first in range(0, len(group), size)]
        return batches

    def order(
        self, batch: Sequence[Action], shape: Shape | None = None, parents: Sequence[Sheep] = ()
    ) -> Order:
        """With a new token. Writes nothing."""
        slurm, program, token = wanted_of(batch[0]).slurm, self.program, jobs.new_token()
        xps = [wanted_of(action).xp for action in batch]
        package = re.sub(r"\W", "_", program.package, flags=re.ASCII)[:24]
        ticket = jobs.Ticket(
            token=token,
            backend=self.backend.name,
            user=processes.username(),
            host=processes.hostname(),
            cluster="" if shape else self.backend.cluster(),
            main=program.main,
            root=program.root,
            typed_in=program.typed_in,
            defaults=program.defaults,
            dora=self.registry.dora.to_json(),
            slurm=slurm.asked(),
            members=[{"sig": xp.sig, "argv": xp.argv, "excluded": xp.excluded} for xp in xps],
            name=f"{package}_{xps[0].sig[:8] if len(xps) == 1 else 'array'}_{token}",
            parents={parent.xp.sig: parent.version for parent in parents},
            code=program.code,
            git=program.git,
        )
        after = [parent.job for parent in parents if parent.job and parent.live_ids]
        return Order(ticket, shape or self.shape(slurm), after)

    def send(self, actions: Sequence[Action], observed: Mapping[str, Sheep]) -> None:
        """Each Sheep is brought up to date, so that a child sees its parent's new job."""
        with console.Progress("Submitting", len(actions)) as progress:
            for batch in self.batches(actions):
                parents = [observed[sig] for sig in wanted_of(batch[0]).parents]
                late = [p for p in parents if p.status is not State.COMPLETED and not p.live_ids]
                if late:
                    self.hold(batch, f"parent {late[0].xp.sig} is {late[0].status}", parents)
                else:
                    self._send_what_fits(batch, parents)
                progress.advance(len(batch))

    def _send_what_fits(self, batch: list[Action], parents: list[Sheep]) -> None:
        held = any(action.sheep.job and action.sheep.job.held == QUEUE_FULL for action in batch)
        size = self._room(batch) if held else len(batch)
        while batch and size:
            some = batch[: min(size, self._largest)]
            try:
                self._send(some, parents)
            except (ArrayTooBig, QueueFull) as refusal:
                room = self._room(some)
                fewer = room if room < len(some) else len(some) // 2
                if isinstance(refusal, QueueFull):
                    size = fewer
                elif len(some) > 1:
                    self._largest = max(fewer, 1)
                else:
                    raise
            else:
                batch = batch[len(some) :]
                size = min(size, self._room(batch)) if batch and size == len(some) else size
        if batch:
            self.hold(batch, QUEUE_FULL, parents)

    def _room(self, batch: list[Action]) -> int:
        """How many of these the backend would take. Asking writes nothing."""
        fits, too_many, size = 0, len(batch) + 1, 1
        while too_many - fits > 1:
            try:
                with suppress(NoNodesNow):
                    self.backend.check(self.order(batch[:size]))
                fits = size
            except (QueueFull, ArrayTooBig):
                too_many = size
            size = len(batch) if too_many > len(batch) else (fits + too_many) // 2
        return fits

    def _send(self, batch: list[Action], parents: list[Sheep]) -> None:
        for _ in range(_RESENDS):
            order = self.order(batch, parents=parents)
            self._write_intent(order.ticket, batch)
            self._cancel_replaced(batch)
            check_still_held(self.registry.dir)
            try:
                receipt: jobs.Receipt | None = self.backend.submit(order)
            except Unclear as error:
                unclear, receipt = error, self._look_for(order.ticket, _LOOKS_FOR_A_TOKEN)
            except XPError as error:
                # A site's wrapper may fail after Slurm has taken the job.
                is_sure = isinstance(error, QueueFull | ArrayTooBig | Unreachable)
                if is_sure or not (receipt := self._look_for(order.ticket, [0])):
                    self._withdraw(order.ticket, batch, error)
                    raise
            if receipt:
                self.sent += batch
                jobs.write_receipt(self.registry, order.ticket.token, receipt)
                for sheep in (action.sheep for action in batch):
                    assert sheep.job
                    sheep.job.received(receipt)
                    sheep.status, sheep.live_ids = State.PENDING, sheep.job.ids
                return
        raise Unreachable(f"{unclear}\nThe job has not appeared. Run this again.")

    def _write_intent(self, ticket: jobs.Ticket, batch: Sequence[Action]) -> None:
        check_still_held(self.registry.dir)
        ticket.write()

        def write(position: int) -> None:
            self._supersede(batch[position].sheep, jobs.job_of(ticket, position))
            if ticket.code:
                link_code(self.registry, batch[position].sheep.xp.sig, ticket.code)

        files.overlapped(write, range(len(batch)))

    def _supersede(self, sheep: Sheep, job: jobs.Job) -> None:
        """A job that is live, or may yet appear, stays on record until it is seen to be gone."""
        old = sheep.job
        if old and sheep.live_ids:
            sheep.orphans.append(replace(old, ids=sheep.live_ids))
        job.earlier = [orphan.reference() for orphan in sheep.orphans]
        if old and not old.ids:
            unsure = [*old.earlier, *([] if old.held else [old.reference()])]
            known = {orphan.token for orphan in sheep.orphans}
            job.earlier += [one for one in unsure if one["token"] not in known]
        # If the old job turns out to have finished the work, the new one must not do it again.
        has_ended = sheep.is_done() and sheep.status is not State.LOST
        job.attempts_before = old.attempts_before if old and not has_ended else sheep.last_attempt
        jobs.write_job(self.registry, sheep.xp.sig, job)
        sheep.job, sheep.live_ids, sheep.status = job, [], State.WAITING
        sheep.done_by_hand = False

    def _cancel_replaced(self, batch: Sequence[Action]) -> None:
        cancel_jobs(self.registry, [job for action in batch for job in action.sheep.orphans])

    def _look_for(self, ticket: jobs.Ticket, pauses: Sequence[float]) -> jobs.Receipt | None:
        job = jobs.job_of(ticket, 0)
        for pause in pauses:
            time.sleep(pause)
            try:
                seen = patiently(lambda: self.backend.queue([job]))[0]
            except Unreachable as error:
                raise Unreachable(
                    f"Slurm may have taken a job, and cannot be asked: {error}\n"
                    "Run this again when it answers. Nothing will be submitted twice."
                ) from None
            if seen:
                return jobs.Receipt([one.job_id.partition("_")[0] for one in seen])
        return None

    def _withdraw(self, ticket: jobs.Ticket, batch: Sequence[Action], error: XPError) -> None:
        reason = QUEUE_FULL if isinstance(error, QueueFull) else str(error).partition("\n")[0]

        def mark(action: Action) -> None:
            assert action.sheep.job
            action.sheep.job.held = reason
            jobs.write_job(self.registry, action.sheep.xp.sig, action.sheep.job)

        check_still_held(self.registry.dir)
        files.overlapped(mark, batch)
        jobs.withdraw(ticket)

    def hold(self, batch: Sequence[Action], reason: str, parents: Sequence[Sheep]) -> None:
        """Record that these XPs are WAITING, so that every command can say why."""

        def write(action: Action) -> None:
            old = action.sheep.job
            if not (old and old.held == reason and not old.cancelled):
                job = jobs.job_of(self.order([action], parents=parents).ticket, 0)
                self._supersede(action.sheep, replace(job, held=reason))

        check_still_held(self.registry.dir)
        files.overlapped(write, batch)
        self._cancel_replaced([action for action in batch if action.verb is Verb.REPLACE])
