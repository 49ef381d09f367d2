"""A small finished sweep, written and not run, in a project that cannot be imported."""

import json

from bench.results import add_history, add_job, add_xp, new_registry

from dora_like.registry import grids
from dora_like.registry.attempts import Outcome
from dora_like.report import entries
from dora_like.report.query import Query

NAN, INF = float("nan"), float("inf")
DEFAULTS = {"lr": 0.1, "seed": 0, "text": "", "optim.name": "adam", "init": ""}
HOSTILE = "=1+1|</script><img src=x onerror=\"document.title='owned'\"> *a* $x^$ \x1b]0;t\x07\n"


def add(registry, losses=(), **values):
    sig = add_xp(registry, values, DEFAULTS)
    if losses:
        add_history(registry, sig, [json.dumps({"valid": {"loss": loss}}) for loss in losses])
    return sig


def small_sweep(project):
    """Returns the registry, and the signatures of the grid `g` by nickname."""
    registry = new_registry(project.root)
    sigs = {
        "base": add(registry, [0.9, 0.5, 0.4]),
        "base1": add(registry, [0.9, 0.6], seed=1),
        "overfit": add(registry, [0.8, 0.1, 0.7], lr=0.01),
        "diverged": add(registry, [0.95, NAN], lr=0.01, seed=1),
        "failed": add(registry, lr=5),
    }
    outcomes = {sig: [Outcome("completed")] for sig in sigs.values()}
    outcomes[sigs["base"]].insert(0, Outcome("preempted", requeued=True))
    outcomes[sigs["failed"]] = [Outcome("failed", "ValueError: bad shape")] * 2
    add_job(registry, outcomes, gpus=2)
    grids.write_grid(registry, "g", grids.Grid(list(sigs.values())))
    return registry, sigs


def matching(registry, *filters):
    return {entry.sig for entry in Query(filters).run(entries.load(registry)).shown}


def add_dora_folder(registry, sig, argv, losses):
    folder = registry.dir / "xps" / sig
    folder.mkdir()
    (folder / ".argv.json").write_text(json.dumps(argv))
    (folder / "history.json").write_text(json.dumps([{"valid": {"loss": x}} for x in losses]))
    return folder


def misleading_sweep(project):
    """Each `lr` but 0.1 and 0.2 has a way to look better than it is. Returns the registry, and the
    signatures of the grid `g` by `lr` and seed. `acc` is 1 - `loss`, and `foo` is `acc`."""
    done, failed = Outcome("completed"), Outcome("failed", "RuntimeError: boom")
    runs = {
        0.1: [([0.9, 0.25], done), ([0.9, 0.125, 0.25], done), ([2.0], failed)],
        0.2: [([0.8, 0.5], done), ([0.8, 0.5], done), ([], done)],
        0.3: [([0.7, 0.0625], Outcome("stopped"))],
        1.0: [([0.9, 0.1875], done), ([0.03125, NAN], done)],
        2.0: [([0.9, 0.21875], done), ([0.9, -INF], failed)],
    }
    registry, sigs, outcomes = new_registry(project.root), {}, {}
    for lr, seeds in runs.items():
        for seed, (losses, outcome) in enumerate(seeds):
            sig = sigs[lr, seed] = add_xp(registry, {"lr": lr, "seed": seed}, DEFAULTS)
            rows = [{"loss": loss, "acc": 1 - loss, "foo": 1 - loss} for loss in losses]
            if rows:
                add_history(registry, sig, list(map(json.dumps, rows)))
            outcomes[sig] = [outcome]
    add_job(registry, outcomes)
    grids.write_grid(registry, "g", grids.Grid(list(sigs.values())))
    return registry, sigs
