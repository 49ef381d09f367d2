"""Choosing what to delete. An XP that is or may be live is never touched, nor is what it needs."""

import json
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from dora_like import console
from dora_like.registry import files, garbage, grids, jobs, records
from dora_like.registry.attempts import UNKNOWN_TOKEN, attempt_numbers, read_attempts
from dora_like.registry.lock import check_still_held
from dora_like.registry.states import ENDED, State
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep
from dora_like.worker import claim

# A signature, or a long start of one. Not the digits of a fraction.
_SIGNATURE = re.compile(r"(?<![0-9a-f])(?<!\d\.)[0-9a-f]{6,40}(?![0-9a-f])")


class Item(NamedTuple):
    kind: str  # xp, snapshot, ticket, logs, cache or temporary.
    path: str


@dataclass
class Plan:
    items: list[Item] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # Why each XP that was asked for stays.


class Survey:
    """Every XP of the registry, and which of them must stay."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.sigs = registry, registry.sigs()
        xps = (XP(registry.dora, sig, [], []) for sig in self.sigs)
        self.flock = {sheep.xp.sig: sheep for sheep in Observer(registry).observe(xps)}
        reasons = files.overlapped(self._why_busy, self.flock.values())
        self.busy = {sig: why for sig, why in zip(self.flock, reasons, strict=True) if why}
        self.protected = self.with_needs(self.busy)

    def _why_busy(self, sheep: Sheep) -> str:
        if sheep.status not in ENDED and sheep.status is not State.NEW:
            return f"it is {sheep.status}" + (f" ({sheep.reason})" if sheep.reason else "")
        if sheep.in_foreground or sheep.orphans or sheep.live_ids:
            return "an `xp run` or an earlier job may still hold it"
        if sheep.status is State.LOST or (sheep.job and sheep.job.earlier):
            with suppress(files.DamagedFile):
                for attempt in claim.unfinished(read_attempts(self.registry, sheep.xp.sig)):
                    if claim.is_alive(self.registry, attempt) is not False:
                        return f"its attempt {attempt.number} may still be running"
        return ""

    def with_needs(self, reasons: dict[str, str]) -> dict[str, str]:
        """These XPs, those that they need, and so on, each with the reason that it stays."""
        reasons, newest = dict(reasons), list(reasons)
        while newest:
            found = zip(newest, files.overlapped(self._needs, newest), strict=True)
            needed = {
                other: sig for sig, others in found for other in others if other not in reasons
            }
            reasons.update({other: f"XP {sig} needs it" for other, sig in needed.items()})
            newest = list(needed)
        return reasons

    def _needs(self, sig: str) -> set[str]:
        """Its parents, and each XP whose signature is in its arguments, excluded ones included."""
        registry, job = self.registry, self.flock[sig].job
        sources: list[Callable[[], object]] = [
            lambda: job and [list(job.parents), job.excluded],
            lambda: records.read_dora_argv(registry, sig),
            lambda: (config := records.read_whole_config(registry, sig)) and vars(config),
            lambda: [attempt.start.argv for attempt in read_attempts(registry, sig)],
        ]
        needed: set[str] = set()
        for source in sources:
            with suppress(files.DamagedFile):
                for word in _SIGNATURE.findall(json.dumps(source())):
                    place = bisect_left(self.sigs, word)
                    needed.update(s for s in self.sigs[place : place + 1] if s.startswith(word))
        return needed

    def tokens(self, sig: str) -> set[str]:
        """The tickets that the XP refers to. `UNKNOWN_TOKEN` stands for those that are lost."""
        sheep, job = self.flock[sig], self.flock[sig].job
        found = {job.token, *(old["token"] for old in job.earlier)} if job else set()
        if job is None and sheep.status is State.UNKNOWN and not sheep.in_foreground:
            found.add(UNKNOWN_TOKEN)
        try:
            return found | {attempt.start.token for attempt in read_attempts(self.registry, sig)}
        except files.DamagedFile:
            return found | {UNKNOWN_TOKEN}

    def deleting(self, sigs: Iterable[str], kept: dict[str, str], named: Collection[str]) -> Plan:
        plan = Plan()
        for sig in sigs:
            if sig in kept:
                plan.kept[sig] = kept[sig]
            elif sig not in named and garbage.is_doras(self.registry, sig):
                plan.kept[sig] = (
                    f"Dora may have made it, or it is damaged: `xp rm {sig}` deletes it"
                )
            else:
                plan.items.append(Item("xp", self.registry.folder(sig)))
        return plan

    def listed(self, but: Collection[str] = ()) -> dict[str, str]:
        """The XPs that other grids list, or come after."""
        registry, reasons = self.registry, {}
        for name in set(grids.names(registry)).difference(but):
            for sig in (*grids.members(registry, name), *grids.read_grid(registry, name).parents):
                if sig in self.flock:
                    reasons[sig] = f"the grid {name} uses it"
        return reasons


def plan_rm(survey: Survey, named: Collection[str], grid_names: Collection[str]) -> Plan:
    """A grid stands for those of its XPs that no other grid uses."""
    members = [sig for name in grid_names for sig in grids.members(survey.registry, name)]
    others = survey.with_needs(survey.listed(but=grid_names)) if grid_names else {}
    kept = {**{sig: why for sig, why in others.items() if sig not in named}, **survey.protected}
    sigs = [sig for sig in dict.fromkeys([*named, *members]) if sig in survey.flock]
    return survey.deleting(sigs, kept, named)


def plan_gc(survey: Survey, unlisted: bool) -> Plan:
    registry, plan = survey.registry, Plan()
    if unlisted:
        listed = survey.listed()
        kept = {**survey.with_needs(listed), **survey.protected}
        plan = survey.deleting((sig for sig in survey.sigs if sig not in listed), kept, ())
    going = {os.path.basename(item.path) for item in plan.items}
    staying = [sig for sig in survey.sigs if sig not in going]
    referred = dict(zip(staying, files.overlapped(survey.tokens, staying), strict=True))
    tokens = set().union(*referred.values())
    used = files.overlapped(lambda sig: garbage.snapshot_of(registry, sig), staying)
    used += [job.code for sig in staying if (job := survey.flock[sig].job)]
    # An XP that may be live, or whose records are damaged, keeps every ticket that lists it.
    doubtful = {*survey.busy, *(sig for sig in staying if UNKNOWN_TOKEN in referred[sig])}
    for token in jobs.tokens(registry) if doubtful else ():
        try:
            ticket = jobs.read_ticket(registry, token)
        except files.DamagedFile:
            tokens.add(token)
            continue
        if ticket and any(member["sig"] in doubtful for member in ticket.members):
            tokens.add(token)
            used.append(ticket.code)
    names = {os.path.basename(folder) for folder in used if folder}
    unused = [path for path in garbage.snapshots(registry) if os.path.basename(path) not in names]
    # Only the `code` link tells where an `xp run` runs, and a later one may have moved that.
    if any(survey.flock[s].in_foreground and garbage.snapshot_of(registry, s) for s in survey.busy):
        unused = []
    idle = [sig for sig in staying if sig not in survey.busy]
    plan.items += [
        *(Item("snapshot", path) for path in unused),
        *(
            Item(kind, path)
            for kind, t, path in garbage.ticket_folders(registry)
            if t not in tokens
        ),
        *(Item("cache", path) for path in garbage.caches(registry)),
        *(Item("temporary", path) for path in garbage.abandoned(registry, idle)),
    ]
    return plan


def delete(registry: Registry, agreed: Plan, plan: Callable[[Survey], Plan]) -> list[Item]:
    """Delete what was agreed to and, under the lock, is still to go. Returns that."""
    trash: dict[Item, str] = {}
    try:
        with registry.lock():
            survey, wanted = Survey(registry), set(agreed.items)
            try:
                for item in (item for item in plan(survey).items if item in wanted):
                    check_still_held(registry.dir)
                    if item.kind == "xp" and _has_started(survey, os.path.basename(item.path)):
                        break  # What follows may be what it needs.
                    trash[item] = garbage.set_aside(item.path)
            finally:
                garbage.unlist(
                    registry, {os.path.basename(i.path) for i in trash if i.kind == "xp"}
                )
    finally:
        with console.Progress("Deleting", len(trash)) as progress:
            for path in trash.values():
                garbage.destroy(path)
                progress.advance()
    return list(trash)


def _has_started(survey: Survey, sig: str) -> bool:
    """Since the survey. `xp run` claims an XP without the lock."""
    return max(attempt_numbers(survey.registry, sig), default=0) > survey.flock[sig].last_attempt
