"""Receiving signals reliably, in a process that forks, has threads or waits for a child."""

import os
import select
import signal
from collections.abc import Callable
from functools import cache
from threading import Thread, Timer, get_ident
from typing import TypeVar

_IN_A_FORK = {
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR2: signal.SIG_IGN,  # Slurm may warn every process of a job.
}
_FORK_HOOKS_TIME = 0.05  # Seconds.
_held: dict[int, set[signal.Signals]] = {}  # By the thread that is forking.

_SENT_BY_OTHERS = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip

T = TypeVar("T")
_LONGEST_SLEEP = 1  # Seconds. Whoever started this process may have blocked SIGCHLD.


class OwnHandler:
    """Calls `handle` in the process that made it. Forks do not keep it.

    multiprocessing ends its children with SIGTERM. With a Python handler, a child misses one that
    comes while it starts, just before a blocking call, or in native code. Its parent then waits
    for ever.
    """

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


def start_without_signals(work: Callable[[], None]) -> Thread:
    """The kernel gives a signal to any thread that will take it. If that is not the main one, a
    supervisor can learn of its program's end before the signal that caused it."""
    thread = Thread(target=work, daemon=True)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SENT_BY_OTHERS)  # It inherits the mask.
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return thread


def do_nothing(_number: int, _frame: object) -> None:
    """A signal handler for a process that reads its signals from a pipe."""


def signals_to_pipe() -> tuple[int, int]:
    """The pipe gets the number of each signal that has a handler, and SIGCHLD gets one."""
    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    signal.signal(signal.SIGCHLD, do_nothing)
    return readable, writable


def wait_for_child(poll: Callable[[], T | None]) -> T:
    """Return what `poll` gives once a child has ended. Handlers run on time meanwhile.

    A plain wait would not do. If a signal comes just before a blocking call, or goes to another
    thread, Python runs its handler only once that call has returned.
    """
    handler, earlier_pipe = signal.getsignal(signal.SIGCHLD), signal.set_wakeup_fd(-1)
    readable, writable = signals_to_pipe()
    try:
        while (ended := poll()) is None:
            if select.select([readable], [], [], _LONGEST_SLEEP)[0]:
                os.read(readable, 1024)
        return ended
    finally:
        signal.signal(signal.SIGCHLD, handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(readable)
        os.close(writable)
