"""What an attempt does to the work that it finds, as seen in the XP's files and rows."""

import os
import re
import stat
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from dora_like.registry import disk, files, journal, pushes, spares, work
from dora_like.registry.attempts import Attempt
from dora_like.registry.history import History, spare_name
from dora_like.registry.rows import Row, decode_lines, encode_line, flatten, take_step
from dora_like.registry.steps import nested
from dora_like.registry.store import Registry

Stamps = dict[str, tuple[int, int]]  # Each file's size and time, by its path in the XP's folder.
EVALUATION = "evaluation"  # The group for an evaluation's values of the training's metrics.
_FOUND, _MADE = "found.json", "evaluated.json"


@dataclass
class Found:
    """The work as an attempt found it. `usual` are the metrics of the training's commonest row."""

    attempt: int
    stamps: Stamps
    trainings: list[str] = field(default_factory=list)  # The files that are the training's.
    metrics: list[str] = field(default_factory=list)
    usual: list[str] = field(default_factory=list)
    usual_rows: int = 0
    journal: str = ""  # The history's file, if it has a spare.
    modes: dict[str, int] = field(default_factory=dict)  # Of the files that are read-only now.


@dataclass
class _Made:
    stamps: Stamps


def stamps(registry: Registry, sig: str) -> Stamps:
    """Return those of the XP's work. Logs, empty files and what we derive are no part of it."""
    top, found = registry.folder(sig), {}
    names = [name for name in work.program_names(registry, sig) if name != registry.dora.history]
    while names:
        name = names.pop()
        if os.path.basename(name).startswith(".") or name.endswith(".log"):
            continue
        with suppress(OSError):
            mode = os.lstat(f"{top}/{name}").st_mode
            if stat.S_ISDIR(mode):
                names += [f"{name}/{inner}" for inner in disk.listing(f"{top}/{name}")]
            elif stat.S_ISREG(mode) and (status := disk.status(f"{top}/{name}")).st_size:
                found[name] = status.st_size, status.st_mtime_ns
    return found


def of_the_training(registry: Registry, sig: str, attempt_folder: str, now: Stamps) -> Stamps:
    """Return those of `now` from before this attempt, except the history and evaluations' files."""
    began, made = disk.status(f"{attempt_folder}/start.json").st_mtime_ns, _made(registry, sig)
    return {
        name: stamp
        for name, stamp in now.items()
        if stamp[1] <= began and made.get(name) != stamp and not _is_history(registry, name)
    }


def _made(registry: Registry, sig: str) -> Stamps:
    stored = files.read_if_sound(_Made, registry.own_file(sig, _MADE))
    return stored.stamps if stored else {}


def note_made_by_evaluations(registry: Registry, sig: str, found: Found) -> None:
    """Record that the files that are not the training's are an evaluation's to replace."""
    made = {
        name: stamp
        for name, stamp in stamps(registry, sig).items()
        if name not in found.trainings and not _is_history(registry, name)
    }
    if made:
        files.write_record(registry.own_file(sig, _MADE), {"stamps": made})


def _is_history(registry: Registry, name: str) -> bool:
    return name.startswith(os.path.splitext(registry.dora.history)[0] + ".")


def _history(registry: Registry, sig: str) -> History:
    return History(f"{registry.folder(sig)}/{registry.dora.history}")


def note_metrics(registry: Registry, sig: str, attempts: Sequence[Attempt], found: Found) -> None:
    """Add to `found` the names in the rows that no evaluation has pushed."""
    evaluations = {(sig, one.number) for one in attempts if not one.has_trained}
    spans = pushes.spans(registry, sig, attempts)
    firsts = [span.first_row for span in spans]
    is_trainings = [True, *((span.sig, span.attempt) not in evaluations for span in spans)]
    kinds = Counter(
        tuple(flatten(row))
        for number, row in enumerate(_history(registry, sig).rows())
        if row and is_trainings[bisect_right(firsts, number)]
    )
    found.metrics = sorted({name for kind in kinds for name in kind if not name.startswith("xp.")})
    for usual, count in kinds.most_common(1):
        found.usual, found.usual_rows = [name for name in usual if name in found.metrics], count


