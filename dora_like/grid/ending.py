"""How a command leaves its XPs, and whether that passes `--check`."""

from contextlib import suppress
from dataclasses import dataclass, field

from dora_like.registry.states import SUCCEEDED
from dora_like.shepherd.plan import Goal
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.submit import Shepherd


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
        if self.goal.clearing and sig not in self.goal.not_cleared:
            return False
        before = self.shepherd.first_seen.get(sig, sheep)
        if now.rerun or (before.is_stale and before.last_attempt == sheep.last_attempt):
            return True
        # It has run meanwhile, but from old work or from the snapshot of an earlier command.
        known = {edit.name for edit in before.freshness.changed}
        return any(edit.name in known or self._predates(edit.name) for edit in now.changed)

    def _predates(self, name: str) -> bool:
        with suppress(OSError):
            path = self.shepherd.code.root / name
            return path.is_file() and path.stat().st_ctime < self.started
        return False
