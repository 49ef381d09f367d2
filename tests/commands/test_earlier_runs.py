"""What `--rerun` sets aside can be read as SIG@N, and its hours still count."""

import os

import pytest
from checkouts import commit_all

from dora_like import histories, results

pytestmark = pytest.mark.slow
TRAIN = """
import argparse
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)

@argparse_main(parser, git_save=True)
def main():
    print("the scale is SCALE")
    for step in (0, 500, 1000):
        get_xp().link.push_metrics({"loss": SCALE + get_xp().cfg.seed}, step=step)
"""


def edit(project, scale):
    project.train(TRAIN.replace("SCALE", str(scale)))
    project.write(".gitignore", "outputs\n__pycache__\n")
    return commit_all(project.root)


def cost(project):
    return project.json("ls", "--grids")[0]["gpu_hours"]


def test_an_earlier_run_is_compared_with_the_new_one_and_never_mixed_in(project):
    project.grid("for seed in (0, 2): launcher.slurm(gpus=1)(seed=seed)")
    before = edit(project, 10)
    sig, other = (row["sig"] for row in project.finish("--check"))
    first, first_cost, after = project.info(sig), cost(project), edit(project, 20)
    rerun = project.xp("grid", "g", "--rerun", "--check", "-i", "0.02")
    assert f"as {sig}@1, {other}@1." in rerun.stderr and "in earlier runs" in rerun.stdout

    old = project.json("info", f"{sig[:5]}@1")
    same = ("state", "metrics", "gpu_hours", "job_id", "log", "commit", "attempt_list")
    assert {key: old[key] for key in same} == {key: first[key] for key in same}
    assert project.json("info", "-j", first["job_id"])["sig"] == f"{sig}@1"
    assert "the scale is 10" in project.xp("info", "-f", f"{sig}@1", "--log").stdout
    assert f"{sig}@1: COMPLETED after step 1000" in project.xp("info", sig).stdout
    diff = project.xp("diff", f"{sig}@1", sig).stdout
    assert f"{sig}@1 ran {before}" in diff and f"{sig} ran {after}" in diff
    assert '+    print("the scale is 20")' in diff

    assert {row["sig"] for row in project.json("ls")} == {sig, other}
    means = project.json("ls", "g@1", "g", "--mean_over", "seed")
    assert [(row["arguments"], row["metrics"]["loss"]["mean"]) for row in means] == [
        ({"run": 1}, 11),
        ({"run": "current"}, 21),
    ]
    curves = project.json("plot", f"{sig}@1", sig)
    assert [(one["sig"], one["values"][0]) for one in curves] == [(f"{sig}@1", 10), (sig, 20)]
    assert project.json("report", f"{sig}@1", sig, "-o", "page.html")["xps"] == 2
    assert results(f"{sig}@1", dir=project.outputs).loc[f"{sig}@1", "loss"] == 10
    assert list(histories(f"{sig}@1", dir=project.outputs)["step"]) == [0, 500, 1000]

    assert f"are {sig}@1." in project.xp("ls", f"{sig}@2", code=1).stderr
    for command in (["run", "-f"], ["launch", "-f"], ["cancel"], ["info", "-C", "-f"]):
        assert "names an earlier run" in project.xp(*command, f"{sig}@1", code=1).stderr
    assert "names an earlier run" in project.xp("tag", f"{sig}@1", "a", code=1).stderr

    total = first_cost + sum(row["gpu_hours"] for row in project.json("ls"))
    assert first_cost > 0 and cost(project) == pytest.approx(total, abs=5e-6)
    os.unlink(project.outputs / "earlier_runs.json")  # The last release wrote none.
    assert cost(project) == pytest.approx(total, abs=5e-6)
    project.xp("rm", f"{sig}@1", "--yes")
    assert cost(project) == pytest.approx(total, abs=5e-6)
    assert f"{sig}@1 was deleted" in project.xp("info", f"{sig}@1", code=1).stderr
    assert f"as {sig}@2." in project.xp("run", "-f", sig, "--rerun").stderr


def test_the_log_of_a_run_by_hand_stays_its_own(project):
    edit(project, 10)
    project.xp("run")
    edit(project, 20)
    project.xp("run", "--rerun")
    [row] = project.json("ls")
    assert "the scale is 10" in project.xp("info", f"{row['sig']}@1", "--log").stdout
    assert "the scale is 20" in project.xp("info", row["sig"], "--log").stdout


def test_tables_show_the_programs_step_or_else_count_rows(project):
    project.train(
        TRAIN.replace("SCALE", "1")
        .replace("step=step", "step=step if get_xp().cfg.seed else None")
        .replace(", git_save=True", "")
    )
    project.grid("for seed in (0, 1): launcher(seed=seed)")
    rows = project.finish("--check")
    assert [(row["steps"], row["last_step"]) for row in rows] == [(3, None), (3, 1000)]
    for command, label, last in [
        (["grid", "g", "seed=1"], "step", "1000"),
        (["ls", rows[1]["sig"]], "step", "1000"),
        (["grid", "g", "0"], "rows", "3"),
        (["ls", rows[0]["sig"]], "rows", "3"),
    ]:
        words = project.xp(*command).stdout.split()
        assert {"step", "steps", "rows", "epoch"}.intersection(words) == {label} and last in words
    head = project.xp("ls", "--csv").stdout.splitlines()[0]
    assert head.endswith("loss,steps,gpu_hours,step")
