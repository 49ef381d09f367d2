"""Scripts and frameworks on two nodes, each through a requeue."""

import json
import shutil

import pytest
from harness import TESTS, states, wait_until

from dora_like.history.reader import History
from dora_like.registry.records import flatten

TWO_NODES = "launcher.slurm_(gpus=2, gpus_per_node=1)"


def series(project, sig, name):
    history = History(project.outputs / "xps" / sig / "history.json")
    rows = map(flatten, history.rows())
    return [(at, row[name]) for row, at in zip(rows, history.steps, strict=True) if name in row]


def with_script(project, name):
    shutil.copy(TESTS / f"fixtures/frameworks/with_{name}.py", project.root / "script.py")
    return project


def requeued_at(project, metric, step, warn=False):
    """Interrupts the grid's one XP once the table shows that step, and follows it to its end."""
    [row] = project.submit()
    sig, job = row["sig"], row["job_id"]

    def has_reached():
        assert project.info(sig)["state"] in ("PENDING", "RUNNING"), project.logs()
        return step in dict(series(project, sig, metric))

    wait_until(has_reached, 400, project.logs)
    how = ["scancel", "--signal=USR2"] if warn else ["scontrol", "requeue"]
    project.cluster.run(*how, job)

    wait_until(lambda: job not in project.cluster.queue(), 500, project.logs)
    info = project.info(sig)
    assert (info["state"], info["attempts"]) == ("COMPLETED", 2), project.logs()
    return sig


@pytest.mark.full
def test_an_unedited_script_that_logs_to_tensorboard(slurm_project):
    with_script(slurm_project, "tensorboard").grid(f"""
        {TWO_NODES}
        launcher.program_("python script.py --log-dir {{folder}}", style="--dashed-key=value")
        launcher(learning_rate=0.5)
    """)
    sig = requeued_at(slurm_project, "charts.loss", 5)
    expected = [(step, 0.5 if step < 4 else 2) for step in range(1, 8)]
    assert series(slurm_project, sig, "charts.loss") == expected
    assert series(slurm_project, sig, "ranks_seen.ranks") == [(n, 2) for n in range(1, 8)]


def test_a_shell_script_saves_on_the_signal_that_it_chose(slurm_project):
    slurm_project.write("train.sh", """
        step=$(cat "$XP_FOLDER/step" 2>/dev/null || echo 0)
        trap 'echo $step > "$XP_FOLDER/step"; exit 0' USR1
        while ((step < 5)); do
          echo "step $((++step)) loss $1"
          while ((step == 3)); do sleep 0.1; done
        done
    """)  # fmt: skip
    slurm_project.grid(r"""
        pattern = r"step (?P<step>\d+) loss --loss=(?P<loss>\S+)"
        launcher.program("bash train.sh", metrics=pattern, signal="USR1")(loss=0.5)
    """)
    sig = requeued_at(slurm_project, "loss", 3, warn=True)
    assert series(slurm_project, sig, "loss") == [(step, 0.5) for step in range(1, 6)]


@pytest.mark.full
def test_torchrun_needs_no_flag_with_one_task_per_node(slurm_project):
    slurm_project.write("script.py", """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(ranks := torch.ones(1))
        print("ranks", ranks.item())
    """)  # fmt: skip
    slurm_project.grid(r"""
        launcher.slurm_(gpus=4, gpus_per_node=2, one_task_per_node=True)
        launcher.program("torchrun script.py", metrics=r"ranks (?P<ranks>\d)")()
    """)
    assert slurm_project.finish()[0]["metrics"] == {"ranks": 4}, slurm_project.logs()


@pytest.mark.full
def test_a_lightning_model(slurm_project):
    with_script(slurm_project, "lightning").env["WAITS"] = "1"
    slurm_project.train("""
        import argparse
        from dora_like import argparse_main
        @argparse_main(argparse.ArgumentParser())
        def main():
            from script import train
            train(devices=1, num_nodes=2)
    """).grid(f"{TWO_NODES}\nlauncher()")
    sig = requeued_at(slurm_project, "train.updates", 4, warn=True)
    assert series(slurm_project, sig, "train.updates") == [(n, n + 1) for n in range(12)]
    assert slurm_project.info(sig)["metrics"]["ranks"] == 2
    assert not list(slurm_project.root.glob("*/*.ckpt"))


