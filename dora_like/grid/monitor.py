"""Following XPs until they end: quickly at first, then at a rate that suits a shared controller."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

from dora_like import console
from dora_like.backends.protocol import Unreachable
from dora_like.graphs import once_each
from dora_like.grid.submission import Submission
from dora_like.grid.view import View
from dora_like.registry.causes import Cause
from dora_like.registry.states import State
from dora_like.shepherd.plan import parents_first
from dora_like.shepherd.sheep import Sheep

if TYPE_CHECKING:
    from rich.live import Live

_FIRST_PAUSE = 1.0
_BACK_OFF = 1.3
_PIPED_METRICS_EVERY = 300.0
_FULL_QUEUE_PAUSE = 60.0  # Seconds between tries, unless one of our own jobs makes room.
_RESIZE_POLL = 0.25


class Screen(ExitStack):
    """Redraws in place on a terminal, with messages above. A pipe gets the table first and
    last, and the changes between. A plain terminal gets a new table for each change."""

    def __init__(self, view: View, jupyter: bool = False) -> None:
        super().__init__()
        self._view, self._jupyter, self._shown = view, jupyter, ""
        self._redraws = console.is_fancy(sys.stdout) and not jupyter and all(_window())
        self._live: Live | None = None
        self._states: object = None
        self._printed = 0.0

    def show_for(self, flock: Sequence[Sheep], seconds: float) -> None:
        if not self._redraws:
            states = [(sheep.status, sheep.reason) for sheep in flock]
            is_stale = time.monotonic() - self._printed > _PIPED_METRICS_EVERY
            if self._jupyter or is_stale or states != self._states:
                self._states = states
                if self._shown and not (self._jupyter or sys.stdout.isatty()):
                    self._printed = time.monotonic()
                    print(self._view.changes(flock), end="", flush=True)
                else:
                    self.show_whole(flock)
            time.sleep(seconds)
            return
        end, drawn_for = time.monotonic() + seconds, None
        while drawn_for is None or time.monotonic() < end:
            if _window() != drawn_for:
                drawn_for, clock = _window(), time.strftime("%H:%M:%S")
                left = max(end - time.monotonic(), 0)
                footer = f"{clock}, next look in {left:.0f} s. Ctrl-C leaves jobs running."
                self._redraw(f"{self._view.text(flock, fit_height=True)}\n{footer}", drawn_for)
            time.sleep(min(max(end - time.monotonic(), 0), _RESIZE_POLL))

    def _redraw(self, text: str, window: os.terminal_size) -> None:
        # rich takes 60 ms to import, which piped output is spared.
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            terminal = Console(file=sys.stdout, soft_wrap=True, color_system="truecolor")
            live = Live(console=terminal, auto_refresh=False, redirect_stderr=sys.stderr.isatty())
            self._live = self.enter_context(live)
            terminal.show_cursor(True)  # Or a kill would leave it hidden.
        elif window.columns < self._live.console.width:  # The lines have wrapped, out of reach.
            self._live.console.clear()
        self._live.console.size = window
        self._live.update(Text.from_ansi(text, no_wrap=True, overflow="crop"), refresh=True)

    def show_whole(self, flock: Sequence[Sheep]) -> None:
        if self._live:
            self._live.transient = True
            self.close()
        self._printed = time.monotonic()
        if (text := self._view.text(flock)) != self._shown:
            if self._jupyter:
                from IPython.display import clear_output

                clear_output(wait=True)
            print(("\n" if self._shown and not self._jupyter else "") + text, flush=True)
        self._shown = text


def _window() -> os.terminal_size:
    """Not rich's, which believes a COLUMNS that was exported in another window."""
    return os.get_terminal_size(sys.stdout.fileno())


def follow(submission: Submission, screen: Screen | None, minutes: float | None) -> None:
    """Returns once nothing more will happen."""
    pause, tried = _FIRST_PAUSE, time.monotonic()
    with screen or nullcontext():
        while may_progress(submission):
            used = {sheep.job.backend for sheep in submission.flock if sheep.job}
            usual = (submission.shepherd.observer.backend(name).poll_seconds for name in used)
            longest = minutes * 60 if minutes else max(usual, default=_FIRST_PAUSE)
            pause, live_before = min(pause, longest), _live(submission)
            if screen:
                screen.show_for(submission.rows, pause)
            else:
                time.sleep(pause)
            pause *= _BACK_OFF
            console.restart_silence()
            submission.observe(with_dropped=False)
            is_full = any(sheep.cause is Cause.QUEUE_FULL for sheep in submission.flock)
            has_room = not is_full or _live(submission) < max(live_before, 1)
            if has_room or time.monotonic() - tried > _FULL_QUEUE_PAUSE:
                tried = time.monotonic()
                tend(submission)
        if screen:
            screen.show_whole(submission.rows)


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

    @once_each
    def will_be_free(parents: tuple[str, ...]) -> bool:
        return moving.issuperset(p for p in parents if observed[p].status is not State.COMPLETED)

    for one in parents_first(submission.wanted):
        sig = one.xp.sig
        can_send = observed[sig].may_be_sent and sig not in submission.outdated
        if can_send and will_be_free(one.parents):
            moving.add(sig)
    if any(sheep.xp.sig in moving or sheep.orphans for sheep in submission.flock):
        return True
    record = submission.record if submission.is_whole else None
    return bool(record and record.searches.are_under_way(observed))


def _live(submission: Submission) -> int:
    return sum(bool(sheep.live_ids) for sheep in submission.flock)
