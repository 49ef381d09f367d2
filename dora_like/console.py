"""Messages for people. They go to stderr, so that stdout holds only what was asked for."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

# Not compiled here, since every command would pay for it and few meet such text.
_CONTROL = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_PROGRESS_DELAY = 0.5  # Seconds. A step that is quicker than this shows nothing.
_PIPED_PROGRESS_EVERY = 10.0

verbose = False
_results: TextIO | None = None
_silent = False
_progress_on_screen = False


def printable(text: object) -> str:
    """One line in which control characters are spelt out, so that they cannot drive a terminal."""
    if (text := str(text)).isprintable():
        return text
    return re.sub(_CONTROL, lambda match: repr(match.group())[1:-1], text)


def cut(text: str, width: int) -> str:
    """From the middle, since paths and names often differ at their end."""
    left = (width - 1) // 2
    return text if len(text) <= width else f"{text[:left]}…{text[left + 1 - width :]}"


def is_fancy(stream: TextIO) -> bool:
    """Whether colours and cursor movements are welcome on this stream."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def reserve_stdout() -> None:
    """From now on, whatever else writes to stdout, such as the user's code, reaches stderr."""
    global _results
    sys.stdout.flush()
    _results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)


def results() -> TextIO:
    """The real stdout."""
    return _results or sys.stdout


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def say(message: str, label: str = "") -> None:
    """Print a message. Its later lines are aligned under the first."""
    if _silent:
        return
    _erase_progress()
    lines = [printable(line) for line in message.split("\n")]
    print(label + ("\n" + " " * len(label)).join(lines), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(message, "warning: ")


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    global _silent
    before, _silent = _silent, silent or _silent
    try:
        yield
    finally:
        _silent = before


class Progress:
    """A counter for a step that may take long: `with Progress("Reading") as p: p.advance()`."""

    def __init__(self, label: str, total: int | None = None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._fancy = is_fancy(sys.stderr)
        self._due = time.monotonic() + (_PROGRESS_DELAY if self._fancy else _PIPED_PROGRESS_EVERY)

    def advance(self, count: int = 1) -> None:
        global _progress_on_screen
        self._done += count
        if _silent or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (0.1 if self._fancy else _PIPED_PROGRESS_EVERY)
        text = f"{self._label}: {self._done:,}" + (f" of {self._total:,}" if self._total else "")
        if self._fancy:
            _progress_on_screen = True
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            say(text)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        _erase_progress()


def _erase_progress() -> None:
    global _progress_on_screen
    if _progress_on_screen:
        _progress_on_screen = False
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def confirm(question: str, flag: str = "--yes") -> bool:
    """Ask on stderr and read the answer from stdin. No answer is a no."""
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        say(f"\nNo answer. In a script, pass {flag}.")
    return answer.strip().lower() in ("y", "yes")
