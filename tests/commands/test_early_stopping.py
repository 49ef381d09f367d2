import math

import pytest
from harness import states
from hypothesis import given
from hypothesis import strategies as st

from dora_like.early_stop.rungs import StopRule
from dora_like.early_stop.values import verdict

RULE = "launcher.early_stop_(metric='train.loss', mode='min', grace=2, factor=3)"
ONE_AT_A_TIME = "launcher.slurm_(array_parallelism=1).bind_(steps=8)"


@given(st.lists(st.floats(), min_size=2, max_size=30, unique_by=repr), st.integers(2, 4))
def test_only_the_best_share_goes_on_and_nan_ranks_last(values, factor):
    values = list({value + 0.0: None for value in values})
    rule = StopRule("loss", "max", 1, factor)
    kept = [
        v for i, v in enumerate(values) if not verdict(rule, 1, v, values[:i] + values[i + 1 :])
    ]
    best = sorted((value for value in values if not math.isnan(value)), reverse=True)
    assert sorted(kept, reverse=True) == best[: max(len(values) // factor, 1)]


@pytest.mark.slow
def test_worse_xps_stop_and_go_on_once_the_rule_is_taken_off(either_project):
    project = either_project
    xps = "launcher(lr=2)\nlauncher(lr=3)\nlauncher(lr=1)\nlauncher(lr='nan', polite=True)"
    project.grid(f"{ONE_AT_A_TIME}\n{RULE}\n{xps}")
    rows = project.finish("--check")
    assert states(rows) == ["COMPLETED", "STOPPED", "COMPLETED", "STOPPED"]
    assert [row["steps"] for row in rows] == [8, 2, 8, 2]
    assert rows[1]["reason"].startswith("ranked 2 of 2 at rung 2")
    assert rows[3]["reason"].startswith("ranked 4 of 4 at rung 2")
    # The step that it was judged on was saved, although the program never asks should_stop.
    assert (project.outputs / "xps" / rows[1]["sig"] / "step").read_text() == "1"
    assert project.finish("--retry") == rows

    project.grid(f"{ONE_AT_A_TIME}\n{xps}")
    rows = project.finish("--check")
    assert states(rows) == ["COMPLETED"] * 4
    assert [(row["steps"], row["attempts"]) for row in rows] == [(8, 1), (8, 2), (8, 1), (8, 2)]


@pytest.mark.slow
def test_a_stop_ends_every_rank_and_leaves_children_waiting(either_project):
    project = either_project
    project.grid(f"""
launcher.bind_(steps=8).slurm_(max_failures=3)
free = launcher.bind()
{RULE}
best = launcher(lr=1)
worse = launcher.slurm(gpus=2).after(best)(lr=2, gate='never')
free.after(worse)(seed=1)
""")
    rows = project.finish()
    assert states(rows) == ["COMPLETED", "STOPPED", "WAITING"]
    assert rows[1]["attempts"] == 1 and rows[2]["reason"] == f"parent {rows[1]['sig']} is STOPPED"


@pytest.mark.slow
def test_an_xp_that_another_grid_wants_in_full_is_not_stopped(project):
    project.train().grid(f"{ONE_AT_A_TIME}\n{RULE}\nfor lr in (1, 2, 3): launcher(lr=lr)")
    project.grid("launcher(steps=8, lr=2)", name="full")
    project.submit("nothing", name="full")
    assert states(project.finish()) == ["COMPLETED", "COMPLETED", "STOPPED"]


@pytest.mark.slow
def test_a_rung_is_decided_once_also_after_a_requeue(project):
    """The first XP passes rung 2 alone, fails, and comes back after a better one has been there."""
    project.train().grid(f"""
launcher.slurm_(array_parallelism=1, max_failures=1).bind_(steps=3)
{RULE}
launcher(lr=2, fail='once', fail_times=1)
launcher(lr=1)
""")
    rows = project.finish()
    assert [(row["state"], row["attempts"]) for row in rows] == [("COMPLETED", 2), ("COMPLETED", 1)]


@pytest.mark.slow
def test_a_metric_that_never_appears_is_reported_and_stops_nothing(project):
    rule = RULE.replace("train.loss", "train.los")
    project.train().grid(f"{ONE_AT_A_TIME}\n{rule}\nlauncher(lr=1)\nlauncher(lr=2)")
    assert states(project.finish()) == ["COMPLETED"] * 2
    assert (
        "not seen train.los, so stops nothing. Did you mean train.loss?"
        in project.xp("grid", "g").stdout
    )


@pytest.mark.slow
def test_an_xp_that_ran_before_the_rule_is_compared_too(project):
    """The newcomer writes its history as flashy does: in place, and whole."""
    project.train().xp("run", "--", "--lr=1", "--steps=8")
    flashy = (
        "xp.link.load(); rows = xp.link.history\n"
        "while len(rows) < 8: rows.append({'train': {'loss': 9}}); xp.link.update_history(rows)"
    )
    project.grid(f"{ONE_AT_A_TIME}\n{RULE}\nlauncher(lr=1)\nlauncher(before={flashy!r})")
    assert [(row["state"], row["steps"]) for row in project.finish()] == [
        ("COMPLETED", 8),
        ("STOPPED", 2),
    ]


@pytest.mark.slow
def test_a_stopped_child_stays_stopped_when_its_parent_is_run_again(project):
    project.train().grid(f"""
{ONE_AT_A_TIME}
launcher = launcher.after(launcher(text='pre'))
{RULE}
for lr in (1, 2): launcher(lr=lr)
""")
    assert states(project.finish()) == ["COMPLETED", "COMPLETED", "STOPPED"]
    project.finish("--replace_done", "text=pre")
    stopped = project.json("grid", "g", "--dry_run")[2]
    assert stopped["action"] == "keep" and stopped["stale"]


def test_a_rule_that_cannot_stop_an_xp_is_reported(project):
    project.train().grid("for lr in (1, 2): launcher.early_stop('train.loss')(lr=lr)")
    project.grid("launcher(lr=2)", name="full")
    project.xp("grid", "full", "--dry_run", "--init")
    said = project.xp("grid", "g", "--dry_run").stderr
    assert "covers only one XP" in said and "1 XP will not stop early: the grid full" in said


@pytest.mark.slow
def test_a_stop_ends_ranks_that_wait_in_a_collective(project):
    project.train().xp("run", "--", "--lr=1", "--steps=8")
    worse = "launcher.slurm(gpus=2, max_failures=1)(lr=2, ddp=True)"
    project.grid(f"{ONE_AT_A_TIME}\n{RULE}\nlauncher(lr=1)\n{worse}")
    row = project.finish("--check")[1]
    assert (row["state"], row["steps"], row["attempts"]) == ("STOPPED", 2, 1)
    assert len(project.events("joined")) == 2 and not project.events("end", row["sig"])


@pytest.mark.slow
@pytest.mark.parametrize("step", ["epoch", "None"])
def test_xps_with_different_numbers_of_rows_are_compared_at_the_same_epoch(project, step):
    loop = (
        "for epoch in range(1, 4):\n"
        f" for _ in range(8 // int(xp.cfg.lr)): xp.link.push_metrics(dict(batch=1), {step})\n"
        f" xp.link.push_metrics(dict(loss=(10 + xp.cfg.lr) / epoch), {step})"
    )
    project.env["XP_LOCAL_CORES"] = "1"
    project.train().grid(f"""
        launcher.early_stop_("loss", grace=2).bind_(steps=0, before={loop!r})
        launcher(lr=4), launcher(lr=1), launcher(lr=8)
    """)
    assert states(project.finish()) == ["COMPLETED", "COMPLETED", "STOPPED"]


@pytest.mark.slow
def test_a_step_that_counts_within_the_epoch_is_judged_by_the_count_of_values(project):
    loop = "for n in range(60): xp.link.push_metrics(dict(loss=xp.cfg.lr), n % 5)"
    project.env["XP_LOCAL_CORES"] = "1"
    project.train().grid(f"""
        launcher.early_stop_("loss", grace=12).bind_(steps=0, before={loop!r})
        launcher(lr=1), launcher(lr=2)
    """)
    rows = project.finish()
    assert [(row["state"], row["steps"]) for row in rows] == [("COMPLETED", 60), ("STOPPED", 12)]
