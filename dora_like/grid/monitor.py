"""Following XPs until they end: quickly at first, then at a rate that suits a shared controller."""

import io
import os
import re
import sys
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr

from dora_like import console
from dora_like.backends.protocol import Unreachable
from dora_like.grid.submission import Submission
from dora_like.grid.view import View
from dora_like.registry.states import State
from dora_like.shepherd.plan import parents_first
from dora_like.shepherd.send import QUEUE_FULL
from dora_like.shepherd.sheep import Sheep

_FIRST_PAUSE = 1.0
_BACK_OFF = 1.3
_PIPED_METRICS_EVERY = 300.0
_USUAL_PAUSE = {"slurm": 60.0, "local": 2.0}
_FULL_QUEUE_PAUSE = 60.0  # Seconds between tries, unless one of our own jobs makes room.
_RESIZE_POLL = 0.25
# From the second column, since tmux adds the screen to its history if it is erased from the corner.
_ERASE_BELOW = "\r\x1b[K\x1b[C\x1b[J\r"
_COLOR = re.compile(r"\x1b\[[\d;]*m")


class Screen:
    """Redraws in place on a terminal. A pipe gets a new table when a state changes, and now and
    then for the metrics."""

    def __init__(self, view: View, jupyter: bool = False) -> None:
        self._view, self._jupyter, self._shown = view, jupyter, ""
        self._redraws = console.is_fancy(sys.stdout) and not jupyter
        self._messages = io.StringIO()
        self._states: object = None
        self._printed = 0.0

    @contextmanager
    def messages_above(self) -> Iterator[None]:
        """What goes to stderr waits for the next table, which would otherwise overwrite it."""
        try:
            shared = self._redraws and sys.stderr.isatty()
            with redirect_stderr(self._messages if shared else sys.stderr):
                yield
        finally:
            sys.stderr.write(self._take_messages())

    def _take_messages(self) -> str:
        text = self._messages.getvalue()
        self._messages.seek(0)
        self._messages.truncate()
        return text

    def show_for(self, flock: Sequence[Sheep], seconds: float) -> None:
        end, drawn_at = time.monotonic() + seconds, None
        while True:
            size = os.get_terminal_size(sys.stdout.fileno()) if self._redraws else ()
            if size != drawn_at:
                drawn_at, clock = size, time.strftime("%H:%M:%S")
                left = max(end - time.monotonic(), 0)
                self.show(flock, f"{clock}, next look in {left:.0f} s. Ctrl-C leaves jobs running.")
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, _RESIZE_POLL))

    def show(self, flock: Sequence[Sheep], footer: str = "") -> None:
        """With no footer, it is the last table, and is shown whole."""
        if self._redraws:
            text = self._view.text(flock, fit_height=bool(footer)) + (footer and f"\n{footer}")
            back = f"\x1b[{_height(self._shown)}F" if self._shown else ""
            print(f"{back}{_ERASE_BELOW}{self._take_messages()}{text}\n", end="", flush=True)
            self._shown = text
            return
        states = [(sheep.status, sheep.reason) for sheep in flock]
        stale = time.monotonic() - self._printed > _PIPED_METRICS_EVERY
        if footer and not (self._jupyter or stale or states != self._states):
            return
        self._states, self._printed = states, time.monotonic()
        if (text := self._view.text(flock)) != self._shown:
            if self._jupyter:
                from IPython.display import clear_output

                clear_output(wait=True)
            print(("\n" if self._shown and not self._jupyter else "") + text, flush=True)
        self._shown = text


def _height(text: str) -> int:
    """In the window as it is now: lines that were drawn for a wider one have wrapped."""
    columns = os.get_terminal_size(sys.stdout.fileno()).columns or sys.maxsize
    widths = (
        sum(1 + (unicodedata.east_asian_width(sign) in "WF") for sign in line)
        for line in _COLOR.sub("", text).split("\n")
    )
    return sum(max(width - 1, 0) // columns + 1 for width in widths)


def follow(submission: Submission, screen: Screen | None, minutes: float | None) -> None:
    """Returns once nothing more will happen."""
    pause, tried = _FIRST_PAUSE, time.monotonic()
    with screen.messages_above() if screen else nullcontext():
        while may_progress(submission):
            on_slurm = any(sheep.job and sheep.job.backend == "slurm" for sheep in submission.flock)
            longest = minutes * 60 if minutes else _USUAL_PAUSE["slurm" if on_slurm else "local"]
            pause, live_before = min(pause, longest), _live(submission)
            screen.show_for(submission.flock, pause) if screen else time.sleep(pause)
            pause *= _BACK_OFF
            submission.observe(with_dropped=False)
            is_full = any(sheep.reason == QUEUE_FULL for sheep in submission.flock)
            has_room = not is_full or _live(submission) < max(live_before, 1)
            if has_room or time.monotonic() - tried > _FULL_QUEUE_PAUSE:
                tried = time.monotonic()
                tend(submission)
        if screen:
            screen.show(submission.flock)


def tend(submission: Submission) -> None:
    was_outdated = bool(submission.outdated)
    try:
        with console.silenced():
            submission.tend()
    except Unreachable:
        submission.observe(with_dropped=False)
    if submission.outdated and not was_outdated:
        console.warn(
            "the grid has been run with other settings since. This command leaves the XPs that\n"
            f"changed alone. `xp grid {submission.name}` sends those that are waiting."
        )


def may_progress(submission: Submission) -> bool:
    """A WAITING XP moves only if this command can send it, once its parents have completed."""
    observed = submission.observed
    moving = {sig for sig, s in observed.items() if s.may_change and s.status is not State.WAITING}
    for one in parents_first(submission.wanted):
        sig = one.xp.sig
        can_send = observed[sig].status is State.WAITING and sig not in submission.outdated
        late = (p for p in one.parents if observed[p].status is not State.COMPLETED)
        if can_send and moving.issuperset(late):
            moving.add(sig)
    return any(sheep.xp.sig in moving or sheep.orphans for sheep in submission.flock)


def _live(submission: Submission) -> int:
    return sum(bool(sheep.live_ids) for sheep in submission.flock)
