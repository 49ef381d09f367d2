"""The attempts of one XP, for tests that run its program in their own process."""

from dora_like.conf import DoraConfig
from dora_like.history.reader import History
from dora_like.registry.attempts import Start, create_attempt
from dora_like.registry.records import flatten
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP

SIG = "97d170e1"


class Attempts:
    def __init__(self, folder, monkeypatch, metrics=None):
        self.registry = Registry(DoraConfig(dir=folder, metrics=metrics))
        self.xp, self.last, self._monkeypatch = (
            XP(self.registry.dora, SIG, [], []),
            None,
            monkeypatch,
        )

    def start(self, **fields):
        """Begin the next attempt, and return the XP as its program sees it."""
        number = self.last.number + 1 if self.last else 1
        start = Start("here", 0, "", [], {}, **fields)
        self.last = create_attempt(self.registry, SIG, number, start)
        self._monkeypatch.setenv("XP_ATTEMPT", self.last.folder)
        return XP(self.registry.dora, SIG, [], [])

    def series(self, name):
        history = History(self.xp.history)
        rows = map(flatten, history.rows())
        return [(at, row[name]) for row, at in zip(rows, history.steps, strict=True) if name in row]
