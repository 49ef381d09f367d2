"""How much slower a small training loop is while an attempt records what it uses."""

import re
import sys
from statistics import median

from figures import Figure
from harness import XP

PAIRS = 9
LOOP = """
import argparse, time
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)

def train():
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(640, 64), torch.randint(10, (640,)))
    loader = torch.utils.data.DataLoader(data, batch_size=32, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer, times = torch.optim.Adam(model.parameters()), []
    for epoch in range(200):
        began = time.process_time()
        for inputs, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        times.append((time.process_time() - began) / len(loader))
    print("a step takes", min(times))
"""
DECORATED = """
from dora_like import argparse_main

@argparse_main(parser)
def main():
    train()
"""


def step(project, *command):
    return float(re.search(r"a step takes (\S+)", project.run(*command).stdout)[1])


def measure(stage, options):
    project = stage.project(on_slurm=False).train(LOOP + DECORATED)
    project.write("bare.py", f"{LOOP}\ntrain()\n")
    pairs = [
        (step(project, sys.executable, "bare.py"), step(project, XP, "run", "--", f"--seed={seed}"))
        for seed in range(PAIRS)
    ]
    assert all("torch" in project.info(row["sig"])["imported"] for row in project.json("ls"))
    bare, ours = map(median, zip(*pairs, strict=True))
    measured = f"{ours * 1e6:.0f} µs against {bare * 1e6:.0f} µs, or {ours / bare - 1:+.1%}"
    yield Figure("a step of a small training loop", measured, "under 1% slower", ours < 1.01 * bare)
