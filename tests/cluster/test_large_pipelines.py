"""Pipelines that are wide or long. `make bench` has the times of the largest."""

import pytest
from faults import PARKED, SMALL
from harness import states


def waits_of(project, row):
    return project.cluster.run("squeue", "-h", "-j", row["job_id"], "-o", "%E").strip()


def test_children_of_very_many_parents_wait_for_their_arrays(slurm_project):
    project = slurm_project.train()
    project.grid(f"""
launcher.slurm_({PARKED})
parents = [launcher(seed=seed) for seed in range(1500)]
for seed in range(40):
    launcher.after(*parents)(seed=seed, lr=1)
launcher.after(*parents[:-1])(lr=2)
""")
    rows = project.submit()
    assert set(states(rows)) == {"PENDING"}
    first, second = (rows[n]["job_id"].partition("_")[0] for n in (0, 1499))
    whole, part = (waits_of(project, row).replace("_*(unfulfilled)", "") for row in rows[-2:])
    assert sorted(whole.split(",")) == sorted([f"afterok:{first}", f"afterok:{second}"])
    assert part == f"afterok:{first},afterany:{second}"
    record = project.outputs / "xps" / rows[-2]["sig"] / ".xp/job.json"
    assert record.stat().st_size < 2000 and len(project.info(rows[-2]["sig"])["parents"]) == 1500
    assert [row["job_id"] for row in project.submit()] == [row["job_id"] for row in rows]


def test_a_child_of_more_jobs_than_slurm_can_name_is_refused_before_anything_is_sent(slurm_project):
    project = slurm_project.train()
    project.grid(f"""
parents = [launcher.slurm({PARKED}, dependents=100)(seed=seed) for seed in range(100)]
launcher.after(*parents)(lr=1)
""")
    assert "would wait for 10,100 jobs" in project.xp("grid", "g", code=1).stderr
    assert not project.outputs.exists() and not project.cluster.queue()


@pytest.mark.slow
@pytest.mark.full
def test_siblings_that_share_many_parents_run_after_them_and_wait_for_a_failed_one(either_project):
    project = either_project
    project.grid(f"""
launcher.slurm_({SMALL})
parents = [launcher(seed=seed) for seed in range(17)] + [launcher(fail="once", fail_times=1)]
for seed in range(3):
    launcher.after(*parents)(seed=seed, lr=1)
""")
    rows = project.finish()
    assert states(rows)[17:] == ["FAILED", "WAITING", "WAITING", "WAITING"]
    project.xp("gc", "--yes")
    rows = project.finish("--retry", "--check")
    ends = [event["time"] for row in rows[:18] for event in project.events("end", row["sig"])]
    assert all(project.events("start", row["sig"])[0]["time"] > max(ends) for row in rows[18:])


@pytest.mark.slow
@pytest.mark.full
def test_a_long_chain_breaks_no_command(project):
    project.train().grid("""
link = launcher(seed=-1)
for seed in range(1500):
    link = launcher.after(link)(seed=seed)
""")
    rows = project.submit("!seed=-1")
    assert set(states(rows)) == {"WAITING"}
    assert len(project.json("ls", "--where", "state=waiting")) == 1500
    assert project.info(rows[-1]["sig"])["reason"] == f"parent {rows[-2]['sig']} is WAITING"
    project.xp("gc", "--dry_run")
    assert "Cancelled 1,500 XPs" in project.xp("cancel", "g").stderr


@pytest.mark.slow
@pytest.mark.full
def test_a_long_local_chain_starts_no_process_for_each_link(project):
    project.train().grid("""
link = launcher(seed=-1, gate="never")
for seed in range(130):
    link = launcher.after(link)(seed=seed)
""")
    assert states(project.submit()).count("WAITING") == 30
    assert states(project.submit()).count("WAITING") == 30
    assert set(states(project.finish("--cancel"))) <= {"CANCELLED", "RUNNING"}
