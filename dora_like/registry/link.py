"""How a program records its metrics.

After each call the disk holds what `Link.history` holds. Adding rows costs the same however many
there are, and rows that the program never loaded are set aside, not overwritten.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dora_like import console, env
from dora_like.errors import XPError
from dora_like.registry import files, journal
from dora_like.registry.history import History, spare_name
from dora_like.registry.ranks import rank
from dora_like.registry.rows import Row, decode_lines, plain_row

ANNOTATION = "xp"  # The key under which `annotate` adds its values.
_SUMMARY_EVERY = 8192  # Bytes. The most that a table has to parse for one running XP.
_writing = threading.RLock()  # A preemption callback may push from its own thread.

before_push: list[Callable[[], None]] = []  # Called on every rank.
after_push: list[Callable[[int, Row], None]] = []  # On rank 0: the row count, the newest row.


class Link:
    """The metrics of an XP: one row a step. Every rank may call it, and only rank 0 writes."""

    def __init__(self, history_path: files.PathLike | None = None, annotate: bool = False) -> None:
        self.history: list[Row] = []
        self.history_file = None if history_path is None else Path(history_path).absolute()
        self._reader = History(self.history_file) if self.history_file else None
        self._annotate = annotate
        self._origin: tuple[Row, float] | None = None
        self._loaded = False  # Whether the program has seen, or written, what the disk holds.
        self._lines: list[str] = []  # The history as it was last loaded or stored.
        self._can_append = False
        self._unsummarised = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Link(state["history_file"])), **state)  # Dora's pickles hold less.

    def load(self) -> None:
        """Fill `history` with the rows of earlier attempts, so that pushes continue them."""
        if self._reader:
            self.history[:] = self._read(self._reader)
            self._loaded = True

    def push_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Add one row."""
        with _writing:
            self._push(plain_row(metrics))

    def update_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Replace all rows. `history` may be `self.history`, changed in place."""
        if isinstance(history, str) or not isinstance(history, Sequence):
            raise XPError(f"a history must be a list of dicts, not {type(history).__name__}.")
        with _writing:
            self._update(history, pushed=False)

    def _push(self, row: Row) -> None:
        history, lines = self.history, self._lines
        in_step = self._loaded and len(history) == len(lines)
        if not in_step or (lines and _encode(history[-1]) != lines[-1]):
            self._update([*history, row], pushed=True)
            return
        for hook in before_push:
            hook()
        if self._annotate:
            row.setdefault(ANNOTATION, self._annotation())
        self._store(len(lines), [json.dumps(row)])
        history.append(row)
        self._tell_hooks()

    def _update(self, history: Sequence[Mapping[str, Any]], pushed: bool) -> None:
        rows = [plain_row(row) for row in history]
        pushed = pushed or len(rows) > len(self._lines)
        for hook in before_push if pushed else ():
            hook()
        unseen = self._reader if not self._loaded and rank() == 0 else None
        if unseen:
            self._read(unseen)
        if self._annotate:
            self._annotate_all(rows)
        lines = [json.dumps(row) for row in rows]
        kept = len(self._lines) if lines[: len(self._lines)] == self._lines else 0
        if unseen and kept < len(self._lines):
            self._set_aside(unseen)
        self._store(kept, lines[kept:])
        self.history[:], self._loaded = rows, True
        if pushed:
            self._tell_hooks()

    def _read(self, reader: History) -> list[Row]:
        added = journal.read(reader.journal, journal.Place())
        try:
            found = decode_lines(added.content) if added else reader.exported_rows()
        except files.DamagedFile as error:
            if not os.access(reader.path, os.R_OK):
                raise
            console.warn(f"{error} The history starts empty, and the file is kept.")
            found = []
        rows = [row or {} for row in found]
        self._lines = [json.dumps(row) for row in rows]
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
            for hook in after_push:
                hook(len(self.history), self.history[-1])

    def _annotate_all(self, rows: list[Row]) -> None:
        """A program that keeps its own list passes old rows again: they keep their annotation."""
        for index, row in enumerate(rows):
            if ANNOTATION in row:
                continue
            stored = json.loads(self._lines[index]) if index < len(self._lines) else {}
            annotation = stored.pop(ANNOTATION, None)
            if not stored or json.dumps(stored) != json.dumps(row):
                annotation = self._annotation()
            if annotation:
                row[ANNOTATION] = annotation

    def _annotation(self) -> Row:
        self._origin = self._origin or (_whereabouts(), _start_of_total_time(self.history_file))
        where, start = self._origin
        return {**where, "pid": os.getpid(), "total_time": round(time.time() - start, 3)}


def _encode(row: Row) -> str:
    try:
        return json.dumps(row)
    except TypeError:  # The program has put a tensor, say, into a row of `history`.
        return ""


def _whereabouts() -> Row:
    import socket

    host, address = socket.gethostname(), ""
    with suppress(OSError):
        address = socket.gethostbyname(host)
    return {"host": host, "address": address}


def _start_of_total_time(history_file: Path | None) -> float:
    """When the XP would have started, had its attempts run back to back."""
    from dora_like.registry.attempts import Attempt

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
    notes = [row.get(ANNOTATION) for row in History(history_file).rows()]
    recorded = [note.get("total_time", 0) for note in notes if isinstance(note, dict)]
    ended = [max(0, a.outcome.ended - a.start.started) for a in attempts[:-1] if a.outcome]
    total: float = max([sum(ended), *recorded])
    return attempts[-1].start.started - total
