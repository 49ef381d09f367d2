"""Making sure that no process of a job outlives it."""

import os
import signal
import sys
from contextlib import suppress

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, number)


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, so that `kill_descendants` finds it."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return  # The usual case, which needs no psutil.
    import psutil

    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)
