"""Copying the points of a program's files to its history, each of them once.

How far each file was read is stored after the rows are. So a kill leaves at most some rows too
many, which the next copier cuts off and reads again.
"""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice

from dora_like import console
from dora_like.process.tracebacks import one_line
from dora_like.readers import sources
from dora_like.readers.formats import Point, Reading
from dora_like.readers.naming import Metric, metric_for
from dora_like.readers.sources import Source
from dora_like.registry import disk, files, journal, pushes, steps
from dora_like.registry.attempts import Attempt
from dora_like.registry.changes import EVALUATION
from dora_like.registry.history import History, spare_name
from dora_like.registry.rows import encode_line
from dora_like.registry.store import Registry
from dora_like.runtime.evaluation import trainings_metrics

_BATCH = 2000  # Points that are held in memory.
_CHECKED_BYTES = 256
_SEARCH_SHARE = 0.005  # Of the time, that may go to searching a large folder.


@dataclass
class Cursor:
    """A stream is what one attempt wrote to one version of a file. A newer one has a higher
    number, and its first value of a metric replaces the older ones from that step on."""

    stream: int = 0
    attempt: str = ""
    offset: int = 0
    check: int = 0  # Of the bytes at the file's start, and of those before `offset`.
    header: list[str] = field(default_factory=list)
    # What was copied, to be known again in a file that is written anew.
    points: int = 0
    first: int = 0
    last: int = 0
    digest: int = 0
    replaces_all: bool = False  # It began again from its first point.


@dataclass
class Progress:
    size: int = 0  # Of the journal.
    rows: int = 0
    streams: int = 0
    cursors: dict[str, Cursor] = field(default_factory=dict)
    metrics: dict[str, list[Metric]] = field(default_factory=dict)  # By tag.
    problems: list[str] = field(default_factory=list)


def _progress_path(registry: Registry, sig: str) -> str:
    """Beside the files that it describes, so that an XP that extends this one gets it too."""
    return f"{registry.folder(sig)}/.read.json"


def problems(registry: Registry, sig: str) -> list[str]:
    return (files.read_if_sound(Progress, _progress_path(registry, sig)) or Progress()).problems


def note_rewritten(registry: Registry, sig: str, rows: int) -> None:
    """Record that other code has written the copied rows anew, so that none is cut off."""
    path, copied = _progress_path(registry, sig), _copied_path(registry, sig)
    if (stored := files.read_if_sound(Progress, path)) and disk.exists(copied):
        stored.size, stored.rows = disk.status(copied).st_size, rows
        files.write_record(path, asdict(stored))


def _copied_path(registry: Registry, sig: str) -> str:
    return History(f"{registry.folder(sig)}/{registry.dora.history}").copied


