"""Signal handlers for a program's own process, which its forks do not keep.

multiprocessing ends its children with SIGTERM. With a Python handler, a child misses one that comes
while it starts, just before a blocking call, or in native code. Its parent then waits for ever.
"""

import os
import signal
from _thread import get_ident
from collections.abc import Callable
from functools import cache

_IN_A_FORK = {
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR2: signal.SIG_IGN,  # Slurm may warn every process of a job.
}
_held: dict[int, set[signal.Signals]] = {}  # By the thread that is forking.


class OwnHandler:
    """Calls `handle` in the process that made it."""

    def __init__(self, handle: Callable[[int], None]) -> None:
        self._handle, self._pid = handle, os.getpid()
        _watch_forks()

    def __call__(self, number: int, _frame: object) -> None:
        if os.getpid() == self._pid:
            self._handle(number)
        elif number != signal.SIGUSR2:  # A fork has kept the program's handler, which calls ours.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


@cache
def _watch_forks() -> None:
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_drop_handlers)


def _handled() -> set[signal.Signals]:
    return {number for number in _IN_A_FORK if isinstance(signal.getsignal(number), OwnHandler)}


def _hold() -> None:
    """Python discards the signals that a fork takes before its first line."""
    _held[get_ident()] = _handled() - signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.pthread_sigmask(signal.SIG_BLOCK, _held[get_ident()])


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _held.pop(get_ident(), ()))


def _drop_handlers() -> None:
    for number in _handled():
        signal.signal(number, _IN_A_FORK[number])
    _release()
