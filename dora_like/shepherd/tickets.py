"""Making the ticket of some XPs. Writes nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dora_like.graphs import once_each
from dora_like.process import machine
from dora_like.registry import jobs
from dora_like.registry.jobs import Assignment
from dora_like.registry.store import Registry
from dora_like.shepherd.plan import Entry, Feed, Wanted
from dora_like.shepherd.sheep import Sheep


@dataclass
class Codebase:
    """The code that jobs run: where it is, and which version."""

    main: str
    package: str
    root: str
    typed_in: str
    defaults: str = ""
    code: str = ""
    git: dict[str, Any] = field(default_factory=dict)


def new_ticket(
    registry: Registry, backend: str, codebase: Codebase, members: Sequence[Wanted],
    parents: Sequence[Sheep], most_jobs: int,
) -> jobs.Ticket:  # fmt: skip
    slurm, entry, xps = members[0].slurm, members[0].entry, [one.xp for one in members]
    token = jobs.new_token()
    entry = entry or Entry(codebase.main, codebase.defaults, {})
    package = re.sub(r"\W", "_", codebase.package, flags=re.ASCII)[:24]
    ticket = jobs.Ticket(
        token=token,
        backend=backend,
        user=machine.username(),
        host=machine.hostname(),
        cluster="",
        main=entry.main,
        root=codebase.root,
        typed_in=codebase.typed_in,
        defaults=entry.defaults,
        dora={**registry.dora.to_json(), **entry.settings},
        slurm=slurm.asked(),
        members=[{"sig": xp.sig, "argv": xp.argv, "excluded": xp.excluded} for xp in xps],
        name=f"{package}_{xps[0].sig[:8] if len(xps) == 1 else 'array'}_{token}",
        parents={parent.xp.sig: parent.version for parent in parents},
        code=codebase.code,
        git=codebase.git,
        from_a_grid=members[0].from_a_grid,
    )
    if pack := members[0].pack:
        feed = members[0].feed or Feed("")
        ticket.assignment = Assignment.SHARED
        ticket.pack, ticket.search = vars(pack), feed.search
        ticket.pack_size = min(pack.size(len(xps) + feed.left), most_jobs)
        _give_each_its_parents(ticket, members)
    return ticket


def _give_each_its_parents(ticket: jobs.Ticket, members: Sequence[Wanted]) -> None:
    outside, ticket.parents = ticket.parents, {}

    @once_each
    def family(parents: tuple[str, ...]) -> int:
        ticket.families.append({sig: outside.get(sig, ticket.token) for sig in parents})
        return len(ticket.families) - 1

    for member, one in zip(ticket.members, members, strict=True):
        if one.parents:
            member["family"] = family(one.parents)
