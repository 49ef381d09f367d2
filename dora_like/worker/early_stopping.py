"""Asynchronous successive halving, decided by rank 0 as it pushes its metrics.

A program that uses `should_stop` saves and leaves by itself. Any other is stopped at its next
push, by when it has saved the step that it was judged on. For a program that pushes nothing, the
supervisor decides, from the rows that are read from its files.
"""

import math
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from dora_like import console
from dora_like.attempt.program import StoppedEarly
from dora_like.early_stop import rungs
from dora_like.errors import did_you_mean
from dora_like.process.import_path import editable_modules
from dora_like.process.machine import hostname
from dora_like.process.ranks import rank
from dora_like.registry import files
from dora_like.registry.attempts import Report
from dora_like.registry.history import History, flatten
from dora_like.runtime import link, stop
from dora_like.worker.job import RunningJob

_PUSH = re.compile(rb"\b(push_metrics|update_history)\b")
_PUSHING_MODULES = {"flashy", "dora_like.integrations"}
_RULES_MAX_AGE = 60  # Seconds. A rule may be put on a grid whose jobs are running.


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


def watch(job: RunningJob, announce: Callable[[Report], None]) -> None:
    """Raises StoppedEarly at once if this job was stopped before a requeue."""
    if rank() == 0:
        referee = Referee(job, announce)
        referee.act()
        referee.leave_if_stopped()
        link.before_push.append(referee.leave_if_stopped)
        link.after_push.append(referee.consider)


@cache
def may_push() -> bool:
    """Whether the imported program seems to push metrics. Until its first push, the rows of its
    other logs are no sign of how far it is, so they must not be judged."""
    texts = (files.read_bytes(path) or b"" for path in editable_modules())
    return bool(_PUSHING_MODULES & sys.modules.keys()) or any(map(_PUSH.search, texts))


class Referee:
    def __init__(self, job: RunningJob, announce: Callable[[Report], None]) -> None:
        self.registry, self.sig, self.token = job.registry, job.sig, job.ticket.token
        self.announce, self.stopped, self.warned = announce, False, False
        self.history = self._history_of(self.sig)
        self.rows, self.pid = -1, os.getpid()
        self.read_rules()
        self.recorded = rungs.read_rungs(self.registry, self.sig)

    def _history_of(self, sig: str) -> History:
        return History(f"{self.registry.folder(sig)}/{self.registry.dora.history}")

    def read_rules(self) -> None:
        self.brackets, self.wanted_in_full = rungs.brackets_of(self.registry, self.sig)
        self.rules_read = time.monotonic()

    def consider_history(self) -> None:
        """For rows that another process has written."""
        if self.brackets or time.monotonic() - self.rules_read > _RULES_MAX_AGE:
            summary = self.history.summary()
            self.consider(summary.rows, summary.merged, summary.step)

    def consider(self, rows: int, newest: dict[str, Any], step: float | None) -> None:
        if rows != self.rows + 1:  # Rows were replaced, and their rungs went with them.
            self.recorded = rungs.read_rungs(self.registry, self.sig)
        if self.brackets and 0 < self.rows + 1 < rows:  # A child may have pushed the metric.
            newest = self.history.summary().merged
        self.rows = rows
        if time.monotonic() - self.rules_read > _RULES_MAX_AGE:
            self.read_rules()
        if not any(self._is_due(bracket.rule, newest, step) for bracket in self.brackets):
            return
        self.read_rules()
        for bracket in self.brackets:
            if self._is_due(bracket.rule, newest, step):
                self._decide(bracket, step)
        self.act()

    def _undecided(self, rule: rungs.StopRule, step: float | None) -> list[int]:
        """The rungs that it has reached since its last verdict, highest first."""
        ours = self.recorded.get(str(rule), {})
        reached = reversed(rule.rungs(self.rows, step))
        return list(takewhile(lambda rung: "verdict" not in ours.get(str(rung), {}), reached))

    def _is_due(self, rule: rungs.StopRule, newest: dict[str, Any], step: float | None) -> bool:
        if not self._undecided(rule, step):
            return False
        if _is_number(flatten(newest).get(rule.metric)):
            return True
        if not self.warned and rule.metric not in (known := self.history.summary().last):
            self.warned, advice = True, did_you_mean(rule.metric, known)
            console.warn(f"early stopping has not seen {rule.metric} in {self.rows} rows.{advice}")
        return False

    def _decide(self, bracket: rungs.Bracket, step: float | None) -> None:
        rule, ours = bracket.rule, self.recorded.setdefault(str(bracket.rule), {})
        entries = ((n, _entry_at(self.history, rule, n)) for n in self._undecided(rule, step))
        rung, entry = next((pair for pair in entries if pair[1]), (0, {}))
        if not entry:
            return
        entry = ours.setdefault(str(rung), entry)
        # Ours is recorded first, so that of two XPs that arrive together one sees the other.
        rungs.write_rungs(self.registry, self.sig, self.recorded)

        def value_of(sig: str) -> Any:
            theirs = rungs.read_rungs(self.registry, sig).get(str(rule), {})
            if str(rung) in theirs:
                return theirs[str(rung)].get("value")
            # It may have been here before the rule was, or under `xp run`.
            history = self._history_of(sig)
            summary = history.summary()
            has_reached = rung in rule.rungs(summary.rows, summary.step)
            return _entry_at(history, rule, rung).get("value") if has_reached else None

        found = files.overlapped(value_of, [sig for sig in bracket.sigs if sig != self.sig])
        others = [value for value in found if _is_number(value)]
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
            rules = [str(bracket.rule) for bracket in self.brackets]
            self.announce(Report(0, hostname(), "stopped", reason, stopped_by=rules))
            stop.request_stop()

    def leave_if_stopped(self) -> None:
        """A fork only gives the verdict. If it left, the program would take its work for done."""
        if os.getpid() != self.pid:
            return
        if self.brackets and not self.stopped and stop.is_requested():
            self.recorded = rungs.read_rungs(self.registry, self.sig)
            self.act()
        if self.stopped and not stop.was_heeded():
            raise StoppedEarly


def _entry_at(history: History, rule: rungs.StopRule, rung: int) -> dict[str, Any]:
    """A metric that is not in every row counts at its first value from the rung on."""
    for number, (row, step) in enumerate(zip(history.rows(), history.steps, strict=True), 1):
        place = step if rule.count == "steps" and step is not None else number
        if place >= rung and _is_number(value := flatten(row).get(rule.metric)):
            return {"value": value, "row": number}
    return {}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
