"""flashy, as PyPI ships it, imports Dora. It is installed here without it."""

import json
from itertools import pairwise

import pytest
from harness import states

TRAIN = """
import flashy
import torch
from dora import hydra_main


class Solver(flashy.BaseSolver):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.model = cfg, torch.nn.Linear(4, 1)
        flashy.distrib.broadcast_model(self.model)
        self.optim = torch.optim.SGD(self.model.parameters(), lr=cfg.lr)
        self.register_stateful("model", "optim")

    def run(self):
        self.resumed = self.restore()
        for epoch in range(self.epoch, 5):
            if epoch == 3 and not self.resumed:
                flashy.distrib.barrier()
                raise RuntimeError("the disk went away")
            self.run_stage("train", self.train)
            self.commit()

    def train(self):
        loss = (self.model(torch.ones(1, 4)) - 10).square().mean()
        loss.backward()
        flashy.distrib.sync_model(self.model)
        self.optim.step()
        self.optim.zero_grad()
        ranks = flashy.distrib.world_size()
        return {"loss": loss.item(), "resumed": int(self.resumed), "ranks": ranks}


@hydra_main(config_path="conf", config_name="config", version_base="1.1")
def main(cfg):
    flashy.setup_logging()
    flashy.distrib.init()
    Solver(cfg).run()
"""


@pytest.mark.full
def test_flashy_solver_trains_on_two_ranks_and_resumes(slurm_project):
    project = slurm_project.train(TRAIN)
    # flashy 0.0.2 pickles its config into checkpoints, which torch 2.6 and later refuse to load.
    project.env["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    project.write("proj/conf/config.yaml", "lr: 0.1")
    project.grid("launcher.slurm(gpus=2)(lr=0.05)")
    [row] = project.finish()
    assert row["state"] == "FAILED" and "the disk went away" in row["reason"], project.logs()
    assert states(project.finish("--retry")) == ["COMPLETED"], project.logs()
    history = json.loads((project.outputs / "xps" / row["sig"] / "history.json").read_text())
    steps = [step["train"] for step in history]
    assert [(step["resumed"], step["ranks"]) for step in steps] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    # Each step leaves a quarter of the loss, so the third did start from the second's weights.
    assert [round(b["loss"] / a["loss"], 3) for a, b in pairwise(steps)] == [0.25] * 3
