"""The data, the model, and one epoch of training."""

from argparse import Namespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dora_like import distrib

FEATURES = 8
EXAMPLES = 2048  # To train on, and as many again to validate on.
NOISE = 0.3  # No model can expect a loss below its square.


def make_data() -> tuple[torch.Tensor, torch.Tensor]:
    """A noisy sum of waves. Every XP gets the same data, so that their losses compare."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2 * EXAMPLES, FEATURES, generator=generator)
    directions = torch.randn(FEATURES, 4, generator=generator) / FEATURES**0.5
    targets = torch.sin(1.5 * inputs @ directions).sum(dim=1, keepdim=True)
    return inputs, targets / targets.std() + NOISE * torch.randn(targets.shape, generator=generator)


class Solver:
    """All that changes while training is in `state_dict`, so resuming changes no result."""

    def __init__(self, args: Namespace) -> None:
        torch.set_num_threads(1)  # The model is too small to gain from more.
        torch.manual_seed(args.seed)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.args, self.epoch = args, 0
        self.inputs, self.targets = (part.to(device) for part in make_data())
        self.model = nn.Sequential(
            nn.Linear(FEATURES, args.width),
            nn.GELU(),
            nn.Linear(args.width, args.width),
            nn.GELU(),
            nn.Linear(args.width, 1),
        ).to(device)
        alone = distrib.world_size() == 1
        self.shared_model = self.model if alone else DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), args.lr, args.momentum)

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        return {"epoch": self.epoch, "model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def train_one_epoch(self) -> dict[str, float]:
        for group in self.optimizer.param_groups:
            group["lr"] = self.args.lr * (1 - self.epoch / self.args.epochs)
        # Seeded by the epoch, so that all ranks, and a resumed run, draw the same batches.
        generator = torch.Generator().manual_seed(self.args.seed * 1_000_000 + self.epoch)
        losses = []
        for batch in torch.randperm(EXAMPLES, generator=generator).split(self.args.batch_size):
            share = batch[distrib.rank() :: distrib.world_size()]
            errors = self.shared_model(self.inputs[share]) - self.targets[share]
            # DDP averages over ranks, which makes this the mean over the batch, however it splits.
            loss = errors.square().sum() * distrib.world_size() / len(batch)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach())
        self.epoch += 1
        mean = torch.stack(losses).mean() / distrib.world_size()
        if distrib.world_size() > 1:
            torch.distributed.all_reduce(mean)
        return {"loss": mean.item()}

    def validate(self) -> dict[str, float]:
        with torch.no_grad():
            errors = self.model(self.inputs[EXAMPLES:]) - self.targets[EXAMPLES:]
        return {"loss": errors.square().mean().item(), "mae": errors.abs().mean().item()}
