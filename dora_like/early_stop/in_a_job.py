"""Early stopping's part of a job: who judges the rows, and how the program is ended.

The program and its forks judge each row as they push it. A program that uses `should_stop` then
saves and leaves. Any other leaves at its next push, by when it has saved the step that was judged.
The supervisor judges all other rows: those read from files, and those that other children push.
It ends with a signal a program whose own process pushes nothing.
"""

import os
import re
import signal
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from dora_like.attempt.program import StoppedEarly
from dora_like.attempt.supervisor import Supervisor
from dora_like.early_stop.referee import Referee
from dora_like.errors import XPError
from dora_like.history import link
from dora_like.history.rows import Row
from dora_like.process.import_path import editable_modules
from dora_like.registry import files
from dora_like.registry.attempts import Report
from dora_like.registry.records import flatten
from dora_like.runtime import stop
from dora_like.worker.job import RunningJob

_PUSH = re.compile(rb"\b(push_metrics|update_history)\b")
_PUSHING_MODULES = {"flashy", "dora_like.integrations"}


@cache
def may_push() -> bool:
    """Return True if the imported program seems to push metrics.

    Until its first push, the rows of its other logs are no sign of how far it is.
    """
    texts = (files.read_bytes(path) or b"" for path in editable_modules())
    return bool(_PUSHING_MODULES & sys.modules.keys()) or any(map(_PUSH.search, texts))


class Judge:
    """It is made before the supervisor forks, and each of the two processes uses its own half."""

    def __init__(self, job: RunningJob, supervisor: Supervisor) -> None:
        self._job, self._supervisor = job, supervisor
        self._referee: Referee | None = None
        self._pid = 0
        self._may_push, self._has_pushed, self._judges_itself = True, False, False

    # In the program.

    def before_the_import(self) -> None:
        """Raise StoppedEarly at once if this job was stopped before a requeue."""
        self._pid = os.getpid()
        self._referee = Referee(self._job, lambda report: self._supervisor.tell(stopped=report))
        self._referee.act()
        self._leave_if_stopped()
        link.before_push.append(self._leave_if_stopped)
        link.after_push.append(self._after_push)

    def after_the_import(self) -> None:
        self._supervisor.tell(may_push=may_push())

    def _after_push(self, row: Row, step: float | None, others_changed: bool) -> None:
        assert self._referee
        rules = self._referee.rules()
        flat = flatten(row) if rules else {}
        if os.getpid() == self._pid:
            judges = self._judges_itself or any(rule.metric in flat for rule in rules)
            if (True, judges) != (self._has_pushed, self._judges_itself):
                self._has_pushed, self._judges_itself = True, judges
                self._supervisor.tell(has_pushed=True, judges_itself=judges)
        with suppress(files.DamagedFile):
            self._referee.judge() if others_changed else self._referee.note(flat, step)

    def _leave_if_stopped(self) -> None:
        assert self._referee
        if stop.is_requested():
            self._referee.act()
        if self._referee.has_stopped and not stop.was_heeded():
            if os.getpid() == self._pid:
                raise StoppedEarly
            # If a fork left, the program would take its work for done.
            self._supervisor.tell(pushes_on=True)

    # In the supervisor.

    def hear(self, news: dict[str, Any]) -> None:
        self._may_push = news.get("may_push", self._may_push)
        self._has_pushed = news.get("has_pushed", self._has_pushed)
        self._judges_itself = news.get("judges_itself", self._judges_itself)
        if news.get("pushes_on"):
            self._end_the_program()

    def look(self) -> None:
        if self._judges_itself or stop.is_requested():
            return
        self._referee = self._referee or Referee(self._job, self._stop)
        with suppress(XPError):
            logs = self._referee.history.logs() if self._referee.rules() else []
            if logs and not (self._may_push and all(name.is_read for name in logs)):
                self._referee.judge()

    def _stop(self, report: Report) -> None:
        self._supervisor.hear({"stopped": vars(report)})
        stop.request_stop()
        self._end_the_program()

    def _end_the_program(self) -> None:
        if not self._has_pushed:
            with suppress(ProcessLookupError):
                self._supervisor.send(signal.SIGTERM)
