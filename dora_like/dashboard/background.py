"""Work that must keep neither the keys nor the end of the program waiting."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from textual.message_pump import MessagePump

from dora_like import console
from dora_like.errors import XPError
from dora_like.process.tracebacks import one_line

T = TypeVar("T")


def in_words(error: Exception) -> str:
    return " ".join((str(error) if isinstance(error, XPError) else one_line(error)).split("\n"))


class Background(Generic[T]):
    """Does one thing at a time, and of those that wait, only the newest. `show` gets the result
    on the app's own thread, and `fail` the words of an error.

    Textual's workers would not do: it waits for them as it exits, and `squeue` can hang.
    """

    def __init__(
        self, app: MessagePump, show: Callable[[T], Any], fail: Callable[[str], Any]
    ) -> None:
        self._app, self._show, self._fail = app, show, fail
        self._next: Callable[[], T] | None = None
        self.is_busy = False

    def ask(self, work: Callable[[], T]) -> None:
        if self.is_busy:
            self._next = work
        else:
            self.is_busy = True
            console.restart_silence()  # Or any step of half a second would announce itself.
            threading.Thread(target=self._do, args=(work,), daemon=True).start()

    def _do(self, work: Callable[[], T]) -> None:
        try:
            self._app.call_later(self._deliver, self._show, work())
        except Exception as error:
            self._app.call_later(self._deliver, self._fail, in_words(error))

    def _deliver(self, to: Callable[[Any], Any], result: Any) -> None:
        waiting, self._next, self.is_busy = self._next, None, False
        if waiting:
            self.ask(waiting)
        to(result)
