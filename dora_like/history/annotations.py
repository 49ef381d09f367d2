"""The setting `annotate_metrics`: where and when each row was pushed."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from dora_like import env
from dora_like.history.reader import History
from dora_like.history.rows import Row
from dora_like.process import machine
from dora_like.registry import files
from dora_like.registry.attempts import Attempt

ANNOTATION = "xp"  # The key that holds its values.


class Annotator:
    def __init__(self, history_file: Path | None) -> None:
        self._history_file = history_file
        self._origin: tuple[Row, float] | None = None

    def annotate_all(self, rows: list[Row], stored_lines: list[str]) -> None:
        """A program that keeps its own list passes old rows again: they keep their annotation."""
        for index, row in enumerate(rows):
            if ANNOTATION in row:
                continue
            stored = json.loads(stored_lines[index]) if index < len(stored_lines) else {}
            annotation = stored.pop(ANNOTATION, None)
            if not stored or json.dumps(stored) != json.dumps(row):
                annotation = self.annotation()
            if annotation:
                row[ANNOTATION] = annotation

    def annotation(self) -> Row:
        self._origin = self._origin or (_whereabouts(), _start_of_total_time(self._history_file))
        where, start = self._origin
        return {**where, "pid": os.getpid(), "total_time": round(time.time() - start, 3)}


def _whereabouts() -> Row:
    return {"host": machine.hostname(), "address": machine.address_of(machine.hostname())}


def _start_of_total_time(history_file: Path | None) -> float:
    """When the XP would have started, had its attempts run back to back."""
    folder, current = os.path.split(env.ATTEMPT.get())
    if not history_file or not current.isdecimal():
        return time.time()
    attempts = []
    for number in range(int(current) + 1):
        with suppress(files.DamagedFile):
            attempts.append(Attempt.read(f"{folder}/{number}"))
    if not attempts:
        return time.time()
    # An attempt that was killed outright has no end, but its rows say how far the total had got.
    recorded = History(history_file).summary().max.get(f"{ANNOTATION}.total_time", 0)
    ended = [max(0, a.outcome.ended - a.start.started) for a in attempts[:-1] if a.outcome]
    total: float = max(sum(ended), recorded)
    return attempts[-1].start.started - total
