"""A command asks before an XP goes on from, or is credited with, work that was made otherwise."""

import sys

import pytest
from faults import SMALL
from harness import XP, states

from dora_like.conf import DoraConfig
from dora_like.registry.store import Registry
from dora_like.runtime.xp import read_xp
from dora_like.shepherd import retry

pytestmark = pytest.mark.slow
EMPTY = "97d170e1"
TRAIN = """
import argparse, json, os, pathlib
from dora_like import argparse_main, distrib, get_xp, to_absolute_path
usual = json.loads(open(to_absolute_path("usual.json")).read())
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=usual["lr"])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--split", default=os.environ.get("SPLIT", "a"))
# MORE

@argparse_main(parser)
def main():
    xp, data = get_xp(), open("data.txt").read()
    for epoch in range(xp.checkpoints.load_latest() or 0, 9):
        assert epoch < int(os.environ.get("UNTIL", 9))
        row = {"data": data, "lr": xp.cfg.lr, "ranks": distrib.world_size(), "got": xp.cfg.split}
        xp.link.push_metrics(row)
        xp.checkpoints.save(epoch + 1, row)

if __name__ == "__main__":
    main()
"""


def prepared(project):
    project.train(TRAIN).grid("launcher()")
    project.write("data.txt", "old")
    project.write("usual.json", '{"lr": 0.1}')
    return project


def refusal(project, *command, **options):
    return project.xp(*command, code=1, **options).stderr


def test_every_command_asks_about_a_changed_input_and_none_about_changed_code(project):
    prepared(project).finish(env={"UNTIL": "1"})
    project.train(TRAIN.replace("    xp, data", "    print('fixed')\n    xp, data"))
    assert project.finish("--retry", env={"UNTIL": "2"})[0]["steps"] == 2
    project.write("data.txt", "new")
    for command in (["grid", "g", "--retry"], ["launch", "--retry"], ["run"]):
        assert f"the input data.txt has changed  ({EMPTY})" in refusal(project, *command)
    assert "data.txt" in project.run(sys.executable, "-m", "proj.train", code=1).stderr
    assert "data.txt" in project.xp("grid", "g", "--retry", "--dry_run").stderr
    assert project.submit()[0]["steps"] == 2
    accepted = project.xp("run", "--on_drift", "accept", env={"UNTIL": "3"}, code=1)
    assert "accepted" in accepted.stderr
    [row] = project.finish("--retry")
    assert (row["state"], row["steps"], row["metrics"]["data"]) == ("COMPLETED", 9, "new")


def test_the_dashboards_retry_leaves_an_xp_whose_input_has_changed(project):
    prepared(project).finish("--no_git_save", env={"UNTIL": "1"})
    project.write("data.txt", "new")
    registry = Registry(DoraConfig(dir=project.outputs))
    assert "data.txt" in retry.prepare(registry, {EMPTY: read_xp(registry, EMPTY)}).left[EMPTY]


def test_the_dashboards_retry_leaves_an_xp_whose_variable_has_changed(project, monkeypatch):
    prepared(project).finish(env={"UNTIL": "1"})
    registry = Registry(DoraConfig(dir=project.outputs))
    xps = {EMPTY: read_xp(registry, EMPTY)}
    assert list(retry.prepare(registry, xps).tickets) == [EMPTY]
    monkeypatch.setenv("SPLIT", "b")
    plan = retry.prepare(registry, xps)
    assert "another split" in plan.left[EMPTY] and not (plan.wanted or plan.tickets)


def test_a_run_asks_before_it_resumes_a_jobs_work_with_other_ranks(project):
    prepared(project).grid("launcher.slurm(gpus=2)()")
    project.finish(env={"UNTIL": "1"})
    assert f"its job had 2 ranks, and this run has 1  ({EMPTY})" in refusal(project, "run")
    assert "2 ranks" in project.run(sys.executable, "-m", "proj.train", code=1).stderr
    assert "this run has 3" in refusal(project, "run", "--ddp_workers", "3")
    project.xp("run", "--ddp_workers", "2", "--dry_run")
    project.xp("run", "--on_drift", "accept")
    assert states(project.submit()) == ["COMPLETED"]


