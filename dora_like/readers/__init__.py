"""The metrics that a program writes in its own way, copied into its history as they appear."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dora_like.errors import XPError
from dora_like.process.signals import start_without_signals
from dora_like.registry.attempts import Attempt
from dora_like.registry.history import History
from dora_like.registry.store import Registry

_PAUSE = 2  # Seconds between two looks.
_BUSY_SHARE = 0.015  # Of a core. Where looking costs more, the pauses grow.


def _has_pushes(registry: Registry, attempt: Attempt) -> bool:
    with suppress(XPError):
        return History(f"{registry.folder(attempt.sig)}/{registry.dora.history}").has_pushes()
    return True


@contextmanager
def following(
    registry: Registry, attempt: Attempt, after_look: Callable[[], None] | None = None
) -> Iterator[None]:
    """Copy new rows in a thread, for as long as the program has pushed none."""
    ended = threading.Event()

    def follow() -> None:
        copier, has_pushes, pause = None, False, float(_PAUSE)
        while not ended.wait(pause):
            began = time.thread_time()
            if not (has_pushes := has_pushes or _has_pushes(registry, attempt)):
                from dora_like.readers.copier import Copier

                copier = copier or Copier(registry, attempt)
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
        from dora_like.readers.copier import Copier

        Copier(registry, attempt).look(ended=True, completed=completed)
