"""How a program records its metrics.

After each call the disk holds what `Link.history` holds. Adding rows costs the same however many
there are, and rows that the program never loaded, or drops, are set aside and not overwritten.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dora_like import console, env
from dora_like.early_stop import rungs
from dora_like.errors import XPError
from dora_like.process.ranks import rank
from dora_like.registry import files, journal, pushes, steps
from dora_like.registry.history import History, spare_name
from dora_like.registry.rows import (
    Row,
    decode_lines,
    encode_line,
    flatten,
    plain_row,
    plain_step,
    take_step,
)
from dora_like.runtime import turns
from dora_like.runtime.annotations import ANNOTATION, Annotator
from dora_like.runtime.evaluation import is_evaluating, renamed

_SUMMARY_EVERY = 8192  # Bytes. The most that a table has to parse for one running XP.
_ALWAYS_COMPARED = 256  # Rows. See `_only_grew`.

before_push: list[Callable[[], None]] = []  # Called on every rank.
# On rank 0, with the number of rows, and the newest with its step.
after_push: list[Callable[[int, Row, float | None], None]] = []


class Link:
    """The metrics of an XP: one row a step. Every rank may call it, and only rank 0 writes."""

    def __init__(self, history_path: files.PathLike | None = None, annotate: bool = False) -> None:
        self.history: list[Row] = []
        self.history_file = None if history_path is None else Path(history_path).absolute()
        self._reader = History(self.history_file) if self.history_file else None
        self._annotator = Annotator(self.history_file) if annotate else None
        self._loaded = False  # Whether the program has seen, or written, what the disk holds.
        self._lines: list[str] = []  # The history as it was last loaded or stored.
        self._steps: list[float | None] = []  # Of each line.
        self._reached: dict[str, float] = {}  # Of each metric that earlier attempts alone pushed.
        self._uncompared: Sequence[Mapping[str, Any]] | None = None
        self._calls_uncompared = 0
        self._later_rows: list[Row] = []  # Of a completed XP, after the checkpoint that was loaded.
        # If the last row is there on a presumption: the keys with which the next bears it out.
        self._presumed: set[str] | None = None
        self._can_append = False
        self._unsummarised = 0
        self._resumed_at: int | None = None  # The disk holds later rows, until the next write.
        self._noted = ("", 0)  # An attempt, and the first row that it is known to have pushed.
        self._version: tuple[int, int] | None = None  # Of the journal, as we last left it.
        self._caught_up = journal.Place(), 0  # With other processes: how far, and how many rows.
        self._saver = 0  # The pid of the process that last saved a checkpoint.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            vars(Link(state["history_file"], state.get("_annotate", False))), **state
        )  # Dora's pickles hold less.
        self._steps += [None] * (len(self._lines) - len(self._steps))

    def load(self) -> None:
        """Fill `history` with the rows of earlier attempts, so that pushes continue them."""
        if self._reader:
            self._version = journal.version(self._reader.journal)
            self._caught_up = journal.Place(), 0
            self.history[:] = self._read(self._reader)
            if not self._loaded:
                self._spare_this_attempts_metrics(0)
            self._loaded, self._resumed_at = True, None
            if not _is_a_child():
                self._tell_children()

    def _resume(self, rows: list[Row], is_presumed: bool, was_completed: bool) -> None:
        """Go on from these rows, after `load`. A program that only evaluates changes nothing."""
        if self._reached or self._is_evaluating():  # Steps, if any, say what is replaced.
            return
        if _is_a_child() and self._saver != os.getpid() and self._first_row() is not None:
            return  # It evaluates, while another process trains on.
        is_restored = len(rows) > len(self.history)
        if is_restored:
            self.update_history(rows)
        elif len(rows) < len(self.history):
            self._later_rows = self.history[len(rows) :] if was_completed else []
            self.history[:], self._resumed_at = rows, len(rows)
            self._tell_children()
        if is_presumed:
            self._presumed = set(flatten(rows[-1])) if is_restored else set()

    def _commit_to_resuming(self) -> None:
        with self._turn():
            self._saver = os.getpid()
            self._presumed = self._presumed or None  # It has saved first, as was presumed.
            if self._resumed_at is not None:
                self.update_history(self.history)

    @contextmanager
    def _turn(self, replaces: bool = False) -> Iterator[None]:
        """Around each write, since the program's children may push too."""
        path = self._reader.journal if self._reader and rank() == 0 else ""
        with turns.taken(path) as is_new:
            if is_new and self._loaded and journal.version(path) != self._version:
                self._catch_up(path, replaces)
            elif is_new and not (self._loaded or replaces):
                self._join_other_processes()
            try:
                yield
            finally:
                self._version = journal.version(path) if is_new else self._version

    def _attempt(self) -> str:
        """The folder of the attempt for which this process writes, if any."""
        attempt = env.ATTEMPT.get()
        return attempt if rank() == 0 and self._is_ours(attempt) else ""

    def _first_row(self) -> int | None:
        """Of those that any process of the attempt has pushed."""
        return pushes.first_row(attempt) if (attempt := self._attempt()) else None

    def _tell_children(self) -> None:
        if self._lines and (attempt := self._attempt()) and self._first_row() is None:
            pushes.note_loaded(attempt, len(self.history))

    def _join_other_processes(self) -> None:
        """Go on from what they have pushed, or else from what they have loaded."""
        if self._first_row() is not None:
            self.load()
        elif (attempt := self._attempt()) and (rows := pushes.loaded(attempt)) is not None:
            self.load()
            self._resume(self.history[:rows], is_presumed=False, was_completed=False)

    def _spare_this_attempts_metrics(self, start: int) -> None:
        """Whichever process first pushed one has made way for it."""
        if self._reached and (first := self._first_row()) is not None:
            for key in {key for row in self.history[max(first, start) :] for key in flatten(row)}:
                self._reached.pop(key, None)

    def _catch_up(self, path: str, replaces: bool) -> None:
        """With the rows of other processes. A caller that `replaces` them has not seen them."""
        place, known = self._caught_up
        if not (added := journal.read(path, place)):
            return
        known = known if added.start.end else 0
        rows = [row or {} for row in decode_lines(added.content)]
        row_steps = list(map(take_step, rows))
        lines = list(map(encode_line, rows, row_steps))
        may_be_redone = self._resumed_at is not None and self._first_row() is not None
        if lines == self._lines[known:] and not may_be_redone:  # NFS had given an old version.
            return
        self._resumed_at, self._presumed, self._later_rows = None, None, []
        if replaces:
            self._loaded = False
            return
        self.history[known:], self._steps[known:], self._lines[known:] = rows, row_steps, lines
        self._caught_up = added.end, len(self._lines)
        self._can_append = bool(self._lines) and not added.torn
        self._spare_this_attempts_metrics(known)

    def push_metrics(self, metrics: Mapping[str, Any], step: float | None = None) -> None:
        """Add one row. With a `step`, it goes on from the rows of earlier attempts."""
        row = plain_row(metrics)
        with self._turn():
            if self._is_evaluating():
                return self._only_add([row], None if step is None else plain_step(step))
            later, self._later_rows = self._later_rows, []
            if (
                later
                and self._resumed_at is not None
                and _only_adds_metrics(row, [*self.history, *later])
            ):
                self.load()
                self._presumed = None
            presumed, self._presumed = self._presumed, None
            if presumed is not None and not (presumed and presumed <= flatten(row).keys()):
                self._update(self.history[:-1], pushed=False)
            if step is not None:
                step = plain_step(step)
                self._make_way(row, step)
            self._push(row, step)

    def update_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Replace all rows. `history` may be `self.history`, changed in place."""
        if isinstance(history, str) or not isinstance(history, Sequence):
            raise XPError(f"a history must be a list of dicts, not {type(history).__name__}.")
        if self._is_evaluating():
            rows = list(map(plain_row, history))
            with self._turn():
                self.load()
                known = set(map(_without_annotation, self.history))
                assert self.history_file
                new = [row for row in rows if _without_annotation(row) not in known]
                new = [renamed(self.history_file.parent, row) for row in new]
                return self._only_add([r for r in new if _without_annotation(r) not in known])
        with self._turn(replaces=True):
            self._presumed = None
            if not self._only_grew(history):
                self._update(history, pushed=False)
                return
            new = [plain_row(row) for row in history[len(self._lines) :]]
            del self.history[len(self._lines) :]
            for row in new:
                self._add(row, None)
            self._uncompared, self._calls_uncompared = history, self._calls_uncompared + 1

    def _is_evaluating(self) -> bool:
        return self.history_file is not None and is_evaluating(self.history_file.parent)

    def _only_add(self, rows: list[Row], step: float | None = None) -> None:
        assert self.history_file
        if not self._loaded:
            self.load()
        for row in rows:
            self._add(renamed(self.history_file.parent, row), step)

    def _only_grew(self, history: Sequence[Mapping[str, Any]]) -> bool:
        """Judging by its last old rows. To compare all rows at every step would be quadratic, so
        in a long history an edit further back waits for a later call, or for `_settle`."""
        known = len(self._lines)
        is_long = _ALWAYS_COMPARED < known < len(history) and self._resumed_at is None
        if not (self._loaded and is_long and self._calls_uncompared < known // 16):
            return False

        def is_stored(index: int) -> bool:
            stored, row = json.loads(self._lines[index]), plain_row(history[index])
            take_step(stored)
            if ANNOTATION not in row:
                stored.pop(ANNOTATION, None)
            return json.dumps(row) == json.dumps(stored)

        return all(map(is_stored, range(known - 4, known)))

    def _settle(self) -> None:
        if self._uncompared is not None:
            with self._turn():
                count = min(len(self._uncompared), len(self._lines))
                self._update([*self._uncompared[:count], *self.history[count:]], pushed=False)

    def _make_way(self, row: Row, step: float) -> None:
        """Set aside what earlier attempts pushed for these metrics, from this step on."""
        if not self._loaded:
            self.load()
        firsts = {key: self._reached.pop(key) for key in flatten(row) if key in self._reached}
        if not (cutoffs := {key: step for key, reached in firsts.items() if reached >= step}):
            return
        for hook in before_push:
            hook()
        self._update(self.history, pushed=False)
        if self._reader and self.history_file and rank() == 0:
            steps.set_aside(self.history_file.parent, self._reader.journal, cutoffs)
        parts = [
            (*steps.split(*old, cutoffs), old[1])
            for old in zip(self.history, self._steps, strict=True)
        ]
        left = [(kept, at) for kept, gone, at in parts if kept or not gone]
        self.history[:], self._steps = [kept for kept, _ in left], [at for _, at in left]
        self._lines, self._noted = [encode_line(*pair) for pair in left], ("", 0)
        self._can_append = bool(left)

    def _push(self, row: Row, step: float | None) -> None:
        history, lines = self.history, self._lines
        in_step = self._loaded and len(history) == len(lines)
        if not in_step or (lines and _encode(history[-1], self._steps[-1]) != lines[-1]):
            self._update([*history, row], pushed=True, last_step=step)
        else:
            self._add(row, step)

    def _add(self, row: Row, step: float | None) -> None:
        for hook in before_push:
            hook()
        if self._annotator:
            row.setdefault(ANNOTATION, self._annotator.annotation())
        self._note_push(len(self._lines))
        self._store(len(self._lines), [encode_line(row, step)])
        self.history.append(row)
        self._steps.append(step)
        self._tell_hooks()

    def _update(
        self, history: Sequence[Mapping[str, Any]], pushed: bool, last_step: float | None = None
    ) -> None:
        rows = [plain_row(row) for row in history]
        known = len(self._lines) if self._resumed_at is None else self._resumed_at
        retained, pushed = len(rows) - pushed, pushed or len(rows) > known
        for hook in before_push if pushed else ():
            hook()
        unseen = self._reader if not self._loaded and rank() == 0 else None
        if unseen:
            self._read(unseen)
        if self._annotator:
            self._annotator.annotate_all(rows, self._lines)
        # A row keeps the step of its position.
        row_steps = [*([] if unseen else self._steps[: min(retained, known)])]
        row_steps += [None] * (len(rows) - len(row_steps))
        if last_step is not None:
            row_steps[-1] = last_step
        lines = list(map(encode_line, rows, row_steps))
        pairs = enumerate(zip(lines, self._lines, strict=False))
        kept = next((n for n, (new, old) in pairs if new != old), min(len(lines), len(self._lines)))
        if unseen and kept < len(self._lines):
            self._set_aside(unseen)
        elif not unseen:
            kept = min(kept, retained, known)
            self._keep_dropped(min(retained, known))
        if min(kept, retained) < max(len(lines), len(self._lines)):
            self._note_push(min(kept, retained))
        self._store(kept, lines[kept:])
        self.history[:], self._loaded, self._resumed_at = rows, True, None
        self._steps, self._uncompared, self._calls_uncompared = row_steps, None, 0
        if pushed:
            self._tell_hooks()

    def _read(self, reader: History) -> list[Row]:
        added = journal.read(reader.journal, journal.Place())
        if added is None and self._is_evaluating():  # Its rows must not hide those that were read.
            added = journal.read(reader.copied, journal.Place())
        if added is None and os.path.lexists(reader.copied):
            # A program may count its epochs by its rows, so it sees only those that it pushed.
            rows = [] if self._is_ours(env.ATTEMPT.get()) else History(reader.path).rows()
            self._lines, self._steps, self._can_append = [], [], False
            return rows
        try:
            found = decode_lines(added.content) if added else reader.exported_rows()
        except files.DamagedFile as error:
            if not os.access(reader.path, os.R_OK):
                raise
            console.warn(f"{error} The history starts empty, and the file is kept.")
            found = []
        rows = [row or {} for row in found]
        self._steps = list(map(take_step, rows))
        self._lines = list(map(encode_line, rows, self._steps))
        if not self._loaded:
            for row, step in zip(rows, self._steps, strict=True):
                for key in flatten(row) if step is not None else ():
                    self._reached[key] = max(step or 0, self._reached.get(key, step or 0))
        self._can_append = added is not None and bool(rows) and not added.torn
        return rows

    def _set_aside(self, reader: History) -> None:
        spare = spare_name(reader.journal)
        journal.replace(spare, self._lines)
        console.warn(
            f"the history starts again, and its {console.plural(len(self._lines), 'row')} "
            f"moved to {spare}.\nA program continues its history by calling `xp.link.load()` "
            "first, or by resuming from `xp.checkpoints`."
        )

    def _keep_dropped(self, first: int) -> None:
        if self._reader and self._lines[first:] and rank() == 0:
            journal.replace(spare_name(self._reader.journal, "dropped"), self._lines[first:])

    def _note_push(self, row: int) -> None:
        """The rows from this one on are this attempt's, and were never judged at a rung."""
        attempt = env.ATTEMPT.get()
        is_known = self._noted[0] == attempt and self._noted[1] <= row
        if not self.history_file or (is_known and row >= len(self._lines)) or rank() != 0:
            return
        folder = self.history_file.parent
        if row < len(self._lines):
            rungs.forget_after(folder, row)
        if not is_known and self._is_ours(attempt):
            pushes.note(attempt, row)
        self._noted = attempt, min(row, self._noted[1]) if is_known else row

    def _is_ours(self, attempt: str) -> bool:
        folder = self.history_file and self.history_file.parent.resolve()
        return bool(attempt) and folder in Path(attempt).resolve().parents

    def _store(self, kept: int, new: list[str]) -> None:
        """Make the history its first `kept` lines, followed by `new`."""
        if self._reader and (new or kept < len(self._lines)) and rank() == 0:
            # Until the write has worked, the file may end in a torn line.
            can_append, self._can_append = self._can_append and kept == len(self._lines), False
            if not (can_append and self._append(self._reader, new)):
                journal.replace(self._reader.journal, self._lines[:kept] + new)
                self._unsummarised = _SUMMARY_EVERY
            self._can_append = bool(kept or new)
            if self._unsummarised >= _SUMMARY_EVERY:
                self._unsummarised = 0
                self._reader.cache_summary()
        self._lines[kept:] = new

    def _append(self, reader: History, lines: list[str]) -> bool:
        try:
            self._unsummarised += journal.append(reader.journal, lines)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise files.cannot_write(reader.journal, error) from None
        return True

    def _tell_hooks(self) -> None:
        if after_push and rank() == 0:
            for hook in list(after_push):
                hook(len(self.history), self.history[-1], self._steps[-1])


def _is_a_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _only_adds_metrics(row: Row, rows: list[Row]) -> bool:
    """As an evaluation does. Training would push their metrics again."""
    names = flatten(row).keys()
    return not any(flatten(old).keys() <= names for old in rows) and bool(
        names - {key for old in rows for key in flatten(old)}
    )


def _without_annotation(row: Row) -> str:
    return json.dumps({key: value for key, value in row.items() if key != ANNOTATION})


def _encode(row: Row, step: float | None) -> str:
    try:
        return encode_line(row, step)
    except TypeError:  # The program has put a tensor, say, into a row of `history`.
        return ""
