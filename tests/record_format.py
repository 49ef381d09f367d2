"""Records a small project and its registry as the fixture of today's disk format.

Run it once for each new format, as root: `python tests/record_format.py`. Never record a released
format again: its fixture stands for what users have stored.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import TESTS, Cluster, Project

from dora_like.registry.files import FORMAT

PROGRAM = """
import argparse
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--fail_at", type=int)
parser.add_argument("--parent")

@argparse_main(parser, git_save=True, exclude=["fail_at"])
def main():
    xp = get_xp()
    for step in range(xp.checkpoints.load_latest() or 0, xp.cfg.steps):
        if step == xp.cfg.fail_at:
            raise ValueError("bad batch")
        metrics = {"loss": xp.cfg.lr + 1 / (step + 1)}
        xp.link.push_metrics(metrics)
        xp.checkpoints.save(step + 1, metrics)
"""
GRID = """
launcher.slurm_(array_parallelism=1)
sweep = launcher.early_stop("loss", grace=2, factor=2)
best = sweep(lr=1)
sweep(lr=2)
launcher(lr=3, fail_at=2)
launcher.after(best).slurm(gpus=4)(parent=best.sig)
"""


def record(project):
    project.train(PROGRAM).grid(GRID)
    project.write(".gitignore", "outputs\n__pycache__\n")
    project.run("git", "init", "-q")
    project.run("git", "add", ".")
    project.run("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "Start")
    project.finish()
    project.xp("run", "--", "--lr=4")
    sigs = [row["sig"] for row in project.json("ls")]
    shown = [project.json("info", "--sig", sig, "--metrics") for sig in sigs]
    project.write("expected.json", json.dumps(shown, indent=1))


def main():
    target = TESTS / f"fixtures/format-{FORMAT}.tar.gz"
    if target.exists():
        sys.exit(f"{target} exists already.")
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder, "slurm")).up()
        try:
            record(project := Project(Path(folder, "project"), cluster))
        finally:
            cluster.down()
        with tarfile.open(target, "w:gz") as archive:
            left_out = (".git", "__pycache__")
            archive.add(
                project.root, ".", filter=lambda f: None if f.name.endswith(left_out) else f
            )


if __name__ == "__main__":
    main()
