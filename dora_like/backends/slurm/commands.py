"""Running a Slurm command, and telling a refusal from a controller that does not answer."""

import os
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from dora_like import console, env
from dora_like.backends.protocol import Unclear, Unreachable
from dora_like.errors import XPError

T = TypeVar("T")
_TIMEOUT = 120  # Seconds. Slurm's own time-outs come first, unless a wrapper or a disk hangs.
_NOT_REACHED = (
    "unable to contact slurm controller", "rate limit exceeded", "standby mode",
    "could not establish a configuration source", "connection refused",
)  # fmt: skip
_NO_ANSWER = (
    "socket timed out", "zero bytes were transmitted", "unexpected message received",
    "connection reset", "connection timed out", "communication connection failure",
    "send failure", "receive failure", "shutdown failure",
)  # fmt: skip
_CHANGES_OUTPUT = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_TIME_FORMAT")


class Refused(XPError):
    """Slurm answered, and said no."""


def run(
    *command: str,
    stdin: str = "",
    environment: Mapping[str, str] | None = None,
    timeout: float = _TIMEOUT,
) -> str:
    """The command's output."""
    import subprocess

    if environment is None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_CHANGES_OUTPUT)}
        environment["SLURM_BITSTR_LEN"] = "0"  # Or long ranges of indices are cut.
    try:
        done = subprocess.run(
            command, input=os.fsencode(stdin), capture_output=True, env=environment, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise Unclear(f"{command[0]} did not answer within {timeout:g} s.") from None
    except OSError as error:
        raise Unreachable(f"cannot run {command[0]}: {error.strerror}.") from None
    output = done.stdout.decode(errors="replace")
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode == 0 and not _hides_a_failure(command[0], said):
        return output
    said = said or output.strip()
    message = f"{command[0]} said: {_tidy(said, command[0]) or f'exit status {done.returncode}'}"
    if done.returncode < 0 or any(words in said.lower() for words in _NO_ANSWER):
        raise Unclear(message)
    if any(words in said.lower() for words in _NOT_REACHED):
        raise Unreachable(message)
    raise Refused(message)


def _hides_a_failure(program: str, said: str) -> bool:
    """A wrapper that ends in a pipe loses the exit status, and every job would seem gone."""
    lines = said.lower().splitlines() if program in ("squeue", "sacct", "scancel") else []
    return any("error" in line and w in line for line in lines for w in _NOT_REACHED + _NO_ANSWER)


def ask(*command: str) -> str:
    """For a query, any failure means that we do not know."""
    try:
        return run(*command)
    except (Refused, Unclear) as error:
        raise Unreachable(str(error)) from None


def patiently(call: Callable[[], T], patience: float | None = None) -> T:
    """Repeat, backing off, a call that did not reach the controller. Never an unclear one."""
    patience = env.SLURM_PATIENCE.get() if patience is None else patience
    deadline, pause = time.monotonic() + patience, 1.0
    while True:
        try:
            return call()
        except Unreachable as error:
            if isinstance(error, Unclear) or time.monotonic() + pause > deadline:
                raise
            if pause == 1:
                console.say(f"{error}\nTrying again for up to {patience:g} s.")
        time.sleep(pause)
        pause = min(pause * 2, 15)


def _tidy(said: str, program: str) -> str:
    lines = (line.removeprefix(f"{program}: ").removeprefix("error: ") for line in said.split("\n"))
    return "; ".join(line.strip() for line in lines if line.strip())[-600:]
