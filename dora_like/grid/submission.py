"""One command's dealings with a list of wanted XPs: preview them, apply them, or tend them."""

import os
import zlib
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dora_like import console, env
from dora_like.conf import SubmitRules
from dora_like.console import plural
from dora_like.entry.lookup import Lookup
from dora_like.entry.main import DecoratedMain
from dora_like.errors import XPError
from dora_like.registry import files, grids, records, rungs
from dora_like.registry.states import State
from dora_like.registry.xp import XP
from dora_like.shepherd.plan import SENDS, Action, Verb, Wanted, most_gpu_hours
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.shepherd import Shepherd, has_effect

if TYPE_CHECKING:
    from dora_like.shepherd.send import Sender


@dataclass
class Submission:
    """`wanted` is what the patterns left of `listed`. `name` is empty for `xp launch`."""

    main: DecoratedMain
    lookup: Lookup
    root: Path
    listed: Sequence[Wanted]
    wanted: Sequence[Wanted]
    name: str = ""
    backend: str = ""
    git_save: bool = True
    grid_folders: Sequence[Path] = ()
    brackets: list[rungs.Bracket] = field(default_factory=list)
    before: grids.Grid = field(default_factory=grids.Grid)
    dropped: Sequence[str] = ()  # Those to cancel, if they are live and in no other grid.
    observed: dict[str, Sheep] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)  # A later command asked otherwise for these.

    def __post_init__(self) -> None:
        self.registry = self.main.registry
        self.shepherd = Shepherd(self.registry, self.backend, self.lookup.damaged)

    @property
    def flock(self) -> list[Sheep]:
        return [self.observed[one.xp.sig] for one in self.wanted]

    def observe(self, with_dropped: bool = True) -> None:
        listed = {one.xp.sig: one.xp for one in self.listed}
        sigs = [one.xp.sig for one in self.wanted]
        sigs += [sig for one in self.wanted for sig in one.parents]
        sigs += self.dropped if with_dropped else ()
        others = list(set(sigs).difference(listed))
        xps = listed | dict(zip(others, files.overlapped(self._stored, others), strict=True))
        self.observed = self.shepherd.observe(xps[sig] for sig in dict.fromkeys(sigs))

    def _stored(self, sig: str) -> XP:
        try:
            xp = records.read_xp(self.registry, sig)
        except XPError:
            return XP(self.registry.dora, sig, [], [])
        from dora_like.registry.recovery import read_or_recover_job

        try:
            job = read_or_recover_job(self.registry, sig)
        except XPError:
            job = None
        xp.excluded = job.excluded if job else {}
        return xp

    def plan(self, rules: SubmitRules) -> list[Action]:
        self.observe()
        others = [name for name in grids.names(self.registry) if name != self.name]
        elsewhere = files.overlapped(
            lambda sig: any(grids.lists(self.registry, name, sig) for name in others), self.dropped
        )
        unlisted = [sig for sig, kept in zip(self.dropped, elsewhere, strict=True) if not kept]
        actions = self.shepherd.plan(self.wanted, self.observed, rules, unlisted)
        needed = {p for a in actions if a.verb is Verb.HOLD and a.wanted for p in a.wanted.parents}
        for sig in needed.difference(one.xp.sig for one in self.listed):
            if self.observed[sig].status is State.NEW:
                raise XPError(
                    f"XP {sig} is a parent here, and nothing will run it: it has no job, and "
                    "is not listed. Run its own grid first, or list it."
                )
        return actions

    @cached_property
    def sender(self) -> "Sender":
        from dora_like.shepherd.send import Program, Sender

        typed_in = env.ORIGINAL_DIR.get() or os.getcwd()
        program = Program(self.main.target, self.main.package, str(self.root), typed_in)
        program.defaults = self.main.defaults_digest()
        if program.main.startswith("__main__:"):
            raise XPError("a job imports `main` by name. Define it in a module of your project.")
        self.registry.dora = replace(self.registry.dora, git_save=self._saves_code)
        return Sender(self.registry, self.shepherd.backend, program)

    @property
    def _saves_code(self) -> bool:
        return self.git_save and self.main.dora.git_save

    def check(self, actions: list[Action], max_gpu_hours: float | None, confirmed: bool) -> None:
        """Raises if the backend or the guard on cost refuses these actions. Writes nothing."""
        self.shepherd.check(actions, self.sender)
        self._guard_cost(_coming(actions), max_gpu_hours, confirmed)

    def apply(self, rules: SubmitRules, max_gpu_hours: float | None, confirmed: bool) -> None:
        """Everything that can refuse does so before the first write."""
        actions = self.plan(rules)
        coming = [a for a in _coming(actions) if a.verb is not Verb.HOLD or not a.sheep.stuck]
        if coming:
            self.check(actions, max_gpu_hours, confirmed)
            self._save_code()
        if not has_effect(actions, self.observed.values()) and self._is_recorded():
            self.lookup.commit()
            _report(actions, [])
            return
        with self.registry.lock():
            self.lookup.commit()
            self._record()  # The dropped XPs stay on record until they are cancelled.
            actions = self.plan(rules)
            if _coming(actions) and (not coming or self._code_is_gone()):
                self._save_code()
            sender = self.sender if _coming(actions) else None
            try:
                self.shepherd.apply(actions, self.observed, sender)
            finally:
                _report(actions, sender.sent if sender else [])
            if cancelled := {a.sheep.xp.sig for a in actions if a.verb is Verb.CANCEL}:
                self._record(cancelled)  # Or a job that is launched for one later would go too.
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
                or (action.verb is Verb.SUBMIT and action.sheep.status is State.WAITING)
            ]

        if has_effect(due(), self.observed.values()):
            if _coming(due()) and "sender" not in vars(self):
                self._save_code()
            with self.registry.lock():
                self.observe(with_dropped=False)
                if self.name and (now := grids.read_grid(self.registry, self.name).asked):
                    self.outdated = {s for s, asked in self._asked.items() if now.get(s) != asked}
                actions = due()
                if _coming(actions) and self._code_is_gone():
                    self._save_code()
                self.shepherd.apply(actions, self.observed, self.sender)
            self.observe(with_dropped=False)

    def _code_is_gone(self) -> bool:
        """Until a ticket names it, `xp gc` takes a snapshot for unused."""
        code = self.sender.program.code
        return bool(code) and not os.path.isdir(code)

    def _save_code(self) -> None:
        from dora_like.backends import git

        program = self.sender.program
        program.git = git.describe(self.root, self.registry.dir)
        if self._saves_code:
            from dora_like.shepherd.snapshots import snapshot

            program.code = snapshot(self.registry.dora, self.root, list(self.grid_folders))

    def _guard_cost(self, coming: list[Action], limit: float | None, confirmed: bool) -> None:
        slurms = [action.wanted.slurm for action in coming if action.wanted]
        most = sum(most_gpu_hours(slurm, self.sender.shape(slurm).minutes)[1] for slurm in slurms)
        if limit is not None and most > limit and not confirmed:
            question = (
                f"{plural(len(coming), 'XP')} could use {hours(most)} GPU-hours, counting every "
                f"requeue. That is over max_gpu_hours={limit:g}. Submit them?"
            )
            if not console.confirm(question):
                raise XPError("the plan is over max_gpu_hours. Nothing was submitted.")

    @cached_property
    def _asked(self) -> dict[str, int]:
        configs = {id(one.slurm): one.slurm for one in self.wanted}
        sums = {key: zlib.crc32(ascii(slurm.asked()).encode()) for key, slurm in configs.items()}
        return {
            one.xp.sig: zlib.crc32(" ".join(one.parents).encode(), sums[id(one.slurm)])
            for one in self.wanted
        }

    def _grid(self, cancelled: Container[str] = ()) -> grids.Grid:
        sigs = [one.xp.sig for one in self.listed]
        listed = set(sigs)
        gone = [sig for sig in (*self.before.sigs, *self.before.dropped) if sig not in listed]
        unsettled = [
            sig
            for sig in dict.fromkeys(gone)
            if sig not in cancelled
            if (sheep := self.observed.get(sig)) is None
            or not (sheep.is_done() or sheep.status is State.NEW)
        ]
        parents = sorted({sig for one in self.listed for sig in one.parents} - listed)
        asked = {sig: old for sig, old in self.before.asked.items() if sig in listed} | self._asked
        return grids.Grid(sigs, self.lookup.found, unsettled, parents, asked)

    def _is_recorded(self) -> bool:
        return not self.name or (
            self._grid() == self.before
            and sorted(self.before.sigs) == grids.linked(self.registry, self.name)
            and self.brackets == rungs.read_brackets(self.registry, self.name)
        )

    def _record(self, cancelled: Container[str] = ()) -> None:
        if self.name:
            rungs.write_brackets(self.registry, self.name, self.brackets)
            grids.write_grid(self.registry, self.name, self._grid(cancelled))


def hours(count: float) -> str:
    return "any number of" if count == float("inf") else f"{count:,.1f}".removesuffix(".0")


def _coming(actions: Sequence[Action]) -> list[Action]:
    return [action for action in actions if action.verb in (*SENDS, Verb.HOLD)]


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
