"""Asking a program to save and leave.

A signal handler only sets a flag, since saving inside one can deadlock. The flag is a byte in a
pipe, so that a supervisor can set it too, and a thread can wait for it.
"""

import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

SIGNALS = (signal.SIGUSR2, signal.SIGTERM)
Callback = TypeVar("Callback", bound=Callable[[], Any])

_pipe: tuple[int, int] | None = None
_callbacks: list[Callable[[], Any]] = []
_callback_thread: Any = None
_program = 0  # The pid of a job's program.
_heeded = False
_listened_to = False


def should_stop() -> bool:
    """Whether any rank was asked to stop. In a process group, every rank must call it."""
    global _heeded
    _listen()
    stop = is_requested()
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        device = "cuda" if dist.get_backend() == "nccl" else "cpu"
        votes = sys.modules["torch"].tensor([int(stop)], device=device)
        dist.all_reduce(votes)
        stop = bool(votes.item())
    if stop:
        _heeded = True
        request_stop()
    return stop


def on_preemption(callback: Callback) -> Callback:
    """Call `callback()` once, in a thread of this rank, when the job is about to be interrupted."""
    global _callback_thread
    import threading

    _listen()
    _callbacks.append(callback)
    if _callback_thread is None or not _callback_thread.is_alive():
        _callback_thread = threading.Thread(target=_run_callbacks, args=(flag()[0],), daemon=True)
        _callback_thread.start()
    return callback


def _run_callbacks(readable: int) -> None:
    global _heeded
    _wait_readable(readable, None)
    _heeded = True
    while _callbacks:
        try:
            _callbacks.pop(0)()
        except Exception:
            sys.excepthook(*sys.exc_info())


def finish_callbacks() -> None:
    """Wait for callbacks that are due, so that a program that returns does not cut them short."""
    if _callback_thread and is_requested():
        _callback_thread.join()


def flag() -> tuple[int, int]:
    """The pipe. Call this before a fork to share it with the child."""
    global _pipe
    if _pipe is None:
        _pipe = os.pipe()
    return _pipe


def request_stop() -> None:
    if not is_requested():
        os.write(flag()[1], b"!")


def is_requested() -> bool:
    return _wait_readable(flag()[0], 0)


def _wait_readable(descriptor: int, milliseconds: int | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(milliseconds))


def is_listened_to() -> bool:
    """Whether the program has called `should_stop` or `on_preemption`."""
    return _listened_to


def was_heeded() -> bool:
    """Whether the program has seen that it was asked to stop."""
    return _heeded


def has_own_handler() -> bool:
    """Such a program may cut its work short without asking `should_stop`."""
    ours = (signal.SIG_DFL, signal.SIG_IGN, _on_sigterm)
    return any(signal.getsignal(number) not in ours for number in SIGNALS)


def enter_job() -> None:
    """For a program under a supervisor, which sets the flag for it.

    Slurm may signal every process of a job. Subprocesses inherit "ignore", and no handler.
    """
    global _program
    _program = os.getpid()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def _listen() -> None:
    """Until now SIGTERM has ended the program at once, even one that hangs in native code."""
    global _listened_to
    _listened_to = True
    if _program == os.getpid() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # Not the main thread.
            signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, _frame: FrameType | None) -> None:
    if os.getpid() != _program:  # A fork. multiprocessing ends its children with SIGTERM.
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    elif not is_requested():  # The supervisor decides: another rank may have failed.
        os.kill(os.getppid(), number)
