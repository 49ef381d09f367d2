"""Following XPs until they end: quickly at first, then at a rate that suits a shared controller."""

import sys
import time
from collections.abc import Callable

from dora_like import console
from dora_like.backends.protocol import Unreachable
from dora_like.grid.submission import Submission
from dora_like.shepherd.send import QUEUE_FULL

_FIRST_PAUSE = 1.0
_BACK_OFF = 1.3
_PIPED_METRICS_EVERY = 300.0
_USUAL_PAUSE = {"slurm": 60.0, "local": 2.0}
_FULL_QUEUE_PAUSE = 60.0  # Seconds between tries, unless one of our own jobs makes room.


class Screen:
    """Redraws in place on a terminal. A pipe gets a new table when a state changes, and now and
    then for the metrics."""

    def __init__(self, jupyter: bool = False) -> None:
        self._jupyter, self._shown, self._lines = jupyter, "", 0
        self._states: object = None
        self._printed = 0.0
        self.redraws = console.is_fancy(sys.stdout) and not jupyter

    def is_due(self, states: object) -> bool:
        stale = time.monotonic() - self._printed > _PIPED_METRICS_EVERY
        if not (self.redraws or self._jupyter or stale or states != self._states):
            return False
        self._states, self._printed = states, time.monotonic()
        return True

    def show(self, text: str, footer: str = "") -> None:
        if self.redraws:
            text = "\n".join(filter(None, [text, footer]))
            back = f"\x1b[{self._lines}F" if self._lines else ""
            print(
                f"\r{back}" + text.replace("\n", "\x1b[K\n") + "\x1b[K\n\x1b[J", end="", flush=True
            )
            self._lines = text.count("\n") + 1
        elif text != self._shown:
            if self._jupyter:
                from IPython.display import clear_output

                clear_output(wait=True)
            print(("\n" if self._shown and not self._jupyter else "") + text, flush=True)
        self._shown = text


def follow(submission: Submission, draw: Callable[[str], None], minutes: float | None) -> None:
    """`draw` gets the line to show under the table. Returns once nothing more will happen."""
    pause, live_before, tried = _FIRST_PAUSE, _live(submission), time.monotonic()
    while any(sheep.may_change or sheep.orphans for sheep in submission.flock):
        on_slurm = any(sheep.job and sheep.job.backend == "slurm" for sheep in submission.flock)
        longest = minutes * 60 if minutes else _USUAL_PAUSE["slurm" if on_slurm else "local"]
        pause = min(pause, longest)
        draw(
            f"{time.strftime('%H:%M:%S')}, next look in {pause:.0f} s. Ctrl-C leaves jobs running."
        )
        time.sleep(pause)
        pause *= _BACK_OFF
        submission.observe(with_dropped=False)
        is_full = any(sheep.reason == QUEUE_FULL for sheep in submission.flock)
        live = _live(submission)
        if (
            not is_full
            or live < live_before
            or not live
            or time.monotonic() - tried > _FULL_QUEUE_PAUSE
        ):
            tried = time.monotonic()
            try:
                with console.silenced():
                    submission.tend()
            except Unreachable:
                submission.observe(with_dropped=False)
        live_before = _live(submission)


def _live(submission: Submission) -> int:
    return sum(bool(sheep.live_ids) for sheep in submission.flock)
