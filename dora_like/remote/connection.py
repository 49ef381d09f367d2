"""One shared OpenSSH connection to a host, and rsync through it.

Only `open` logs in, with the user's own ssh settings, so a second factor is asked for once.
"""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import IO

from dora_like.errors import XPError
from dora_like.process import permissions
from dora_like.remote.script import for_any_shell
from dora_like.remote.settings import Remote

PATIENCE = 10  # Seconds, for a host to answer at all.
_KEPT_OPEN = "4h"
_ONLY_A_COMMAND = ("-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes")
_DESTINATION = ("user", "hostname", "port", "proxyjump", "proxycommand")


class Unreachable(XPError):
    """No connection could be made, or it was lost."""

    exit_code = 255  # As for ssh.


class Connection:
    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._socket = ""

    def open(self) -> None:
        """Take over the user's own shared connection, or ours, or else log in."""
        asked = _run(["ssh", "-G", "--", self.remote.host])
        if asked.returncode:
            raise self.unreachable(asked.stderr)
        config = dict(line.partition(" ")[::2] for line in os.fsdecode(asked.stdout).splitlines())
        # Not %C: it covers the jump host in newer releases, and `command` overrides that.
        name = sha256(ascii([config.get(key) for key in _DESTINATION]).encode()).hexdigest()[:20]
        ours = f"{_private_folder()}/{name}"
        if self._joins(config.get("controlpath", "")) or self._joins(ours):
            return
        with open(f"{ours}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._joins(ours):
                self._log_in(config)

    def command(self, script: str, terminal: bool = False) -> list[str]:
        """Runs this `sh` script there."""
        return [*self._ssh(terminal), for_any_shell(script)]

    def rsync(self, folder_script: str, names: Sequence[str], *words: str) -> tuple[int, bytes]:
        """Copy these files. `there:.` is the folder that the script enters. Gives rsync's status,
        and what it and ssh said."""
        # A banner from ~/.bashrc would spoil rsync's protocol, so all up to our mark is dropped.
        mark = os.urandom(8).hex()
        far = for_any_shell(f'{folder_script} && printf "\\n{mark}\\n" && exec "$@"')
        shell = (
            f'shift; {shlex.join([*self._ssh(False), f"{far} sh"])} "$@" | '
            f'{{ while read -r line; do [ "$line" = {mark} ] && exec cat; done; }}'
        )
        with tempfile.NamedTemporaryFile("w", dir=_private_folder()) as file:
            print(shell, file=file, flush=True)
            flags = ["--from0", "--files-from=-", "--checksum", "--perms", f"--rsh=sh {file.name}"]
            flags.append("--blocking-io")  # Or `cat` fails as soon as rsync falls behind.
            if masked := permissions.taking_away(permissions.umask()):  # --perms ignores it.
                flags.append(f"--chmod={masked}")
            listed = os.fsencode("".join(f"./{name}\0" for name in names))
            done = _run(["rsync", *flags, *words], listed)
        return done.returncode, done.stderr

    def is_open(self) -> bool:
        return self._joins(self._socket)

    def unreachable(self, said: bytes = b"") -> Unreachable:
        why = last_lines(said, 3) or f"no answer in {PATIENCE} s."
        remote = self.remote
        return Unreachable(
            f"cannot reach {remote.name}: {why}\nCheck that `ssh {remote.host}` works."
        )

    def lost(self) -> Unreachable:
        return Unreachable(
            f"the connection to {self.remote.name} was lost. Jobs that were submitted go on.\n"
            "Run the same command again: nothing will be submitted twice."
        )

    def _ssh(self, terminal: bool) -> list[str]:
        # With this ProxyCommand, ssh fails where it would otherwise log in again by itself.
        options = ["-o", "ControlMaster=no", "-o", "ProxyCommand=false", *_ONLY_A_COMMAND]
        options += ["-o", "LogLevel=ERROR", "-e", "none", "-tt" if terminal else "-T"]
        return ["ssh", "-S", self._socket, *options, "--", self.remote.host]

    def _joins(self, socket: str) -> bool:
        self._socket = socket
        check = ["ssh", "-S", socket, "-O", "check", "--", self.remote.host]
        return os.path.exists(socket) and _run(check).returncode == 0

    def _log_in(self, config: dict[str, str]) -> None:
        kept = config["controlpersist"] if config["controlpersist"] != "no" else _KEPT_OPEN
        options = ["ControlMaster=auto", f"ControlPersist={kept}"]
        if config["serveraliveinterval"] == "0":
            options.append(f"ServerAliveInterval={PATIENCE}")
        # This limit would also count the time that a user takes to log in to a jump host.
        if not (config.keys() & {"proxyjump", "proxycommand"} and sys.stderr.isatty()):
            options.append(f"ConnectTimeout={PATIENCE}")
        command = ["ssh", "-S", self._socket, "-f", "-N", *_ONLY_A_COMMAND]
        command += [*(f"-o{option}" for option in options), "--", self.remote.host]
        with tempfile.TemporaryFile("a+b") as said:  # Not a pipe: the connection outlives us.
            with subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=said,
                preexec_fn=_ignore_ctrl_c,
            ) as ssh:  # fmt: skip
                try:
                    _await_login(ssh, said)
                finally:
                    ssh.terminate()
            if ssh.returncode:
                said.seek(0)
                raise self.unreachable(said.read())


def _ignore_ctrl_c() -> None:
    """The ssh to a jump host stays in our process group, and would take the connection with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _await_login(ssh: "subprocess.Popen[bytes]", said: IO[bytes]) -> None:
    """A person may take any time over a second factor, once some host has answered."""
    deadline, shown = time.monotonic() + PATIENCE + 1, 0
    while time.monotonic() < deadline or _has_an_answer(ssh.pid):
        so_far = os.pread(said.fileno(), 1 << 16, shown)
        with suppress(subprocess.TimeoutExpired):
            ssh.wait(0.2)
            return
        if sys.stderr.isatty():  # ssh has gone on after these words, so they are instructions.
            shown += os.write(2, so_far)


def _has_an_answer(pid: int) -> bool:
    import psutil

    try:
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return any(one.status == "ESTABLISHED" for p in family for one in p.net_connections())
    except psutil.NoSuchProcess:  # It is just ending, and will say how.
        return True


def last_lines(said: bytes, count: int) -> str:
    lines = [line.strip() for line in said.decode(errors="replace").splitlines()]
    return "\n".join(list(filter(None, lines))[-count:])


def _run(command: list[str], stdin: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(command, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise XPError(f"remotes need the {command[0]} command. Install it here.") from None


def _private_folder() -> str:
    """Short, as a socket's path must be. Whoever can enter it can use the connection."""
    folder = f"{os.environ.get('XDG_RUNTIME_DIR') or '/tmp'}/dora_like-ssh-{os.getuid()}"
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise XPError(f"{folder} must be a folder that only you can enter. Remove it.")
    return folder
