"""What was typed is what runs: a setting or a flag takes effect, or is refused."""

import pytest
from harness import states

pytestmark = pytest.mark.slow

SEARCH = '.search({"a": [1, 2]}, trials=2, metric='


@pytest.mark.parametrize(
    "setting, call, message",
    [
        ("max_gpu_hours = nan", "program('true')()", "max_gpu_hours=nan must be"),
        ("share_xps_with = 'a'", "program('true')()", "share_xps_with is for a decorated"),
        ("", "program('true', wandb='no')()", "wandb='no' must be True or False"),
        ("", "slurm(mem_per_gpu=40, max_mem_per_gpu=10).program('true')()", "at least mem_per_gpu"),
        ("", "slurm(max_mem_per_gpu=90).pack(2).program('true')()", "max_mem_per_gpu=None"),
        ("", "early_stop('score').program('true')()", "Give mode='min' or mode='max'"),
        ("", f"program('true'){SEARCH}'score')", "Give mode='min' or mode='max'"),
        ("", f"program('true').early_stop('acc'){SEARCH}'acc', mode='min')", "contradicts"),
        ("", "slurm(gpus=1).program('true')()", "--gpus 2 would have no effect"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused_before_anything_is_sent(
    project, setting, call, message
):
    project.write("pyproject.toml", f"[tool.xp]\n{setting}\n")
    project.grid(f"launcher.{call}")
    done = project.xp("grid", "g", "-g", "2", code=None)
    assert done.returncode and message in done.stderr and not project.outputs.exists()


def test_a_project_of_commands_gives_them_its_options_and_a_typed_value_wins(project):
    project.write("pyproject.toml", '[tool.xp]\nmetrics = "log.csv"\nexclude = ["workers"]\n')
    project.write("t.sh", 'printf "step,used\\n1,${1#--lr=}\\n" > "$XP_FOLDER/log.csv"')
    project.grid('launcher.program("bash t.sh")(lr=0.1, workers=8)')
    [row] = project.finish()
    project.xp("run", "-f", row["sig"], "--", "--lr=0.5", "--workers", "2")
    project.xp("run", "-f", row["sig"], "--", "-v")
    project.grid('for lr in (0.1, 0.5): launcher.program("bash t.sh")(lr=lr, workers=2)')
    rows = project.submit("--dry_run")
    assert [(r["state"], r["metrics"]["used"]) for r in rows] == [
        ("COMPLETED", 0.1), ("COMPLETED", 0.5),
    ]  # fmt: skip
    assert len(project.json("ls")) == 3


def test_commands_and_searches_keep_their_xps_when_a_key_is_excluded(project):
    grid = """
        run = launcher.program("echo loss 1", metrics=r"loss (?P<loss>.)", exclude={})
        run(seed=1, workers=8)
        run.bind(workers=8).search(dict(lr=[1, 2, 3]), metric="loss", trials=2)
    """
    project.grid(grid.format([]))
    before = [(row["sig"], row["job_id"]) for row in project.finish("--check")]
    project.grid(grid.format(["workers"]))
    assert [(row["sig"], row["job_id"]) for row in project.finish("--check")] == before


def test_a_search_and_early_stopping_take_the_direction_from_the_name(project):
    project.write("t.sh", 'echo "acc ${1#--q=}"')
    project.grid("""
        run = launcher.program("bash t.sh", metrics=r"acc (?P<acc>.+)").early_stop("acc")
        run.search({"q": [1]}, metric="acc", trials=1)
    """)
    assert "Search for max acc" in project.xp("grid", "g", "-i", "0.02", "--check").stdout
    assert '"mode": "max"' in (project.outputs / "stop_rules/g.json").read_text()


def test_an_xp_that_is_launched_again_keeps_its_jobs_settings(either_project):
    project = either_project
    project.grid('launcher.slurm(gpus=2, time=10)(fail="once", fail_times=1)')
    [row] = project.finish()
    assert states([row]) == ["FAILED"]

    def script(*flags):
        return project.xp("launch", "-f", row["sig"], "--retry", "--dry_run", *flags).stderr

    assert "As in its last job: time=10." in script("-g", "1")
    assert "As in its last job" not in script("--update")
    project.xp("launch", "-f", row["sig"], "--retry", "--check")
    assert sorted(event["rank"] for event in project.events("end")[-2:]) == [0, 1]
    assert [one["world_size"] for one in project.info(row["sig"])["attempt_list"]] == [2, 2]
