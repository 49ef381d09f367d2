"""Work is ended or deleted only after a question that names it."""

import pytest
from harness import states, wait_until

pytestmark = pytest.mark.slow


def running(project, body):
    project.grid(body)
    rows = project.submit()
    wait_until(lambda: project.events("looping", rows[0]["sig"]), what=project.logs)
    return [row["sig"] for row in rows]


def test_a_dropped_xp_that_runs_goes_on_until_the_user_agrees(either_project):
    project = either_project
    body = 'launcher.slurm_(array_parallelism=1)\nfor s in (1, 2): launcher(seed=s, gate="gate")'
    runs, waits = running(project, body)
    project.grid("launcher(seed=3)")
    assert [row["action"] for row in project.submit("--dry_run")] == ["submit", "keep", "cancel"]

    done = project.xp("grid", "g", "-i", "0.02", "--check")
    assert f"{runs}  seed=1 gate=gate  (RUNNING)" in done.stderr and waits not in done.stderr
    assert "RUNNING (dropped from the grid)" in done.stdout
    assert project.wait_for(waits, "CANCELLED")["attempts"] == 0
    rows = project.submit(input="n\n")
    assert [(row["state"], row["dropped"]) for row in rows] == [
        ("COMPLETED", False), ("RUNNING", True),
    ]  # fmt: skip

    assert states(project.submit(input="y\n")) == ["COMPLETED"]
    assert project.wait_for(runs, "CANCELLED")["reason"] == "dropped from the grid"


@pytest.mark.parametrize("command", ["grid g --no_monitoring --yes", "grid g --cancel", "cancel g"])
def test_a_command_that_says_so_ends_a_dropped_xp(project, command):
    [sig] = running(project.train(), 'launcher(gate="gate")')
    project.grid("pass")
    assert states(project.submit()) == ["RUNNING"]
    project.xp(*command.split())
    project.wait_for(sig, "CANCELLED")


def test_a_running_job_is_not_restarted_unasked_and_outlasts_a_gc(either_project):
    project = either_project
    arguments = ["--", "--gate=gate", "--fail=bug", "--fail_times=0"]
    [sig] = running(project, 'launcher(gate="gate", fail="bug", fail_times=0)')
    for command in (
        ["grid", "g", "--rerun"],
        ["launch", "--rerun", *arguments],
        ["run", "--rerun", *arguments],
        ["run", "--clear", *arguments],
    ):
        asked = project.xp(*command, code=1).stderr
        assert f"{sig}  " in asked and "(RUNNING" in asked and "[y/N]" in asked
    assert project.info(sig)["state"] == "RUNNING" and len(project.events("start")) == 1

    [log] = project.outputs.glob("arrays/*/*_log.out")
    project.submit("--rerun", input="y\n")
    [earlier] = project.outputs.glob("xps/.*.earlier1")
    assert "until the new one has completed" in project.xp("gc", "--yes").stdout
    assert (earlier / "step").exists() and log.exists()
    project.open_gate()
    project.finish("--check")
    project.xp("gc", "--yes")
    assert not earlier.exists() and not log.exists()


def test_xp_run_clear_asks_for_a_jobs_or_a_tagged_result_alone(project):
    project.train().grid("launcher(seed=1)")
    [job] = project.finish()
    asked = project.xp("run", "--clear", "--", "--seed=1", code=1).stderr
    assert f"{job['sig']}  seed=1  (COMPLETED; in the grid g)" in asked
    project.xp("run", "--clear", "--yes", "--", "--seed=1")
    assert "[y/N]" not in project.xp("run", "--clear", "--", "--seed=1").stderr
    project.xp("tag", job["sig"], "paper")
    assert "tagged paper" in project.xp("run", "--clear", "--", "--seed=1", code=1).stderr
    assert project.info(job["sig"])["steps"] == 2 and len(project.events("start")) == 3


def test_clear_skips_what_another_grid_lists_or_needs(project):
    project.train().grid("for seed in (1, 2, 3): launcher(seed=seed)")
    listed, needed, own = (row["sig"] for row in project.finish())
    project.grid(f'launcher(seed=1)\nlauncher(text="from {needed}")', "paper")
    project.finish(name="paper")
    assert [row["action"] for row in project.submit("--clear", "--dry_run")] == [
        "keep", "keep", "submit",
    ]  # fmt: skip
    said = project.xp("grid", "g", "--clear", "-i", "0.02", "--check", input="y\n").stderr
    assert f"XP {listed}: not cleared, since the grid paper uses it" in said
    assert f"metrics of XP {own}," in said
    assert [len(project.events("start", sig)) for sig in (listed, needed, own)] == [1, 1, 2]
