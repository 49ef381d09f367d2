import pytest
from harness import states, wait_until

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
    rows = project.finish("--check")
    assert rows[1]["reason"] == f"out of date: parent {pre} was submitted again"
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
        ("launcher.early_stop_('loss', mode='best')", "g.py:6: early_stop_: mode='best'"),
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
