import json

import pytest
from harness import Project, states, wait_until

PIPELINE = """
pre = launcher(text="pre", gate="gate", fail="bad data", fail_times=1)
tunes = [launcher.after(pre)(text=pre.sig, lr=lr) for lr in (1, 2)]
launcher.after(*tunes)(text=str(tunes[0].folder))
"""


@pytest.mark.slow
def test_a_pipeline_runs_in_order_through_a_failed_and_retried_parent(either_project):
    project = either_project
    project.grid(PIPELINE)
    rows = project.submit()
    pre, *tunes, last = sigs = [row["sig"] for row in rows]
    assert states(rows)[1:] == ["PENDING"] * 3
    project.open_gate()
    rows = project.finish("--check", code=1)
    assert states(rows) == ["FAILED", "WAITING", "WAITING", "WAITING"]
    assert rows[1]["reason"] == f"parent {pre} is FAILED"
    assert not project.cluster or not project.cluster.queue()
    assert states(project.submit()) == states(rows)

    project.submit("--retry")  # From here on, no command is running.
    wait_until(lambda: project.events("end", last), what=project.logs)
    assert [len(project.events("start", sig)) for sig in sigs] == [2, 1, 1, 1]
    for parent, child in [(pre, tunes[0]), (pre, tunes[1]), (tunes[0], last), (tunes[1], last)]:
        assert project.events("end", parent)[0]["time"] < project.events("start", child)[0]["time"]
    assert project.events("start", tunes[0])[0]["args"]["text"] == pre

    project.finish("--check")
    project.finish("--replace_done", "text=pre")
    rows = project.finish("--check", code=1)
    assert [row["stale"] for row in rows] == [False, True, True, True]
    for flags in (["--latex"], ["--csv"]):
        assert (
            f"3 XPs are stale: parent {pre} was run again" in project.xp("ls", "g", *flags).stderr
        )
    assert [row["attempts"] for row in rows] == [3, 1, 1, 1]


@pytest.mark.slow
def test_children_in_another_grid_wait_through_a_requeue_and_a_replacement(either_project):
    project = either_project
    project.grid("launcher.slurm(max_failures=1)(gate='gate', fail='flaky', fail_times=1)")
    [parent] = project.submit()
    project.grid(f"launcher.after({parent['sig'][:6]!r})(seed=1)", name="child")
    [child] = project.submit(name="child")
    wait_until(lambda: project.events("start"))
    project.submit("--replace")
    project.wait_for(child["sig"], "WAITING")
    assert states(project.submit(name="child")) == ["PENDING"]
    project.open_gate()
    project.finish("--check", name="child")
    attempts = project.info(parent["sig"])["attempt_list"]
    assert [attempt["end"] for attempt in attempts][-2:] == ["failed", "completed"]
    [start] = project.events("start", child["sig"])
    assert start["time"] > attempts[-1]["ended"]


@pytest.mark.slow
def test_replacing_a_parent_resubmits_its_waiting_children(either_project):
    project = either_project
    body = "pre = launcher.slurm(time={})(gate='gate')\nlauncher.after(pre)(seed=1)"
    project.grid(body.format(20))
    before = project.submit()
    project.grid(body.format(30))
    after = project.submit("--update")
    assert {row["job_id"] for row in before}.isdisjoint(row["job_id"] for row in after)
    project.open_gate()
    assert project.finish("--check")[1]["attempts"] == 1


@pytest.mark.parametrize(
    "body, message",
    [
        ("launcher.after(launcher())()", "wait for each other"),
        ("launcher.after(launcher.after('97d170e1')(seed=1))()", "wait for each other"),
        ("launcher.after('abcdef12')()", "nothing will run"),
        ("launcher.after(3)()", "g.py:6: after() takes"),
        ("launcher.early_stop_('loss', mode='best')", "g.py:6: mode='best' must be"),
    ],
)
def test_a_graph_that_cannot_run_is_refused_before_anything_is_submitted(project, body, message):
    project.train().grid(body)
    assert message in project.xp("grid", "g", code=1).stderr
    assert not project.outputs.exists()


def test_a_registered_parent_with_no_job_is_refused(project):
    project.train().grid("launcher()", name="parents")
    project.xp("grid", "parents", "--dry_run")
    project.grid("launcher.after('97d170e1')(seed=1)")
    assert "nothing will run it" in project.xp("grid", "g", code=1).stderr
    assert not (project.outputs / "tickets").exists()


