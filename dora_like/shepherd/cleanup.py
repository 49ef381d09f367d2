"""Choosing what to delete. An XP that is or may be live is never touched, nor is what it needs."""

import json
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from dora_like import console, hooks
from dora_like.attempt import claim
from dora_like.history import provenance
from dora_like.history.reader import History
from dora_like.registry import (
    accepted,
    changes,
    disk,
    files,
    garbage,
    grids,
    jobs,
    labels,
    logs,
    records,
    unused_versions,
    working,
)
from dora_like.registry.attempts import UNKNOWN_TOKEN, attempt_numbers, read_attempts
from dora_like.registry.lock import check_still_held
from dora_like.registry.runs import EarlierRuns, sig_of, starts_in
from dora_like.registry.states import ENDED, State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd.earlier import EarlierCosts
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep
from dora_like.versions.comparing.made_files import forget_those_gone
from dora_like.versions.working.guarding import forget_void_claims

T = TypeVar("T")
R = TypeVar("R")
# A signature, or a long start of one. Not the digits of a fraction.
_SIGNATURE = re.compile(r"(?<![0-9a-f])(?<!\d\.)[0-9a-f]{6,40}(?![0-9a-f])")


def _each(function: Callable[[T], R], items: Collection[T]) -> list[R]:
    return console.tracked("Finding what is in use", function, items, files.overlapped)


class Item(NamedTuple):
    kind: str  # xp, earlier, snapshot, ticket, logs, used, cache or temporary.
    path: str


@dataclass
class Plan:
    items: list[Item] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # Why each XP that was asked for stays.


