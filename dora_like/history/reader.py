"""Reading an XP's history.

A table needs only the summary. The writer keeps that at the end of its log, as a snapshot, so a
query reads the tail of one log and folds nothing. A snapshot is a cache: it is used only while the
logs before it have not grown, and the fold has decided nothing new.

A folder with no logs was written by Dora or by a release of format 1. Its views are all that it
has, and they are read as one log.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from dora_like.console import plural
from dora_like.history.fold import fold
from dora_like.history.log import Log, Run, Snapshot
from dora_like.history.outline import Outline
from dora_like.history.rows import Row, decode, encode_line
from dora_like.history.sieve import Sieve
from dora_like.history.summary import Summary
from dora_like.history.zones import Zone
from dora_like.registry import files
from dora_like.registry.history_files import CONVERTED, HistoryFiles, LogName

_SHORT = 4096  # Bytes. A log this short is read whole, in one call.
_ID_LENGTH = 48  # Bytes. The start of a log tells it from an earlier one of the same name.


@dataclass
class _Opened:
    """A log, and how far it has been outlined."""

    log: Log
    size: int
    identity: Any
    outline: Outline | None = None
    snapshot: tuple[dict[str, Any] | None, int] | None = None

    def last_snapshot(self) -> tuple[dict[str, Any], int]:
        if self.snapshot is None:
            self.snapshot = self.log.last_snapshot()
        return self.snapshot[0] or {}, self.snapshot[1]

    def outlined(self) -> Outline:
        if self.outline is None:
            self.outline = Outline(self.log.name)
            with suppress(KeyError, msgspec.ValidationError):
                stored = msgspec.convert(self.last_snapshot()[0]["outline"], Outline, str_keys=True)
                self.outline = stored if stored.log == self.log.name else self.outline
        for end, entry in self.log.entries(self.outline.end, self.size):
            self.outline.add(end, entry)
        return self.outline


@dataclass
class _Place:
    """How far a reader has got in each log, and under which decisions of the fold."""

    ends: list[int] = field(default_factory=list)
    sieve: str = ""
    sizes: list[int] = field(default_factory=list)  # They include a line that is not whole yet.


class History(HistoryFiles):
    """A reader that keeps its place: each call reads only what was added since the last.

    `rows` and `summary` raise nothing for a damaged file. `problem` says what they could not read.
    """

    def __init__(self, history_path: files.PathLike) -> None:
        super().__init__(history_path)
        self.problem = ""
        self.steps: list[float | None] = []  # Of each row that `rows` last gave.
        self.bytes_summed = 0  # How much `summary` has parsed since the newest snapshot.
        self._opened: list[_Opened] = []
        self._rows: list[Row] = []
        self._damaged_rows = 0
        self._rows_place = _Place()
        self._summary = Summary()
        self._summary_place = _Place()

    def rows(self) -> list[Row]:
        """Return every row. The list is the caller's, but later calls return the same dicts."""
        try:
            self._look()
            place, self._rows_place = self._rows_place, _Place()
            is_all, runs, place = self._after(place)
            if is_all:
                self._rows, self.steps, self._damaged_rows = [], [], 0
            for run in _only_runs(runs):
                self._rows += run.rows
                self.steps += run.steps
                self._damaged_rows += run.damaged
        except files.DamagedFile as error:
            self.problem, self.steps = str(error), []
            return []
        self._rows_place = place
        self._note_damage(self._damaged_rows)
        return list(self._rows)

    def summary(self) -> Summary:
        try:
            self._look()
            if not self._summary_place.ends:
                self._summary_place, self._summary = self._stored_summary()
            is_all, runs, place = self._after(self._summary_place, by_zones=True)
            if place is not self._summary_place:
                summary = Summary() if is_all else self._summary.copy()
                for item in runs:
                    _add(summary, item)
                self.bytes_summed += sum(place.ends) - sum(
                    () if is_all else self._summary_place.ends
                )
                self._summary_place, self._summary = place, summary
        except files.DamagedFile as error:
            self.problem = str(error)
            return Summary()
        self._note_damage(self._summary.damaged)
        return self._summary

    def runs(
        self, more: Sequence[Log] = (), is_wanted: Callable[[LogName], bool] = lambda _: True
    ) -> Iterator[Run]:
        """Yield the history without holding it, as it would be with `more` logs after its own.

        It raises DamagedFile. So do `outlines` and `opened_logs`.
        """
        self._look()
        opened = [one for one in self._opened if is_wanted(one.log.name)]
        opened += [_Opened(log, len(log.content), None, snapshot=(None, 0)) for log in more]
        outlines = [one.outlined() for one in opened]
        return _only_runs(_sifted(fold(outlines), opened, [], [one.end for one in outlines]))

    def sum_up(self, also: Callable[[bytes], None]) -> None:
        """Make the summary from nothing, and give `also` the lines of the history, in pieces."""
        self._look()
        _, runs, place = self._after(_Place(), by_zones=True)
        summary = Summary()
        for item in runs:
            _add(summary, item)
            if isinstance(item, Zone):
                for text in _log_of(item, self._opened).text(item.start, item.end):
                    also(text)
            else:
                also(
                    item.text or "\n".join([*map(encode_line, item.rows, item.steps), ""]).encode()
                )
        self._summary_place, self._summary = place, summary

    def snapshot(self) -> Snapshot:
        """Return what `summary` or `sum_up` last found, for the end of the last log."""
        place, self.bytes_summed = self._summary_place, 0
        outline = msgspec.to_builtins(self._opened[-1].outlined())
        content = {"ends": place.ends, "sizes": place.sizes, "sieve": place.sieve}
        return Snapshot({**content, "outline": outline, "summary": vars(self._summary)})

    def outlines(self) -> list[Outline]:
        self._look()
        return [one.outlined() for one in self._opened]

    def opened_logs(self) -> list[Log]:
        self._look()
        return [one.log for one in self._opened]

    def size(self) -> int:
        """Return how many bytes its logs have."""
        self._look()
        return sum(one.size for one in self._opened)

    def is_summed_up_to(self, last: LogName) -> bool:
        """Return True if that is the last log, and the summary covers all that was last seen."""
        sizes = [one.size for one in self._opened]
        return bool(sizes) and (self._opened[-1].log.name, sizes) == (
            last,
            self._summary_place.sizes,
        )

    def missing_logs(self) -> int:
        """Return how many logs had been deleted, as by a purge, when it last looked."""
        numbers = {one.log.name.number for one in self._opened}
        return len({*range(1, max(numbers, default=0))} - numbers)

    def _look(self) -> None:
        """Open the logs that there are now. If one was replaced, nothing that was read counts."""
        now = [self._open(Log(name, self.log_path(name))) for name in self.logs()]
        now = now or self._views_as_a_log()
        is_same = len(now) >= len(self._opened) and all(
            (old.log.name, old.identity) == (new.log.name, new.identity) and old.size <= new.size
            for old, new in zip(self._opened, now, strict=False)
        )
        for old, new in zip(self._opened, now, strict=False) if is_same else ():
            new.outline = old.outline
        if not is_same:
            self._rows_place, self._summary_place = _Place(), _Place()
        self._opened = now

    def _open(self, log: Log, may_be_rewritten: bool = False) -> _Opened:
        for known in (one for one in self._opened if one.log.name == log.name):
            head, status = log.read(0, _ID_LENGTH)
            if status and (status.st_size, head) == (known.size, known.identity):
                return known
        head, status = log.read(0, _SHORT)
        assert status
        whole = Log(log.name, content=head) if status.st_size <= len(head) else log
        version = (status.st_ino, status.st_size, status.st_mtime_ns) if may_be_rewritten else None
        return _Opened(whole, status.st_size, version or head[:_ID_LENGTH])

    def _views_as_a_log(self) -> list[_Opened]:
        names = files.list_folder(self.xp_folder or ".")
        for path in (self.pushed_view, self.read_view):
            if os.path.basename(path) in names:
                log = Log(LogName(0, CONVERTED, path == self.read_view), path)
                opened = self._open(log, may_be_rewritten=True)
                opened.snapshot = None, 0
                return [opened]
        content = files.read_bytes(self.path) if os.path.basename(self.path) in names else None
        if content is None:
            return []
        if type(rows := decode(content)) is not list:
            raise files.DamagedFile(f"{self.path} is damaged: it is not a list of metrics.")
        lines = "".join(f"{json.dumps(row if type(row) is dict else None)}\n" for row in rows)
        log = Log(LogName(0, CONVERTED), content=lines.encode())
        return [_Opened(log, len(log.content), content, snapshot=(None, 0))]

    def _after(
        self, place: _Place, by_zones: bool = False
    ) -> tuple[bool, Iterator[Run | Zone], _Place]:
        """Return whether the runs start from nothing, the runs that are new, and the next place."""
        sizes = [one.size for one in self._opened]
        if sizes == place.sizes:
            return not sizes, iter(()), place if sizes else _Place()
        outlines = [one.outlined() for one in self._opened]
        sieve, ends = fold(outlines), [one.end for one in outlines]
        now = _Place(ends, sieve.fingerprint(), sizes)
        is_same = now.sieve == place.sieve and ends[: len(place.ends) - 1] == place.ends[:-1]
        return (
            not is_same,
            _sifted(sieve, self._opened, place.ends if is_same else [], ends, by_zones),
            now,
        )

    def _stored_summary(self) -> tuple[_Place, Summary]:
        for count, one in reversed(list(enumerate(self._opened, 1))):
            if one.log.path in (self.pushed_view, self.read_view):
                from dora_like.registry.format1 import cached_summary

                if cached := cached_summary(self.pushed_view, one.identity):
                    cached["writers"] = [(CONVERTED, 0)]
                    return _Place([one.size], "", [one.size]), Summary(**cached)
            content, length = one.last_snapshot()
            with suppress(KeyError, msgspec.ValidationError):
                place = msgspec.convert(content, _Place)
                summary = msgspec.convert(content["summary"], Summary)
                if len(place.ends) == len(place.sizes) == count and place.ends[-1] <= one.size:
                    place.sizes[-1] += length  # The snapshot's own line is no news.
                    return place, summary
        return _Place(), Summary()

    def _note_damage(self, rows: int) -> None:
        self.problem = f"the history in {self.xp_folder} has {plural(rows, 'damaged row')}." * bool(
            rows
        )
        if missing := self.missing_logs():
            self.problem = (
                f"{self.log_folder} has lost {plural(missing, 'log')} of metrics, so the history "
                f"lacks rows. {self.path} is kept as it was."
            )


def _sifted(
    sieve: Sieve, opened: list[_Opened], starts: list[int], ends: list[int], by_zones: bool = False
) -> Iterator[Run | Zone]:
    """Yield the history between these offsets of each log. `by_zones` skips decoding if it can."""

    def items() -> Iterator[Run | Zone]:
        for one, start, end in zip(opened, [*starts, *[0] * len(opened)], ends, strict=False):
            at, log = one.log.start + start, one.log
            if log.name in sieve.hidden:
                continue
            for zone in one.outline.zones if by_zones and one.outline else ():
                if at <= zone.start:
                    yield from log.runs(at, zone.start)
                    yield zone
                    at = zone.end
            yield from log.runs(at, log.start + end) if end else ()

    return sieve.sift(items(), lambda zone: _log_of(zone, opened).runs(zone.start, zone.end))


def _log_of(zone: Zone, opened: list[_Opened]) -> Log:
    return next(one.log for one in opened if one.log.start <= zone.start < one.log.end)


def _only_runs(items: Iterator[Run | Zone]) -> Iterator[Run]:
    return (item for item in items if isinstance(item, Run))


def _add(summary: Summary, item: Run | Zone) -> None:
    summary.join(item.summary) if isinstance(item, Zone) else summary.add(item)
