"""The readers' part of an attempt: they follow its files as it runs, and once more at its end."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dora_like.errors import XPError
from dora_like.process.signals import start_without_signals
from dora_like.readers import state
from dora_like.registry.attempts import Attempt
from dora_like.registry.history_files import writer_of
from dora_like.registry.store import Registry

if TYPE_CHECKING:
    from dora_like.readers.copier import Copier

_PAUSE = 2  # Seconds between two looks.
_BUSY_SHARE = 0.015  # Of a core. Where looking costs more, the pauses grow.


def _has_pushes(registry: Registry, attempt: Attempt) -> bool:
    with suppress(XPError):
        return state.has_pushes(state.history_of(registry, attempt.sig), writer_of(attempt.folder))
    return True


def _copier(registry: Registry, attempt: Attempt) -> "Copier":
    from dora_like.readers.copier import Copier

    return Copier(registry, attempt)


def begin(registry: Registry, attempt: Attempt) -> None:
    """Read the earlier attempts' files again if `metrics` has changed, before the program runs."""
    if attempt.number > 1 and registry.dora.metrics and not attempt.start.forced:
        from dora_like.readers import again

        with suppress(XPError, OSError):
            again.update_before(registry, attempt)


@contextmanager
def following(
    registry: Registry, attempt: Attempt, after_look: Callable[[], None] | None = None
) -> Iterator[None]:
    """Copy new rows in a thread, for as long as the program has pushed none."""
    ended = threading.Event()

    def follow() -> None:
        copier, pushes, pause = None, False, float(_PAUSE)
        while not ended.wait(pause):
            began = time.thread_time()
            if not (pushes := pushes or _has_pushes(registry, attempt)):
                copier = copier or _copier(registry, attempt)
                copier.look()
            elif not after_look:
                return
            if after_look:
                after_look()
            pause = min(max(_PAUSE, (time.thread_time() - began) / _BUSY_SHARE), pause * 1.5, 60)

    thread = start_without_signals(follow)
    try:
        yield
    finally:
        ended.set()
        thread.join()


def copy_the_rest(registry: Registry, attempt: Attempt, completed: bool) -> None:
    """Once the attempt's program has ended."""
    if not _has_pushes(registry, attempt):
        _copier(registry, attempt).look(ended=True, completed=completed)
