"""Sending XPs again from their last tickets: the same program, arguments, snapshot and settings.

This process imports no user code. As after a requeue, the job gives each XP its recorded values.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby

from dora_like.conf import SlurmConfig, SubmitRules, known_settings
from dora_like.errors import XPError
from dora_like.graphs import all_parents
from dora_like.identity.earlier_work import can_resume
from dora_like.registry import disk, jobs
from dora_like.registry.attempts import read_attempts
from dora_like.registry.by_tickets import read_or_recover_job
from dora_like.registry.codes import read_place
from dora_like.registry.jobs import SentBy, Ticket
from dora_like.registry.packs import Pack
from dora_like.registry.states import RETRYABLE, State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import COMMAND, XP
from dora_like.shepherd import variables
from dora_like.shepherd.plan import SENDS, EntryPoint, Goal, Wanted, parents_first
from dora_like.shepherd.send import Codebase, Sender
from dora_like.shepherd.submit import Shepherd
from dora_like.versions.comparing.staleness import Versions

STATES = RETRYABLE | {State.WAITING}


@dataclass
class Retry:
    """What would be sent. `left` says why each of the other XPs is not."""

    registry: Registry
    wanted: list[Wanted] = field(default_factory=list)
    tickets: dict[str, Ticket] = field(default_factory=dict)  # By signature.
    left: dict[str, str] = field(default_factory=dict)

    def send(self) -> None:
        """An XP that has had another job since `prepare`, or needs none any more, is left."""
        oldest_first = sorted(self.wanted, key=lambda one: self.tickets[one.xp.sig].created)
        with self.registry.lock():
            for _, some in groupby(parents_first(oldest_first), self._kind):
                self._send(list(some))

    def _kind(self, one: Wanted) -> tuple[str, Codebase]:
        ticket = self.tickets[one.xp.sig]
        package = ticket.name.rsplit("_", 2)[0]
        place = ticket.root, ticket.typed_in
        codebase = Codebase(ticket.main, package, *place, ticket.defaults, ticket.code, ticket.git)
        return ticket.backend, codebase

    def _send(self, wanted: list[Wanted]) -> None:
        backend, codebase = self._kind(wanted[0])
        shepherd = Shepherd(self.registry, backend)
        xps = {one.xp.sig: one.xp for one in wanted}
        parents = [sig for sig in all_parents(one.parents for one in wanted) if sig not in xps]
        observed = shepherd.observe([*xps.values(), *map(self._parent, parents)])
        for one in wanted:
            sheep, ticket = observed[one.xp.sig], self.tickets[one.xp.sig]
            if sheep.status not in STATES:
                self.left[one.xp.sig] = f"it is {sheep.status} now"
            elif not sheep.job or sheep.job.token != ticket.token:
                self.left[one.xp.sig] = "it has been submitted again since"
            elif shepherd.backend.destination(one.slurm)[:2] != (ticket.cluster, ticket.remote):
                where = ticket.remote or ticket.cluster
                self.left[one.xp.sig] = f"its job went to {where}, and would not from here"
        wanted = [one for one in wanted if one.xp.sig not in self.left]
        planned = shepherd.actions_for(wanted, observed, Goal(SubmitRules(retry=True)))
        self.left |= {a.sig: a.reason for a in planned if a.verb not in SENDS}
        if actions := [action for action in planned if action.verb in SENDS]:
            sender = Sender(self.registry, shepherd.backend, codebase)
            sender.check(actions, observed)
            observed = shepherd.apply(actions, observed, sender)
        for sheep in (observed[action.sig] for action in actions):
            if sheep.job and sheep.job.hold:
                self.left[sheep.xp.sig] = f"{sheep.job.hold.reason}. Run its grid again"

    def _parent(self, sig: str) -> XP:
        job = read_or_recover_job(self.registry, sig)
        return XP(self.registry.dora, sig, [], [], job.excluded if job else {})


def prepare(registry: Registry, xps: Mapping[str, XP]) -> Retry:
    """Find what would be sent. This writes nothing."""
    retry, read_ticket = Retry(registry), cache(partial(jobs.read_ticket, registry))
    positions: dict[str, dict[str, int]] = {}
    versions = cache(partial(_versions_in, registry))
    entries: dict[str, EntryPoint] = {}  # XPs share a job only if they share this object.
    for sig, xp in xps.items():
        try:
            job = read_or_recover_job(registry, sig)
            ticket = _usable(
                registry, read_ticket(job.token) if job and job.sent_by is SentBy.XP else None
            )
            if ticket.token not in positions:
                positions[ticket.token] = {one["sig"]: n for n, one in enumerate(ticket.members)}
            if (position := positions[ticket.token].get(sig)) is None:
                raise XPError(f"{ticket.path} does not list it")
            _refuse_new_inputs(versions(ticket.code, ticket.root), xp)
        except XPError as error:
            retry.left[sig] = str(error).rstrip(".")
            continue
        member, settings = ticket.members[position], (ticket.main, ticket.defaults, ticket.dora)
        wanted = Wanted(
            XP(registry.dora, sig, member["argv"], xp.delta, member["excluded"]),
            SlurmConfig(**known_settings(SlurmConfig(), ticket.slurm)),
            tuple(ticket.parents_of(position)),
            from_a_grid=False,
            entry=entries.setdefault(repr(settings), EntryPoint(*settings)),
            pack=Pack(**ticket.pack) if ticket.pack else None,
        )
        retry.wanted.append(wanted)
        retry.tickets[sig] = ticket
    _leave_for_other_variables(retry)
    return retry


def _leave_for_other_variables(retry: Retry) -> None:
    xps = (one.xp for one in retry.wanted if COMMAND not in dict(one.xp.delta))
    resumed = [xp for xp in xps if can_resume(retry.registry, xp.sig)]
    changed = variables.changed([(retry.tickets[xp.sig], {xp.sig: xp.argv}) for xp in resumed])
    for sig, keys in changed.items():
        why = f"this environment gives it another {', '.join(keys)}"
        retry.left[sig] = f"{why}. `xp grid --retry` asks about that"
        del retry.tickets[sig]
    retry.wanted = [one for one in retry.wanted if one.xp.sig not in changed]


def _versions_in(registry: Registry, snapshot: str, root: str) -> Versions:
    return Versions(registry, os.path.join(snapshot, read_place(snapshot)) if snapshot else root)


def _refuse_new_inputs(versions: Versions, xp: XP) -> None:
    if can_resume(versions.registry, xp.sig):
        key = versions.key(xp.sig, read_attempts(versions.registry, xp.sig))
        for edit in versions.of(xp.sig, key, xp).new_inputs:
            raise XPError(f"its input {edit.name} has changed. `xp grid --retry` asks about that")


def _usable(registry: Registry, ticket: Ticket | None) -> Ticket:
    if ticket is None:
        why = "no job that xp sent for it is on record"
    elif os.path.realpath(ticket.dora["dir"]) != os.path.realpath(registry.dir):
        why = f"its job was sent from the registry in {ticket.dora['dir']}"
    elif not disk.refresh(ticket.code or ticket.root):
        why = f"its code is gone from {ticket.code or ticket.root}"
    else:
        return ticket
    raise XPError(f"{why}. Use `xp grid --retry` or `xp launch --retry`")
