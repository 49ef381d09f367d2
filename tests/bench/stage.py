"""Where the benchmark runs: the cluster, Dora's environment, projects, and timed commands."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median

from harness import REPOSITORY, TESTS, XP, Cluster, Project, cluster_needs
from real_dora import copy_demucs

KEPT = REPOSITORY / ".venv-dora"
HERE = Path(__file__).parent

# Both tools run these same files: under `xp`, `import dora` gives ours.
PLAIN_PROGRAM = """
    import argparse
    import time

    from dora import argparse_main

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=-1)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--data", default="small")


    @argparse_main(parser)
    def main():
        print("started at", time.time())
"""
GRID = """
    from dora import Explorer


    @Explorer
    def explorer(launcher):
        launcher.slurm_(gpus=1, time=10, partition="parked", constraint="")
        with launcher.job_array():
            for seed in range({size}):
                lr = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3)[seed % 5]
                launcher({arguments})
"""
PLAIN_ARGUMENTS = "lr=lr, seed=seed"
DEMUCS_ARGUMENTS = '{"dset": ("musdb44", "extra44")[seed % 2], "optim.lr": lr, "seed": seed}'


@dataclass
class Timing:
    seconds: float
    megabytes: float
    started: float = 0.0
    output: str = ""


def timed(project, *command):
    """Run a command, which must succeed, and measure all of it."""
    report = project.scratch / "timing.json"
    done = project.run(sys.executable, "-S", HERE / "stopwatch.py", report, *command, timeout=3600)
    return Timing(**json.loads(report.read_text()), output=done.stdout + done.stderr)


def typical(timings):
    """The median time, and the highest peak of memory."""
    return Timing(median(t.seconds for t in timings), max(t.megabytes for t in timings))


def sigs_of(project):
    """Both tools link a grid's XPs here."""
    return sorted(os.listdir(project.outputs / "grids/bench"))


class Stage:
    def __init__(self, folder, dora_venv=None):
        self.folder, self._dora_venv, self._numbers = Path(folder), dora_venv, count()

    @cached_property
    def cluster(self):
        if needs := cluster_needs():
            sys.exit(needs)
        return Cluster(os.environ.get("MINISLURM_DIR") or self.folder / "slurm").up()

    def close(self):
        """The next use gets a new cluster. Slurm lists cancelled jobs for minutes."""
        if cluster := vars(self).pop("cluster", None):
            cluster.down()

    @cached_property
    def dora(self):
        """Dora's command, beside the same torch and Hydra as ours."""
        from importlib.metadata import version

        venv = Path(self._dora_venv or KEPT / "env").absolute()
        if not (venv / "bin/dora").exists():
            print(f"Installing Dora in {venv}.", flush=True)
            same = [f"{name}=={version(name)}" for name in ("hydra-core", "submitit", "numpy")]
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            install = [venv / "bin/pip", "install", "-q", "-c", TESTS / "constraints.txt"]
            subprocess.run([*install, "dora-search==0.1.13", "hydra-colorlog", *same], check=True)
        return venv / "bin/dora"

    def project(self, on_slurm=True):
        project = Project(
            self.folder / f"p{next(self._numbers)}", self.cluster if on_slurm else None
        )
        project.env["PYTHONWARNINGS"] = "ignore"  # Hydra would warn thousands of times under Dora.
        return project

    def plain(self, size, on_slurm=True):
        """An argparse project that does not import torch, with a grid named `bench`."""
        project = self.project(on_slurm).train(PLAIN_PROGRAM)
        project.write("proj/grids/__init__.py", "")
        project.write("proj/grids/bench.py", GRID.format(size=size, arguments=PLAIN_ARGUMENTS))
        return project

    def demucs(self, size):
        project = copy_demucs(self.project())
        project.write("demucs/grids/bench.py", GRID.format(size=size, arguments=DEMUCS_ARGUMENTS))
        return project

    def grid(self, project, size, tool=XP):
        """Time `grid bench`. It must show `size` XPs, and leave just as many jobs in the queue."""
        before = self.cluster.queue()
        timing = timed(project, tool, "grid", "bench", "--no_monitoring")
        after, sigs = self.cluster.queue(), sigs_of(project)
        assert len(after) == len(sigs) == size, (len(after), len(sigs), size)
        assert sorted(before) in ([], sorted(after)), "a second run changed the queue"
        assert set(sigs) <= set(timing.output.split()), timing.output[-2000:]
        return timing
