"""Asynchronous successive halving: one XP's comparisons with the others, at each rung."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dora_like import console
from dora_like.early_stop import rungs, values
from dora_like.early_stop.rungs import Bracket, StopRule
from dora_like.errors import did_you_mean
from dora_like.history.reader import History
from dora_like.history.summary import Summary
from dora_like.process.machine import hostname
from dora_like.registry import files
from dora_like.registry.attempts import Report
from dora_like.runtime import stop
from dora_like.worker.job import RunningJob

_RULES_MAX_AGE = 60  # Seconds. A rule may be put on a grid whose jobs are running.


class Referee:
    """Its verdicts are on disk, so each process of an attempt can have one of its own."""

    def __init__(self, job: RunningJob, announce: Callable[[Report], None]) -> None:
        self._job = job
        self._registry, self._sig, self._token = job.registry, job.sig, job.ticket.token
        self._announce, self.has_stopped, self._has_warned = announce, False, False
        self.history = self._history_of(self._sig)
        # For each rule: whether it counts steps, the point reached, and the next rung.
        self._standing: dict[StopRule, tuple[bool, float, int]] = {}
        self._has_fallen: set[StopRule] = set()
        self._read_rules()

    def _history_of(self, sig: str) -> History:
        return History(f"{self._registry.folder(sig)}/{self._registry.dora.history}")

    def _read_rules(self) -> None:
        self._brackets, self._wanted_in_full = rungs.brackets_of(self._registry, self._sig)
        self._rules_read = time.monotonic()

    def rules(self) -> list[StopRule]:
        if time.monotonic() - self._rules_read > _RULES_MAX_AGE:
            self._read_rules()
        return [bracket.rule for bracket in self._brackets]

    def note(self, row: dict[str, Any], step: float | None) -> None:
        """Judge after one more row, which is flat. It reads nothing until a rung is near."""
        for rule in self.rules():
            by_steps, point, rung = self._standing.get(rule, (False, 0, 0))
            if rule.metric in row:
                before, point = point, step if by_steps and step is not None else point + 1
                self._standing[rule] = by_steps, point, rung
                if point < before:
                    self._has_fallen.add(rule)
                # After a step that has gone back, the values are counted in its place.
                if point >= rung or point < before or (by_steps and step is None):
                    return self.judge()
            elif rule not in self._standing:
                return self.judge()

    def judge(self) -> None:
        """Decide the highest rung that the history has reached, if that is still to do."""
        if not self.rules():
            return
        summary, recorded = self.history.summary(), self._recorded()
        if any(self._due(rule, summary, recorded) for rule in self.rules()):
            self._read_rules()
            for bracket in self._brackets:
                if rung := self._due(bracket.rule, summary, recorded):
                    self._decide(
                        bracket, rung, values.counts_steps(bracket.rule, summary), recorded
                    )
        self.act(recorded)

    def _recorded(self) -> dict[str, dict[str, Any]]:
        return rungs.read_rungs(self._registry, self._sig)

    def _due(self, rule: StopRule, summary: Summary, recorded: dict[str, dict[str, Any]]) -> int:
        """Return the rung to decide, or 0."""
        point, ours = values.point_reached(rule, summary), recorded.setdefault(str(rule), {})
        reached = rule.rungs(point)
        following = reached[-1] * rule.factor if reached else rule.grace
        if rule.metric in summary.counts:
            by_steps = values.counts_steps(rule, summary)
            # Only the next step can show whether one that has fallen counts anew.
            has_fallen = by_steps and rule in self._has_fallen
            self._has_fallen.discard(rule)
            self._standing[rule] = by_steps, point, 0 if has_fallen else following
        elif summary.rows >= rule.grace:
            self._standing[rule] = False, 0, 0
            if not self._has_warned and rule.metric not in summary.last:
                self._has_warned, advice = True, did_you_mean(rule.metric, summary.last)
                console.warn(
                    f"early stopping has not seen {rule.metric} in {summary.rows} rows.{advice}"
                )
        # The history has gone back, and the values that were judged are no longer in it.
        if undone := [rung for rung, one in ours.items() if one.get("at", int(rung)) > point]:
            recorded[str(rule)] = ours = {k: one for k, one in ours.items() if k not in undone}
            rungs.write_rungs(self._registry, self._sig, recorded)
        return reached[-1] if reached and "verdict" not in ours.get(str(reached[-1]), {}) else 0

    def _decide(
        self, bracket: Bracket, rung: int, by_steps: bool, recorded: dict[str, dict[str, Any]]
    ) -> None:
        rule = bracket.rule
        own = values.first_from(values.values_of(self.history, rule.metric, by_steps), rung)
        if own is None:
            return

        def value_of(sig: str) -> float | None:
            """It is read from the history, which holds only the values that still count."""
            summary = (history := self._history_of(sig)).summary()
            reached = summary.step if by_steps else summary.rows
            with suppress(files.DamagedFile):
                if reached is not None and reached >= rung:
                    found = values.values_of(history, rule.metric, by_steps)
                    return values.to_compare(found, rung, own.at)
            return None

        sigs = [] if self._wanted_in_full else [sig for sig in bracket.sigs if sig != self._sig]
        found = zip(sigs, files.overlapped(value_of, sigs), strict=True)
        verdict = self._verdict(rule, rung, own.value, {s: v for s, v in found if v is not None})
        recorded[str(rule)][str(rung)] = {**own._asdict(), **verdict, "token": self._token}
        rungs.write_rungs(self._registry, self._sig, recorded)

    def _verdict(
        self, rule: StopRule, rung: int, value: float, others: dict[str, float]
    ) -> dict[str, Any]:
        """Return why to stop, if at all, and the versions of the XPs that were better."""
        if values.place(value, list(others.values()), rule.mode) == 1:
            return {"verdict": ""}  # It is first among any of them, so no version need be read.
        from dora_like.early_stop.rivals import comparable

        rivals = comparable(self._job, others)
        if not (why := values.verdict(rule, rung, value, [others[sig] for sig in rivals])):
            return {"verdict": ""}
        better = (one for sig, one in rivals.items() if values.beats(others[sig], value, rule.mode))
        return {
            "verdict": why,
            "beaten_by": sorted({d for one in better for d in one.to_inherit()}),
        }

    def act(self, recorded: dict[str, dict[str, Any]] | None = None) -> None:
        """Stop if every grid that lists the XP says so. A new job gets another chance."""
        if not self._brackets or self._wanted_in_full or self.has_stopped:
            return
        recorded, verdicts = self._recorded() if recorded is None else recorded, []
        beaten_by: list[str] = []
        for bracket in self._brackets:
            ours = recorded.get(str(bracket.rule), {})
            latest = ours[max(ours, key=int)] if ours else {}
            verdicts.append(latest.get("verdict", "") if latest.get("token") == self._token else "")
            beaten_by += latest.get("beaten_by", [])
        if all(verdicts):
            self.has_stopped, reason = True, "; ".join(dict.fromkeys(verdicts))
            if not stop.is_requested():
                console.say(f"xp: stopping early: {reason}.")
            rules = [str(bracket.rule) for bracket in self._brackets]
            report = Report(0, hostname(), "stopped", reason, stopped_by=rules, beaten_by=beaten_by)
            self._announce(report)
            stop.request_stop()
