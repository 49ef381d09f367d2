"""Starting one agent on each host, over ssh, mpirun or srun, and ending them together.

An agent's stdin is its lifeline. It carries JSON lines: `{"env": ...}` first, `{}` as a heartbeat,
and `{"end": ..., "reason": ...}` to end the run. An agent that loses it ends its workers.
"""

import json
import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from dora_like import console, env
from dora_like.elastic.hosts import Host
from dora_like.errors import XPError

# Python needs these in order to start, so over ssh they go in the command. Others may be secrets.
_TO_START = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
FORWARDED = (
    *_TO_START, "VIRTUAL_ENV", "CONDA_PREFIX", "OMP_NUM_THREADS", "HYDRA_FULL_ERROR", "NCCL_*",
    "GLOO_*", "TORCH_*", "PYTORCH_*", "UCX_*", "FI_*",
)  # fmt: skip
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=10")
_HEARTBEAT = 2  # Seconds, as are the two below.
_LONGEST_SILENCE = 120
_STRAGGLER_WAIT = 10


def forwarded(more: Sequence[str]) -> dict[str, str]:
    ours = [variable.name for variable in env.ALL if not variable.internal]
    patterns = [*FORWARDED, *ours, *more, *env.FORWARD_ENV.get()]
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.isidentifier() and any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def commands(
    launcher: str,
    hosts: Sequence[Host],
    agent: Callable[[Sequence[Host]], list[str]],
    variables: dict[str, str],
    options: Sequence[str],
) -> list[list[str]]:
    """`agent(hosts)` is the command that these hosts run."""
    if launcher == "slurm":
        size, names = len(hosts), ",".join(host.name for host in hosts)
        shape = [
            f"--nodes={size}",
            f"--ntasks={size}",
            "--ntasks-per-node=1",
            f"--nodelist={names}",
        ]
        export = "--export=" + ",".join(["HOME", "USER", *variables])
        return [
            ["srun", *shape, "--kill-on-bad-exit", "--unbuffered", export, *options, *agent(hosts)]
        ]
    if launcher == "openmpi":
        export_flags = [word for name in variables for word in ("-x", name)]
        programs = [[":", "-n", "1", "-H", h.name, *export_flags, *agent([h])] for h in hosts]
        words = [word for program in programs for word in program][1:]
        # An agent that is bound to one core would hold all its workers there.
        return [["mpirun", "--bind-to", "none", *options, *words]]
    start = ["env", *(f"{name}={variables[name]}" for name in _TO_START if name in variables)]
    ssh = ["ssh", *options, *(f"-o{option}" for option in _SSH_OPTIONS), "-T"]
    return [
        agent([host])
        if host.name in ("localhost", os.uname().nodename)
        else [*ssh, host.name, "exec " + shlex.join([*start, *agent([host])])]
        for host in hosts
    ]


def supervise(
    started: Sequence[list[str]],
    hosts: Sequence[Host],
    variables: dict[str, str],
    min_nodes: int,
    patience: float,
) -> int:
    """Run the commands to their end. The first one's status is the run's."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: signals.append(number))
    children: list[subprocess.Popen[bytes]] = []
    try:
        for command in started:
            children.append(_start(command))
        _tell(children, {"env": variables})
        ending = _watch(children, hosts, min_nodes, signals)
        if ending:
            _tell(children, ending)
            _wait(children[:1], patience + _STRAGGLER_WAIT, lambda: len(signals) > 1)
        code = children[0].poll()
        _tell(children, {"end": "failed", "reason": "the first host has ended"} if code else {})
        _wait(children, _STRAGGLER_WAIT, lambda: len(signals) > 1)
    finally:
        for child in children:
            child.terminate()
    if signals:
        return 128 + signals[0]
    return code if code is not None and code >= 0 else 1


def _start(command: list[str]) -> "subprocess.Popen[bytes]":
    try:
        # A session of its own keeps Ctrl-C from it, so that the agents end in good order.
        return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    except OSError as error:
        raise XPError(
            f"cannot run {command[0]}: {error.strerror}. Install it, or choose another --launcher."
        ) from None


def _watch(
    children: Sequence["subprocess.Popen[bytes]"],
    hosts: Sequence[Host],
    min_nodes: int,
    signals: list[int],
) -> dict[str, str] | None:
    """Until the first command ends, or there is a reason to end it."""
    gone: set[str] = set()
    while not signals:
        _wait(children[:1], _HEARTBEAT, lambda: bool(signals))
        for child, host in zip(children, hosts, strict=False):
            if child.poll() == 255 and child.args[0] == "ssh" and host.name not in gone:  # type: ignore[index]
                console.warn(f"ssh could not reach {host.name} ({host.origin}), or lost it.")
            if child.returncode:
                gone.add(host.name)
        if children[0].returncode is not None:
            return None
        if len(hosts) - len(gone) < min_nodes:
            return {"end": "failed", "reason": f"lost {', '.join(sorted(gone))}"}
        _tell(children, {})
    return {"end": "cancelled", "reason": f"the launcher got {signal.Signals(signals[0]).name}"}


def _wait(
    children: Sequence["subprocess.Popen[bytes]"], seconds: float, enough: Callable[[], bool]
) -> None:
    deadline = time.monotonic() + seconds
    while any(c.poll() is None for c in children) and time.monotonic() < deadline and not enough():
        time.sleep(0.05)


def _tell(children: Sequence["subprocess.Popen[bytes]"], message: dict[str, Any]) -> None:
    for child in children:
        with suppress(OSError):
            if child.stdin:
                child.stdin.write(json.dumps(message).encode() + b"\n")


def lifeline() -> Iterator[dict[str, Any]]:
    """The agent's side: each message from the launcher, until it is lost."""
    descriptor, pending = os.dup(0), b""
    while select.select([descriptor], [], [], _LONGEST_SILENCE)[0]:
        if not (chunk := os.read(descriptor, 1 << 16)):
            return
        *lines, pending = (pending + chunk).split(b"\n")
        yield from map(json.loads, lines)
