"""One writer at a time for a file, among the threads and the processes of this host.

A preemption callback may push from its own thread, and a program's children may push too.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_threads = threading.RLock()
_held: set[str] = set()


@contextmanager
def taken(path: str) -> Iterator[bool]:
    """Yields whether another process may have written since our last turn. With no `path`, only
    threads take turns."""
    with _threads:
        if not path or path in _held:
            yield False
            return
        folder = None
        try:
            _held.add(path)  # First, or a signal handler that writes would wait for us.
            with suppress(OSError):  # A lock on a folder never reaches an NFS server.
                folder = os.open(os.path.dirname(path), os.O_RDONLY)
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield True
        finally:
            if folder is not None:
                with suppress(OSError):
                    fcntl.flock(folder, fcntl.LOCK_UN)  # A fork may keep the descriptor.
                os.close(folder)
            _held.discard(path)


def _forget() -> None:
    """In a fork, which lacks the thread that may have had the turn."""
    global _threads, _held
    _threads, _held = threading.RLock(), set()


os.register_at_fork(after_in_child=_forget)
