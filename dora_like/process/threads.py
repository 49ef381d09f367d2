"""Threads that leave signals to the main one."""

import signal
import threading
from collections.abc import Callable

_SENT_BY_OTHERS = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip


def start_without_signals(work: Callable[[], None]) -> threading.Thread:
    """The kernel gives a signal to any thread that will take it. If that is not the main one, a
    supervisor can learn of its program's end before the signal that caused it."""
    thread = threading.Thread(target=work, daemon=True)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SENT_BY_OTHERS)  # It inherits the mask.
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return thread
