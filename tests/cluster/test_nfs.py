"""On real NFS, where each node is a client with its own kernel and default caching."""

import json
import sys

import pytest
from faults import SMALL, assert_each_ran_once, job_ids, sweep, wait_for_starts
from harness import XP, states, wait_until

SUBMIT = ("grid", "g", "--no_monitoring")
RESUMES = """
    import argparse, os, socket, time
    from pathlib import Path
    from dora_like import argparse_main, get_xp

    @argparse_main(argparse.ArgumentParser())
    def main():
        xp, scratch = get_xp(), Path(os.environ["SCRATCH"])
        attempt = os.path.basename(os.environ["XP_ATTEMPT"])
        step, own = xp.checkpoints.load_latest() or 0, (xp.folder / "own").exists()
        if attempt != "1":  # The first only teaches its node that nothing has been saved.
            xp.link.push_metrics({"resumed_at": step, "own": own, "host": socket.gethostname()})
            xp.checkpoints.save(step + 1)
            (xp.folder / "own").touch()
        (scratch / f"in-{attempt}").touch()
        while attempt != "3" and not xp.should_stop():
            time.sleep(0.1)
"""


def test_on_nfs_every_end_shows_as_soon_as_slurm_has_seen_it(nfs_project):
    project = nfs_project.train()
    project.grid(f"""
launcher.slurm_({SMALL}, nodelist=["node1"], additional_parameters={{"hold": True}})
for seed in (1, 2):
    launcher(seed=seed, before="wait_for('gate')")
launcher(fail="bad shape", before="wait_for('gate')")
""")
    rows = project.submit()
    # Each host looks for the attempts, the outcomes or the metrics before they exist.
    assert states(project.submit(host="node4")) == ["PENDING"] * 3
    project.cluster.run("scontrol", "release", *job_ids(rows))
    wait_until(lambda: len(project.events("waiting")) == 3, what=project.logs)
    assert states(project.submit()) == ["RUNNING"] * 3
    project.open_gate()
    wait_until(lambda: not project.cluster.queue())
    for host in ("node4", "node5"):
        ended = project.submit(host=host)
        assert states(ended) == ["COMPLETED", "COMPLETED", "FAILED"]
        assert "ValueError: bad shape" in ended[2]["reason"]
        assert [row["metrics"] for row in ended] == [{"train.loss": 0.6}] * 3
    assert job_ids(project.submit("!fail", "--retry", "--check")) == job_ids(rows[:2])
    assert "toy starts" in project.xp("info", "--sig", rows[0]["sig"], "-l").stdout


@pytest.mark.full
def test_on_nfs_a_pull_is_told_the_size_that_a_file_has_now(nfs_project):
    project = nfs_project.train()
    project.xp("run", host="node1")
    [sig] = project.run("ls", project.outputs / "xps", host="node1").stdout.split()
    log = f"xps/{sig}/own.log"
    # Each look that finds no change makes node4 trust its cache for longer.
    for size, looks in (("2", 8), ("4", 1)):
        project.run("sh", "-c", 'echo x >>"$0"', project.outputs / log, host="node1")
        for _ in range(looks):
            listed = json.loads(project.xp("pull", "x", "--list", host="node4").stdout)["listed"]
            assert listed[sig]["files"][log].split()[0] == size


def test_on_nfs_a_pipeline_runs_on_nodes_that_have_looked_too_early(nfs_project):
    project = nfs_project.train()
    project.grid(f"""
launcher.slurm_({SMALL})
parent = launcher.slurm(nodelist=["node1"])(seed=1, gate="gate")
read = f"assert (xp.folder.parent / {{parent.sig!r}} / 'step').exists()"
child = launcher.slurm(nodelist=["node2"]).after(parent)(seed=2, before=read)
launcher.slurm(nodelist=["node1"]).after(child)(seed=3)
""")
    project.submit()
    wait_for_starts(project, 1)
    for host in ("node1", "node2"):
        assert states(project.json("ls", "g", host=host)) == ["RUNNING", "PENDING", "PENDING"]
    project.open_gate()
    assert_each_ran_once(project, project.finish("--check"))


