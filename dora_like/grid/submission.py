"""The XPs of one `xp grid` or `xp launch`: observing them, planning, and submitting."""

import os
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from dora_like import console, env
from dora_like.conf import SubmitRules
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.graphs import all_parents
from dora_like.grid import cost, programs
from dora_like.grid.record import GridRecord
from dora_like.identity.lookup import Lookup
from dora_like.identity.names import names_of
from dora_like.programs.command.files import warn_of_changes
from dora_like.programs.main import DecoratedMain
from dora_like.registry import disk, files, grids, packages
from dora_like.registry.by_tickets import read_or_recover_job
from dora_like.registry.states import State
from dora_like.report.differences import Differences
from dora_like.runtime.xp import XP, read_xp
from dora_like.shepherd import consent
from dora_like.shepherd.cancel import owners_only
from dora_like.shepherd.plan import DROPPED, Action, Verb, Wanted, coming, wanted_of
from dora_like.shepherd.send import Sender
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.shepherd import Shepherd, has_effect
from dora_like.shepherd.tickets import Codebase
from dora_like.versions import git


@dataclass
class Submission:
    """`wanted` is what the patterns left of `listed`. `xp launch` has no `name` or `record`."""

    main: DecoratedMain
    lookup: Lookup
    root: Path
    listed: Sequence[Wanted]
    wanted: Sequence[Wanted]
    name: str = ""
    backend: str = ""
    git_save: bool = True
    grid_folders: Sequence[Path] = ()
    record: GridRecord | None = None
    dropped: Sequence[str] = ()  # Those to cancel, if they are live and in no other grid.
    observed: dict[str, Sheep] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)  # A later command asked otherwise for these.
    may_end: set[str] = field(default_factory=set)  # The dropped XPs that the user has given up.
    going_on: list[str] = field(default_factory=list)  # Those that run on all the same.

    def __post_init__(self) -> None:
        self.registry = self.main.registry
        self.shepherd = Shepherd(self.registry, self.backend, self.lookup.damaged)
        self._has_code = False

    @property
    def flock(self) -> list[Sheep]:
        return [self.observed[one.xp.sig] for one in self.wanted]

    @property
    def rows(self) -> list[Sheep]:
        """Return the table's: the wanted XPs, then the dropped ones that were left running."""
        dropped = (self.observed[sig] for sig in self.going_on)
        reasons = ((one, "; ".join(filter(None, [DROPPED, one.reason]))) for one in dropped)
        return [*self.flock, *(replace(one, reason=reason) for one, reason in reasons)]

    @property
    def is_whole(self) -> bool:
        """Whether the patterns have left every XP."""
        return len(self.wanted) == len(self.listed)

    def names(self, xps: Sequence[XP]) -> tuple[list[str], str]:
        """Each with every key in which these XPs differ, and the base name."""
        found = Differences(xps, self.lookup.all_declared(), self.lookup.staged.config)
        return names_of(found.full_delta(xp).items() for xp in xps)

    def warn_of_changed_scripts(self) -> None:
        for line, some in programs.commands_of(self.wanted):
            known = self.record.searches.known({one.feed for one in some}) if self.record else []
            warn_of_changes(self.registry, line, self.root, [*(w.xp.sig for w in some), *known])

    def catch_up(self) -> None:
        """Searches grow while we look."""
        if self.record:
            listed, dropped = self.record.searches.catch_up()
            self.wanted = [*self.wanted, *listed] if self.is_whole else self.wanted
            self.listed, self.dropped = [*self.listed, *listed], [*self.dropped, *dropped]

    def observe(self, with_dropped: bool = True) -> None:
        self.catch_up()
        listed = {one.xp.sig: one.xp for one in self.listed}
        sigs = [one.xp.sig for one in self.wanted]
        sigs += all_parents(one.parents for one in self.wanted)
        sigs += self.dropped if with_dropped else self.going_on
        others = list(set(sigs).difference(listed))
        xps = listed | dict(zip(others, files.overlapped(self._stored, others), strict=True))
        self.observed = self.shepherd.observe(xps[sig] for sig in dict.fromkeys(sigs))

    def _stored(self, sig: str) -> XP:
        try:
            xp = read_xp(self.registry, sig)
        except XPError:
            return XP(self.registry.dora, sig, [], [])
        try:
            job = read_or_recover_job(self.registry, sig)
        except XPError:
            job = None
        xp.excluded = job.excluded if job else {}
        return xp

    def plan(self, rules: SubmitRules) -> list[Action]:
        self.observe()
        unlisted = grids.in_no_other(self.registry, self.name, self.dropped)
        actions = self.shepherd.plan(self.wanted, self.observed, rules, unlisted, self.may_end)
        self.going_on = [a.sheep.xp.sig for a in actions if not a.wanted and a.verb is Verb.KEEP]
        held = [wanted_of(action) for action in actions if action.verb is Verb.HOLD]
        needed = set(all_parents(one.parents for one in held))
        for sig in needed.difference(one.xp.sig for one in self.listed):
            if self.observed[sig].status is State.NEW:
                raise XPError(
                    f"XP {sig} is a parent here, and nothing will run it: it has no job, and "
                    "is not listed. Run its own grid first, or list it."
                )
        return actions

    @cached_property
    def sender(self) -> Sender:
        """Enough to check or preview jobs. `_ready_for` completes it, to send them."""
        typed_in = env.ORIGINAL_DIR.get() or os.getcwd()
        codebase = Codebase(self.main.target, self.main.package, str(self.root), typed_in)
        codebase.defaults = self.main.defaults_digest()
        if codebase.main.startswith("__main__:"):
            raise XPError("a job imports `main` by name. Define it in a module of your project.")
        self.registry.dora = replace(self.registry.dora, git_save=self._saves_code)
        return Sender(self.registry, self.shepherd.backend, codebase)

    @property
    def _saves_code(self) -> bool:
        return self.git_save and self.main.dora.git_save

    def check(self, actions: list[Action], max_gpu_hours: float | None) -> None:
        """Raises if the backend or the guard on cost refuses these actions. Writes nothing."""
        programs.check_owners(coming(actions))
        programs.check_commands(list(map(wanted_of, coming(actions))), self.root)
        self.shepherd.check(actions, self.observed, self.sender)
        self._guard_cost(actions, max_gpu_hours)

    def _ask_about_dropped(self) -> None:
        running = [self.observed[sig] for sig in self.going_on]
        running = [sheep for sheep in running if not owners_only(sheep)]
        count = plural(len(running), "running XP")
        them = "them" if running[1:] else "it"
        question = f"The grid {self.name} no longer lists {count}. Cancel {them}?"
        if running and consent.ask(self.registry, running, question, self.name):
            self.may_end.update(sheep.xp.sig for sheep in running)

    def submit(self, rules: SubmitRules, max_gpu_hours: float | None) -> None:
        """Everything that can refuse does so before the first write."""
        actions = self.plan(rules)
        if any(a.verb is not Verb.HOLD or not a.sheep.stuck for a in coming(actions)):
            self.check(actions, max_gpu_hours)
            self._ready_for(actions)  # A snapshot may be slow, so it is made before the lock.
        elif self.shares([]):  # A search has been given more trials.
            self._guard_cost([], max_gpu_hours)
        self._ask_about_dropped()
        has_news = self.may_end.intersection(self.going_on) or not self._is_recorded()
        if not (has_news or has_effect(actions, self.observed.values())):
            self.lookup.commit()
            _report(actions, [])
            return
        with console.Progress("Recording the grid"), self.registry.lock():
            self.lookup.commit()
            self.shepherd.observer.untouched = set(self.lookup.created)
            self.catch_up()
            self._write_record()  # The dropped XPs stay on record until they are cancelled.
            actions = self.plan(rules)
            sender = self._ready_for(actions)
            try:
                self.shepherd.apply(actions, self.observed, sender)
            finally:
                _report(actions, sender.sent if sender else [])
            # Left on record as dropped, they would also lose any job that is launched later.
            if cancelled := {a.sheep.xp.sig for a in actions if a.verb is Verb.CANCEL}:
                self._write_record(cancelled)
        self.observe(with_dropped=False)

    def tend(self) -> None:
        """While monitoring: send what was held back, and cancel orphans. Nothing else, since
        another command may have changed the grid since we read it."""

        def due() -> list[Action]:
            actions = self.shepherd.plan(self.wanted, self.observed, SubmitRules())
            return [
                action
                for action in actions
                if action.sheep.xp.sig not in self.outdated
                if action.verb is Verb.CANCEL
                or (action.verb is Verb.SUBMIT and action.sheep.may_be_sent)
            ]

        if has_effect(due(), self.observed.values()):
            self._ready_for(due())
            with self.registry.lock():
                self.observe(with_dropped=False)
                self.outdated = self.record.outdated() if self.record else set()
                actions = due()
                self.shepherd.apply(actions, self.observed, self._ready_for(actions))
            self.observe(with_dropped=False)

    def _ready_for(self, actions: Sequence[Action]) -> Sender | None:
        """The sender, with the code that its jobs will run. None if these actions send nothing."""
        if not coming(actions):
            return None
        codebase = self.sender.codebase
        # Until a ticket names it, `xp gc` takes a snapshot for unused.
        if not self._has_code or (codebase.code and not disk.exists(codebase.code)):
            codebase.git = git.describe(self.root, self.registry.dir)
            codebase.git["packages"] = packages.record(self.registry.dir)
            if self._saves_code:
                from dora_like.versions.create import snapshot

                codebase.code = snapshot(self.registry.dora, self.root, list(self.grid_folders))
            self._has_code = True
        return self.sender

    def shares(self, actions: Sequence[Action]) -> list[cost.Share]:
        """What these actions commit to. That includes the trials that jobs will propose."""
        sent = list(map(wanted_of, coming(actions)))
        unproposed = self.record.searches.unproposed(sent) if self.record else ()
        return [*cost.shares_of(sent), *unproposed]

    def _guard_cost(self, actions: list[Action], limit: float | None) -> None:
        if limit is not None:
            cost.guard(self.shares(actions), self.sender.shape, limit)

    def _is_recorded(self) -> bool:
        record = self.record
        return not record or record.is_written(record.grid(self.listed, self.observed))

    def _write_record(self, cancelled: Container[str] = ()) -> None:
        if self.record:
            self.record.write(self.record.grid(self.listed, self.observed, cancelled))


def _report(actions: Sequence[Action], sent: Sequence[Action]) -> None:
    if sent:
        replaced = sum(action.verb is not Verb.SUBMIT for action in sent)
        console.say(
            f"Submitted {plural(len(sent), 'XP')}"
            + (f", {replaced:,} in place of a live job." if replaced else ".")
        )
    for reason, count in Counter(a.reason for a in actions if a.verb is Verb.CANCEL).items():
        console.say(f"Cancelled {plural(count, 'XP')}: {reason}.")
    for reason, count in Counter(a.reason for a in actions if a.differs).items():
        console.say(
            f"Kept {plural(count, 'job')} whose Slurm config differs ({reason}). "
            "--update replaces them, and --update_pending those that have not started."
        )
