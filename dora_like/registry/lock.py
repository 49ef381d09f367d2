"""The registry's lock. It is made of hard links, so it works on NFS and Lustre.

A dead holder's lock clears at once on its own host, and after `_LIFETIME` from any other.
"""

import logging
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flufl.lock import Lock, LockState, NotLockedError, TimeOutError

from dora_like import console
from dora_like.errors import XPError
from dora_like.registry.files import cannot_write

_LIFETIME = 40  # Seconds. Long enough to ride out a stalled disk, and clocks that differ a little.
_RENEW_EVERY = 5
_ANNOUNCE_AFTER = 2

_in_process = threading.RLock()
_held: dict[Path, Lock] = {}

logging.getLogger("flufl.lock").disabled = True  # It logs every busy lock as an error.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with _in_process:
        if folder in _held:
            yield
            return
        lock = _held[folder] = _acquire(folder)
        released = threading.Event()
        renewer = threading.Thread(target=_renew, args=(lock, released), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            del _held[folder]
            released.set()
            renewer.join()
            with suppress(OSError):
                lock.unlock(unconditionally=True)


def check_still_held(folder: Path) -> None:
    """A process that was paused for long has lost the lock, and what it observed is out of date."""
    if not _held[folder].is_locked:
        raise XPError(f"this command was paused, and lost the lock on {folder}. Run it again.")


def _acquire(folder: Path) -> Lock:
    lock = Lock(str(folder / ".lock"), lifetime=_LIFETIME)
    announce_at = time.monotonic() + _ANNOUNCE_AFTER
    try:
        os.makedirs(folder, exist_ok=True)
        while True:
            with suppress(TimeOutError):
                lock.lock(timeout=0)
                return lock
            with suppress(FileNotFoundError):
                _break_if_abandoned(lock)
            if time.monotonic() > announce_at:
                with suppress(NotLockedError, ValueError):
                    host, pid, _ = lock.details
                    console.say(f"Waiting for process {pid} on {host}, which has the registry.")
                announce_at = float("inf")
            time.sleep(random.uniform(0.02, 0.3))
    except OSError as error:
        with suppress(OSError):
            os.unlink(lock.claimfile)
        raise cannot_write(folder, error) from None


def _break_if_abandoned(lock: Lock) -> None:
    """flufl's own breaking can remove a lock that another waiter has just taken, and leaves a
    damaged one for ever. Here only the waiter that removes the holder's link removes the lock."""
    if not _is_abandoned(lock):
        return
    seen = os.stat(lock.lockfile)
    links = [
        entry.path
        for entry in os.scandir(os.path.dirname(lock.lockfile))
        if entry.name.startswith(".lock|") and entry.inode() == seen.st_ino
    ]
    # Asked again, now that the link has a name: a later holder may have the same inode.
    if not _is_abandoned(lock):
        return
    if links and os.path.samefile(links[0], lock.lockfile):
        os.unlink(links[0])
        os.unlink(lock.lockfile)
    elif not links and time.time() - os.stat(lock.lockfile).st_ctime > _RENEW_EVERY:
        os.unlink(lock.lockfile)  # The waiter that won has died too.


def _is_abandoned(lock: Lock) -> bool:
    # The lock's modification time is when it expires.
    return lock.state is LockState.stale or os.stat(lock.lockfile).st_mtime <= time.time()


def _renew(lock: Lock, released: threading.Event) -> None:
    while not released.wait(_RENEW_EVERY):
        with suppress(NotLockedError, OSError):
            lock.refresh()
