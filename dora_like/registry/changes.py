"""What an attempt does to the work that it finds, as seen in the XP's files."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from dora_like.registry import disk, files, work, working
from dora_like.registry.store import Registry

Stamps = dict[str, tuple[int, int]]  # Each file's size and time, by its path in the XP's folder.
_FOUND, _MADE = "found.json", "evaluated.json"


@dataclass
class Found:
    """The work as an attempt found it."""

    attempt: int
    stamps: Stamps
    trainings: list[str] = field(default_factory=list)  # The files that are the training's.
    modes: dict[str, int] = field(default_factory=dict)  # Of the files that are read-only now.


@dataclass
class _Made:
    stamps: Stamps


def stamps(registry: Registry, sig: str) -> Stamps:
    """Return those of the XP's work. Logs, empty files and what we derive are no part of it."""
    return dict(each_stamp(registry, sig))


def each_stamp(registry: Registry, sig: str) -> Iterator[tuple[str, tuple[int, int]]]:
    top = registry.folder(sig)
    names = [name for name in work.program_names(registry, sig) if name != registry.dora.history]
    is_borrowed = working.borrowed_test(top)
    while names:
        name = names.pop()
        if os.path.basename(name).startswith(".") or name.endswith(".log") or is_borrowed(name):
            continue
        with suppress(OSError):
            mode = os.lstat(f"{top}/{name}").st_mode
            if stat.S_ISDIR(mode):
                names += [f"{name}/{inner}" for inner in disk.listing(f"{top}/{name}")]
            elif stat.S_ISREG(mode) and (status := disk.status(f"{top}/{name}")).st_size:
                yield name, (status.st_size, status.st_mtime_ns)


def of_the_training(registry: Registry, sig: str, attempt_folder: str, now: Stamps) -> Stamps:
    """Return those of `now` from before this attempt, except the history and evaluations' files."""
    began, made = disk.status(f"{attempt_folder}/start.json").st_mtime_ns, _made(registry, sig)
    return {
        name: stamp
        for name, stamp in now.items()
        if stamp[1] <= began and made.get(name) != stamp and not is_history(registry, name)
    }


def _made(registry: Registry, sig: str) -> Stamps:
    stored = files.read_if_sound(_Made, registry.own_file(sig, _MADE))
    return stored.stamps if stored else {}


def note_made_by_evaluations(registry: Registry, sig: str, found: Found) -> None:
    """Record that the files that are not the training's are an evaluation's to replace."""
    made = {
        name: stamp
        for name, stamp in stamps(registry, sig).items()
        if name not in found.trainings and not is_history(registry, name)
    }
    if made:
        files.write_record(registry.own_file(sig, _MADE), {"stamps": made})


def is_history(registry: Registry, name: str) -> bool:
    return name.startswith(os.path.splitext(registry.dora.history)[0] + ".")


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
