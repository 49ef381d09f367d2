"""This machine's GPUs and cores, shared between all of one user's queues.

A slot is a locked file on a local disk, so the kernel frees it when its last holder dies.
"""

import fcntl
import os

from dora_like import env
from dora_like.errors import XPError


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(env.LOCAL_CORES.get(), 0) or allowed or 1


def folder() -> str:
    # Not TMPDIR, which may differ between two terminals that must share the queue.
    path = env.LOCAL_DIR.get() or f"/tmp/dora_like-{os.getuid()}"
    os.makedirs(path, mode=0o700, exist_ok=True)
    if os.lstat(path).st_uid != os.getuid():
        raise XPError(f"{path} belongs to another user. Set XP_LOCAL_DIR to a folder of yours.")
    return path


class Pool:
    """Whoever has the turn gets the next free slots, so small jobs cannot starve a large one."""

    def __init__(self, kind: str, names: list[str]) -> None:
        self._prefix, self._names = f"{folder()}/{kind}-", names
        self._turn: int | None = None

    def take(self, count: int) -> dict[str, int] | None:
        """Slot names with their open files, or None if that many are not free yet."""
        if self._turn is None:
            self._turn = self._lock("turn")
            if self._turn is None:
                return None
        held: dict[str, int] = {}
        for name in self._names:
            if len(held) < count and (descriptor := self._lock(name)) is not None:
                held[name] = descriptor
        if len(held) < min(count, len(self._names)):
            release(held)
            return None
        self.give_up_turn()
        return held

    def give_up_turn(self) -> None:
        if self._turn is not None:
            os.close(self._turn)
        self._turn = None

    def _lock(self, name: str) -> int | None:
        descriptor = os.open(self._prefix + name.replace("/", "_"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor


def release(held: dict[str, int]) -> None:
    for descriptor in held.values():
        os.close(descriptor)