def test_a_new_key_asks_only_where_there_is_work_and_a_files_default_can_be_kept(project):
    prepared(project).finish(env={"UNTIL": "0"})
    more = 'parser.add_argument("--a", default=1)\n# MORE'
    project.train(source := TRAIN.replace("# MORE", more)).finish("--retry", env={"UNTIL": "1"})
    more = 'parser.add_argument("--drop", default=0.5)\nparser.add_argument("--hf_token")'
    project.train(source := source.replace("# MORE", more))
    error = refusal(project, "grid", "g", "--retry")
    assert "drop: never had it, and would get 0.5" in error and "hf_token" not in error
    project.train(source.replace("_main(parser)", "_main(parser, added={'drop': 0.5})"))
    project.write("usual.json", '{"lr": 0.7}')
    assert "lr: 0.1 -> 0.7" in refusal(project, "grid", "g", "--retry")
    [row] = project.finish("--retry", "--on_drift", "keep")
    assert (row["steps"], row["metrics"]["lr"]) == (9, 0.1)


def test_a_jobs_own_variable_is_shown_and_a_run_without_it_asks(either_project):
    project = prepared(either_project)
    project.grid(f"launcher.slurm({SMALL}, setup=['export SPLIT=b'])()")
    project.finish(env={"UNTIL": "1"})
    assert project.json("ls", "-c", "split")[0]["columns"] == {"split": "b"}
    assert 'split: "b" -> "a", from the environment' in refusal(project, "run")
    assert '"a" -> "c", from the environment' in refusal(project, "grid", "g", env={"SPLIT": "c"})
    assert states(project.finish("--retry")) == ["COMPLETED"]


def test_a_run_stands_for_a_grids_xp_only_at_its_number_of_ranks(project):
    prepared(project).xp("run")
    project.xp("run", "--", "--seed=1", env={"UNTIL": "1"}, code=1)
    project.xp("run", "--", "--seed=2", env={"UNTIL": "0"}, code=1)
    for same in ("slurm(gpus=0)", "slurm(gpus=2, one_task_per_node=True)", "slurm(gpus=2).pack(2)"):
        project.grid(f"for seed in range(3): launcher.{same}(seed=seed)")
        assert "rank" not in project.xp("grid", "g", "--dry_run").stderr
    project.grid("for seed in range(3): launcher.slurm(gpus=2)(seed=seed)")
    assert f"had 1 rank, and its job has 2  ({EMPTY}, 6c3a68e5)" in refusal(project, "grid", "g")
    project.finish("--where", "sig=6c3a68e5", "--rerun")
    project.submit("0", "--on_drift", "accept")
    assert [row["metrics"]["ranks"] for row in project.finish("--check")] == [1, 2, 2]
    assert project.info("6c3a68e5@1")["steps"] == 1


def test_only_the_same_code_takes_over_a_gone_programs_xps_unasked(project):
    def move(old, new, source):
        (project.root / f"proj/{old}.py").unlink()
        project.write(f"proj/{new}.py", source)
        project.env["XP_MAIN_MODULE"] = new

    prepared(project).finish()
    move("train", "ppo", f"# It was train.py.\n{TRAIN}")
    assert [(row["sig"], row["state"]) for row in project.submit()] == [(EMPTY, "COMPLETED")]
    move("ppo", "ppo2", TRAIN)
    assert project.submit()[0]["sig"] == EMPTY
    move("ppo2", "dqn", TRAIN.replace("xp.cfg.lr", "2"))
    assert "proj.ppo2:main made 1 XP" in refusal(project, "grid", "g")
    [row] = project.finish("--on_drift", "fork")
    assert row["sig"] != EMPTY and row["metrics"]["lr"] == 2
    assert project.submit()[0]["sig"] == row["sig"]


@pytest.mark.full
def test_a_batch_script_that_is_requeued_is_not_asked_and_shows_both_values(slurm_project):
    """Slurm holds a requeued job back for two minutes, so one job plays both of its starts."""
    project = prepared(slurm_project)
    script = f"UNTIL=1 {XP} run; echo new > data.txt; SLURM_RESTART_COUNT=1 SPLIT=b {XP} run"
    project.run("sbatch", "--wait", "--mem=100", "--wrap", script)
    [row] = project.json("ls", "-c", "split")
    assert row["columns"] == {"split": "a -> b"} and " -> " in row["version"]
