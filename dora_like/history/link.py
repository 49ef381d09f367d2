"""How a program records its metrics.

A push appends one line. The rows are held in memory only once the program asks for `history`.
"""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dora_like import console, env
from dora_like.errors import XPError
from dora_like.history import log, turns
from dora_like.history.annotations import ANNOTATION, Annotator
from dora_like.history.fold import EVALUATION
from dora_like.history.reader import History
from dora_like.history.recorder import Recorder, Resume
from dora_like.history.rows import Row, encode_line, plain_row, plain_step
from dora_like.process.ranks import rank
from dora_like.registry import files
from dora_like.registry.records import flatten

_ALWAYS_COMPARED = 256  # Rows. See `_only_grew`.

before_push: list[Callable[[], None]] = []  # They are called on every rank.
# They are called on rank 0 with each new row, its step, and whether other rows have come or gone.
after_push: list[Callable[[Row, float | None, bool], None]] = []


@dataclass
class _Stored:
    """The rows of `Link.history` as the logs hold them, against which edits are found."""

    texts: list[str] = field(default_factory=list)
    steps: list[float | None] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    def add(self, row: Row, step: float | None, at: int) -> None:
        self.texts.append(json.dumps(row))
        self.steps.append(step)
        self.positions.append(at)

    def cut(self, count: int) -> None:
        del self.texts[count:], self.steps[count:], self.positions[count:]


