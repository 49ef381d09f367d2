"""What an attempt outside a job does to the work that it finds, as seen in the XP's files."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from dora_like.registry import disk, files, journal, pushes, work
from dora_like.registry.attempts import Attempt
from dora_like.registry.history import History, spare_name
from dora_like.registry.rows import decode_lines, flatten
from dora_like.registry.store import Registry

Stamps = dict[str, tuple[int, int]]  # Each file's size and time, by its path in the XP's folder.
_FOUND = "found.json"


@dataclass
class _Found:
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


def of_the_training(registry: Registry, sig: str, attempts: Sequence[Attempt]) -> Stamps:
    """Return the files that an evaluation must leave, given the attempts up to its own.

    Those are the ones from before the first of the latest evaluations. The history is not among
    them, since an evaluation adds to it.
    """
    last = max((n for n, one in enumerate(attempts) if not one.start.evaluates), default=-1)
    began = disk.status(f"{attempts[last + 1].folder}/start.json").st_mtime_ns
    history = os.path.splitext(registry.dora.history)[0] + "."
    return {
        name: stamp
        for name, stamp in stamps(registry, sig).items()
        if stamp[1] <= began and not name.startswith(history)
    }


def note_found(registry: Registry, sig: str, found: Stamps) -> None:
    if found:
        files.write_record(registry.own_file(sig, _FOUND), {"stamps": found})


def changed_since(registry: Registry, attempt: Attempt) -> list[str] | None:
    """Return the files that the attempt has changed, or None if it found no work.

    An evaluation may add files, and append to any.
    """
    found = files.read_if_sound(_Found, registry.own_file(attempt.sig, _FOUND))
    if found is None:
        return None
    before, now = found.stamps, stamps(registry, attempt.sig)
    changed = sorted(name for name in {*before, *now} if before.get(name) != now.get(name))
    if not attempt.start.evaluates:
        return changed
    return [n for n in changed if n in before and now.get(n, (0, 0))[0] <= before[n][0]]


def forget_found(registry: Registry, sig: str) -> None:
    with suppress(OSError):
        os.unlink(registry.own_file(sig, _FOUND))


def withdraw_rows(registry: Registry, attempt: Attempt) -> None:
    """Set aside the rows of an unfinished evaluation, if they would pass for the training's."""
    path = History(f"{registry.folder(attempt.sig)}/{registry.dora.history}").journal
    first = pushes.first_row(attempt.folder)
    if not first or not (added := journal.read(path, journal.Place())):
        return
    rows = [flatten(row or {}) for row in decode_lines(added.content)]
    if set().union(*rows[:first]).isdisjoint(set().union(*rows[first:])):
        return
    lines = [line.rstrip() for line in added.content.decode().split("\n") if line.strip()]
    journal.replace(spare_name(path, "dropped"), lines[first:])
    journal.replace(path, lines[:first])
    pushes.forget(attempt.folder)
