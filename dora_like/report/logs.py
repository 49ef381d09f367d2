"""Printing and following an XP's log."""

import codecs
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from dora_like import console
from dora_like.errors import XPError
from dora_like.registry import disk
from dora_like.registry.store import Registry
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep

_TAIL_BYTES = 1 << 14
_POLL = 0.2
_LONGEST_PAUSE = 30  # Seconds between two looks at the job's state.
# Colours are kept. Other sequences could retitle the terminal or write to its clipboard.
_UNSAFE = re.compile(r"\x1b(?!\[[\d;]*[mK])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f\x80-\x9f]")


def _path(sheep: Sheep, rank: int | None) -> Path | None:
    return sheep.log if rank is None else sheep.log_of(rank)


def _copy(path: Path, start: int) -> int:
    """Returns where it stopped: before a character that is only half written."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with open(path, "rb") as file:
        file.seek(start)
        while chunk := file.read(1 << 20):
            text = decoder.decode(chunk)
            sys.stdout.write(_UNSAFE.sub("?", text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
        return file.tell() - len(decoder.getstate()[0])


def show(sheep: Sheep, rank: int | None) -> None:
    """By default, the log of the rank that is to blame."""
    path = _path(sheep, rank)
    if path is None or not disk.refresh(path):
        which = "" if rank is None else f" for rank {rank}"
        raise XPError(f"XP {sheep.xp.sig} has no log{which}. It is {sheep.status}.")
    _copy(path, 0)


def tail(sheep: Sheep, rank: int | None, look: Callable[[], Sheep] | None = None) -> None:
    """Follow the log, across requeues, until the XP ends. `look` gives the XP as it is now."""
    observer = Observer(Registry(sheep.xp.dora))
    places: dict[Path, int] = {}
    pause, look_at, said = 1.0, time.monotonic() + 1, ""
    while True:
        path = sheep.log_of(rank or 0) if places else _path(sheep, rank)
        state = " ".join(filter(None, [sheep.status, sheep.reason and f"({sheep.reason})"]))
        if path and disk.refresh(path):
            if path not in places:
                console.say(f"==> {path} <==")
            with suppress(FileNotFoundError):  # The XP may be cleared meanwhile.
                start = places.get(path, max(path.stat().st_size - _TAIL_BYTES, 0))
                places[path] = disk.despite_replacement(partial(_copy, path, start))
        elif sheep.may_change and said != state:
            console.say(f"XP {sheep.xp.sig} is {(said := state)}. Waiting for its log.")
        if not sheep.may_change:
            return None if places or look else show(sheep, rank)
        time.sleep(_POLL)
        if time.monotonic() > look_at:
            sheep = look() if look else observer.observe([sheep.xp])[0]
            pause = min(pause * 1.3, _LONGEST_PAUSE)
            look_at = time.monotonic() + pause
