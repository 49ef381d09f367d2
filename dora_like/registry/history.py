"""Reading an XP's metrics.

history.jsonl is the truth. history.json is a copy for scripts, and is read only where there is no
history.jsonl: in a folder that Dora wrote. A damaged line reads as an empty row, so that later
rows keep their step. The summary file is a cache, checked against history.jsonl on every use.
"""

import itertools
import json
import os
from contextlib import suppress

from dora_like.console import plural
from dora_like.registry import files, journal
from dora_like.registry.journal import Added, Place
from dora_like.registry.rows import Row, Summary, decode_lines, decode_list, flatten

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
        self.problem = ""
        self._rows: list[Row] = []
        self._damaged_rows = 0
        self._rows_place = Place()
        self._summary = Summary()
        self._summary_place = Place()

    def rows(self) -> list[Row]:
        """Every row. The list is the caller's, but later calls return the same dicts."""
        try:
            added = journal.read(self.journal, self._rows_place)
            new = decode_lines(added.content) if added else self.exported_rows()
        except files.DamagedFile as error:
            self.problem = str(error)
            return []
        if not added or not added.start.end:
            self._rows, self._damaged_rows = [], 0
        self._rows += [row or {} for row in new]
        self._damaged_rows += new.count(None)
        self._rows_place = added.end if added else Place()
        self._note_damage(self._damaged_rows, added)
        return list(self._rows)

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
        for path in (self.journal, self.path):
            with suppress(OSError):
                return os.stat(path).st_mtime
        return None

    def cache_summary(self) -> None:
        """Bring the summary file up to date, so that a new reader has few lines to parse."""
        with suppress(files.DamagedFile):
            added = self._update_summary()
            if added and added.content and added.end.end > _WORTH_A_FILE:
                self._write_summary()

    def export(self) -> None:
        """Write history.json. One of Dora's is first set aside, if rows of it would be lost."""
        added = journal.read(self.journal, Place())
        if added is None:
            return
        lines = [json.dumps(row or {}) for row in decode_lines(added.content)]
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
        """The rows of history.json. Raises DamagedFile."""
        content = files.read_bytes(self.path)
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

        added = journal.read(self.journal, self._summary_place, from_cache)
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
        if os.path.exists(self.journal):  # Or this would bring back a folder that was just deleted.
            with suppress(files.CannotWrite):
                files.write_record(self._summary_path(), record)


def spare_name(path: str) -> str:
    """A free name for an earlier version of a file: history.old1.json for history.json."""
    stem, suffix = os.path.splitext(path)
    names = (f"{stem}.old{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.exists(name))