class Copier:
    def __init__(self, registry: Registry, attempt: Attempt) -> None:
        self._registry, self._attempt = registry, attempt
        self._id, self._folder = f"{attempt.sig}/{attempt.number}", registry.folder(attempt.sig)
        self._journal = _copied_path(registry, attempt.sig)
        self._path = _progress_path(registry, attempt.sig)
        self._progress, self._is_loaded = Progress(), False
        self._sources: list[Source] = []
        self._next_search = 0.0
        self._stamps: dict[str, tuple[object, int]] = {}  # With how many looks have seen that one.
        self._found_short: set[str] = set()
        self._said: set[str] = set()

    def look(self, ended: bool = False, completed: bool = False) -> None:
        """Copy what is new. It raises nothing, since metrics must not fail a job."""
        for source in self._guarded_search():
            try:
                self._load()
                self._copy(source, ended, completed)
            except FileNotFoundError:
                self._is_loaded = False
            except Exception as error:
                self._is_loaded = False
                self._stamps.pop(source.key, None)
                self._complain(source.key, one_line(error).rstrip("."))
        if completed and self._registry.dora.metrics and not self._guarded_rows():
            self._complain(f"metrics={self._registry.dora.metrics!r}", "it gave no number")

    def _guarded_search(self) -> list[Source]:
        if (began := time.monotonic()) >= self._next_search:
            with suppress(Exception):
                self._sources = sources.find(self._registry, self._attempt)
            self._next_search = began + min((time.monotonic() - began) / _SEARCH_SHARE, 60)
        return self._sources

    def _guarded_rows(self) -> int:
        with suppress(Exception):
            self._load()
        return self._progress.rows

    def _load(self) -> None:
        if self._is_loaded:
            return
        stored = files.read_if_sound(Progress, self._path)
        self._progress = stored or Progress()
        if disk.exists(self._journal) and self._size() > self._progress.size:
            if stored:
                os.truncate(self._journal, stored.size)
            else:  # Everything is read again. Some of it may no longer be in any other file.
                os.rename(self._journal, spare_name(self._journal, "dropped"))
        elif not disk.exists(self._journal):
            self._progress = Progress(problems=self._progress.problems)
        self._is_loaded = True

    def _size(self) -> int:
        return disk.status(self._journal).st_size

    def _complain(self, what: str, problem: str) -> None:
        text, known = f"{what}: {problem}.", self._progress.problems
        if text not in known and text not in self._said:
            self._said.add(text)
            console.say(f"xp: metrics from {text}")
            known.append(text)
            with suppress(files.CannotWrite):  # The rest of the progress may be ahead of the rows.
                stored = files.read_if_sound(Progress, self._path) or Progress()
                files.write_record(self._path, {**asdict(stored), "problems": known})

    def _copy(self, source: Source, ended: bool, completed: bool) -> None:
        metrics = (one for known in self._progress.metrics.values() for one in known)
        if source.kind == sources.TRAINER and any(one.kind == sources.EVENTS for one in metrics):
            return  # They hold the same values, under other names.
        with open(disk.open_fresh(source.path), "rb") as file:
            status = os.fstat(file.fileno())
            stamp, looks = self._stamps.get(source.key, (None, 0))
            now = source.path, status.st_size, status.st_mtime_ns
            self._stamps[source.key] = now, (looks := looks + 1 if stamp == now else 1)
            if looks > 2 and not ended:
                return
            cursor = self._progress.cursors.setdefault(source.key, Cursor())

            def complain(problem: str) -> None:
                self._complain(source.key, problem)

            reading = Reading(file, list(cursor.header), complain, looks > 1, ended, completed)
            if cursor.offset and _check(reading, cursor.offset) == cursor.check:
                file.seek(cursor.offset)
                points: Iterator[Point] | None = source.format(reading)
            else:
                points = self._after_rewrite(source, cursor, reading)
            while points and (batch := list(islice(points, _BATCH))):
                self._commit(source, cursor, reading, batch)

    def _after_rewrite(
        self, source: Source, cursor: Cursor, reading: Reading
    ) -> Iterator[Point] | None:
        """The points that are new. None while the file may be only half written."""
        reading.header.clear()
        points, seen = source.format(reading), Cursor()
        for point in islice((point for point in points if point.values), cursor.points):
            _count(seen, point)
        if seen.digest == cursor.digest:
            self._found_short.discard(source.key)
            return points
        began_alike = seen.first == cursor.first
        if seen.points < cursor.points and (began_alike or not seen.points):
            is_growing = source.key in self._found_short and not reading.is_quiet
            self._found_short.update([source.key] if seen.points else [])
            if not (seen.points and (is_growing or reading.is_whole)):
                return None
        self._found_short.discard(source.key)
        vars(cursor).update(vars(Cursor(replaces_all=began_alike)))
        reading.file.seek(0)
        reading.header.clear()
        return source.format(reading)

    def _commit(self, source: Source, cursor: Cursor, reading: Reading, batch: list[Point]) -> None:
        progress, start = self._progress, 0
        for stop in [n for n, point in enumerate(batch) if n and point.restarts] + [len(batch)]:
            some, start = batch[start:stop], stop
            if some[0].restarts or (cursor.attempt != self._id and any(p.values for p in some)):
                progress.streams += 1
                cursor.replaces_all &= not cursor.stream
                cursor.stream, cursor.attempt = progress.streams, self._id
            self._append(self._rows_of(source, cursor, some))
        if batch[-1].end != cursor.offset or any(point.values for point in batch):
            cursor.offset, cursor.header = batch[-1].end, list(reading.header)
            cursor.check = _check(reading, cursor.offset)
            if progress.rows:
                files.write_record(self._path, asdict(progress))

    def _rows_of(self, source: Source, cursor: Cursor, points: list[Point]) -> list[str]:
        """It also makes way for them in the journal."""
        cutoffs: dict[str, float] = {}
        chosen: dict[str, Metric | None] = {}
        lines = []
        for point in (point for point in points if point.values):
            last = cursor.last
            _count(cursor, point)
            if point.step is not None and cursor.last == last:  # A progress bar, drawn again.
                continue
            row = {}
            for tag, value in point.values.items():
                if tag not in chosen:
                    chosen[tag] = self._take_over(source, cursor, tag, point.step, cutoffs)
                if metric := chosen[tag]:
                    row[metric.name] = value
                    metric.note(point.step)
            lines += [encode_line(steps.nested(row), point.step)] if row else []
        if cutoffs and self._progress.rows:
            self._progress.rows -= steps.set_aside(self._folder, self._journal, cutoffs)
            self._note_rewrite()
        return lines

    def _take_over(
        self,
        source: Source,
        cursor: Cursor,
        tag: str,
        step: float | None,
        cutoffs: dict[str, float],
    ) -> Metric | None:
        """The metric of this tag, unless a newer stream or another kind of file reports it."""
        new = Metric(self._name(tag), source.folder, source.kind, self._id)
        known = self._progress.metrics.setdefault(new.tag, [])
        before = [one.name for one in known]
        metric = metric_for(new, known)
        names = {old: one.name for old, one in zip(before, known, strict=False) if old != one.name}
        if names and self._progress.rows:
            steps.rename(self._journal, names)
            self._note_rewrite(renamed=True)
        if metric is None or metric.stream > cursor.stream:
            return None
        if metric.stream and metric.stream < cursor.stream and not self._attempt.start.evaluates:
            if cursor.replaces_all:
                cutoffs[metric.name], metric.reached = steps.EVERY_STEP, None
            elif step is not None and metric.has_passed(step):
                cutoffs[metric.name], metric.reached = step, step
        metric.stream, metric.folder, metric.attempt = cursor.stream, source.folder, self._id
        return metric

    def _name(self, tag: str) -> str:
        """An evaluation's value never takes the place of the training's."""
        name = tag.strip("/").replace("/", ".")
        if not self._attempt.start.evaluates:
            return name
        taken = trainings_metrics(self._attempt.folder, self._folder)
        names = {name, *(one.name for one in self._progress.metrics.get(name, ()))}
        return name if taken.isdisjoint(names) else f"{EVALUATION}.{name}"

    def _note_rewrite(self, renamed: bool = False) -> None:
        """The stored cursors stay as they are, since the batch's rows are still to be written."""
        stored, now = files.read_if_sound(Progress, self._path) or Progress(), self._progress
        stored.size, stored.rows = self._size(), now.rows
        now.size = stored.size
        for tag, known in stored.metrics.items() if renamed else ():
            for one, current in zip(known, now.metrics[tag], strict=False):
                one.label = current.label
        files.write_record(self._path, asdict(stored))

    def _append(self, lines: list[str]) -> None:
        if not lines:
            return
        pushes.note(self._attempt.folder, self._progress.rows)
        if self._progress.rows:
            journal.append(self._journal, lines)
        else:
            journal.replace(self._journal, lines)
        self._progress.rows += len(lines)
        self._progress.size = self._size()


def _count(cursor: Cursor, point: Point) -> None:
    text = json.dumps([point.step, point.values], sort_keys=True).encode()
    cursor.points, cursor.digest = cursor.points + 1, zlib.crc32(text, cursor.digest)
    cursor.last = zlib.crc32(text, cursor.stream)
    cursor.first = cursor.first if cursor.points > 1 else cursor.digest


def _check(reading: Reading, offset: int) -> int:
    size, descriptor = min(offset, _CHECKED_BYTES), reading.file.fileno()
    return zlib.crc32(os.pread(descriptor, size, 0) + os.pread(descriptor, size, offset - size))
