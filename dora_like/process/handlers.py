"""Signal handlers for a program's own process, which its forks do not keep.

multiprocessing ends its children with SIGTERM. With a Python handler, a child misses one that comes
while it starts, just before a blocking call, or in native code. Its parent then waits for ever.
"""

import os
import signal
from collections.abc import Callable
from functools import cache
from threading import Timer, get_ident

_IN_A_FORK = {
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR2: signal.SIG_IGN,  # Slurm may warn every process of a job.
}
_FORK_HOOKS_TIME = 0.05  # Seconds.
_held: dict[int, set[signal.Signals]] = {}  # By the thread that is forking.


class OwnHandler:
    """Calls `handle` in the process that made it."""

    def __init__(self, handle: Callable[[int], None]) -> None:
        self._handle, self._pid = handle, os.getpid()
        _watch_forks()

    def __call__(self, number: int, _frame: object) -> None:
        if os.getpid() != self._pid:  # A fork has kept the program's handler, which calls ours.
            if number != signal.SIGUSR2:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
        elif get_ident() in _held:
            _repeat_after_fork(number)
        else:
            self._handle(number)


@cache
def _watch_forks() -> None:
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_drop_handlers)


def _handled() -> set[signal.Signals]:
    return {number for number in _IN_A_FORK if isinstance(signal.getsignal(number), OwnHandler)}


def _hold() -> None:
    """Python discards the signals that a fork takes before its first line."""
    held = _held[get_ident()] = set()
    if handled := _handled():
        # Ctrl-C waits too, or it could end `_release` before its first line.
        held |= {*handled, signal.SIGINT} - signal.pthread_sigmask(signal.SIG_BLOCK, ())
        signal.pthread_sigmask(signal.SIG_BLOCK, held)


def _release() -> None:
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _held.get(get_ident(), ()))
    except KeyboardInterrupt:
        _repeat_after_fork(signal.SIGINT)
    finally:
        _held.pop(get_ident(), None)


def _repeat_after_fork(number: int) -> None:
    """Python drops what a handler raises in a fork's hooks, and the program would go on."""
    Timer(_FORK_HOOKS_TIME, signal.pthread_kill, (get_ident(), number)).start()


def _drop_handlers() -> None:
    for number in _handled():
        signal.signal(number, _IN_A_FORK[number])
    _release()
