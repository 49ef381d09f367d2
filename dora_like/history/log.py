"""The grammar of a log, and how one is read.

A line counts once its newline is there. It is either a row, which is a JSON object, or a control
line, which is a JSON list. A line's *position* is its log's number and its offset, in one integer.
Since logs only grow, a position means the same line for ever.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import msgspec

from dora_like.history.rows import Block, Row, blocks_of, decode, decode_lines, take_steps
from dora_like.registry import disk, files
from dora_like.registry.history_files import LogName

TORN = b" [torn]\n"  # A writer ends so a line that a kill or a full disk has cut short.
_OFFSET_BITS = 40
_CHUNK = 1 << 18
_FIRST_TAIL = 1 << 16
_NOT_A_ROW = re.compile(rb'\n(?=\["|[ \t\r]*\n)')  # A control line or a blank one follows.
_CONTROL_LINE = re.compile(rb"\n(?!\{)[^\n]*(?=\n)")

How = Literal["unloaded", "loaded", "resumed", "anew"]


class Control(msgspec.Struct, array_like=True, tag=str.lower):
    """A line that says how to fold the rows around it."""


class Begin(Control):
    """A program starts here, or a reader meets a new file. The rows that follow are one *part*.

    `how` says what becomes of the earlier rows that have no step:

    - "unloaded": the program has not loaded them, so it starts again, unless it shows otherwise.
    - "loaded": they stay.
    - "resumed": the program loaded a checkpoint, and those before the position `mark` stay.
    - "anew": the program found no checkpoint, and none stays.

    `hides` gives metrics whose earlier values go from a step on, or all go if that step is None.
    """

    how: How
    mark: int = 0
    hides: dict[str, float | None] = {}


class Continues(Control):
    """The program of this part has turned out to go on from earlier work."""


class Drop(Control):
    """The rows from the position `start` up to `end` leave the history."""

    start: int
    end: int


class Restored(Control):
    """The next line is a row that a checkpoint held, and that a kill kept from being pushed."""

    is_a_guess: bool = False


class PushesFirst(Control):
    """The program has turned out to push before it saves, so a row restored on a guess goes."""


class Role(Control):
    """The whole log is that of an evaluation, which only adds, or is a training's after all."""

    evaluates: bool


class Renames(Control):
    """The history shows these metrics of the logs that were read under other names."""

    names: dict[str, str]


class Note(Control):
    """A writer keeps something for itself. If it `lasts`, the log's outline has it."""

    content: dict[str, Any]
    lasts: bool = False


class Torn(Control):
    """Stands for a line that was cut short. It is never written."""


class Snapshot(Control):
    """A cache of what the lines before it amount to. See reader.py."""

    content: dict[str, Any]


_AnyControl = Begin | Continues | Drop | Restored | PushesFirst | Role | Renames | Note | Snapshot
_SNAPSHOT = b'\n["snapshot",'


def encode(control: Control) -> str:
    return json.dumps(msgspec.to_builtins(control))  # Unlike msgspec, json keeps a NaN.


def position(number: int, offset: int = 0) -> int:
    return number << _OFFSET_BITS | offset


def log_number(at: int) -> int:
    return at >> _OFFSET_BITS


@dataclass
class Run:
    """Rows that follow each other in one log. A damaged line is an empty row."""

    log: LogName
    bounds: list[int]  # The position of each row, and then the position after the last one.
    rows: list[Row]
    steps: list[float | None]
    text: bytes | None = None  # The lines as they are stored, if they are sound and unchanged.
    damaged: int = 0

    @property
    def span(self) -> tuple[int, int]:
        return self.bounds[0], self.bounds[-1]

    @cached_property
    def blocks(self) -> list[Block]:
        return blocks_of(self.rows, self.steps)


