"""`xp top` on 10,000 XPs: the real command, on a pseudo-terminal of 80 by 24."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time
from statistics import median

import psutil
import results
from figures import Figure, duration
from harness import XP, Project

COUNT = 10_000
IDLE_SECONDS = 310  # Longer than the longest pause between two readings of every XP.
FIRST_ROW = r"[0-9a-f]{8}  (COMPLETED|…)"
ESCAPES = re.compile(r"\x1b\[[\d;?<>=$ ]*[a-zA-Z]")


class Terminal:
    def __init__(self, project):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        arguments = project._arguments([XP, "top"], ".", {"TERM": "xterm-256color"}, None)
        self.began, self._drawn = time.perf_counter(), b""
        self._process = subprocess.Popen(**arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)

    def read(self, seconds):
        if select.select([self._ours], [], [], seconds)[0]:
            self._drawn += os.read(self._ours, 1 << 16)

    def seconds_to(self, pattern):
        """From the start, or from the last key."""
        while not re.search(pattern, ESCAPES.sub("", self._drawn.decode(errors="replace"))):
            assert time.perf_counter() - self.began < 120, self._drawn[-3000:]
            self.read(1)
        return time.perf_counter() - self.began

    def rest(self, seconds):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.read(left)

    def press(self, keys, pattern):
        self.rest(0.25)
        self.began, self._drawn = time.perf_counter(), b""
        os.write(self._ours, keys.encode())
        return self.seconds_to(pattern)

    def cpu_seconds(self):
        """With that of the commands that it has run."""
        top = psutil.Process(self._process.pid)
        return sum(sum(one.cpu_times()[:4]) for one in [top, *top.children(recursive=True)])

    def quit(self):
        os.write(self._ours, b"q")
        with contextlib.suppress(OSError):  # The terminal closes.
            while self._process.poll() is None:
                self.read(0.1)
        assert self._process.wait() == 0
        os.close(self._ours)


def figures(project, kind):
    starts = []
    for _ in range(5):
        terminal = Terminal(project)
        starts.append((terminal.seconds_to(FIRST_ROW), terminal.seconds_to(f"/{COUNT:,}")))
        terminal.quit()
    first, whole = map(median, zip(*starts, strict=True))
    yield Figure(f"{kind}: the first screen of XPs", duration(first), "under 1 s", first < 1)
    yield Figure(f"{kind}: all of them, with their states", duration(whole))

    terminal = Terminal(project)
    terminal.seconds_to(f"/{COUNT:,}")
    terminal.press("u", "next round")  # So that some keys meet a reading of every XP.
    waits = sorted(terminal.press(key, "▸") for key in ["j"] * 50 + ["\x1b[6~"] * 50)
    moved = f"median {duration(median(waits))}, slowest {duration(waits[-1])}"
    yield Figure(f"{kind}: a key that moves", moved, "under 100 ms", waits[-1] < 0.1)
    box = terminal.press("s", "reverses the order")
    terminal.press("seed", "d")
    noted, sort = terminal.press("\r", "arranging|by seed"), terminal.seconds_to("by seed")
    yield Figure(f"{kind}: a key that opens a box", duration(box), "under 100 ms", box < 0.1)
    both = f"noted in {duration(noted)}, drawn in {duration(sort)}"
    yield Figure(f"{kind}: a new order", both, "noted in under 100 ms", noted < 0.1)
    terminal.rest(2)
    before = terminal.cpu_seconds()
    terminal.rest(IDLE_SECONDS)
    share = (terminal.cpu_seconds() - before) / IDLE_SECONDS
    yield Figure(f"{kind}: idle", f"{share:.1%} of a core", "under 3%", share < 0.03)
    terminal.quit()


def measure(stage, options):
    ended = Project(stage.folder / "ended")
    results.build_sweep(ended.root, COUNT, rows=20)
    time.sleep(2)  # Files younger than this stay out of the cache of `xp ls`.
    ended.xp("ls")
    yield from figures(ended, "10,000 ended")
    queued = stage.plain(COUNT)
    stage.grid(queued, COUNT)
    yield from figures(queued, "10,000 queued")
