"""Early stopping against the full sweep: the demo, on the local backend."""

import json
import math
import random
from itertools import product
from statistics import median

from figures import Figure
from harness import states

from dora_like.early_stop.rungs import StopRule
from dora_like.early_stop.values import verdict

EPOCHS, ORDERS = 54, 1000
RULE = StopRule("valid.loss", grace=2, factor=3)
CONFIGS = [
    {"lr": lr, "width": width, "batch_size": batch_size, "epochs": EPOCHS}
    for lr, width, batch_size in product((0.003, 0.02, 0.1), (4, 16, 64), (32, 128, 512))
]
random.Random(0).shuffle(CONFIGS)


def sweep(stage, rule):
    """Each XP's validation losses, in the order in which they were listed."""
    project = stage.project(on_slurm=False)
    project.env["XP_LOCAL_CORES"] = "2"
    project.write("pyproject.toml", '[tool.xp]\nmain = "dora_like.demo.train"\ngrids = "grids"\n')
    project.grid(f"{rule}\nfor config in {CONFIGS}:\n    launcher(config)")
    try:
        rows = project.finish(timeout=3600)
    finally:
        project.close()
    assert len(rows) == 27 and set(states(rows)) <= {"COMPLETED", "STOPPED"}, rows
    paths = (project.outputs / "xps" / row["sig"] / "history.json" for row in rows)
    return [[row["valid"]["loss"] for row in json.loads(path.read_text())] for path in paths]


def best(curves):
    finals = (curve[-1] for curve in curves if len(curve) == EPOCHS)
    return min((loss for loss in finals if not math.isnan(loss)), default=math.inf)


def judged(curves, full):
    """How much worse the best final loss is, the share of the steps, and whether both will do."""
    excess, share = best(curves) / best(full) - 1, sum(map(len, curves)) / sum(map(len, full))
    return excess, share, excess <= 0.02 and share <= 1 / 3


def replayed(curves):
    """What the workers' own verdict leaves of these curves, if they run one after another."""
    recorded, left = {rung: [] for rung in RULE.rungs(EPOCHS)}, []
    for curve in curves:
        for rung, others in recorded.items():
            stops = verdict(RULE, rung, curve[rung - 1], others)
            others.append(curve[rung - 1])
            if stops:
                curve = curve[:rung]
                break
        left.append(curve)
    return left


def measure(stage, options):
    full = sweep(stage, "")
    assert all(len(curve) == EPOCHS for curve in full)
    short = sweep(stage, f"launcher.early_stop_(**{vars(RULE)})")
    excess, share, _ = judged(short, full)
    measured = f"{best(short):.4f}, {excess:.1%} above the full sweep's {best(full):.4f}"
    yield Figure("the best final loss of 27 XPs", measured, "within 2%", excess <= 0.02)
    measured = f"{sum(map(len, short))} of {sum(map(len, full)):,}, or {share:.0%}"
    yield Figure("the steps that it took", measured, "at most a third", share <= 1 / 3)

    orders = (random.Random(seed).sample(full, len(full)) for seed in range(ORDERS))
    excesses, shares, passes = zip(*(judged(replayed(one), full) for one in orders), strict=True)
    yield Figure(
        f"replayed in {ORDERS:,} random orders",
        f"both hold in {sum(passes) / ORDERS:.0%}; steps: median {median(shares):.0%}, most "
        f"{max(shares):.0%}; loss: median {median(excesses):.1%} above, most {max(excesses):.1%}",
    )
    worst_first = sorted(full, key=lambda curve: best([curve]), reverse=True)
    for name, order in (("best", worst_first[::-1]), ("worst", worst_first)):
        excess, share, _ = judged(replayed(order), full)
        yield Figure(f"replayed {name} first", f"{share:.0%} of the steps; {excess:.1%} above")