class Survey:
    """Every XP of the registry, and which of them must stay."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.sigs, self.earlier = registry, registry.sigs(), EarlierRuns(registry)
        xps = (XP(registry.dora, sig, [], []) for sig in self.sigs)
        self.flock = {sheep.xp.sig: sheep for sheep in Observer(registry).observe(xps)}
        reasons = _each(self._why_busy, self.flock.values())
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

    def tidy_working_folders(self) -> None:
        """Remove the links that killed attempts have left, and the claims that are void."""

        def tidy(sig: str) -> None:
            if last := self.flock[sig].last_attempt:
                working.leave(self.registry.folder(sig), last)

        _each(tidy, [sig for sig in self.sigs if sig not in self.busy])
        forget_void_claims(self.registry)
        forget_those_gone(self.registry)

    def with_needs(self, reasons: dict[str, str]) -> dict[str, str]:
        """These XPs, those that they need, and so on, each with the reason that it stays."""
        reasons, newest = dict(reasons), list(reasons)
        needs = partial(self._needs, set())
        while newest:
            found = zip(newest, _each(needs, newest), strict=True)
            needed = {
                other: sig for sig, others in found for other in others if other not in reasons
            }
            reasons.update({other: f"XP {sig} needs it" for other, sig in needed.items()})
            newest = list(needed)
        return reasons

    def _needs(self, followed: set[int], sig: str) -> set[str]:
        """Each XP whose signature is in its arguments, excluded ones included, each whose work it
        has read, and its parents, unless a sibling that shares them is in `followed`."""
        registry, job = self.registry, self.flock[sig].job
        sources: list[Callable[[], object]] = [
            lambda: job and job.excluded,
            lambda: records.read_dora_argv(registry, sig),
            lambda: (config := records.read_whole_config(registry, sig)) and vars(config),
            lambda: [
                [*attempt.start.argv, *(attempt.outcome.sources if attempt.outcome else ())]
                for attempt in read_attempts(registry, sig)
            ],
        ]
        needed: set[str] = set()
        if job and id(job.parents) not in followed:
            followed.add(id(job.parents))
            needed.update(parent for parent in job.parents if parent in self.flock)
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

    def codes(self, sig: str) -> list[str]:
        """The snapshots that made its metrics, which `xp diff` shows, and those still in use."""
        with suppress(files.DamagedFile):
            summary = History(f"{self.registry.folder(sig)}/{self.registry.dora.history}").summary()
            attempts = read_attempts(self.registry, sig)
            found = [span.git for span in provenance.spans(self.registry, sig, attempts, summary)]
            if sig in self.busy:
                found += [attempt.start.git for attempt in claim.unfinished(attempts)]
            return [str(git.get("code") or "") for git in found]
        return []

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
                plan.items += [Item("earlier", path) for path in self.earlier.folders_of(sig)]
        return plan

    def listed(self, but: Collection[str] = ()) -> dict[str, str]:
        """The XPs that other grids list, come after, or take as evidence."""
        registry, reasons = self.registry, {}
        for name in set(grids.names(registry)).difference(but):
            has_searches = disk.refresh(f"{registry.dir}/searches/{name}")
            found = hooks.load("search", "records").of_grid(registry, name) if has_searches else []
            known = [one.sig for search in found for one in search.known]
            parents = grids.read_grid(registry, name).parents
            for sig in (*grids.members(registry, name), *parents, *known):
                if sig in self.flock:
                    reasons[sig] = f"the grid {name} uses it"
        return reasons


def plan_rm(
    survey: Survey, named: Collection[str], grid_names: Collection[str], runs: Collection[str] = ()
) -> Plan:
    """A grid stands for those of its XPs that no other grid uses."""
    members = [sig for name in grid_names for sig in grids.members(survey.registry, name)]
    others = survey.with_needs(survey.listed(but=grid_names)) if grid_names else {}
    kept = {**{sig: why for sig, why in others.items() if sig not in named}, **survey.protected}
    sigs = [sig for sig in dict.fromkeys([*named, *members]) if sig in survey.flock]
    plan = survey.deleting(sigs, kept, named)
    of_runs = [Item("earlier", survey.registry.folder(name)) for name in runs]
    plan.items = list(dict.fromkeys([*plan.items, *of_runs]))
    return plan


def plan_gc(survey: Survey, unlisted: bool) -> Plan:
    registry, plan = survey.registry, Plan()
    tagged = {
        sig: f"it is tagged {', '.join(names)}"
        for sig, names in labels.read(registry).tags.items()
        if sig in survey.flock
    }
    if unlisted:
        listed = survey.listed()
        kept = {**survey.with_needs({**listed, **tagged}), **survey.protected}
        plan = survey.deleting((sig for sig in survey.sigs if sig not in listed), kept, ())
    going = {os.path.basename(item.path) for item in plan.items}
    staying = [sig for sig in survey.sigs if sig not in going]
    referred = dict(zip(staying, _each(survey.tokens, staying), strict=True))
    aside = _earlier_runs_to_delete(survey, plan, tagged, going)
    kept_runs = set(survey.earlier.all_folders(survey.sigs)).difference(
        aside, (item.path for item in plan.items)
    )
    starts = [start for starts in _each(starts_in, kept_runs) for start in starts]
    tokens = set().union(*referred.values(), (start.token for start in starts))
    used = _each(lambda sig: garbage.snapshot_of(registry, sig), staying)
    used += _each(lambda sig: garbage.first_snapshot_of(registry, sig), staying)
    used += [start.git.get("code") for start in starts]
    used += [code for codes in _each(survey.codes, staying) for code in codes]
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
    idle = [sig for sig in staying if sig not in survey.busy]
    runs = [*map(registry.folder, staying), *kept_runs]
    plan.items += [
        *sorted({Item("earlier", path) for path in aside}.difference(plan.items)),
        *(Item("snapshot", path) for path in unused),
        *(
            Item(kind, path)
            for kind, t, path in garbage.ticket_folders(registry)
            if t not in tokens
        ),
        *(Item("logs", path) for path in _unlinked_logs(survey)),
        *(Item("used", path) for path in unused_versions.find(registry, runs, not survey.busy)),
        *(Item("cache", path) for path in garbage.caches(registry)),
        *(Item("temporary", path) for path in garbage.abandoned(registry, idle)),
    ]
    return plan


def _unlinked_logs(survey: Survey) -> list[str]:
    """Return the log folders of XPs that were deleted by hand. Others go with their XPs."""
    registry = survey.registry
    known = set(survey.sigs)
    found = [path for sig, path in logs.all_folders(registry) if sig not in known]
    runs = survey.earlier.all_folders(survey.sigs) if found else []
    linked = {logs.linked_from(registry, run) for run in runs}
    return [path for path in found if path not in linked]


def _earlier_runs_to_delete(
    survey: Survey, plan: Plan, tagged: Collection[str], going: Collection[str]
) -> set[str]:
    """An earlier run stays until the one that replaces it has completed. `plan` gets the reason."""
    registry, found = survey.registry, set(survey.earlier.all_folders(survey.sigs))
    unsure = [sig for sig in survey.sigs if sig not in going] if found else []
    for sig, runs in zip(unsure, _each(survey.earlier.folders_of, unsure), strict=True):
        if not runs:
            continue
        is_replaced = survey.flock[sig].status is State.COMPLETED
        if survey.flock[sig].status is State.STOPPED:
            why = "its new run was stopped early, so the earlier ones stay"
            plan.kept.setdefault(sig, f"{why}. `xp rm {sig}@N` deletes one")
        elif not (is_replaced and (survey.flock[sig].job or changes.stamps(registry, sig))):
            plan.kept.setdefault(sig, "its earlier runs stay until the new one has completed")
        elif sig not in tagged:
            continue
        found.difference_update(runs)
    return found


def delete(registry: Registry, agreed: Plan, plan: Callable[[Survey], Plan]) -> list[Item]:
    """Delete what was agreed to and, under the lock, is still to go. Returns that."""
    gone: list[Item] = []
    trash: list[str] = []
    try:
        with registry.lock(to_delete=True):
            survey, wanted = Survey(registry), set(agreed.items)
            _keep_costs(survey, wanted)
            try:
                for item in (item for item in plan(survey).items if item in wanted):
                    check_still_held(registry.dir)
                    if item.kind == "xp" and _has_started(survey, os.path.basename(item.path)):
                        break  # What follows may be what it needs.
                    its_logs = logs.linked_from(registry, item.path)
                    is_code = item.kind == "snapshot"
                    if is_code and (left := garbage.keep_what_jobs_wrote(item.path)):
                        console.say(f"What jobs wrote in a snapshot is kept in {left}.")
                    elif item.kind == "used":
                        trash.append(unused_versions.set_aside(item.path))
                    else:
                        trash.append(garbage.set_aside(item.path))
                    trash += [garbage.set_aside(its_logs)] if its_logs else []
                    gone.append(item)
            finally:
                sigs = {os.path.basename(item.path) for item in gone if item.kind == "xp"}
                try:
                    _forget(registry, sigs)
                except files.DiskFull:
                    _destroy(trash)
                    _forget(registry, sigs)
    finally:
        _destroy(trash)
    return gone


def _keep_costs(survey: Survey, going: Collection[Item]) -> None:
    """The hours of a deleted run still count, so the ledger must have them."""
    registry, runs = survey.registry, survey.earlier
    unrecorded = (n for n in runs.listed() if n not in runs.ledger and sig_of(n) in survey.flock)
    if names := [name for name in unrecorded if Item("earlier", registry.folder(name)) in going]:
        with suppress(files.DiskFull):  # Making room matters more.
            EarlierCosts(registry).record(names)


def _forget(registry: Registry, sigs: set[str]) -> None:
    EarlierRuns(registry).forget(sigs)
    garbage.unlist(registry, sigs)
    with suppress(files.DamagedFile):  # Every list warns of that.
        labels.forget(registry, sigs)
    with suppress(files.DamagedFile):
        accepted.forget(registry, sigs)


def _destroy(trash: list[str]) -> None:
    with console.Progress("Deleting", len(trash)) as progress:
        while trash:
            garbage.destroy(trash.pop())
            progress.advance()


def _has_started(survey: Survey, sig: str) -> bool:
    """Since the survey. `xp run` claims an XP without the lock."""
    return max(attempt_numbers(survey.registry, sig), default=0) > survey.flock[sig].last_attempt
