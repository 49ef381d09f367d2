"""`xp ls` and `xp report` at scale, on registries that the registry's own writers fill.

`measure_ls(folder)` and `measure_report(folder)` return their figures. As a script, it prints both.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dora_like.conf import DoraConfig
from dora_like.history import writer
from dora_like.history.reader import History
from dora_like.identity.comparison import basis_of
from dora_like.identity.signature import digest, signature
from dora_like.registry import grids, jobs, records
from dora_like.registry.attempts import Outcome, Start, create_attempt
from dora_like.registry.store import Registry

XP = str(Path(sys.executable).parent / "xp")
DEFAULTS = {"lr": 0.001, "width": 64, "seed": 0, **{f"model.option{n}": n for n in range(60)}}
SPIKE = 1234.56789  # One row of each long history has it, and the report must keep it.


def new_registry(root):
    """In a project whose code cannot be imported, so that no measure can depend on it."""
    root = Path(root)
    (root / "outputs/xps").mkdir(parents=True)
    (root / "pyproject.toml").write_text('[tool.xp]\nmain = "train"\ndir = "outputs"\n')
    (root / "train.py").write_text('raise SystemExit("the training code was imported")\n')
    return Registry(DoraConfig(dir=root / "outputs"))


def add_xp(registry, values, defaults=DEFAULTS):
    """Register an XP, and return its signature."""
    delta = [[key, value] for key, value in values.items() if value != defaults.get(key)]
    argv, whole = [f"{key}={value}" for key, value in delta], {**defaults, **values}
    record = records.Record(argv, delta, {}, *[digest(json.dumps(whole))] * 2)
    config = records.Config(argv, delta, whole, {})
    record.basis = basis_of(config)
    assert records.create_folder(registry, signature(delta), record, config.encode())
    return signature(delta)


def add_history(registry, sig, lines):
    history = History(f"{registry.folder(sig)}/history.json")
    log = writer.LogWriter.begin(history, f"{sig}-1")
    log.append(list(lines))
    history.summary()
    log.write_snapshot()


def add_job(registry, outcomes, gpus=1, hours=1.0):
    """One array that has ended. `outcomes` holds those of each XP's attempts, by signature."""
    members = [{"sig": sig, "argv": [], "excluded": {}} for sig in outcomes]
    token, host, root = jobs.new_token(), os.uname().nodename, str(registry.dir.parent)
    ticket = jobs.Ticket(
        token, "local", "someone", host, host, "train:main", root, root,
        registry.dora.to_json(), {"gpus": gpus}, members, f"train_array_{token}",
    )  # fmt: skip
    ticket.write()
    jobs.write_receipt(registry, token, jobs.Receipt([f"L{token[:6]}"]))
    for index, (sig, ends) in enumerate(outcomes.items()):
        jobs.write_job(registry, sig, jobs.job_of(ticket, index))
        for number, outcome in enumerate(ends, 1):
            start = Start(host, 1, "", [], {}, outcome.ended - hours * 3600, gpus=gpus, token=token)
            start.job_id, start.backend = f"L{token[:6]}_{index}", "local"
            create_attempt(registry, sig, number, start).end(outcome)
    return ticket


def build_sweep(root, count, rows):
    """The grid `sweep`: `count` completed XPs, each with `rows` rows of three metrics."""
    registry, chance, sigs = new_registry(root), random.Random(0), []
    # Lines are shared between XPs, since formatting 30 million numbers would take minutes.
    pool = [_lines(rows, chance) for _ in range(min(count, 50))]
    for number in range(count):
        values = {"lr": (1 + number // 50) / 1000, "width": 64 << number // 10 % 5}
        sigs.append(add_xp(registry, {**values, "seed": number % 10}))
        lines = [*pool[number % len(pool)][:-1], _line(chance.random())]
        lines[chance.randrange(rows - 1)] = _line(SPIKE)
        add_history(registry, sigs[-1], lines)
    for first in range(0, count, 1000):
        add_job(registry, {sig: [Outcome("completed")] for sig in sigs[first : first + 1000]})
    grids.write_grid(registry, "sweep", grids.Grid(sigs))
    return registry


def _lines(rows, chance):
    return [_line(math.exp(-3 * row / rows) + chance.random() / 10) for row in range(rows)]


def _line(loss):
    return json.dumps(
        {"train": {"loss": loss}, "valid": {"loss": loss * 1.1, "acc": 1 / (1 + loss)}}
    )


def measured(root, *args):
    """Run `xp`, and return its output and what it cost."""
    env = {**os.environ, "XP_CACHE_DIR": f"{root}/cache"}
    began = time.perf_counter()
    with subprocess.Popen([XP, *args], cwd=root, env=env, stdout=subprocess.PIPE, text=True) as xp:
        output = xp.stdout.read()
        _, status, usage = os.wait4(xp.pid, 0)
    assert status == 0, f"xp {' '.join(args)} failed"
    return output, {
        "wall_s": round(time.perf_counter() - began, 2),
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mb": round(usage.ru_maxrss / 1024),
    }


def measure_ls(root, count=10_000, rows=20):
    """Target: 2 s and 300 MB. `first` is the first command ever to see that the XPs have ended,
    which writes a file for each. `no_cache` comes after cache/ was deleted."""
    build_sweep(root, count, rows)
    runs = [measured(root, "ls", "--sort", "valid.loss")]
    shutil.rmtree(f"{root}/outputs/cache", ignore_errors=True)
    runs += [measured(root, "ls", "--sort", "valid.loss") for _ in range(4)]
    assert len({output for output, _ in runs}) == 1
    losses = [float(line.split()[5]) for line in runs[-1][0].splitlines()[1:-1]]
    assert len(losses) == count and losses == sorted(losses)
    later = sorted((figures for _, figures in runs[2:]), key=lambda figures: figures["cpu_s"])
    return {"xps": count, **later[1], "first": runs[0][1], "no_cache": runs[1][1]}


def measure_report(root, count=1000, rows=10_000):
    """Target: 20 MB. It needs 1 GB of disk."""
    build_sweep(root, count, rows)
    _, figures = measured(root, "report", "sweep", "-o", "report.html")
    page = Path(root, "report.html").read_text()
    data = json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])
    curves = [xp["curves"][data["metrics"].index("train.loss")] for xp in data["xps"]]
    assert len(curves) == count and all(max(values) == SPIKE for _, values in curves)
    size = round(len(page.encode()) / 1e6, 1)
    return {"xps": count, "rows": rows, "size_mb": size, "points": len(curves[0][0]), **figures}


if __name__ == "__main__":
    for measure in (measure_ls, measure_report):
        with tempfile.TemporaryDirectory() as folder:
            print(measure.__name__, json.dumps(measure(folder)))
