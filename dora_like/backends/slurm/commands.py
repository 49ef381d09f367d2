"""Running a Slurm command, and telling a refusal from a controller that does not answer."""

import errno
import os
import pwd
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, NamedTuple

from dora_like import console
from dora_like.backends.protocol import NotInstalled, Unclear, Unreachable
from dora_like.errors import XPError

_TIMEOUT = 120  # Seconds. Slurm's own time-outs come first, unless a wrapper or a disk hangs.
IDS_PER_COMMAND = 5000
_NOT_REACHED = (
    "unable to contact slurm controller", "rate limit exceeded", "standby mode",
    "connection refused",
)  # fmt: skip
_UNCONFIGURED = ("could not establish a configuration source", "unable to process configuration")
# At MaxJobCount, sbatch says this and tries again for two minutes.
CLUSTER_FULL = "sleeping and retrying"
_NO_ANSWER = (
    "socket timed out", "zero bytes were transmitted", "unexpected message received",
    "connection reset", "connection timed out", "communication connection failure",
    "send failure", "receive failure", "shutdown failure",
)  # fmt: skip
_REDIRECTS = (
    "SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_TIME_FORMAT", "SLURM_CLUSTERS",
)  # fmt: skip


class Refused(XPError):
    """Slurm answered, and said no."""


class Address(NamedTuple):
    """How a command reaches a cluster. By default it is the one that this shell is set up for."""

    remote: str = ""  # For --clusters.
    conf: str | None = None  # For SLURM_CONF. Empty unsets it.


HERE = Address()


def run(program: str, *arguments: str, at: Address = HERE, timeout: float = _TIMEOUT) -> str:
    """The command's output, which no variable of the user's can change or redirect."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_REDIRECTS)}
    environment["SLURM_BITSTR_LEN"] = "0"  # Or long ranges of indices are cut.
    if at.conf is not None:
        environment.pop("SLURM_CONF", None)
        environment.update({"SLURM_CONF": at.conf} if at.conf else {})
    flags = [f"--clusters={at.remote}"] if at.remote else []
    return execute([program, *flags, *arguments], environment, timeout=timeout)[0]


def execute(
    command: list[str], environment: Mapping[str, str], stdin: str = "", timeout: float = _TIMEOUT
) -> tuple[str, str]:
    """What it wrote to stdout and to stderr, if it succeeded."""
    program = command[0]
    status, output, errors = _communicate(command, environment, stdin, timeout)
    if status == 0 and not _hides_a_failure(program, errors):
        return output, errors
    said = errors or output.strip()
    message = f"{program} said: {_tidy(said, program) or f'exit status {status}'}"
    if CLUSTER_FULL in said and not output.strip():
        raise Refused(message)
    if status < 0 or any(words in said.lower() for words in _NO_ANSWER):
        raise Unclear(message)
    if any(words in said.lower() for words in _UNCONFIGURED):
        raise NotInstalled(message)
    if any(words in said.lower() for words in _NOT_REACHED):
        raise Unreachable(message)
    raise Refused(message)


def _communicate(
    command: list[str], environment: Mapping[str, str], stdin: str, timeout: float
) -> tuple[int, str, str]:
    from subprocess import PIPE, Popen, TimeoutExpired

    try:
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
    except OSError as error:
        kind = NotInstalled if error.errno in (errno.ENOENT, errno.EACCES) else Unreachable
        raise kind(f"cannot run {command[0]}: {error.strerror}.") from None
    errors: list[str] = []

    def listen(stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                errors.append(line.decode(errors="replace"))
                if CLUSTER_FULL in errors[-1]:
                    _kill_with_children(process.pid)

    listener = threading.Thread(target=listen, args=(process.stderr,), daemon=True)
    process.stderr = None
    listener.start()
    with process, console.Progress(f"Waiting for {command[0]}"):
        try:
            output = process.communicate(os.fsencode(stdin), timeout)[0]
        except TimeoutExpired:
            raise Unclear(f"{command[0]} did not answer within {timeout:g} s.") from None
        finally:
            if process.returncode is None:
                _kill_with_children(process.pid)
        listener.join(timeout)
    return process.returncode, output.decode(errors="replace"), "".join(errors).strip()


def _kill_with_children(pid: int) -> None:
    """The command may be a site's wrapper around the real one."""
    import psutil

    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def _hides_a_failure(program: str, said: str) -> bool:
    """A wrapper that ends in a pipe loses the exit status, and every job would seem gone."""
    lines = said.lower().splitlines() if program in ("squeue", "sacct", "scancel") else []
    return any("error" in line and w in line for line in lines for w in _NOT_REACHED + _NO_ANSWER)


def ask(*command: str, at: Address = HERE) -> str:
    """For a query, any failure means that we do not know."""
    try:
        return run(*command, at=at)
    except (Refused, Unclear) as error:
        raise Unreachable(str(error)) from None


def repeatable(*command: str, at: Address = HERE) -> str:
    """For a command that is harmless to run twice, so that `patiently` may."""
    try:
        return run(*command, at=at)
    except Unclear as error:
        raise Unreachable(str(error)) from None


def _tidy(said: str, program: str) -> str:
    lines = (line.removeprefix(f"{program}: ").removeprefix("error: ") for line in said.split("\n"))
    return console.cut("; ".join(line.strip() for line in lines if line.strip()), 2000)


def user_flag(users: set[str]) -> list[str]:
    """Slurm passes over a name that this machine does not know, and its jobs would seem gone."""
    try:
        for user in users:
            if not user.isdecimal():
                pwd.getpwnam(user)
    except KeyError:
        return []
    return [f"--user={','.join(sorted(users))}"]
