"""Reading an XP's metrics.

history.jsonl holds what the program pushed. Where it has pushed nothing, history.read.jsonl holds
what was read from its own files. history.json is a copy for scripts, and is read only where there
is neither: in a folder that Dora wrote. A damaged line reads as an empty row, so that later
rows keep their step. The summary file is a cache, checked against history.jsonl on every use.
"""

import itertools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dora_like.console import plural
from dora_like.registry import disk, files, journal
from dora_like.registry.journal import Added, Place
from dora_like.registry.rows import (
    STEP,
    Row,
    Summary,
    decode_lines,
    decode_list,
    flatten,
    take_step,
)

__all__ = ["History", "Summary", "flatten"]

_WORTH_CACHING = 1 << 18  # Bytes. A reader that had to parse this much spares the next one.
_WORTH_A_FILE = 1024
_OUR_EXPORT = (b"[\n{", b"[\n\n]")  # How ours begins. Dora indents its rows.


class History:
    """A reader that keeps its place: each call reads only what was added since the last.

    It raises nothing for a damaged file. After a call, `problem` says what it could not read.
    """

    def __init__(self, history_path: files.PathLike) -> None:
        self.path = os.fspath(history_path)
        stem, suffix = os.path.splitext(self.path)
        self.journal = (self.path if suffix == ".jsonl" else stem) + ".jsonl"
        self.copied = f"{stem}.read.jsonl"
        self.problem = ""
        self.steps: list[float | None] = []  # Of each row that `rows` last gave.
        self._rows: list[Row] = []
        self._damaged_rows = 0
        self._rows_place = Place()
        self._summary = Summary()
        self._summary_place = Place()

    def rows(self) -> list[Row]:
        """Every row. The list is the caller's, but later calls return the same dicts."""
        try:
            added = self._read(self._rows_place)
            new = decode_lines(added.content) if added else self.exported_rows()
        except files.DamagedFile as error:
            self.problem, self.steps, self._rows_place = str(error), [], Place()
            return []
        if not added or not added.start.end:
            self._rows, self.steps, self._damaged_rows = [], [], 0
        damaged = sum(row is None for row in new)
        rows: list[Any] = [row or {} for row in new] if damaged else new
        has_steps = added and STEP.encode() in added.content
        self.steps += map(take_step, rows) if has_steps else [None] * len(rows)
        self._rows += rows
        self._damaged_rows += damaged
        self._rows_place = added.end if added else Place()
        self._note_damage(self._damaged_rows, added)
        return list(self._rows)

    def _read(self, place: Place, shortcut: Callable[[], Place] = Place) -> Added | None:
        added = journal.read(self.journal, place, shortcut)
        # The search for the journal has just opened the folder, so `stat` is up to date.
        if added is None and os.path.lexists(self.copied):
            return journal.read(self.copied, place, shortcut)
        return added

    def has_pushes(self) -> bool:
        """Whether the program records its metrics itself, here or under Dora."""
        if disk.exists(self.journal):
            return True
        if os.path.lexists(self.copied) or not os.path.lexists(self.path):
            return False
        return all(decode_list(files.read_bytes(self.path) or b"") or [None])

    def summary(self) -> Summary:
        try:
            added = self._update_summary()
        except files.DamagedFile as error:
            self.problem = str(error)
            return Summary()
        if added and len(added.content) > _WORTH_CACHING:
            self._write_summary()
        self._note_damage(self._summary.damaged, added)
        return self._summary

    def modified(self) -> float | None:
        """When the metrics last changed, or None if there are none."""
        return next(filter(None, map(disk.modified, (self.journal, self.copied, self.path))), None)

    def cache_summary(self) -> None:
        """Bring the summary file up to date, so that a new reader has few lines to parse."""
        with suppress(files.DamagedFile):
            added = self._update_summary()
            if added and added.content and added.end.end > _WORTH_A_FILE:
                self._write_summary()

    def export(self) -> None:
        """Write history.json. One of Dora's is first set aside, if rows of it would be lost."""
        added = self._read(Place())
        if added is None:
            return
        rows = [row or {} for row in decode_lines(added.content)]
        lines = [json.dumps({k: v for k, v in row.items() if k != STEP}) for row in rows]
        before = files.read_bytes(self.path)
        if before and not before.startswith(_OUR_EXPORT):
            theirs = decode_list(before)
            if theirs is None or [json.dumps(row) for row in theirs] != lines[: len(theirs)]:
                files.write_whole(spare_name(self.path), before)
        content = ("[\n" + ",\n".join(lines) + "\n]\n").encode()
        if content != before:
            files.write_whole(self.path, content)
        self.cache_summary()

    def exported_rows(self) -> list[Row | None]:
        """The rows of history.json, where no journal was found. Raises DamagedFile."""
        content = files.read_bytes(self.path) if os.path.lexists(self.path) else None
        rows = [] if content is None else decode_list(content)
        if rows is None:
            raise files.DamagedFile(f"{self.path} is damaged: it is not a list of metrics.")
        return rows

    def _note_damage(self, count: int, added: Added | None) -> None:
        path = self.journal if added else self.path
        self.problem = f"{path} has {plural(count, 'damaged row')}." if count else ""

    def _update_summary(self) -> Added | None:
        known = {self._summary_place: self._summary, Place(): Summary()}

        def from_cache() -> Place:
            place, summary = self._read_summary()
            known[place] = summary
            return place

        added = self._read(self._summary_place, from_cache)
        if added is None:
            self._summary, self._summary_place = Summary().plus(self.exported_rows()), Place()
        else:
            start = known[added.start]
            self._summary = start.plus(decode_lines(added.content)) if added.content else start
            self._summary_place = added.end
        return added

    def _summary_path(self) -> str:
        folder, name = os.path.split(self.journal)
        return os.path.join(folder, f".{name}.summary")

    def _read_summary(self) -> tuple[Place, Summary]:
        with suppress(files.DamagedFile, KeyError, TypeError):
            if record := files.read_record(self._summary_path()):
                return Place(*record["place"]), Summary(**record["summary"])
        return Place(), Summary()

    def _write_summary(self) -> None:
        record = {"place": self._summary_place, "summary": vars(self._summary)}
        # Without this look, it would bring back a folder that was just deleted.
        if disk.exists(self.journal) or disk.exists(self.copied):
            with suppress(files.CannotWrite):
                files.write_record(self._summary_path(), record)


def spare_name(path: str, kind: str = "old") -> str:
    """A free name for an earlier version of a file: history.old1.json for history.json."""
    stem, suffix = os.path.splitext(path)
    names = (f"{stem}.{kind}{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not disk.exists(name))
