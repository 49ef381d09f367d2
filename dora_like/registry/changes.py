"""What an attempt does to the work that it finds, as seen in the XP's files and rows."""

import os
import stat
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from dora_like.registry import disk, files, journal, pushes, spares, work
from dora_like.registry.attempts import Attempt
from dora_like.registry.history import History, spare_name
from dora_like.registry.rows import decode_lines, flatten
from dora_like.registry.store import Registry

Stamps = dict[str, tuple[int, int]]  # Each file's size and time, by its path in the XP's folder.
EVALUATION = "evaluation"  # The group for an evaluation's values of the training's metrics.
_FOUND = "found.json"


@dataclass
class Found:
    """The work as an attempt found it. `usual` are the metrics of the training's commonest row."""

    attempt: int
    stamps: Stamps
    metrics: list[str] = field(default_factory=list)
    usual: list[str] = field(default_factory=list)
    modes: dict[str, int] = field(default_factory=dict)  # Of the files that are read-only now.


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


def of_the_training(registry: Registry, sig: str, attempts: Sequence[Attempt]) -> Stamps:
    """Return the files that an evaluation must leave, given the attempts up to its own.

    Those are the ones from before the first of the latest evaluations. The history is not among
    them, since an evaluation adds to it.
    """
    last = max((n for n, one in enumerate(attempts) if not one.start.evaluates), default=-1)
    began = disk.status(f"{attempts[last + 1].folder}/start.json").st_mtime_ns
    return {
        name: stamp
        for name, stamp in stamps(registry, sig).items()
        if stamp[1] <= began and not _is_history(registry, name)
    }


def _is_history(registry: Registry, name: str) -> bool:
    return name.startswith(os.path.splitext(registry.dora.history)[0] + ".")


def _history(registry: Registry, sig: str) -> History:
    return History(f"{registry.folder(sig)}/{registry.dora.history}")


def note_metrics(registry: Registry, sig: str, attempts: Sequence[Attempt], found: Found) -> None:
    """Add to `found` the names in the rows that no evaluation has pushed."""
    evaluations = {(sig, one.number) for one in attempts if one.start.evaluates}
    spans = pushes.spans(registry, sig, attempts)
    firsts = [span.first_row for span in spans]
    is_trainings = [True, *((span.sig, span.attempt) not in evaluations for span in spans)]
    kinds = Counter(
        tuple(flatten(row))
        for number, row in enumerate(_history(registry, sig).rows())
        if row and is_trainings[bisect_right(firsts, number)]
    )
    found.metrics = sorted({name for kind in kinds for name in kind})
    found.usual = list(max(kinds, key=kinds.__getitem__, default=()))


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
    """Return True if the attempt saved a model, or pushed all that the training usually does."""
    written = [name for name in changed if not _is_history(registry, name)]
    if not found.usual:
        return any(not spares.is_note(name) for name in written)
    for name in written:
        if name.startswith("checkpoints/") or (name in found.stamps and not spares.is_text(name)):
            return True
    first = pushes.first_row(attempt.folder)
    rows = [] if first is None else _history(registry, attempt.sig).rows()[first:]
    return {name for row in rows for name in flatten(row)}.issuperset(found.usual)


def withdraw_rows(registry: Registry, attempt: Attempt) -> None:
    """Set aside the rows of an unfinished evaluation that began to train.

    A program that counts its epochs by its rows would skip them later.
    """
    path = _history(registry, attempt.sig).journal
    first = pushes.first_row(attempt.folder)
    if not first or not (added := journal.read(path, journal.Place())):
        return
    if not any(EVALUATION in (row or {}) for row in decode_lines(added.content)[first:]):
        return
    lines = [line.rstrip() for line in added.content.decode().split("\n") if line.strip()]
    journal.replace(spare_name(path, "dropped"), lines[first:])
    journal.replace(path, lines[:first])
    pushes.forget(attempt.folder)
