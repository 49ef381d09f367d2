"""What a command asks of the disk and of Slurm, counted with strace."""

import fcntl
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from itertools import pairwise

from figures import Figure
from harness import XP, Cluster, Project, wait_until
from stage import PLAIN_PROGRAM, sigs_of

from dora_like import Link

SIZE, ON_NFS = 1000, 300
STRACE = ["strace", "-f", "-y", "-qq", "-s", "0", "-e", "trace=%file,%desc"]
BY_NAME = re.compile(r'^\d+ +\w+\([^)]*"/')
SLURM_CALL = re.compile(r'execve\("[^"]*/(squeue|sacct|sinfo|scontrol|sbatch|scancel)".* = 0$')
BYTES_OF_METRICS = re.compile(r"read(?:64)?\(\d+<[^>]*history\.[^>]*jsonl>.* = (\d+)$")


def whole_calls(path):
    """strace prints a call in two halves when another thread comes in between."""
    begun, calls = {}, []
    for line in path.read_text().splitlines():
        thread = line.partition(" ")[0]
        if line.endswith("<unfinished ...>"):
            begun[thread] = line
        else:
            calls.append(begun.pop(thread, "") + line)
    return calls


def traced(project, *command):
    trace = project.scratch / "trace"
    project.run(*STRACE, "-o", trace, *command)
    return whole_calls(trace)


def one_refresh(project):
    """The calls between two tables of an `xp grid` that follows its jobs on a terminal."""
    trace, (screen, terminal) = project.scratch / "following", pty.openpty()
    trace.write_text("")
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    os.set_blocking(screen, False)

    def refresh():
        with suppress(BlockingIOError):
            os.read(screen, 1 << 20)
        calls = whole_calls(trace)
        draws = [number for number, call in enumerate(calls) if " write(1</dev/pts/" in call]
        between = (calls[first:last] for first, last in pairwise(draws))
        return next((some for some in between if len(some) > SIZE), None)

    command = [*STRACE, "-o", trace, XP, "grid", "bench", "-i", "0.01"]
    with subprocess.Popen(
        project.cluster.wrap(command, project.root),
        env={**project.env, "TERM": "xterm"},
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
    ) as process:
        try:
            return wait_until(refresh)
        finally:
            os.killpg(process.pid, 9)
            os.close(screen)
            os.close(terminal)


def disk(work, project, calls):
    ours = [call for call in calls if str(project.outputs) in call]
    assert len(ours) >= SIZE, f"strace saw only {len(ours)} calls"
    named = sum(bool(BY_NAME.match(call)) for call in ours)
    measured = f"{len(ours) / SIZE:.1f} an XP, {named / SIZE:.1f} of them by path"
    return Figure(f"file-system calls: {work}", measured)


def slurm(work, calls, most):
    names = [match[1] for call in calls if (match := SLURM_CALL.search(call))]
    assert names or not most, "strace saw no Slurm call"
    measured = f"{len(names)} ({', '.join(names)})" if names else "0"
    return Figure(f"Slurm calls: {work}", measured, f"at most {most}", len(names) <= most)


def measure(stage, options):
    if not shutil.which("strace"):
        sys.exit("This section needs strace: `apt-get install strace`.")
    project, grid = stage.plain(SIZE), [XP, "grid", "bench", "--no_monitoring"]
    yield disk("a first submission", project, traced(project, *grid))
    assert len(stage.cluster.queue()) == SIZE
    yield disk("the grid again, all queued", project, traced(project, *grid))
    queued = one_refresh(project)
    yield disk("a refresh, all queued", project, queued)

    for sig in sigs_of(project):
        rows = [{"train": {"loss": 1 / (step + 1)}} for step in range(100)]
        Link(project.outputs / "xps" / sig / "history.json").update_history(rows)
    with_metrics = one_refresh(project)
    yield disk("a refresh, all with metrics", project, with_metrics)
    read = sum(int(match[1]) for call in with_metrics if (match := BYTES_OF_METRICS.search(call)))
    assert read, "the refresh did not look at the metrics"
    size = sum(path.stat().st_size for path in project.outputs.glob("xps/*/.xp/history.*"))
    yield Figure(
        "metrics that a refresh reads when none were added",
        f"{read / SIZE:.0f} of {size / SIZE:,.0f} bytes an XP, to see that it is the same file",
        "at most 128 bytes",
        read <= 128 * SIZE,
    )

    yield slurm("a refresh of 1,000 queued XPs", queued, 2)
    stage.cluster.cancel_all()
    yield slurm("the first look after they were cancelled", traced(project, *grid), 2)
    assert {row["state"] for row in project.submit(name="bench")} == {"CANCELLED"}
    yield slurm("a look once all have ended", traced(project, *grid), 0)
    stage.close()
    yield from on_nfs(stage)


def on_nfs(stage):
    """By the client's own count. A grid of one XP shows what does not depend on their number."""
    cluster = Cluster(stage.folder / "nfs", NFS="4.2").up()
    try:
        counts = [calls_to_the_server(cluster, stage.folder, size) for size in (1, ON_NFS + 1)]
    finally:
        cluster.down()
    works = {"a first submission": 45, "the grid again": 10}
    for (work, most), one, many in zip(works.items(), *counts, strict=True):
        each = (many - one) / ON_NFS
        work = f"calls to a real NFS server: {work}"
        yield Figure(work, f"{each:.1f} an XP", f"at most {most}", each <= most)


def calls_to_the_server(cluster, folder, size):
    project = Project(cluster.folder / f"share/p{size}", cluster, folder / f"scratch{size}")
    project.train(PLAIN_PROGRAM).grid(
        f"[launcher.slurm(partition='parked', mem_per_gpu=0.1)(seed=n) for n in range({size})]"
    )

    stats, grid = "cat /proc/self/mountstats", f"{XP} grid g --no_monitoring >/dev/null"
    script = f"{stats}; " + f"{grid}; echo @; {stats}; " * 2
    totals = [
        sum(map(int, re.findall(r"(?m)^\s+[A-Z_]+: (\d+) ", part)))
        for part in project.run("sh", "-ec", script).stdout.split("@\n")
    ]
    assert len(project.submit()) == size
    return [after - before for before, after in pairwise(totals)]
