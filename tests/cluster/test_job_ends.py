"""What a job leaves when it ends, and what is concluded if its last step is lost."""

import json
import os

from faults import SMALL, assert_each_ran_once
from harness import states, wait_until

from dora_like import DoraConfig, State
from dora_like.registry.store import Registry
from dora_like.search import records, results

WRITES_NO_FILES = """
    import argparse

    from dora_like import argparse_main, get_xp

    parser = argparse.ArgumentParser()
    parser.add_argument("--kind")


    @argparse_main(parser)
    def main():
        print("training", get_xp().cfg.kind)
        get_xp().checkpoints.load_latest()
        get_xp().link.push_metrics({"loss": 1.0})
        assert get_xp().cfg.kind != "fails"
"""
READS_ITS_PARENTS = "assert len(list(xp.folder.parent.glob('*/history.json'))) == 2"


def entries(folder):
    """Return the folder and all that is in it, without following links."""
    inside = (f"{top}/{name}" for top, some, more in os.walk(folder) for name in (*some, *more))
    return [str(folder), *inside]


def test_a_finished_xp_has_few_inodes_at_any_number_of_ranks(slurm_project):
    project = slurm_project.train(WRITES_NO_FILES)
    project.grid("""
launcher.slurm_(gpus=1, cpus_per_gpu=1, mem_per_gpu=1)
launcher(kind="one")
launcher(kind="fails")
launcher.slurm(gpus=4)(kind="four")
launcher.pack(slots=1)(kind="packed")
launcher.slurm(gpus=2).pack(slots=1)(kind="packed pair")
""")
    project.submit()
    project.xp("run", "--", "--kind=run")
    project.run("srun", "-n3", "--overcommit", "xp", "run", "--", "--kind=run three")
    wait_until(lambda: not project.cluster.queue(), what=project.logs)
    project.finish()
    ranks = {"four": 4, "packed pair": 2, "run three": 3}
    rows = project.json("ls")
    assert sorted(states(rows)) == ["COMPLETED"] * 6 + ["FAILED"], project.logs()
    for row in rows:
        folder = project.outputs / "xps" / row["sig"]
        kind = json.loads((folder / ".argv.json").read_text())[0].partition("=")[2]
        assert len(found := entries(folder)) <= 15, found
        for name in ("submitit", "latest"):
            logs = [path.read_text() for path in (folder / name).iterdir()]
            assert [f"training {kind}" in log for log in logs] == [True] * ranks.get(kind, 1)
        [attempt] = project.info(row["sig"])["attempt_list"]
        assert attempt["world_size"] == ranks.get(kind, 1) and attempt["used"]["memory_gb"] > 0
    project.xp("rm", "--yes", *(row["sig"] for row in rows))
    assert not os.listdir(project.outputs / "xp_logs")


def test_a_trial_whose_last_step_is_lost_has_completed_for_all_who_ask(slurm_project):
    project = slurm_project.train()
    project.wrap_command("srun", '$REAL "$@"; kill -9 $PPID')  # No job reaches its last step.
    freezes_its_leader = (
        "start = json.loads(Path(os.environ['XP_ATTEMPT'], 'start.json').read_text()); "
        "os.kill(start['pid'], signal.SIGSTOP)"
    )
    job = f"launcher.slurm_({SMALL})\nfrozen = launcher.bind(before={freezes_its_leader!r})\n"
    project.grid(job + "frozen.search({'lr': [0.5]}, metric='train.loss', trials=1)")
    [row] = project.submit()
    attempt = project.outputs / "xps" / row["sig"] / ".xp/attempts/1"
    wait_until((attempt / "rank-0.json").exists, what=project.logs)
    project.cluster.run("kill", "-9", json.loads((attempt / "start.json").read_text())["pid"])
    wait_until(lambda: not project.cluster.queue())
    assert not (attempt / "outcome.json").exists()

    registry = Registry(DoraConfig(dir=project.outputs))
    [search] = records.of_grid(registry, "g")
    assert results.read(registry, search, row["sig"]).state is State.COMPLETED
    assert states(project.submit()) == ["COMPLETED"]
    assert os.listdir(attempt) == ["outcome.json"]  # That command has done the last step.

    # Slurm takes the parent's job for a failure, and drops the child that waits for it.
    children = f"""
child = launcher.after(frozen(lr=0.5), launcher(gate="go"))
child(seed=1), child.pack(slots=1)(seed=2, before={READS_ITS_PARENTS!r})
"""
    project.grid(job + children, "children")
    project.submit(name="children")
    project.open_gate("go")
    wait_until(lambda: not project.cluster.queue(), what=project.logs)
    assert_each_ran_once(project, rows := project.finish(name="children"))
    for one in rows:
        history = project.outputs / "xps" / one["sig"] / "history.json"
        assert len(json.loads(history.read_text())) == 2
    assert [one["end"] for one in project.info(rows[1]["sig"])["attempt_list"]] == ["completed"]
