"""Asynchronous successive halving, decided by rank 0 as it pushes its metrics.

A program that uses `should_stop` saves and leaves by itself. Any other is stopped at its next
push, by when it has saved the step that it was judged on.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from dora_like import console
from dora_like.distrib import stop
from dora_like.errors import did_you_mean
from dora_like.registry import files, link, rungs
from dora_like.registry.history import History, flatten
from dora_like.registry.ranks import rank
from dora_like.worker.job import Here

_RULES_MAX_AGE = 60  # Seconds. A rule may be put on a grid whose jobs are running.


class StoppedEarly(BaseException):
    """Not an Exception, so that a program's own handlers let it through."""


def place(value: float, others: Sequence[float], mode: str) -> int:
    """From 1 for the best. Equal values share the better place, and NaN comes last."""
    if math.isnan(value):
        return len(others) + 1
    return 1 + sum(other < value if mode == "min" else other > value for other in others)


def verdict(rule: rungs.StopRule, rung: int, value: float, others: Sequence[float]) -> str:
    """Why to stop, or nothing."""
    position, total = place(value, others, rule.mode), len(others) + 1
    if position <= max(total // rule.factor, 1):
        return ""
    return f"ranked {position} of {total} at rung {rung} {rule}"


def watch(here: Here, announce: Callable[[str], None]) -> None:
    """Raises StoppedEarly at once if this job was stopped before a requeue."""
    if rank() == 0:
        referee = Referee(here, announce)
        referee.act()
        referee.leave_if_stopped()
        link.before_push.append(referee.leave_if_stopped)
        link.after_push.append(referee.consider)


class Referee:
    def __init__(self, here: Here, announce: Callable[[str], None]) -> None:
        self.registry, self.sig, self.token = here.registry, here.sig, here.ticket.token
        self.announce, self.stopped, self.warned = announce, False, False
        self.history = self._history_of(self.sig)
        self.read_rules()
        self.recorded = rungs.read_rungs(self.registry, self.sig)

    def _history_of(self, sig: str) -> History:
        return History(f"{self.registry.folder(sig)}/{self.registry.dora.history}")

    def read_rules(self) -> None:
        self.brackets, self.wanted_in_full = rungs.brackets_of(self.registry, self.sig)
        self.rules_read = time.monotonic()

    def consider(self, rows: int, newest: dict[str, Any]) -> None:
        if time.monotonic() - self.rules_read > _RULES_MAX_AGE:
            self.read_rules()
        if not any(self._is_due(bracket.rule, rows, newest) for bracket in self.brackets):
            return
        self.read_rules()
        for bracket in self.brackets:
            if self._is_due(bracket.rule, rows, newest):
                self._decide(bracket, rows)
        self.act()

    def _is_due(self, rule: rungs.StopRule, rows: int, newest: dict[str, Any]) -> bool:
        reached = rule.rungs(rows)
        if not reached or "verdict" in self.recorded.get(str(rule), {}).get(str(reached[-1]), {}):
            return False
        if _is_number(flatten(newest).get(rule.metric)):
            return True
        if not self.warned and rule.metric not in (known := self.history.summary().last):
            self.warned, advice = True, did_you_mean(rule.metric, known)
            console.warn(f"early stopping has not seen {rule.metric} in {rows} rows.{advice}")
        return False

    def _decide(self, bracket: rungs.Bracket, rows: int) -> None:
        rule, ours = bracket.rule, self.recorded.setdefault(str(bracket.rule), {})
        rung = rule.rungs(rows)[-1]
        if (value := _value_at(self.history, rule.metric, rung)) is None:
            return
        ours.setdefault(str(rung), {"value": value})
        # Ours is recorded first, so that of two XPs that arrive together one sees the other.
        rungs.write_rungs(self.registry, self.sig, self.recorded)

        def value_of(sig: str) -> Any:
            theirs = rungs.read_rungs(self.registry, sig).get(str(rule), {})
            if str(rung) in theirs:
                return theirs[str(rung)].get("value")
            # It may have been here before the rule was, or under `xp run`.
            history = self._history_of(sig)
            return _value_at(history, rule.metric, rung) if history.summary().rows >= rung else None

        found = files.overlapped(value_of, [sig for sig in bracket.sigs if sig != self.sig])
        others = [value for value in found if _is_number(value)]
        entry = ours[str(rung)]
        entry.update(verdict=verdict(rule, rung, entry["value"], others), token=self.token)
        if self.wanted_in_full:
            entry["verdict"] = ""
        rungs.write_rungs(self.registry, self.sig, self.recorded)

    def act(self) -> None:
        """Stop if every grid that lists the XP says so. A new job gets another chance."""
        verdicts = []
        for bracket in self.brackets:
            ours = self.recorded.get(str(bracket.rule), {})
            latest = ours[max(ours, key=int)] if ours else {}
            verdicts.append(latest.get("verdict", "") if latest.get("token") == self.token else "")
        if verdicts and all(verdicts) and not self.wanted_in_full and not self.stopped:
            self.stopped, reason = True, "; ".join(dict.fromkeys(verdicts))
            console.say(f"xp: stopping early: {reason}.")
            self.announce(reason)
            stop.request_stop()

    def leave_if_stopped(self) -> None:
        if self.stopped and not stop.was_heeded():
            raise StoppedEarly


def _value_at(history: History, metric: str, rung: int) -> float | None:
    """A metric that is not pushed with every row counts at its first value from the rung on."""
    values = (flatten(row).get(metric) for row in history.rows()[rung - 1 :])
    return next(filter(_is_number, values), None)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
