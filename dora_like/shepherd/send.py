"""Sending jobs, under the registry's lock: as many as the backend takes, and each exactly once."""

import os
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from dora_like import console
from dora_like.backends import patiently
from dora_like.backends.protocol import (
    ArrayTooBig,
    Backend,
    JobRequest,
    NoNodesNow,
    QueueFull,
    Shape,
    Unclear,
    Unreachable,
)
from dora_like.conf import SlurmConfig
from dora_like.errors import XPError
from dora_like.graphs import once_each
from dora_like.registry import files, jobs
from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Hold, Intent
from dora_like.registry.lock import check_still_held
from dora_like.registry.packs import Pack
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd import intent
from dora_like.shepherd.batches import batches, parents_of
from dora_like.shepherd.plan import Action, Verb, Wanted, wanted_of
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.tickets import Codebase, new_ticket

_RESENDS = 3
_LOOKS_FOR_A_TOKEN = (0, 1, 3)  # Seconds before each. A busy controller acts on a request late.


class Sender:
    def __init__(self, registry: Registry, backend: Backend, codebase: Codebase) -> None:
        self.registry, self.backend, self.codebase = registry, backend, codebase
        self.sent: list[Action] = []
        self.refusal = ""  # The backend's own words, when it last said that the queue is full.
        self._shapes: dict[tuple[str, Pack | None], Shape] = {}
        self._text_of = once_each(lambda slurm: repr(slurm.asked()))
        self._largest = 0  # The most jobs in one array. Refusals lower it.
        self._avoided: dict[object, list[str]] = {}
        self._warned: set[str] = set()

    def kind_of(self, wanted: Wanted) -> tuple[str, Pack | None]:
        """XPs of one kind ask for the same job."""
        return self._text_of(wanted.slurm), wanted.pack

    def shape(self, wanted: Wanted) -> Shape:
        if (kind := self.kind_of(wanted)) not in self._shapes:
            sample = replace(wanted, xp=XP(self.registry.dora, "0" * 8, [], []), parents=())
            ticket = self._ticket([sample])
            shape = self._shapes[kind] = self.backend.fit(ticket)
            for warning in _doubts(ticket.slurm_config(), shape):
                if warning not in self._warned:
                    self._warned.add(warning)
                    console.warn(warning)
        return self._shapes[kind]

    def batches(self, actions: Sequence[Action]) -> list[list[Action]]:
        self._largest = self._largest or self.backend.largest_array()
        return batches(actions, self.kind_of, self._largest)

    def _ticket(self, members: Sequence[Wanted], parents: Sequence[Sheep] = ()) -> jobs.Ticket:
        most_jobs = self._largest or 1
        return new_ticket(
            self.registry, self.backend.name, self.codebase, members, parents, most_jobs
        )

    def request(
        self, batch: Sequence[Action], shape: Shape | None = None, parents: Sequence[Sheep] = ()
    ) -> JobRequest:
        """With a new token. Writes nothing. With a `shape`, the backend is not asked at all."""
        members = list(map(wanted_of, batch))
        ticket = self._ticket(members, parents)
        if shape is None:
            shape = self.shape(members[0])
            ticket = replace(ticket, **self.backend.destination(members[0].slurm)._asdict())
        ticket.minutes, ticket.over, ticket.nodes = shape.minutes, shape.over, shape.nodes
        live = (parent.job for parent in parents if parent.job and parent.live_ids)
        distinct = {job.token if job.pack else id(job): job for job in live}
        return JobRequest(ticket, shape, [one for job in distinct.values() for one in job.array()])

    def send(self, actions: Sequence[Action], observed: dict[str, Sheep]) -> None:
        """Each Sheep is brought up to date, so that a child sees its parent's new job."""
        self._shapes = {text: s for text, s in self._shapes.items() if not s.is_provisional}
        with console.Progress("Submitting", len(actions)) as progress:
            for batch in self.batches(actions):
                if (first := wanted_of(batch[0])).pack:
                    self._send_pack(batch, observed)
                elif late := self._not_awaitable(first.parents, first.slurm, observed):
                    self._hold_for(late, batch, observed)
                else:
                    self._send_what_fits(batch, observed)
                progress.advance(len(batch))

    def _send_pack(self, batch: list[Action], observed: dict[str, Sheep]) -> None:
        """A full queue costs a pack some of its jobs, and none of its members."""
        members, slurm = dict[str, Action](), wanted_of(batch[0]).slurm
        late_in = once_each(lambda parents: self._not_awaitable(parents, slurm, observed, members))
        for action in batch:
            if late := late_in(wanted_of(action).parents):
                self._hold_for(late, [action], observed)
            else:
                members[action.sheep.xp.sig] = action
        batch, largest = list(members.values()), self._largest
        parents = [observed[sig] for sig in parents_of(batch)]
        try:
            while batch and self._largest:
                request = self.request(batch)
                try:
                    if request.ticket.size < min(largest, request.ticket.pack["jobs"]):
                        with suppress(NoNodesNow):
                            self.backend.check(request)  # It spares the members' records.
                    return self._send(batch, parents, observed)
                except (ArrayTooBig, QueueFull) as refusal:
                    self._largest, self.refusal = request.ticket.size // 2, str(refusal)
        finally:
            self._largest = largest
        if batch:
            self.hold(batch, intent.QUEUE_FULL, Cause.QUEUE_FULL, observed)

    def _not_awaitable(
        self,
        parents: Sequence[str],
        slurm: SlurmConfig,
        observed: dict[str, Sheep],
        beside_it: Container[str] = (),
    ) -> Sheep | None:
        """A parent that has not completed, and has no job that a child could wait for."""
        for parent in (observed[sig] for sig in parents if sig not in beside_it):
            job = parent.job if parent.live_ids else None
            can_await = job and self.backend.can_await(job, slurm)
            if parent.status is not State.COMPLETED and not can_await:
                return parent
        return None

    def _hold_for(self, parent: Sheep, batch: list[Action], observed: dict[str, Sheep]) -> None:
        self.hold(batch, f"parent {parent.xp.sig} is {parent.status}", Cause.PARENT, observed)

    def _send_what_fits(self, batch: list[Action], observed: dict[str, Sheep]) -> None:
        parents = [observed[sig] for sig in wanted_of(batch[0]).parents]
        holds = (action.sheep.job.hold for action in batch if action.sheep.job)
        held = any(hold and hold.cause is Cause.QUEUE_FULL for hold in holds)
        size = self._room(batch) if held else len(batch)
        while batch and size:
            some = batch[: min(size, self._largest)]
            try:
                self._send(some, parents, observed)
            except (ArrayTooBig, QueueFull) as refusal:
                room = self._room(some)
                fewer = room if room < len(some) else len(some) // 2
                if isinstance(refusal, QueueFull):
                    size, self.refusal = fewer, str(refusal)
                elif len(some) > 1:
                    self._largest = max(fewer, 1)
                else:
                    raise XPError(f"Slurm refused the job. {refusal}") from None
            else:
                batch = batch[len(some) :]
                size = min(size, self._room(batch)) if batch and size == len(some) else size
        if batch:
            self.hold(batch, intent.QUEUE_FULL, Cause.QUEUE_FULL, observed)

    def _room(self, batch: list[Action]) -> int:
        """How many of these the backend would take. Asking writes nothing."""
        fits, too_many, size = 0, len(batch) + 1, 1
        while too_many - fits > 1:
            try:
                with suppress(NoNodesNow):
                    self.backend.check(self.request(batch[:size]))
                fits = size
            except QueueFull as refusal:
                too_many, self.refusal = size, str(refusal)
            except ArrayTooBig:
                too_many = size
            size = len(batch) if too_many > len(batch) else (fits + too_many) // 2
        return fits

    def _send(self, batch: list[Action], parents: list[Sheep], observed: dict[str, Sheep]) -> None:
        for _ in range(_RESENDS):
            request = self.request(batch, parents=parents)
            request.avoid = self._avoidable(request, wanted_of(batch[0]))
            intent.write(self.registry, request.ticket, observed)
            intent.cancel_replaced(self.registry, batch, observed)
            check_still_held(self.registry.dir)
            try:
                receipt: jobs.Receipt | None = self.backend.submit(request)
            except Unclear as error:
                unclear, receipt = error, self._look_for(request.ticket, _LOOKS_FOR_A_TOKEN)
            except XPError as error:
                # A site's wrapper may fail after Slurm has taken the job.
                is_sure = isinstance(error, QueueFull | ArrayTooBig | Unreachable)
                if is_sure or not (receipt := self._look_for(request.ticket, [0])):
                    intent.withdraw(
                        self.registry,
                        request.ticket,
                        [observed[a.sheep.xp.sig] for a in batch],
                        error,
                    )
                    raise
            if receipt:
                self.sent += batch
                jobs.write_receipt(self.registry, request.ticket.token, receipt)
                for sheep in (observed[action.sheep.xp.sig] for action in batch):
                    assert sheep.job
                    sheep.job.received(receipt)
                    observed[sheep.xp.sig] = replace(
                        sheep, status=State.PENDING, live_ids=sheep.job.ids
                    )
                return
        raise Unreachable(f"{unclear}\nThe job has not appeared. Run this again.")

    def _avoidable(self, request: JobRequest, wanted: Wanted) -> list[str]:
        """The nodes on which XPs have failed, if the job can do without them."""
        if (kind := self.kind_of(wanted)) not in self._avoided:
            bad = list(self.registry.avoided_nodes()) if self.backend.has_nodes else []
            try:
                if bad:
                    self.backend.check(replace(request, avoid=bad, after=()))
            except XPError:
                bad = []
            self._avoided[kind] = bad
        return self._avoided[kind]

    def _look_for(self, ticket: jobs.Ticket, pauses: Sequence[float]) -> jobs.Receipt | None:
        job = jobs.job_of(ticket, 0).array()[0]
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
                return jobs.Receipt([one.job_id.partition("_")[0] for one in seen], job.remote)
        return None

    def hold(
        self, batch: Sequence[Action], reason: str, cause: Cause, observed: dict[str, Sheep]
    ) -> None:
        """Record that these XPs of one batch are WAITING, so that every command can say why."""
        parents = [observed[sig] for sig in parents_of(batch)]
        ticket = self._ticket(list(map(wanted_of, batch)), parents)
        refusal = self.refusal if cause is Cause.QUEUE_FULL else ""

        def write(position: int) -> None:
            sheep = observed[batch[position].sheep.xp.sig]
            old = sheep.job
            if not (old and old.hold and old.hold.reason == reason and old.intent is Intent.RUN):
                job = jobs.job_of(ticket, position)
                observed[sheep.xp.sig] = intent.supersede(
                    self.registry, sheep, replace(job, hold=Hold(reason, cause, refusal))
                )

        check_still_held(self.registry.dir)
        files.overlapped(write, range(len(batch)))
        intent.cancel_replaced(
            self.registry, [action for action in batch if action.verb is Verb.REPLACE], observed
        )


def _doubts(slurm: SlurmConfig, shape: Shape) -> Iterator[str]:
    for limit in shape.over.values():
        yield f"{limit}, and a job asks for more. It may never start."
    ranks = shape.nodes * shape.tasks_per_node
    if slurm.gpus and ranks != slurm.gpus and not slurm.one_task_per_node:
        yield f"additional_parameters gives {slurm.gpus} GPUs to {console.plural(ranks, 'rank')}."
    name = os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
    if name != "USR2":
        yield (
            f"SUBMITIT_PREEMPT_SIGNAL={name} is ignored: a job is warned with SIGUSR2. Save on "
            "that signal, or with `xp.should_stop()` or `on_preemption`."
        )