def test_on_nfs_a_requeued_job_resumes_on_a_node_that_saw_no_checkpoint(nfs_project):
    project, cluster = nfs_project.train(RESUMES), nfs_project.cluster
    project.grid(f"launcher.slurm({SMALL}, nodelist=['node1'])()")
    [row] = project.submit()
    job = f"JobId={row['job_id']}"
    for attempt, following in ((1, "node2"), (2, "node1")):
        wait_until((project.scratch / f"in-{attempt}").exists, what=project.logs)
        cluster.run("scontrol", "requeuehold", row["job_id"])
        wait_until(lambda: cluster.queue("%T") == ["PENDING"])
        cluster.run("scontrol", "update", job, f"ReqNodeList={following}", "StartTime=now")
        cluster.run("scontrol", "release", row["job_id"])
    [row] = project.finish("--check")
    assert (row["attempts"], row["steps"]) == (3, 2)
    assert row["metrics"] == {"resumed_at": 1, "own": True, "host": "node1"}


@pytest.mark.full
def test_on_nfs_racing_submitters_give_one_job_an_xp(nfs_project):
    project, hosts = nfs_project.train(), ("node3", "node4", "node5")
    project.grid(f"""
import os, pathlib, socket, time
barrier = pathlib.Path(os.environ["SCRATCH"])
(barrier / f"ready-{{socket.gethostname()}}").touch()
while len(list(barrier.glob("ready-*"))) < 3:
    time.sleep(0.01)
for seed in range(6):
    launcher.slurm({SMALL}, time=10 + seed % 3)(seed=seed, gate="gate")
""")
    started = [project.start(XP, *SUBMIT, host=host) for host in hosts]
    said = [process.communicate()[1] for process in started]
    assert [process.returncode for process in started] == [0, 0, 0], said
    assert len(project.cluster.queue()) == 6

    # What one host has replaced, the next one sees at once.
    replaced = project.submit("--replace", host="node3")
    assert job_ids(project.submit("--retry", host="node4")) == job_ids(replaced)
    project.open_gate()
    assert job_ids(project.finish("--check")) == job_ids(replaced)
    assert len(project.events("end")) == 6


def test_on_nfs_a_job_that_the_kernel_kills_for_its_memory_says_so(nfs_project):
    project = nfs_project.train()
    hog = "hog = [bytearray(b'x') * (1 << 24) for _ in range(40)]"
    project.grid(f"launcher.slurm(gpus=0, cpus_per_task=1, mem_per_gpu=0.2)(before={hog!r})")
    [row] = project.finish()
    assert row["state"] == "OUT_OF_MEMORY" and "mem_per_gpu" in row["hint"], project.logs()


def test_on_nfs_clear_rm_and_gc_work_while_files_are_open(nfs_project):
    project = nfs_project.train()
    sweep(project, [1, 2], f"{SMALL}, nodelist=['node1']")
    rows = project.finish("--check")

    def hold_open():
        paths = [*project.outputs.glob("xps/*/history.jsonl"), *project.outputs.glob("arrays/*/*")]
        keep = "import sys, time; files = list(map(open, sys.argv[1:])); print(flush=True)"
        reader = project.start(sys.executable, "-c", f"{keep}; time.sleep(900)", *paths)
        assert reader.stdout.readline() == "\n"

    for times in (2, 3):
        hold_open()
        assert [row["attempts"] for row in project.finish("--clear", "--yes", "--check")] == [1, 1]
        assert len(project.events("end")) == 2 * times
        assert list(project.outputs.glob("xps/.*/**/.nfs*"))
    assert [row["steps"] for row in project.submit()] == [2, 2]
    hold_open()
    project.xp("rm", rows[0]["sig"], "--yes")
    project.xp("gc", "--yes")
    assert [row["sig"] for row in project.json("ls")] == [rows[1]["sig"]]
    assert len(list(project.outputs.glob("arrays/[!.]*"))) == 1


