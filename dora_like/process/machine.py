"""Naming a process so that a later one with the same pid is not taken for it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha1

_DNS_PATIENCE = 1.0  # Seconds.


def hostname() -> str:
    return os.uname().nodename


@cache
def address_of(host: str) -> str:
    """Nothing if it has none, or if DNS is slow to say: every caller has another way."""
    import socket
    import threading

    found = [""]

    def ask() -> None:
        with suppress(OSError):
            found.append(socket.gethostbyname(host))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_DNS_PATIENCE)
    # As it leaves, it takes the resolver's lock, and a fork at that moment would hold it for ever.
    while not thread.is_alive() and os.path.exists(f"/proc/self/task/{thread.native_id}"):
        os.sched_yield()
    return found[-1]


def username() -> str:
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def process_started(pid: int) -> str:
    """`BOOT/NAMESPACE/START` for a live process, and nothing for a dead one."""
    if not os.path.exists("/proc/self/stat"):
        return _started_without_proc(pid)
    try:
        # Not psutil's create_time, which moves when the clock is adjusted.
        with open(f"/proc/{pid}/stat", "rb") as file:
            stat = file.read().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "" if stat[0] in b"ZX" else f"{_pid_space()}/{stat[19].decode()}"


@cache
def fingerprint() -> str:
    """Words that stay with this machine when its name changes, as a laptop's does: one for this
    boot, and one for its network cards. A container's network makes it another machine."""
    words, network = [], ""
    with suppress(OSError):
        network = str(os.stat("/proc/self/ns/net").st_ino)
        words.append(f"{_pid_space()}/{network}")
    # A card's second digit says whether its address was made up, and so may be another's too.
    cards = sorted(card for card in _cards() if card.strip("0:") and card[1] in "048c")
    if cards:
        words.append(sha1(repr([cards, network]).encode(), usedforsecurity=False).hexdigest()[:16])
    return " ".join(words)


def _cards() -> Iterator[str]:
    if not os.path.isdir("/sys/class/net"):
        import psutil

        entries = (entry for each in psutil.net_if_addrs().values() for entry in each)
        yield from (entry.address for entry in entries if entry.family == psutil.AF_LINK)
        return
    for name in os.listdir("/sys/class/net"):
        with suppress(OSError), open(f"/sys/class/net/{name}/address") as file:
            yield file.read().strip()


def is_here(host: str, machine_then: str = "") -> bool:
    return host == hostname() or any(word in fingerprint().split() for word in machine_then.split())


def is_alive(host: str, pid: int, started: str, machine_then: str = "") -> bool | None:
    """None if that cannot be told from here."""
    if not is_here(host, machine_then):
        return None
    if now := process_started(pid):
        if now == started:
            return True
    elif _is_hidden(pid):
        return None
    boot, namespace, _ = started.split("/") if started.count("/") == 2 else ("", "", "")
    our_boot, our_namespace, _ = process_started(os.getpid()).split("/")
    # A container can share the host's name and see other pids.
    return None if boot == our_boot and namespace != our_namespace else False


def _is_hidden(pid: int) -> bool:
    """Login nodes often mount /proc so that it shows only one's own processes."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError) and not os.path.exists(f"/proc/{pid}")
    return False


def _pid_space() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read(8)}/{os.stat('/proc/self/ns/pid').st_ino}"


def _started_without_proc(pid: int) -> str:
    import psutil

    try:
        process = psutil.Process(pid)
        return "" if process.status() == psutil.STATUS_ZOMBIE else f"//{process.create_time()}"
    except psutil.Error:
        return ""
