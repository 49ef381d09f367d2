"""What SIGTERM, SIGUSR2 and SIGHUP do to a program that has no job's supervisor."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dora_like.distrib import stop


class Terminated(SystemExit):
    """Raised so that the attempt gets an outcome. No `number`: only another rank had a signal."""

    def __init__(self, number: int | None) -> None:
        super().__init__(128 + (number or signal.SIGTERM))
        self.signal = signal.Signals(number).name if number else ""


@contextmanager
def signals_obeyed(may_save: Callable[[], bool] = lambda: False) -> Iterator[list[int]]:
    """A signal raises `Terminated`, or asks the program to stop if it `may_save`. Yields a list
    that gets the signals of the second kind."""
    pid = os.getpid()
    asked: list[int] = []

    def obey(number: int, _frame: object) -> None:
        if os.getpid() != pid:
            if number != signal.SIGUSR2:  # multiprocessing ends its children with SIGTERM.
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
        elif number in stop.SIGNALS and (asked or may_save()):
            asked.append(number)
            stop.request_stop()
        else:
            signal.signal(number, signal.SIG_DFL)
            raise Terminated(number)

    numbers = [n for n in (*stop.SIGNALS, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    with suppress(ValueError):  # Not the main thread.
        for number in numbers:
            signal.signal(number, obey)
    try:
        yield asked
    finally:
        for number in numbers:
            if signal.getsignal(number) is obey:
                signal.signal(number, signal.SIG_DFL)
