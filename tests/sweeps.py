"""A small finished sweep, written and not run, in a project that cannot be imported."""

import json

from bench.results import add_history, add_job, add_xp, new_registry

from dora_like.registry import grids
from dora_like.registry.attempts import Outcome
from dora_like.report import entries
from dora_like.report.query import Query

NAN = float("nan")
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
