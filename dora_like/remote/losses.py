"""What a pull would cost the copy of one XP, which may be the only one left.

A pulled file is replaced only by a longer version of itself, or by one that the same run wrote.
Otherwise the copy is first set aside as a whole, so that its folder never holds two runs. A file
that was emptied or cut short on the remote counts as gone, and replaces nothing.

The rows of a history are in its logs, which only grow. Its views are rewritten, so they matter only
where the copy has no log.
"""

import os
from contextlib import suppress
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from glob import escape, glob
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.history_files import CONVERTED, HistoryFiles, LogName
from dora_like.remote.copies import Stamps
from dora_like.remote.inventory import stamp

EARLIER = "earlier-"
_CHUNK = 1 << 20
_JOB_LOG = "_log.out"
# We rewrite these in an XP's folder as a matter of course, and they hold none of its work.
_BOOKKEEPING = (".xp/*", ".hydra/*", ".argv.json", "rendezvous*")


class Change(Enum):
    """How the remote's file compares with the copy's."""

    SAME = auto()
    NEW = auto()
    GROWN = auto()
    CUT_SHORT = auto()
    REWRITTEN = auto()
    GONE = auto()


def compare(ours: str, arrived: str) -> Change:
    """A file that has not arrived changes nothing."""
    if not stamp(arrived):
        return Change.SAME
    if not stamp(ours):
        return Change.NEW
    with open(ours, "rb") as one, open(arrived, "rb") as other:
        while (old := one.read(_CHUNK)) == (new := other.read(_CHUNK)):
            if not old:
                return Change.SAME
    if old.startswith(new):
        return Change.CUT_SHORT
    return Change.GROWN if new.startswith(old) else Change.REWRITTEN


def _size(stamped: str) -> int:
    return int(stamped.partition(" ")[0])


def _time(stamped: str) -> int:
    return int(stamped.partition(" ")[2])