def write_found(registry: Registry, sig: str, found: Found) -> None:
    files.write_record(registry.own_file(sig, _FOUND), vars(found))


def read_found(xp_folder: files.PathLike) -> Found | None:
    return files.read_if_sound(Found, f"{xp_folder}/.xp/{_FOUND}")


def forget_found(registry: Registry, sig: str) -> None:
    with suppress(OSError):
        os.unlink(registry.own_file(sig, _FOUND))


def changed_since(registry: Registry, sig: str, found: Found) -> list[str]:
    """Return the files that were changed, added or deleted."""
    before, now = found.stamps, stamps(registry, sig)
    return sorted(name for name in {*before, *now} if before.get(name) != now.get(name))


def has_trained(registry: Registry, attempt: Attempt, found: Found, changed: list[str]) -> bool:
    """Return True if the attempt saved a model as the training does, or went on with its curve.

    One row of the training's metrics is no sign, since an evaluation may push it too.
    """
    written = [name for name in changed if not _is_history(registry, name)]
    models = {_unnumbered(name) for name in found.trainings if _may_be_a_model(name)}
    if any(name.startswith("checkpoints/") or _unnumbered(name) in models for name in written):
        return True
    if not found.usual:
        return not models and any(not spares.is_note(name) for name in written)
    first = pushes.first_row(attempt.folder)
    rows = [] if first is None else _history(registry, attempt.sig).rows()[first:]
    counts = Counter(name for row in rows for name in flatten(row))
    enough = 2 if models or found.usual_rows > 1 else 1
    return all(counts[name] >= enough for name in found.usual)


def _may_be_a_model(name: str) -> bool:
    return not (spares.is_text(name) or "tfevents" in name)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def journal_in_use(registry: Registry, sig: str) -> str:
    """Return the path of the pushed rows, or else of those that were read, or else ""."""
    history = _history(registry, sig)
    return next(filter(disk.exists, (history.journal, history.copied)), "")


def _lines(path: str) -> list[str]:
    content = added.content if (added := journal.read(path, journal.Place())) else b""
    return [line.rstrip() for line in content.decode(errors="replace").split("\n") if line.strip()]


def _row(line: str) -> Row:
    return decode_lines(f"{line}\n".encode())[0] or {}


def make_rows_an_evaluations(
    registry: Registry, attempt: Attempt, found: Found, spare: str
) -> int | None:
    """Bring back the history in `spare`, and add the attempt's rows as an evaluation's would be.

    Return the number of rows, or None if the attempt has left the history as it was.
    """
    path, first = journal_in_use(registry, attempt.sig), pushes.first_row(attempt.folder)
    if first is None or not path or not (before := _lines(spare)):
        return None
    known, taken, added = set(before), frozenset(found.metrics), []
    for line in _lines(path)[first:]:
        if line not in known and (row := _row(line)):
            step = take_step(row)
            added.append(encode_line(beside_the_training(row, taken), step))
    journal.replace(path, [*before, *added])
    pushes.forget(attempt.folder)
    if added:
        pushes.note(attempt.folder, len(before))
    return len(before) + len(added)


def beside_the_training(row: Row, taken: frozenset[str]) -> Row:
    """Return an evaluation's row, in which the training's metrics have names of their own."""
    if taken.isdisjoint(flat := flatten(row)):
        return row
    return nested({f"{EVALUATION}.{k}" if k in taken else k: v for k, v in flat.items()})


def withdraw_rows(registry: Registry, attempt: Attempt) -> None:
    """Set aside the rows of an unfinished evaluation that began to train.

    A program that counts its epochs by its rows would skip them later.
    """
    path = _history(registry, attempt.sig).journal
    first = pushes.first_row(attempt.folder)
    lines = _lines(path) if first else []
    if not any(EVALUATION in _row(line) for line in lines[first:]):
        return
    journal.replace(spare_name(path, "dropped"), lines[first:])
    journal.replace(path, lines[:first])
    pushes.forget(attempt.folder)
