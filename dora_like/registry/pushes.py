"""Which attempt pushed which rows of an XP's metrics, and so which code made its numbers."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dora_like.registry import disk, files
from dora_like.registry.attempts import Attempt
from dora_like.registry.store import Registry


@dataclass
class Span:
    """The rows from `first_row`, counted from 0, up to the next span."""

    first_row: int
    sig: str
    attempt: int
    git: dict[str, Any] = field(default_factory=dict)  # As in `Start`.

    @property
    def commit(self) -> str:
        commit = str(self.git.get("commit") or "")
        return f"{commit}-dirty" if commit and self.git.get("dirty") else commit


@dataclass
class _Pushed:
    first_row: int


@dataclass
class _Loaded:
    rows: int


@dataclass
class _Inherited:
    spans: list[Span]


def first_row(attempt_folder: str) -> int | None:
    """The first that the attempt pushed, if it pushed any."""
    pushed = files.read_if_sound(_Pushed, f"{attempt_folder}/pushed.json")
    return pushed.first_row if pushed else None


def note(attempt_folder: str, row: int) -> None:
    before = first_row(attempt_folder)
    if before is None or row < before:
        files.write_record(f"{attempt_folder}/pushed.json", {"first_row": row})


def forget(attempt_folder: str) -> None:
    """The attempt's rows have left the history."""
    os.unlink(f"{attempt_folder}/pushed.json")


def loaded(attempt_folder: str) -> int | None:
    """How many earlier rows the attempt goes on from, if it has loaded any."""
    found = files.read_if_sound(_Loaded, f"{attempt_folder}/loaded.json")
    return found.rows if found else None


def note_loaded(attempt_folder: str, rows: int) -> None:
    files.write_record(f"{attempt_folder}/loaded.json", {"rows": rows})


def close_gaps(xp_folder: files.PathLike, removed: Sequence[int]) -> None:
    """The rows at these positions, in order, have left the history, and later ones moved up."""
    attempts = f"{xp_folder}/.xp/attempts"
    for name in files.list_folder(attempts):
        if row := first_row(f"{attempts}/{name}"):
            note(f"{attempts}/{name}", row - bisect_left(removed, row))


def spans(registry: Registry, sig: str, attempts: Sequence[Attempt]) -> list[Span]:
    """An attempt of the first release did not say what it pushed, so it may have pushed any."""
    inherited = files.read_if_sound(_Inherited, registry.own_file(sig, "inherited.json"))
    found = inherited.spans if inherited else []
    for attempt in attempts:
        if not attempt.start.notes_pushes:
            found.append(Span(0, sig, attempt.number, attempt.start.git))
        elif (row := first_row(attempt.folder)) is not None:
            found = [span for span in found if span.first_row < row]
            found.append(Span(row, sig, attempt.number, attempt.start.git))
    return found


def commits(found: Sequence[Span]) -> str | None:
    """Each in turn, as in "ab12… -> cd34…"."""
    named = [span.commit or "(no commit)" for span in found]
    distinct = [name for n, name in enumerate(named) if n == 0 or name != named[n - 1]]
    return " -> ".join(distinct) if any(span.commit for span in found) else None


def has_inherited(registry: Registry, sig: str) -> bool:
    return disk.exists(registry.own_file(sig, "inherited.json"))


def note_inherited(registry: Registry, sig: str, found: Sequence[Span]) -> None:
    files.write_record(registry.own_file(sig, "inherited.json"), {"spans": list(map(vars, found))})
