"""The other runs whose work an attempt has read. versions/startup/sources.py sees the reads."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dora_like.registry import files, used
from dora_like.registry.attempts import Attempt, WorkRead
from dora_like.versions.startup.sources import COMPLETED, series_of, state_of


def of_attempts(attempts: Iterable[Attempt]) -> dict[str, WorkRead]:
    """Return them by SIG or SIG@N, with the time of the first read. The oldest attempt is first."""
    found: dict[str, WorkRead] = {}
    for attempt in attempts:
        for name, later in _of_attempt(attempt).items():
            first = found.get(name, later)
            found[name] = replace(first, files=_last_of_each_series([*first.files, *later.files]))
    return found


def _of_attempt(attempt: Attempt) -> dict[str, WorkRead]:
    if attempt.outcome and attempt.outcome.used:
        return attempt.outcome.sources
    lines = []
    with suppress(files.DamagedFile):
        lines = used.lines_of(attempt.folder)
        if (ended := Attempt.read(attempt.folder).outcome) and ended.used:  # Just now.
            return ended.sources
    return in_journal(lines, attempt.sig)


def in_journal(lines: Iterable[list[Any]], own: str) -> dict[str, WorkRead]:
    """A program's import may read the folder of the XP that it then runs, which is `own`."""
    by_name: dict[str, list[list[Any]]] = {}
    for line in lines:
        if line[0] == "source" and line[1] != own:
            by_name.setdefault(line[1], []).append(line[2:])
    return {name: _source(some) for name, some in sorted(by_name.items())}


def _source(lines: list[list[Any]]) -> WorkRead:
    reads = sorted((line for line in lines if line[2] is not None), key=lambda line: line[3])
    began = min(line[3] for line in reads or lines)
    if reads and all(state == COMPLETED for _, _, state, _ in reads):
        return WorkRead(began, had_completed=True)
    read = [(path, named, state) for path, named, state, _ in reads if state != COMPLETED]
    return WorkRead(began, files=_last_of_each_series(read))


def _last_of_each_series(read: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    """A program that evaluates each checkpoint as it appears is current if it read the last."""
    return list({(series_of(one[0]), one[1]): one for one in read}.values())


def is_as_read(source: WorkRead, folder: str) -> bool:
    """Return True if the program would read the same there today. A file that it was given by name
    may have been pruned since, but then nothing has taken its place."""
    return bool(source.files) and all(
        state and state_of(folder, path, named) in (state, *[""] * (path == named))
        for path, named, state in source.files
    )
