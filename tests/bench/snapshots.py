"""What a snapshot of 2,000 files costs, the first time and after a one-line edit."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from checkouts import commit_all
from figures import Figure, duration

FILES, EDITS = 2000, 9
# It is timed in a new process, so that GitPython's import counts, as it does in `xp grid`.
SAVE = """
import time
import dora_like.grid.run
from dora_like.conf import DoraConfig

started = time.perf_counter()
from dora_like.versions.snapshots.create import snapshot

print(snapshot(DoraConfig(dir="outputs"), ".", []), time.perf_counter() - started)
"""


def measure(stage, options):
    project = stage.project(on_slurm=False)
    for number in range(FILES):
        project.write(f"lib/part{number % 100}/m{number}.py", f"VALUE = {number}\n" * 400)
    project.write(".gitignore", "outputs\ndata")
    project.write("data/set", "")
    project.grid("launcher()")
    commit_all(project.root)

    def save():
        said = subprocess.check_output([sys.executable, "-c", SAVE], cwd=project.root, text=True)
        folder, seconds = said.rsplit(maxsplit=1)
        return Path(folder), float(seconds)

    yield Figure(f"the first snapshot of {FILES:,} files", duration(save()[1]))
    times = []
    for edit in range(EDITS):
        project.write("lib/part0/m0.py", f"VALUE = -{edit}\n")
        folder, seconds = save()
        times.append(seconds)
    seconds = statistics.median(times)
    yield Figure(
        "a snapshot after a one-line edit", duration(seconds), "under 0.5 s", seconds < 0.5
    )
    statuses = [os.lstat(f"{top}/{name}") for top, _, names in os.walk(folder) for name in names]
    own = [status.st_size for status in statuses if status.st_nlink == 1]
    stored = f"{len(own)} files of {sum(own) / 1000:.0f} kB, and the folders"
    yield Figure("what that stores", stored, "the edited file and a record", len(own) == 2)
    unchanged = statistics.median(save()[1] for _ in range(EDITS))
    yield Figure("finding that nothing has changed", duration(unchanged))
