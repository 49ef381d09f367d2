"""The callbacks and sharded checkpoints, where a program does more than one plain training."""

import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.full]
LIGHTNING = """
    import os, lightning, torch
    from dora_like import XPError, get_xp
    from dora_like.integrations.lightning import XPCallback
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
        def training_step(self, x):
            if self.current_epoch == 3 and os.environ["XP_ATTEMPT"].endswith("/1"):
                os._exit(1)
            loss = [5.0, 4.0, 1.0, 3.0, 3.5][self.current_epoch]
            self.log("loss", loss, on_epoch=True, on_step=False)
            return self.weight * x.sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)
    def fit():
        best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")
        trainer = lightning.Trainer(max_epochs=5, logger=False, callbacks=[XPCallback("a"), best])
        trainer.fit(Model(), torch.utils.data.DataLoader([1.0]))
        get_xp().link.push_metrics({"best": best.best_model_score})
    fit()
    fit()
"""
TRAINER = """
    import os, torch
    from transformers import Trainer, TrainingArguments
    from dora_like import get_xp
    from dora_like.integrations.huggingface import XPCallback
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
        def forward(self, labels):
            if trainer.state.global_step == 3 and os.environ["XP_ATTEMPT"].endswith("/1"):
                os._exit(1)
            return {"loss": (self.weight - labels).square().mean()}
    for fold, target in enumerate([1.0, -1.0]):
        args = TrainingArguments(
            f"runs/fold{fold}/model", max_steps=4, save_steps=2, eval_steps=2,
            eval_strategy="steps", use_cpu=True, report_to=[], learning_rate=0.1,
        )
        data = [{"labels": target}] * 8
        trainer = Trainer(model := Model(), args, train_dataset=data, eval_dataset=data)
        trainer.add_callback(XPCallback(trainer))
        trainer.evaluate()
        trainer.train()
        get_xp().link.push_metrics({f"weight{fold}": model.weight})
"""


def run_twice(project, script, code):
    project.write("script.py", script)
    project.xp("run", "--", sys.executable, "script.py", code=1)
    said = project.xp("run", "--", sys.executable, "script.py", code=code).stderr
    return project.json("ls")[0], said


def test_lightning_keeps_its_best_model_through_a_resume_and_refuses_a_nameless_twin(project):
    row, said = run_twice(project, LIGHTNING, code=1)
    assert (row["metrics"]["best"], row["metrics"]["a.loss"]) == (1, 3.5)
    assert "XPCallback(name=...)" in said


def test_two_trainers_stay_apart_and_a_baseline_costs_no_row(project):
    row, _ = run_twice(project, TRAINER, code=0)
    assert row["metrics"]["weight0"] == -row["metrics"]["weight1"] > 0
    # The second trainer counts its steps anew, so the curve is over its rows.
    values = project.json("plot", "-m", "eval_loss")[0]["values"]
    assert values == pytest.approx([1, 0.68, 0.56] * 2, abs=0.01)


def test_sharded_state_inside_an_object_is_saved_as_such_or_refused(project):
    project.train("""
        import argparse, types, pytest, torch
        from torch.distributed.fsdp import fully_shard
        from dora_like import XPError, argparse_main, distrib, get_xp
        @argparse_main(argparse.ArgumentParser())
        def main():
            distrib.init()
            model, checkpoints = fully_shard(torch.nn.Linear(1, 8)), get_xp().checkpoints
            hidden = types.SimpleNamespace(weights=model.state_dict())
            for state in (hidden, {"inner": hidden}):
                with pytest.raises(XPError, match="must be a dict"):
                    checkpoints.save(state)
            app = types.SimpleNamespace(model=model, state_dict=model.state_dict)
            app.load_state_dict = model.load_state_dict
            checkpoints.save({"app": app})
    """).grid("launcher.slurm(gpus=2)()")
    assert project.finish()[0]["state"] == "COMPLETED", project.logs()
    assert len(list(project.outputs.glob("xps/*/checkpoints/000001/shards/*.distcp"))) == 2