class Link:
    """The metrics of an XP: one row a step. Every rank may call it, and only rank 0 writes."""

    __module__ = "dora_like"  # Pickles name it by its public module, so that it can move.

    def __init__(self, history_path: files.PathLike | None = None, annotate: bool = False) -> None:
        self.history_file = None if history_path is None else Path(history_path).absolute()
        self._annotator = Annotator(self.history_file) if annotate else None
        self._recording: tuple[str, Recorder] | None = None  # With the attempt that it serves.
        self._is_whole = False  # Whether `history` has the rows of earlier attempts too.
        self._has_pushed = self._has_missed = False
        self._rows: list[Row] | None = None
        self._stored = _Stored()
        self._is_behind = False  # The logs show other rows than `_rows` by now.
        self._uncompared: Sequence[Mapping[str, Any]] | None = None
        self._calls_uncompared = 0

    def __getstate__(self) -> dict[str, Any]:
        rows = self.history if self._rows is not None or not self.history_file else None
        state = {"history_file": self.history_file, "history": rows}
        return {**state, "_annotate": bool(self._annotator), "_loaded": self._is_whole}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Dora's pickles, and those of our earlier releases, have these names too."""
        annotates = state.get("_annotate") or state.get("_annotator")
        vars(self).update(vars(Link(state["history_file"], bool(annotates))))
        self._is_whole = state.get("_loaded", bool(state["history"]))
        if not self.history_file:
            self.update_history(state["history"])
        elif state["history"] is not None:
            self._rows = state["history"]
            for row in state["history"]:
                self._stored.texts.append(_text(row))

    @property
    def history(self) -> list[Row]:
        """The rows. It is always the same list."""
        with turns.taken(""):
            # Reading again would lose an edit that waits for `update_history`.
            if self._rows is None or (
                self._is_behind and list(map(_text, self._rows)) == self._stored.texts
            ):
                self._read()
            assert self._rows is not None
            return self._rows

    @history.setter
    def history(self, rows: list[Row]) -> None:
        if self._rows is None:
            self._read()
        self._rows = rows

    @property
    def _recorder(self) -> Recorder:
        attempt = env.ATTEMPT.get()
        if self._recording is None or self._recording[0] != attempt:
            recorder = Recorder(History(self.history_file) if self.history_file else None)
            self._recording, self._is_behind = (attempt, recorder), True
            if self._is_whole:
                recorder.load()
        return self._recording[1]

    def load(self) -> None:
        """Fill `history` with the rows of earlier attempts, so that pushes continue them."""
        sys.audit("dora_like.load", self.history_file)  # An XP follows another whose rows it loads.
        with turns.taken(""):
            self._recorder.load()
            self._show_all()

    def _resume(self, resume: Resume) -> None:
        with turns.taken(""):
            self._recorder.resume(resume)
            self._show_all()

    def _show_all(self) -> None:
        self._is_whole = True
        if self._rows is not None:
            self._read()

    def _read(self, keeps_the_list: bool = False) -> None:
        rows, self._stored = [], _Stored()
        try:
            has_rows = self._is_whole or self._has_pushed
            for run in self._recorder.shown(self._is_whole) if has_rows else ():
                rows += run.rows
                self._stored.texts += map(json.dumps, run.rows)
                self._stored.steps += run.steps
                self._stored.positions += run.bounds[:-1]
        except files.Unreadable:
            raise
        except files.DamagedFile as error:
            console.warn(f"{error} The history starts empty.")
        self._rows, self._is_behind = [] if self._rows is None else self._rows, False
        if not keeps_the_list:
            self._rows[:] = rows

    def _is_edited(self) -> bool:
        """Return True if the program has changed the length of `history`, or its last row."""
        rows, texts = self._rows or [], self._stored.texts
        return len(rows) != len(texts) or bool(rows and _text(rows[-1]) != texts[-1])

    def push_metrics(self, metrics: Mapping[str, Any], step: float | None = None) -> None:
        """Add one row. With a `step`, it goes on from the rows of earlier attempts."""
        row, step = plain_row(metrics), None if step is None else plain_step(step)
        with turns.taken(""):
            for hook in before_push:
                hook()
            is_edited = self._rows is not None and self._is_edited()
            if is_edited and not self._recorder.evaluates:
                self._replace(self.history)
            self._add(row, step, is_edited)

    def _add(self, row: Row, step: float | None, others_changed: bool = False) -> None:
        if self._annotator:
            row.setdefault(ANNOTATION, self._annotator.annotation())
        recorder = self._recorder
        at = recorder.push(row, step)
        missed = recorder.missed()
        others_changed |= recorder.may_hide or missed[0] != missed[1]
        self._has_pushed, self._has_missed = True, self._has_missed or missed[0] != missed[1]
        self._is_whole |= step is not None or recorder.evaluates
        if self._rows is not None:
            if missed[0] != missed[1]:
                self._catch_up(missed[0], at)
            self._is_behind |= recorder.may_hide
            self._rows.insert(len(self._stored.texts), row)
            self._stored.add(row, step, at)
        for hook in list(after_push) if after_push and rank() == 0 else ():
            hook(row, step, others_changed)

    def _catch_up(self, start: int, end: int) -> None:
        """Take in the rows that other processes have written between two positions."""
        assert self._rows is not None
        known = max(self._stored.positions[-1:], default=-1)
        for run in self._recorder.own_runs(start):
            for row, step, at in zip(run.rows, run.steps, run.bounds, strict=False):
                if known < at < end:
                    self._rows.insert(len(self._stored.texts), row)
                    self._stored.add(row, step, at)

    def update_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Replace all rows. `history` may be `self.history`, changed in place."""
        if isinstance(history, str) or not isinstance(history, Sequence):
            raise XPError(f"a history must be a list of dicts, not {type(history).__name__}.")
        with turns.taken(""):
            recorder = self._recorder
            if recorder.evaluates:
                return self._add_unknown(list(map(plain_row, history)))
            if self._only_grew(history):
                count = len(self._stored.texts)
                self._uncompared, self._calls_uncompared = history, self._calls_uncompared + 1
            else:
                count = self._replace(history, keeps_new_rows_back=True)
            new = [plain_row(row) for row in history[count:]]
            assert self._rows is not None
            del self._rows[len(self._stored.texts) :]
            for row in new:
                for hook in before_push:
                    hook()
                self._add(row, None, self._uncompared is None)

    def _add_unknown(self, rows: list[Row]) -> None:
        self._is_whole = True
        self._read()
        known = set(map(_values, self.history))
        for row in rows:
            if _values(row) not in known:
                self._add(row, None)

    def _only_grew(self, history: Sequence[Mapping[str, Any]]) -> bool:
        """Judge by its last old rows. To compare all rows at every step would be quadratic, so
        in a long history an edit further back waits for a later call, or for `_settle`."""
        known = len(self._stored.positions)
        is_long = _ALWAYS_COMPARED < known < len(history) and not self._is_behind
        if not (is_long and self._calls_uncompared < known // 16):
            return False
        rows = [plain_row(history[index]) for index in range(known - 4, known)]
        if self._annotator:
            self._annotator.annotate_all(rows, self._stored.texts[-4:])
        return list(map(json.dumps, rows)) == self._stored.texts[-4:]

    def _replace(
        self, history: Sequence[Mapping[str, Any]], keeps_new_rows_back: bool = False
    ) -> int:
        """Cut the logs where they differ from these rows, and append the rest.

        Return how many of the rows are stored now.
        """
        rows, recorder = list(map(plain_row, history)), self._recorder
        # A list that has only this attempt's rows says nothing of the earlier ones.
        is_own_list = history is self._rows and self._has_pushed
        was_whole, self._is_whole = self._is_whole, self._is_whole or not is_own_list
        if not (was_whole or self._has_pushed):
            recorder.load()
        has_news = recorder.has_news() or (self._has_missed and self._rows is None)
        if has_news or self._is_behind or self._is_whole != was_whole or not self._stored.positions:
            self._read(keeps_the_list=True)
        stored = self._stored
        if self._annotator:
            self._annotator.annotate_all(rows, stored.texts)
        texts, steps = list(map(json.dumps, rows)), list(stored.steps)
        pairs = enumerate(zip(texts, stored.texts, strict=False))
        count = min(len(texts), len(stored.texts))
        kept = next((n for n, (new, old) in pairs if new != old), count)
        if kept < len(stored.texts):
            if has_news or not (was_whole or self._has_pushed):
                cut = console.plural(len(stored.texts) - kept, "row")
                console.warn(f"update_history has replaced {cut} that the program had not loaded.")
            start = stored.positions[kept - 1] + 1 if kept else stored.positions[0]
            drop = log.Drop(0 if self._is_whole and not kept else start, recorder.end())
            stored.cut(kept)
        else:
            drop = None
        count = count if keeps_new_rows_back else len(rows)
        steps += [None] * (count - len(steps))  # A row keeps the step of its place.
        lines = list(map(encode_line, rows[kept:count], steps[kept:count]))
        if drop or lines:
            at = recorder.write([drop, *lines] if drop else [*lines])
            at += len(log.encode(drop)) + 1 if drop else 0
            for row, step, line in zip(rows[kept:count], steps[kept:count], lines, strict=True):
                stored.add(row, step, at)
                at += len(line) + 1
            self._has_pushed = True
        assert self._rows is not None
        self._rows[:], self._uncompared, self._calls_uncompared = rows, None, 0
        return count

    def _settle(self) -> None:
        """Store the edits that `update_history` has not compared yet, at the program's end."""
        if self._recording:
            self._recording[1].warn_of_a_fresh_start()
        if self._uncompared is not None:
            with turns.taken(""):
                count = min(len(self._uncompared), len(self._stored.texts))
                self._replace([*self._uncompared[:count], *self.history[count:]])


def _text(row: Row) -> str:
    try:
        return json.dumps(row)
    except TypeError:  # The program has put a tensor, say, into a row of `history`.
        return ""


def _values(row: Row) -> str:
    """Return what two rows share if an evaluation has pushed the same one twice."""
    flat = flatten({key: value for key, value in row.items() if key != ANNOTATION})
    return json.dumps(sorted((k.removeprefix(f"{EVALUATION}."), repr(v)) for k, v in flat.items()))