CHAIN = """
pre = launcher(text="pre", gate="gate", fail="bad data", fail_times=1)
launcher.after(launcher.after(pre)(seed=1))(seed=2)
"""


def chain_whose_first_xp_failed(project):
    project.grid(CHAIN)
    project.open_gate()
    rows = project.finish()
    assert states(rows) == ["FAILED", "WAITING", "WAITING"]
    return [row["sig"] for row in rows]


@pytest.mark.slow
def test_a_parent_that_is_retried_alone_leaves_its_descendants_waiting(project):
    _, middle, _ = chain_whose_first_xp_failed(project.train())
    project.submit("--max_gpu_hours", "1")  # Nothing can be sent, so nothing is asked.
    project.finish("--retry", "--check", "text=pre")
    # Nothing will send the middle one, so there is nothing to follow.
    [last] = project.finish("seed=2", timeout=60)
    assert (last["state"], last["reason"]) == ("WAITING", f"parent {middle} is WAITING")
    assert states(project.finish()) == ["COMPLETED"] * 3

    project.finish("--replace_done", "text=pre")
    assert all(row["stale"] for row in project.submit()[1:])


@pytest.mark.slow
def test_a_failed_parent_that_is_completed_by_hand_frees_its_children(either_project):
    project = either_project
    pre, *_ = chain_whose_first_xp_failed(project)
    project.xp("run", "-f", pre)
    rows = project.json("grid", "g", "--dry_run")
    assert states(rows) == ["COMPLETED", "WAITING", "WAITING"]
    rows = project.finish("--check")
    assert [row["reason"] for row in rows] == [""] * 3


@pytest.mark.slow
def test_a_child_keeps_its_parents_under_launch_and_in_a_grid_that_only_lists_it(project):
    project.train().grid("launcher.after(launcher(gate='gate', fail='x'))(seed=1)")
    project.grid("launcher(seed=1)", name="overview")
    parent, child = project.submit()
    assert project.json("launch", "-f", child["sig"])["job_id"] == child["job_id"]
    assert project.submit(name="overview")[0]["job_id"] == child["job_id"]
    project.open_gate()
    project.wait_for(child["sig"], "WAITING")
    launched = project.json("launch", "-f", child["sig"])
    assert launched["reason"] == f"parent {parent['sig']} is FAILED"
    assert not project.events("start", child["sig"])


@pytest.mark.slow
def test_a_parent_that_is_now_named_by_its_signature_is_not_dropped(project):
    project.train().grid("launcher(gate='gate')")
    [parent] = project.submit()
    project.grid(f"launcher.after({parent['sig']!r})(seed=1)")
    project.submit()
    project.open_gate()
    project.finish("--check")


def test_max_pending_counts_from_when_the_parents_completed(slurm_project):
    project = slurm_project.train()
    project.grid("""
pre = launcher(gate='gate')
launcher.after(pre).slurm(partition='parked', max_pending=60)(seed=1)
""")
    parent, child = project.submit()
    record = project.outputs / "xps" / child["sig"] / ".xp/job.json"
    job = json.loads(record.read_text())
    record.write_text(json.dumps({**job, "created": job["created"] - 7200}))
    project.open_gate()
    project.wait_for(parent["sig"], "COMPLETED")
    assert project.json("grid", "g", "--dry_run")[1]["action"] == "keep"


def test_a_parent_that_slurm_forgets_just_before_sbatch_is_no_obstacle(new_cluster, tmp_path):
    project = Project(tmp_path / "project", new_cluster(EXTRA_CONF="MinJobAge=2")).train()
    project.grid("launcher(gate='gate')")
    [parent] = project.submit()
    forgotten = f"while scontrol show job {parent['job_id']} >/dev/null 2>&1; do sleep 0.5; done"
    # Our Slurm takes such a dependency. Others refuse it.
    script = f"""
    [ "$1" = --test-only ] && exec $REAL "$@"
    touch $SCRATCH/gate; {forgotten}; script=$(cat)
    [[ $script == *afterok:* ]] && echo "sbatch: error: Job dependency problem" >&2 && exit 1
    $REAL <<< "$script"
    """
    project.wrap_command("sbatch", script)
    project.grid("launcher.after(launcher(gate='gate'))(seed=1)")
    project.finish("--check")
