"""Records a job that an earlier release has queued, and pickles that it wrote, as a fixture.

As root: `python tests/record_queued_job.py NAME FOLDERS`, where FOLDERS is a PYTHONPATH with that
release's source and what it depends on.
"""

import re
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import TESTS, Cluster, Project

PICKLES = """
import pickle, proj.train
xp.link.push_metrics({"loss": 0.5}); xp.checkpoints.save({"step": 1}, {"loss": 0.5})
things = {"xp": xp, "cfg": xp.cfg, "main": proj.train.main}
things["plain"] = __import__("dora_like").XP(xp.dora, xp.sig, xp.argv, xp.delta)
Path("things.pkl").write_bytes(pickle.dumps(things))
"""
GRID = """
launcher.slurm_(gpus=4, time=5, max_failures=1, additional_parameters={"hold": True})
launcher(seed=1)
launcher(seed=2, fail="once", fail_times=1)
"""


def record(project, release):
    project.env["PYTHONPATH"] = release
    project.train().grid(GRID)
    project.xp("run", "--", "--lr=0.5", "--steps=0", f"--before={PICKLES}")
    job_id = project.submit()[0]["job_id"].partition("_")[0]
    project.run("scontrol", "write", "batch_script", job_id, "queued.sh")
    make_portable(project)


def make_portable(project):
    """Put placeholders for this machine's paths in the batch scripts and the records."""
    for path in [*project.root.glob("*.sh"), *project.outputs.rglob("*.json")]:
        text = re.sub(rf"{re.escape(sys.prefix)}/bin/python[\d.]*", "@PYTHON@", path.read_text())
        path.write_text(text.replace(str(project.root), "@ROOT@"))


def main(name, release):
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder, "slurm")).up()
        try:
            record(project := Project(Path(folder, "project"), cluster), release)
        finally:
            cluster.down()
        with tarfile.open(TESTS / f"fixtures/queued-{name}.tar.gz", "x:gz") as archive:
            archive.add(project.root, ".", filter=lambda f: None if "__pyc" in f.name else f)


if __name__ == "__main__":
    main(*sys.argv[1:])