@pytest.mark.full
def test_on_nfs_a_job_runs_the_code_as_it_was_just_mended(nfs_project):
    project = nfs_project.train()
    project.write("proj/helper.py", "raise ValueError('a bug')")
    project.grid(f"launcher.slurm({SMALL}, nodelist=['node1'])(before='import proj.helper')")
    assert states(project.finish()) == ["FAILED"]
    # As on a node that has run many jobs: a file that stays the same is trusted ever longer.
    project.run(
        "sh", "-c", "for n in $(seq 48); do stat proj/helper.py; sleep 1; done", host="node1"
    )
    project.write("proj/helper.py", "")
    assert states(project.finish("--retry")) == ["COMPLETED"], project.logs()


def test_on_nfs_readers_survive_files_that_another_host_keeps_replacing(nfs_project):
    project = nfs_project.train()
    churn = (
        "while not Path(os.environ['SCRATCH'], 'gate').exists():\n"
        "    xp.link.update_history([{'loss': time.time()}] * 3000)\n"
        "    xp.checkpoints.save([0.5] * 50000)\n"
        "    note('saved')"
    )
    project.grid(f"launcher.slurm({SMALL})(before={churn!r})")
    [row] = project.submit()
    wait_until(lambda: project.events("saved"), what=project.logs)
    read = f"""
from proj.train import main
xp = main.get_xp_from_sig({row["sig"]!r})
seen = set()
while len(seen) < 10:
    assert len(xp.checkpoints.load_latest()) == 50000
    rows = main.get_xp_history(xp)
    assert len(rows) == 3000
    seen.add(rows[0]["loss"])
"""
    project.run(sys.executable, "-c", read, timeout=200)


@pytest.mark.full
def test_on_nfs_early_stopping_sees_what_another_node_has_just_recorded(nfs_project):
    project = nfs_project.train()
    project.grid(f"""
launcher.slurm_({SMALL}).early_stop_("train.loss").bind_(steps=2)
launcher.slurm(nodelist=["node1"])(lr=1, before="wait_for('good')")
launcher.slurm(nodelist=["node2"])(lr=2, before="wait_for('bad')")
""")
    good, _ = project.submit()
    wait_until(lambda: len(project.events("waiting")) == 2, what=project.logs)
    folder = project.outputs / "xps" / good["sig"]
    project.run("ls", folder / ".xp/rungs.json", folder / "history.jsonl", host="node2", code=2)
    project.open_gate("good")
    wait_until(lambda: project.events("end"))
    project.open_gate("bad")
    assert states(project.finish()) == ["COMPLETED", "STOPPED"]


@pytest.mark.full
def test_on_nfs_the_ranks_of_several_nodes_share_a_working_folder_over_a_retry(nfs_project):
    project = nfs_project
    script = """
        import os, sys
        rank = os.environ["RANK"]
        with open(f"results/{rank}", "a") as own:
            own.write(open("results/word").read() + "VERSION")
        open(f"{os.environ['SCRATCH']}/VERSION{rank}", "w").close()
        while len([n for n in os.listdir(os.environ["SCRATCH"]) if n.startswith("VERSION")]) < 2:
            __import__("time").sleep(0.1)
        sys.exit("VERSION" == "old")
    """
    project.grid(f"""
launcher.slurm_({SMALL}, nodelist=["node1", "node2"])
launcher.slurm(gpus=2, gpus_per_node=1).program("python t.py")()
""")
    for version, state in ("old", "FAILED"), ("new", "COMPLETED"):
        project.write("t.py", script.replace("VERSION", version))
        project.run("sh", "-c", "mkdir -p results; printf + > results/word; cat t.py")
        [row] = project.finish("--retry", code=None)
        assert row["state"] == state, project.logs()
    top = project.outputs / "xps" / row["sig"] / "work"
    found = {str(p.relative_to(top)): p.read_text() for p in top.rglob("*") if not p.is_dir()}
    assert found == {f"project/results/{rank}": "+old+new" for rank in (0, 1)}
