"""Letting the processes of one host take turns at a file that they share.

Linux's NFS 4 client can stall for minutes if one process opens a file while another closes it. The
lock is on the file's folder. NFS keeps such a lock on the host, and opens a folder without state.
"""

from __future__ import annotations

import fcntl
import os
import time
from _thread import get_ident
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_PATIENCE = 10  # Seconds. The process whose turn it is may be stopped, as in a debugger.
_LONGEST_PAUSE = 0.02
_threads: set[int] = set()  # A signal's handler must not wait for the code that it interrupted.


@contextmanager
def turn_at(path: str) -> Iterator[None]:
    """Open and close the file meanwhile. Where the disk has no locks, go on without one."""
    with ExitStack() as stack:
        if get_ident() not in _threads:
            _threads.add(get_ident())
            stack.callback(_threads.discard, get_ident())
            with suppress(OSError):
                folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                stack.callback(_unlock, folder)
                _lock(folder)
        yield


def _lock(folder: int) -> None:
    pause, deadline = 0.0005, time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(pause := min(pause * 2, _LONGEST_PAUSE))


def _unlock(folder: int) -> None:
    """Closing is not enough, since another thread may have forked meanwhile."""
    with suppress(OSError):
        fcntl.flock(folder, fcntl.LOCK_UN)