class Log:
    """A log on disk or, given its `content`, in memory. Reading raises Unreadable."""

    def __init__(self, name: LogName, path: str = "", content: bytes | bytearray = b"") -> None:
        self.name, self.path, self.content = name, path, content
        self.start, self.end = position(name.number), position(name.number + 1)

    def read(self, offset: int, size: int) -> tuple[bytes, os.stat_result | None]:
        """Return some bytes and the file's status. A negative `offset` counts from the end."""
        if not self.path:
            return bytes(self.content[offset:][:size]), None

        def once() -> tuple[bytes, os.stat_result]:
            with disk.opened(self.path) as descriptor:
                status = os.fstat(descriptor)
                first = max(status.st_size + offset, 0) if offset < 0 else offset
                wanted = min(size, status.st_size - first)
                return os.pread(descriptor, wanted, first) if wanted > 0 else b"", status

        try:
            return disk.despite_replacement(once)
        except OSError as error:
            raise files.Unreadable(f"cannot read {self.path}: {error.strerror}.") from None

    def entries(
        self, start: int = 0, end: int | None = None
    ) -> Iterator[tuple[int, Run | Control]]:
        """Yield what lies between two offsets, each with the offset that follows it."""
        for offset, chunk in self._chunks(start, end):
            yield from self._entries_in(chunk, offset) if chunk else ()

    def runs(self, start: int = 0, end: int | None = None) -> Iterator[Run]:
        """Yield the rows between two positions."""
        entries = self.entries(max(start - self.start, 0), end and end - self.start)
        return (entry for _, entry in entries if isinstance(entry, Run))

    def text(self, start: int, end: int) -> Iterator[bytes]:
        """Yield the rows of a zone as they are stored."""
        for _, chunk in self._chunks(start - self.start, end - self.start):
            yield _CONTROL_LINE.sub(b"", b"\n" + chunk)[1:]

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line as it is stored, with its position."""
        for offset, chunk in self._chunks(0, None):
            lines = chunk.splitlines(keepends=True)
            yield from zip(
                accumulate(map(len, lines), initial=self.start + offset), lines, strict=False
            )

    def _chunks(self, start: int, end: int | None) -> Iterator[tuple[int, bytes]]:
        size = _CHUNK
        while end is None or start < end:
            chunk = self.read(start, size if end is None else min(size, end - start))[0]
            whole = chunk[: chunk.rfind(b"\n") + 1]
            yield start, whole
            if len(chunk) < size:
                return
            start, size = start + len(whole), _CHUNK if whole else size * 4

    def _entries_in(self, lines: bytes, start: int) -> Iterator[tuple[int, Run | Control]]:
        done = 0
        is_plain = lines[:1] == b"{" and lines.count(b"}\n{") == lines.count(b"\n") - 1
        is_plain = is_plain and lines.endswith(b"}\n")
        for first, last in () if is_plain else _other_lines(lines):
            if first > done:
                yield start + first, self._run(lines[done:first], start + done)
            done, line = last, lines[first:last]
            if line.endswith(TORN):
                yield start + done, Torn()
            elif line.startswith(_SNAPSHOT[1:]) or not line.strip():
                yield start + done, Snapshot({})  # It may be large, and says nothing new.
            else:
                yield start + done, _control(line) or self._run(line, start + first)
        if done < len(lines):
            yield start + len(lines), self._run(lines[done:], start + done)

    def _run(self, text: bytes, offset: int) -> Run:
        lines = text.split(b"\n")[:-1]
        bounds = list(accumulate(map((1).__add__, map(len, lines)), initial=self.start + offset))
        found: list[Any] = decode_lines(lines)
        damaged = found.count(None)
        rows = [row or {} for row in found] if damaged else found
        is_tidy = not damaged and text.count(b"}\n") == len(rows)
        return Run(self.name, bounds, rows, take_steps(rows), text if is_tidy else None, damaged)

    def last_snapshot(self) -> tuple[dict[str, Any] | None, int]:
        """Return the content of the newest sound snapshot, if there is one, and its size."""
        size = _FIRST_TAIL
        while True:
            tail = self.read(-size, size)[0]
            first = len(tail)
            while (first := tail.rfind(_SNAPSHOT, 0, first)) >= 0:
                line = tail[first + 1 : tail.find(b"\n", first + 1) + 1]
                if isinstance(found := _control(line), Snapshot):
                    return found.content, len(line)
            if len(tail) < size or size > 1 << 25:
                return None, 0
            size *= 4


def _other_lines(lines: bytes) -> Iterator[tuple[int, int]]:
    """Yield where each line that is not a row begins and ends."""
    odd = {found.start() for found in _NOT_A_ROW.finditer(b"\n" + lines)}
    end = 0
    while (end := lines.find(TORN, end)) >= 0:
        odd.add(lines.rfind(b"\n", 0, end) + 1)
        end += len(TORN)
    return ((first, lines.index(b"\n", first) + 1) for first in sorted(odd))


def _control(line: bytes) -> Control | None:
    try:
        control: Control = msgspec.convert(decode(line), _AnyControl)
    except msgspec.ValidationError:
        return None
    return control
