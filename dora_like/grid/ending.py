"""How a command leaves its XPs, and whether that passes `--check`."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from glob import iglob
from itertools import islice

from dora_like.registry.states import SUCCEEDED
from dora_like.shepherd.plan import Goal
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.submit import Shepherd
from dora_like.versions.comparing.staleness import MADE, Edit

_MOST_MATCHES = 1000


@dataclass(frozen=True)
class Ending:
    flock: list[Sheep]  # The XPs that the command selected, as it leaves them.
    shepherd: Shepherd
    started: float
    goal: Goal = field(default_factory=Goal)  # The one that was carried out.

    def passes_check(self) -> bool:
        """Return True if every XP has succeeded, and only edits made meanwhile make one stale."""
        return all(one.status in SUCCEEDED and not self._was_left_stale(one) for one in self.flock)

    def _was_left_stale(self, sheep: Sheep) -> bool:
        sig, now = sheep.xp.sig, sheep.freshness
        before = self.shepherd.first_seen.get(sig, sheep)
        earlier = before.freshness.changed
        made = [edit for edit in now.changed if edit.kind == MADE]
        if any(self._was_outdated(edit, earlier) for edit in made):
            return True
        edits = [edit for edit in now.changed if edit.kind != MADE]
        if self.goal.clearing and sig not in self.goal.not_cleared:
            # Its own work is new, but not that of a parent which the command has left alone.
            left_alone = set(now.stale_parents) - {one.xp.sig for one in self.flock}
            return bool(left_alone) and any(e in earlier or self._predates(e.name) for e in edits)
        if now.rerun or (before.is_stale and before.last_attempt == sheep.last_attempt):
            return True
        # It has run meanwhile, but from old work or from the snapshot of an earlier command.
        known = {edit.name for edit in earlier}
        return any(edit.name in known or self._predates(edit.name) for edit in edits)

    def _was_outdated(self, made: Edit, earlier: tuple[Edit, ...]) -> bool:
        """Return True if the made file, and the change that outdates it, were there before."""
        cause, _, definition = made.detail.partition(": ")
        was_known = made in earlier or any(
            edit.name == cause and edit.detail in ("", definition) for edit in earlier
        )
        root = self.shepherd.code.root
        is_a_file = (root / made.name).is_file()
        pattern = os.path.join(made.name, "**") if (root / made.name).is_dir() else made.name
        names = [made.name] if is_a_file else iglob(pattern, root_dir=root, recursive=True)
        is_old = any(map(self._predates, islice(names, _MOST_MATCHES)))
        return is_old and (was_known or self._predates(cause) or self._was_written(cause))

    def _was_written(self, name: str) -> bool:
        """Data that one of these XPs has made anew is no edit of the user's."""
        runs = filter(None, (one.freshness.own for one in self.flock))
        return any(["wrote", name] in usage.record.own for run in runs for usage in run.own)

    def _predates(self, name: str) -> bool:
        with suppress(OSError):
            path = self.shepherd.code.root / name
            return path.is_file() and path.stat().st_ctime < self.started
        return False
