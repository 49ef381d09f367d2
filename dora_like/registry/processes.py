"""Naming a process so that a later one with the same pid is not taken for it."""

import os


def hostname() -> str:
    return os.uname().nodename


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


def is_alive(host: str, pid: int, started: str) -> bool | None:
    """None if that cannot be told from here."""
    if host != hostname():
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