@pytest.mark.full
def test_a_trainer(slurm_project):
    with_script(slurm_project, "trainer").grid(
        f"{TWO_NODES}\nlauncher.program('python script.py')()"
    )
    sig = requeued_at(slurm_project, "loss", 5, warn=True)
    assert series(slurm_project, sig, "loss") == [(n, n) for n in range(1, 13)]
    assert slurm_project.info(sig)["made_by"][1]["first_step"] == 7
    assert (slurm_project.outputs / "xps" / sig / "out/checkpoint-6").is_dir()


SHARDED = """
    import argparse, time, torch
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from dora_like import XPError, argparse_main, distrib, get_xp
    parser = argparse.ArgumentParser()
    parser.add_argument("--alone", action="store_true")
    @argparse_main(parser, exclude=["alone"], wandb=True)
    def main():
        distrib.init()
        xp, model = get_xp(), torch.nn.Linear(1, 8, bias=False)
        is_first = not (xp.folder / "checkpoints").exists()
        model.weight.data = torch.arange(8.0)[:, None] * is_first
        if not xp.cfg.alone:
            fully_shard(model)
        weights, moments = get_state_dict(model, torch.optim.Adam(model.parameters(), lr=0))
        state = {"model": weights, "optimizer": moments, "step": 0}
        if xp.checkpoints.load_latest(into=state) is None:
            xp.checkpoints.save({**state, "step": 1})
            xp.link.push_metrics({"saved": 1}, step=1)
            while not xp.should_stop():
                time.sleep(0.1)
            return
        refusals = []
        for into in (None, {"model": weights}):
            try:
                xp.checkpoints.load_latest(into=into)
            except XPError as error:
                refusals.append(str(error))
        whole = model.weight if xp.cfg.alone else model.weight.full_tensor()
        xp.link.push_metrics({"weights": whole.flatten(), "at": state["step"], "said": refusals})
"""


@pytest.mark.full
def test_sharded_state_resumes_whole_on_any_number_of_ranks_in_one_wandb_run(slurm_project):
    project = slurm_project.train(SHARDED)
    project.env.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    project.grid(f"{TWO_NODES}\nlauncher()")
    sig = requeued_at(project, "saved", 1, warn=True)

    def wandb_runs():
        folders = (project.outputs / "xps" / sig).glob("wandb/offline-run-*")
        return [folder.name.split("-", 3)[3] for folder in folders]

    for ranks in (2, 1):
        last = json.loads((project.outputs / "xps" / sig / "history.json").read_text())[-1]
        last = last if ranks == 2 else last["evaluation"]  # `--alone` is excluded.
        assert (last["weights"], last["at"]) == (list(range(8)), 1)
        assert "into=state" in last["said"][0] and "no place for optimizer" in last["said"][1]
        if ranks == 2:
            project.xp("run", "--", "--alone")
    assert len(runs := wandb_runs()) == 3 and len(set(runs)) == 1
    project.submit("--rerun")
    assert wait_until(wandb_runs) != runs[:1]


@pytest.mark.parametrize("how", [["scancel"], ["scontrol", "requeue"]], ids=["cancel", "requeue"])
def test_a_program_that_exits_0_from_its_own_handler_has_not_completed(slurm_project, how):
    slurm_project.train("""
        import argparse, signal, sys, time
        from dora_like import argparse_main, get_xp
        parser = argparse.ArgumentParser()
        parser.add_argument("--n")
        @argparse_main(parser)
        def main():
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            get_xp().link.push_metrics({"up": 1})
            time.sleep(600)
    """).grid("[launcher(n=n) for n in range(4)]")
    wait_until(lambda: all(row["metrics"] for row in slurm_project.submit()))
    slurm_project.cluster.run(*how, slurm_project.cluster.queue()[0].partition("_")[0])
    wait_until(lambda: set(slurm_project.cluster.queue("%T")) <= {"PENDING"})
    assert set(states(slurm_project.json("ls"))) == {"PENDING" if how[1:] else "CANCELLED"}


@pytest.mark.slow
@pytest.mark.full
def test_xp_run_with_lightnings_own_launcher(project):
    with_script(project, "lightning").write("proj/conf/config.yaml", "lr: 0.1\n")
    project.train("""
        from dora_like import hydra_main
        @hydra_main(config_path="conf", config_name="config", version_base="1.3")
        def main(cfg):
            from script import train
            train(devices=2, num_nodes=1)
    """)
    project.xp("run", "lr=0.2")
    [row] = project.json("ls")
    assert (row["state"], row["steps"], row["metrics"]["ranks"]) == ("COMPLETED", 12, 2)
