"""Real Dora sends jobs to the real cluster, and then xp takes over its folder."""

import shutil

from harness import states, wait_until
from real_dora import dora

TRAIN = """
import argparse, os, time
from pathlib import Path

from dora import argparse_main, get_xp

parser = argparse.ArgumentParser()
parser.add_argument("--kind", default="")


@argparse_main(parser)
def main():
    xp = get_xp()
    print("training", xp.cfg.kind, flush=True)
    xp.link.push_metrics({"loss": 0.5})
    if xp.cfg.kind == "fails":
        raise ValueError("bad shape")
    while xp.cfg.kind == "running" and not Path(os.environ["SCRATCH"], "gate").exists():
        time.sleep(0.1)
"""
GRID = """
from dora import Explorer


@Explorer
def explorer(launcher):
    launcher.slurm_(partition="main", gpus=1, mem_per_gpu=1, cpus_per_gpu=1, time=30)
    launcher.slurm(dependents=2)(kind="done")
    launcher(kind="fails")
    launcher(kind="running")
    launcher.slurm_(partition="parked")
    launcher(kind="old release")
    with launcher.job_array():
        launcher(kind="first")
        launcher(kind="second")
"""


def test_doras_jobs_are_adopted_and_never_doubled(slurm_project, cluster):
    project = slurm_project.train(TRAIN)
    project.write("proj/grids/__init__.py", "")
    project.write("proj/grids/g.py", GRID)
    dora(project, "grid", "g", "--no_monitoring")
    wait_until(lambda: len(list(project.outputs.glob("xps/*/history.json"))) == 3)
    wait_until(lambda: len(cluster.queue(states="RUNNING,COMPLETING")) == 1)
    wait_until(lambda: "DependencyNeverSatisfied" in cluster.queue("%r"))
    for path in project.outputs.glob("xps/*/.argv.json"):
        if "old release" in path.read_text():
            path.with_name("job.json").unlink()
    for path in project.outputs.glob("xps/*/job.pkl"):
        path.write_bytes(f"cos\nmkdir\n(V{project.scratch}/unpickled\ntR.".encode())
    doras_files, queue = set(project.outputs.rglob("*")), sorted(cluster.queue())

    done, failed, running, old, first, second = rows = project.submit()
    assert states(rows) == ["COMPLETED", "FAILED", "RUNNING", "PENDING", "PENDING", "PENDING"]
    assert sorted(cluster.queue()) == queue
    assert {row["job_id"] for row in rows[2:]} <= set(queue)
    assert done["metrics"] == {"loss": 0.5} and "bad shape" in failed["reason"]
    assert "training done" in project.xp("info", "--sig", done["sig"], "-l").stdout
    assert project.json("info", "-j", second["job_id"])["sig"] == second["sig"]
    for live in (running, first):
        refused = project.xp("run", "-f", live["sig"], code=1).stderr
        assert f"Dora's job {live['job_id']}" in refused

    project.write("proj/grids/g.py", GRID.replace('launcher(kind="second")', ""))
    project.open_gate()
    project.wait_for(running["sig"], "COMPLETED")
    retried = project.submit("--retry")[1]
    assert retried["job_id"] != failed["job_id"]
    assert second["job_id"] not in cluster.queue()
    assert {old["job_id"], first["job_id"]} <= set(cluster.queue())
    project.wait_for(failed["sig"], "FAILED")
    assert doras_files - set(project.outputs.rglob("*")) <= {
        project.outputs / "grids/g" / second["sig"]
    }
    assert not (project.scratch / "unpickled").exists()

    # Where Slurm has forgotten a job, its log says how it ended.
    shutil.rmtree(project.outputs / "xps" / done["sig"] / ".xp")
    for command in ("squeue", "sacct"):
        project.wrap_command(command, f'"$REAL" "$@" | grep -v proj_{done["sig"]}; true')
    assert project.info(done["sig"])["state"] == "COMPLETED"
