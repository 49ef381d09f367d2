"""What the agents of one round tell each other, through its store."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dora_like import console
from dora_like.elastic.rounds import Decision, Member, Rounds
from dora_like.errors import XPError

_FAREWELL_WAIT = 5  # Seconds that the store's host stays for the others to read the decision.
FIRST_IS_LOST = "the first host has ended or stopped answering, so the run is over."


class RoundStore:
    """An agent that has no heartbeat for `silence` seconds is lost."""

    def __init__(self, store: Any, silence: float) -> None:
        self._store, self._silence = store, silence
        self._heard: dict[int, tuple[int, float]] = {}
        self._lost: set[int] = set()

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def read(self, key: str) -> Any:
        return json.loads(self._store.get(key))

    def count(self, key: str, step: int = 0) -> int:
        return int(self._store.add(key, step))

    def gather(self, me: Member, seat: int, size: int) -> list[Member]:
        self.post(f"member/{seat}", vars(me))
        seated = [Member(**self.read(f"member/{other}")) for other in range(size)]
        order = sorted(range(size), key=lambda other: (seated[other].position or 0, other))
        self._members, self.position = [seated[other] for other in order], order.index(seat)
        if self._members[0].position != -1:
            raise XPError("the host that claimed the XP is not in the group, so the run is over.")
        return self._members

    @contextmanager
    def beating(self) -> Iterator[None]:
        """In a thread, since starting and ending workers can take longer than a silence may."""
        over = threading.Event()

        def beat() -> None:
            while not over.wait(self._silence / 10):
                # A call to a store whose host has vanished never returns.
                watchdog = threading.Timer(self._silence * 2, _give_up)
                watchdog.daemon = True
                watchdog.start()
                with suppress(Exception):  # The main thread reports a store that fails.
                    self.count(f"beat/{self.position}", 1)
                    self._listen()
                watchdog.cancel()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _listen(self) -> None:
        """The first listens to everyone, and the others to the first."""
        for other in [0] if self.position else range(1, len(self._members)):
            beats, now = self.count(f"beat/{other}"), time.monotonic()
            if self._heard.get(other, (-1,))[0] != beats:
                self._heard[other] = beats, now
            elif now - self._heard[other][1] > self._silence:
                self._lost = self._lost | {other}

    def patience(self) -> float:
        """Workers that wait on a vanished host cannot hear a signal, so time is wasted on them."""
        return 1 if self._lost else float("inf")

    def is_over(self) -> bool:
        return bool(self._lost or self.count("over") or self.count("done") == len(self._members))

    def conclude(self, failures: dict[int, int], rounds: Rounds) -> Decision:
        """Every agent that is left gets the same answer."""
        size = len(self._members)
        self.post(f"failures/{self.position}", list(failures.items()))
        if self.position == 0:
            for other in range(size):
                if self._await(f"failures/{other}", other):
                    failures.update(self.read(f"failures/{other}"))
            if self.count("joined"):
                failures = {}  # They lost their peers, which we ended to take in a host.
            lost = [self._members[other] for other in sorted(self._lost)]
            all_done = self.count("done") == size
            self.post("decision", vars(rounds.decide(self._members, lost, failures, all_done)))
        elif not self._await("decision", 0):
            raise XPError(FIRST_IS_LOST)
        decision = Decision(**self.read("decision"))
        with suppress(RuntimeError):  # The store goes when its host has seen every farewell.
            self.count("farewells", 1)
            deadline = time.monotonic() + _FAREWELL_WAIT
            _until(
                lambda: (
                    self.count("farewells") >= size - len(self._lost) or time.monotonic() > deadline
                )
            )
        return decision

    def _await(self, key: str, poster: int) -> bool:
        _until(lambda: self._store.check([key]) or poster in self._lost)
        return poster not in self._lost


def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.05)


def _give_up() -> None:
    console.say(FIRST_IS_LOST, "error: ")
    os._exit(1)  # The workers die with us.
