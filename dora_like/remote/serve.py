"""The far side of a session: `xp --serve REQUEST DIR`. It forks, so that one process is left to
report how the command ended. session.py describes what the laptop sends."""

import io
import json
import os
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from dora_like import __version__, env
from dora_like.remote import script, trees
from dora_like.remote.sent import tree_of

_HEARTBEAT = 3600  # Seconds.


def serve(text: str, home: str) -> list[str]:
    """Returns only in the child, with the arguments of the command that it is to run."""
    request = json.loads(text)
    token, sent = request["token"], tree_of(env.CODE.get())
    tree = sent.top if sent else None
    if request["protocol"] != script.PROTOCOL:
        os.write(1, script.mark(token, "protocol", __version__))
        raise SystemExit(1)
    output = ""
    if request["output"]:
        output = os.path.join(os.path.realpath(tempfile.mkdtemp(prefix="xp-")), request["output"])
    for descriptor in _streams(request):
        os.write(descriptor, script.mark(token, "begin", __version__))
    stdin, feed = os.pipe()
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal's reaches both of us.
    if child := os.fork():
        os.close(stdin)
        _attend(request, child, feed, tree, output)
    signal.signal(signal.SIGINT, on_interrupt)
    if not request["terminal"]:
        os.setpgid(0, 0)
        os.dup2(stdin, 0)
        if not request["is_a_program"]:
            sys.stdin = io.TextIOWrapper(io.BufferedReader(_InputOnDemand(token)))
    os.close(stdin)
    os.close(feed)
    os.environ.pop(env.ON.name, None)
    os.environ.update(request["environment"])
    env.SITE.set(json.dumps(request["slurm"]))
    trees.enter(home, tree, request["folder"])
    argv = request["argv"]
    if output:  # The last one counts.
        argv.insert(argv.index("--") if "--" in argv else len(argv), f"--output={output}")
    sys.argv[1:] = argv
    return list(argv)


class _InputOnDemand(io.RawIOBase):
    """So that a command that asks nothing leaves the laptop's stdin to a shell loop or a pager."""

    def __init__(self, token: str) -> None:
        self._token, self._stdout = token, os.dup(1)  # --json moves descriptor 1.

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        if not select.select([0], [], [], 0)[0]:
            os.write(self._stdout, script.mark(self._token, "input"))
        return os.readv(0, [buffer])


def _streams(request: dict[str, Any]) -> list[int]:
    return [1] if request["terminal"] else [2, 1]


def _attend(
    request: dict[str, Any], child: int, feed: int, tree: str | None, path: str
) -> NoReturn:
    if not request["terminal"]:
        with suppress(OSError):  # It may have done so itself, and gone on.
            os.setpgid(child, child)
        threading.Thread(target=_listen, args=(request, child, feed), daemon=True).start()
    if tree:
        threading.Thread(target=_keep_in_use, args=(tree,), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    has_file = os.path.isfile(path)
    content = Path(path).read_bytes() if has_file else b""
    if path:
        shutil.rmtree(os.path.dirname(path))
    end = {"status": status if status >= 0 else 128 - status, "size": len(content)}
    mark = script.mark(
        request["token"], "end", json.dumps({**end, "path": path, "has_file": has_file})
    )
    with suppress(OSError):  # Nobody may be listening.
        for descriptor in _streams(request):
            os.write(descriptor, mark)
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    os._exit(0)


def _listen(request: dict[str, Any], child: int, feed: int) -> None:
    def ask() -> None:
        if request["is_a_program"]:
            os.write(1, script.mark(request["token"], "input"))

    def pass_on(data: bytes) -> None:
        """In a thread of its own, since the command may never read it."""
        with suppress(OSError):
            if not data:
                return os.close(feed)
            os.write(feed, data)
            ask()

    with suppress(OSError, ValueError):  # A line may be cut short.
        ask()
        for message in map(json.loads, sys.stdin.buffer):
            if "signal" in message:
                is_keyboard = message["signal"] == signal.SIGINT
                (os.killpg if is_keyboard else os.kill)(child, message["signal"])
            else:
                data = message["input"].encode("latin-1")
                threading.Thread(target=pass_on, args=(data,), daemon=True).start()
    with suppress(OSError):
        os.killpg(child, signal.SIGHUP)


def _keep_in_use(tree: str) -> None:
    while True:
        time.sleep(_HEARTBEAT)
        trees.mark_used(tree)
