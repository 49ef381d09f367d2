"""Waiting that no signal can miss. Python runs a handler only once a blocking call has returned, if
the signal came just before that call or went to another thread."""

import os
import select
import signal
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_LONGEST_SLEEP = 1  # Seconds. Whoever started this process may have blocked SIGCHLD.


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
    """Returns what `poll` gives once a child has ended. Handlers run on time meanwhile."""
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