class Losses:
    """Names are paths in the registry, as `folder` is. `had` are the pulled files that the remote
    was asked about, `there` is its answer, and `incoming` holds those that have changed."""

    def __init__(
        self, top: str, incoming: str, folder: str, history: str, had: Stamps, there: dict[str, str]
    ) -> None:
        self._top, self._incoming, self._folder = top, incoming, f"{folder}/"
        self._history, self._had, self._there = HistoryFiles(f"{folder}/{history}"), had, there
        self._views = self._history.pushed_view, self._history.read_view, self._history.path
        self._changes = {name: self._change(name) for name in {*had, *there}}

    def _change(self, name: str) -> Change:
        ours, (theirs, pulled) = f"{self._top}/{name}", self._had.get(name, ("", ""))
        if self._there.get(name) == theirs:
            return Change.SAME
        if not pulled or stamp(ours) != pulled:  # One that was edited here is renamed anyway.
            return Change.NEW if name in self._there else Change.SAME
        if name not in self._there:
            return Change.GONE
        change = compare(ours, f"{self._incoming}/{name}")
        if change is Change.REWRITTEN and name == self._history.path:
            # A list that has grown no longer closes where it did.
            rows = self._bytes(self._top, name).rstrip(b"] \n")
            return Change.GROWN if self._bytes(self._incoming, name).startswith(rows) else change
        return change

    def _named(self, *changes: Change) -> list[str]:
        return [name for name, change in self._changes.items() if change in changes]

    @cached_property
    def cut_short(self) -> set[str]:
        """A view does get shorter, when a resume hides rows, but only a purge empties it."""
        return {
            name
            for name in self._named(Change.CUT_SHORT)
            if not (_size(self._there[name]) and self._only_repeats(name))
        }

    @property
    def has_lost_records(self) -> bool:
        """Whether the remote lacks a file that it never deletes in the course of a run."""
        ends = "/start.json", "/outcome.json", "/record.json"
        gone = (name for name in self._named(Change.GONE) if not self._was_absorbed(name))
        return any(
            name.endswith(ends) or self._holds_rows(name) for name in (*gone, *self.cut_short)
        )

    def _was_absorbed(self, name: str) -> bool:
        """Return True for a start whose attempt has ended, so that its outcome holds it now."""
        outcome = f"{name.removesuffix('/start.json')}/outcome.json"
        return outcome in self._there and self._field(outcome, "start") is not None

    def ends_the_run(self) -> bool:
        """Return True if the copy must be set aside before anything in it is replaced."""
        fresh = self._named(Change.NEW, Change.GROWN, Change.REWRITTEN)
        signs = (
            name
            for name in fresh
            if name.endswith(("/start.json", "/job.json", "/record.json"))
            or (name.endswith("/outcome.json") and self._is_a_new_attempt(name))
            or (self._is_log(name) and name not in self._had)
        )
        if self.has_lost_records and any(_size(self._there[name]) for name in signs):
            return True
        rewritten = self._named(Change.REWRITTEN)
        if any(map(self._only_grows, rewritten)) or any(map(self._reuses_a_number, fresh)):
            return True
        # A log that is gone cannot be mistaken for a later run's work.
        gone = [name for name in self._named(Change.GONE) if not name.endswith(".log")]
        lost = [name for name in (*rewritten, *gone, *self.cut_short) if self._is_work(name)]
        written = [self._there[name] for name in filter(self._is_work, (*fresh, *self.cut_short))]
        newest = max((_time(one) for one in written if _size(one)), default=0)
        return any(
            any(_time(self._had[name][0]) <= moment < newest for moment in self._ends_of_runs)
            and not self._is_kept(name)
            for name in (lost if newest else ())
        )

    def _is_a_new_attempt(self, outcome: str) -> bool:
        """Return True if this outcome holds a start that the copy has not seen."""
        start = self._field(outcome, "start")
        if not isinstance(start, dict):
            return False
        with suppress(XPError):
            for name in (outcome, f"{outcome.removesuffix('/outcome.json')}/start.json"):
                if seen := files.read_record(f"{self._top}/{name}"):
                    return bool(seen.get("start", seen).get("started") != start.get("started"))
        return True

    def _reuses_a_number(self, name: str) -> bool:
        """Return True for the outcome of another attempt than the copy has under that number."""
        if not name.endswith("/outcome.json"):
            return False
        is_known = {name, f"{name.removesuffix('/outcome.json')}/start.json"} & self._had.keys()
        return bool(is_known) and self._is_a_new_attempt(name)

    def _only_grows(self, name: str) -> bool:
        return name.endswith(("/start.json", _JOB_LOG)) or self._holds_rows(name)

    def _is_work(self, name: str) -> bool:
        own = name.removeprefix(self._folder)
        is_ours = name.endswith(_JOB_LOG) or any(fnmatchcase(own, one) for one in _BOOKKEEPING)
        return own != name and not is_ours and not self._only_repeats(name)

    def _is_log(self, name: str) -> bool:
        folder, file_name = os.path.split(name)
        return folder == self._history.log_folder and bool(self._history.log_named(file_name))

    def _holds_rows(self, name: str) -> bool:
        """Return True for a file without which the copy's history would lack rows."""
        return self._is_log(name) or (name in self._views and not self._only_repeats(name))

    def _only_repeats(self, name: str) -> bool:
        """Return True for a view whose rows are also in other files of the copy, or about to be."""
        if name not in self._views:
            return False
        lines = self._views[:2]
        if any(map(self._is_log, self._had)):
            return True
        if name not in lines:  # history.json is all that a folder of Dora's has.
            return any(one in self._had for one in lines)
        # An XP that had no logs gets its lines as its first one, before they are rewritten.
        first = self._history.log_path(LogName(0, CONVERTED, name == self._history.read_view))
        if first not in self._there:
            return False
        ours = self._bytes(self._top, name)
        return self._bytes(self._incoming, first).startswith(ours[: ours.rfind(b"\n") + 1])

    def _is_kept(self, name: str) -> bool:
        """A file that a run has inherited is in an earlier folder already, and needs no second."""
        pattern = f"{escape(f'{self._top}/{self._folder}')}{EARLIER}*"
        kept = (f"{one}/{name.removeprefix(self._folder)}" for one in glob(pattern))
        return self._had[name][1] in map(stamp, kept)

    @cached_property
    def _ends_of_runs(self) -> list[int]:
        """A run is one job with its requeues, or one `xp run`. One that was killed has no outcome,
        so a start counts too. The times are the files', since a node's clock may be off."""
        times = {name: pair[0] for name, pair in self._had.items()} | self._there
        prefix = f"{self._folder}.xp/attempts/"
        records = sorted((_time(one), n) for n, one in times.items() if n.startswith(prefix))
        moments, tokens = [], set()
        for moment, name in records:
            token = None
            if name.endswith("/start.json"):
                token = self._field(name, "token")
            elif name.endswith("/outcome.json"):
                if not self._field(name, "requeued"):
                    moments.append(moment)
                with suppress(TypeError, KeyError):  # It may have absorbed the start.
                    start = self._field(name, "start")
                    moment -= int((self._field(name, "ended") - start["started"]) * 1e9)
                    token = start["token"]
            if token is not None or name.endswith("/start.json"):
                if (run := str(token or name.rpartition("/")[0])) not in tokens:
                    moments.append(moment)
                tokens.add(run)
        return moments

    def _field(self, name: str, key: str) -> Any:
        for top in (self._incoming, self._top):
            with suppress(XPError):
                if record := files.read_record(f"{top}/{name}"):
                    return record.get(key)
        return None

    @staticmethod
    def _bytes(top: str, name: str) -> bytes:
        return files.read_bytes(f"{top}/{name}") or b""
