"""Names and values stay where they belong, and `--clear` deletes only what nothing is using."""

import itertools
import json
import os
import signal

import pytest
from faults import PARKED, files_of, sweep, wait_for_starts, was_killed
from harness import XP, states, wait_until

SUBMIT = ("grid", "g", "--no_monitoring")
SLOW_TO_LEAVE = """
import os, pathlib, time
from dora_like import argparse_main, get_xp
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)

@argparse_main(parser)
def main():
    xp, scratch = get_xp(), pathlib.Path(os.environ["SCRATCH"])
    if (scratch / "saved").exists():
        return
    (xp.folder / "weights").touch()
    while not xp.should_stop():
        time.sleep(0.05)
    (scratch / "stopping").touch()
    while not (scratch / "gate").exists():
        time.sleep(0.05)
    (scratch / "saved").write_text(str((xp.folder / "weights").exists()))
    (xp.folder / "late").touch()
"""


@pytest.mark.slow
def test_a_signature_or_a_grids_name_cannot_reach_outside_the_registry(project):
    sweep(project.train(), [1])
    [row] = project.finish()
    outside = project.root / "precious"
    os.rename(project.outputs / "xps" / row["sig"], outside)
    project.write("elsewhere.py", (project.root / "grids/g.py").read_text())
    before = files_of(outside), sorted(os.listdir(project.root))
    for sig in ("../../precious", outside):
        assert "not a signature" in project.xp("info", "--sig", sig, code=1).stderr
        assert (
            "not a signature" in project.xp("launch", "-f", sig, "--clear", "--yes", code=1).stderr
        )
    assert "has had the job" in project.xp("info", "-j", "../../precious", code=1).stderr
    for name in ("../elsewhere", "..", project.root / "elsewhere"):
        assert "Traceback" not in project.xp("grid", name, "--clear", "--yes", code=1).stderr
    assert (files_of(outside), sorted(os.listdir(project.root))) == before
    assert os.listdir(project.outputs / "grids") == ["g"]


def test_a_newline_in_a_slurm_value_cannot_add_a_line_to_the_script(slurm_project):
    project = slurm_project.train()
    keys = "partition comment constraint exclude qos account python gpu_type nodelist srun_args"
    project.grid(f"""
from dora_like.errors import XPError
text = "x\\ntouch added"
settings = [{{key: text}} for key in {keys.split()}]
settings += [{{"additional_parameters": flags}} for flags in ({{"nice": text}}, {{text: 1}})]
for setting in settings:
    try:
        launcher.slurm(**setting)(text=str(setting))
    except XPError as error:
        print(error)
launcher.slurm({PARKED})(text=text)
""")
    done = project.xp(*SUBMIT, "--json")
    assert done.stderr.count("the Slurm setting") == 12
    [row] = json.loads(done.stdout)
    script = project.cluster.run("scontrol", "write", "batch_script", row["job_id"], "-")
    assert "srun" in script and "added" not in script
    assert "one line" in project.xp("launch", "--comment", "x\ntouch added", code=1).stderr
    assert project.cluster.queue() == [row["job_id"]]


def clear_while_it_saves(project, before_clearing=lambda: None):
    sweep(project.train(SLOW_TO_LEAVE), [1])
    [row] = project.submit()
    folder = project.outputs / "xps" / row["sig"]
    wait_until((folder / "weights").exists, what=project.logs)
    before_clearing()
    clearing = project.start(XP, "grid", "g", "--clear", "--yes", "--check", "-i", "0.02")
    assert any("Waiting for 1 job to end" in line for line in clearing.stderr)
    wait_until((project.scratch / "stopping").exists)
    project.open_gate()
    assert clearing.wait() == 0
    assert (project.scratch / "saved").read_text() == "True"
    assert not {"weights", "late"} & set(os.listdir(folder))
    assert project.info(row["sig"])["attempts"] == 1


@pytest.mark.slow
def test_clear_waits_for_the_job_to_end_before_it_deletes(either_project):
    clear_while_it_saves(either_project)


@pytest.mark.slow
def test_clear_waits_for_a_job_that_has_outlived_its_local_queue(project):
    def kill_the_queue():
        [progress] = project.outputs.glob("tickets/*/local.json")
        os.kill(json.loads(progress.read_text())["pid"], signal.SIGKILL)

    clear_while_it_saves(project, kill_the_queue)


@pytest.mark.slow
def test_a_clear_that_is_killed_leaves_all_of_the_work_or_none(project):
    sweep(project.train(), [1])
    [row] = project.finish()
    folder = project.outputs / "xps" / row["sig"]
    work = files_of(folder)
    for step in itertools.count(1):
        assert was_killed(project, step, *SUBMIT, "--clear", "--yes")
        for lock in project.outputs.glob(".lock*"):  # Breaking it would add steps to the next run.
            lock.unlink()
        if files_of(folder) != work:
            break
    assert states(project.submit("--dry_run")) == ["NEW"]
    assert set(os.listdir(folder)) == {".argv.json", ".xp"}
    project.submit("--clear", "--yes")
    wait_for_starts(project, 2)
    assert os.listdir(project.outputs / "xps") == [row["sig"]]
