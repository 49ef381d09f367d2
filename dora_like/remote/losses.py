"""What a pull would cost the copy of one XP, which may be the only one left.

A pulled file is replaced only by a longer version of itself, or by one that the same run wrote.
Otherwise the copy is first set aside as a whole, so that its folder never holds two runs. A file
that was emptied or cut short on the remote counts as gone, and replaces nothing.
"""

from contextlib import suppress
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from glob import escape, glob
from typing import Any

from dora_like.errors import XPError
from dora_like.history.reader import History
from dora_like.registry import files
from dora_like.remote.copies import Stamps
from dora_like.remote.inventory import stamp

EARLIER = "earlier-"
_CHUNK = 1 << 20
_JOB_LOG = "_log.out"
# We rewrite these in an XP's folder as a matter of course, and they hold none of its work.
_BOOKKEEPING = (".xp/*", ".hydra/*", ".argv.json", ".read.json", ".*.summary", "rendezvous*")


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
        self._history, self._had, self._there = History(f"{folder}/{history}"), had, there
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
        return {name for name in self._named(Change.CUT_SHORT) if not self._was_resumed(name)}

    @property
    def has_lost_records(self) -> bool:
        """Whether the remote lacks a file that it never deletes in the course of a run."""
        history = self._history
        ends = history.pushed_view, history.read_view, history.path, "/outcome.json", "/record.json"
        gone = (name for name in self._named(Change.GONE) if not self._was_absorbed(name))
        lost = (*gone, *self.cut_short)
        return any(
            name.endswith((*ends, "/start.json")) and not self._is_export(name) for name in lost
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
        )
        if self.has_lost_records and any(_size(self._there[name]) for name in signs):
            return True
        rewritten = [name for name in self._named(Change.REWRITTEN) if not self._was_resumed(name)]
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
        history = self._history
        ends = history.pushed_view, history.read_view, history.path, "/start.json", _JOB_LOG
        return name.endswith(ends) and not self._is_export(name)

    def _is_work(self, name: str) -> bool:
        own = name.removeprefix(self._folder)
        is_ours = name.endswith(_JOB_LOG) or any(fnmatchcase(own, one) for one in _BOOKKEEPING)
        return own != name and not is_ours and not self._is_export(name)

    def _is_export(self, name: str) -> bool:
        """history.json only repeats the journal, except in a folder that Dora wrote."""
        journals = {self._history.pushed_view, self._history.read_view}
        return name == self._history.path and name not in journals and bool(journals & {*self._had})

    def _was_resumed(self, name: str) -> bool:
        """A resume keeps a history's beginning, and moves the rest to a file that is pulled too."""
        if name not in (self._history.pushed_view, self._history.read_view):
            return False
        prefix = f"{name.removesuffix('.jsonl')}.dropped"
        dropped = [one for one in self._named(Change.NEW) if one.startswith(prefix)]
        if not dropped or not all(stamp(f"{self._incoming}/{one}") for one in dropped):
            return False
        old, new = self._bytes(self._top, name), self._bytes(self._incoming, name)
        size = len(new) + sum(_size(self._there[one]) for one in dropped)
        return size > old.rfind(b"\n") and old.partition(b"\n")[0] == new.partition(b"\n")[0]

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
