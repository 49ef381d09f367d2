"""What staleness adds to a list of 1,000 XPs. As a script, it times one look at a project."""

import gc
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from figures import Figure, duration
from results import add_history, add_job, add_xp, new_registry

from dora_like.conf import DoraConfig
from dora_like.registry import used
from dora_like.registry.attempts import Outcome, read_attempts
from dora_like.registry.store import Registry
from dora_like.runtime.xp import read_xp

XPS, TARGET = 1000, 0.3
MODULE = "".join(
    f"def step{n}(x, scale={n}):\n    '''A step.'''\n    y = [v * scale for v in x if v > {n}]\n"
    f"    total = sum(y) / max(len(y), 1)\n    return {{'total': total, 'n': {n}}}\n\n\n"
    for n in range(20)
)


def build(root, folds):
    """Each XP has read all the code, and one of the folds."""
    from dora_like.versions import contents

    registry, site = new_registry(root), root / "site-packages"
    texts = {f"m{n}.py": f"NUMBER = {n}\n{MODULE}" for n in range(100)}
    texts |= {f"fold{n}.txt": str(n) for n in range(folds)}
    prints = {}
    for name, text in texts.items():
        (root / name).write_text(text)
        prints[name] = contents.fingerprint(registry, root, name)
        contents.keep_text(registry, str(root / name), prints[name])
    packages = {f"lib{n}": "1.0" for n in range(60)}
    for name in packages:
        (site / f"{name}-1.0.dist-info").mkdir(parents=True)
    code, outcomes = {name: one for name, one in prints.items() if name.endswith(".py")}, {}
    for seed in range(XPS):
        sig, fold = add_xp(registry, {"seed": seed}), f"fold{seed % folds}.txt"
        add_history(registry, sig, ['{"loss": 1}'])
        record = used.Used({**code, fold: prints[fold]}, [fold], packages=packages)
        record.places = dict.fromkeys(packages, str(site))
        outcomes[sig] = [Outcome("completed", used=used.store(registry.dir, record))]
    add_job(registry, outcomes)


def look(root):
    """Print the seconds, and how many XPs are stale."""
    registry = Registry(DoraConfig(dir=root / "outputs"))
    read = [(read_xp(registry, sig), read_attempts(registry, sig)) for sig in registry.sigs()]
    gc.set_threshold(100_000)  # As `xp` does.
    began = time.process_time()
    from dora_like.versions.comparing.staleness import Versions

    versions = Versions(registry)
    runs = [versions.of(xp.sig, versions.key(xp.sig, attempts), xp) for xp, attempts in read]
    stale = sum(run.is_stale for run in runs)
    assert len(set(versions.labels(runs))) == 1 and all(run.name for run in runs)
    print(time.process_time() - began, stale)


def timed(root, stale, times=5):
    command = [sys.executable, __file__]
    looks = [subprocess.check_output(command, cwd=root).split() for _ in range(times)]
    assert {int(count) for _, count in looks} == {stale}
    return median(float(seconds) for seconds, _ in looks)


def measure(stage, options):
    def figure(work, seconds):
        return Figure(work, duration(seconds), f"under {TARGET} s", seconds < TARGET)

    build(root := stage.folder / "few", folds=10)
    yield Figure("the first look, which parses every module for names", duration(timed(root, 0, 1)))
    yield figure("1,000 XPs, when nothing has changed", timed(root, 0))
    for number in range(3):
        (root / f"m{number}.py").write_text(f"# Note.\nNUMBER = {number}\n{MODULE}def new(): pass")
    yield figure("the same, after comments and new functions in three modules", timed(root, 0))
    (root / "m3.py").write_text(f"NUMBER = -1\n{MODULE}")
    yield figure("the same, after an edit that marks them all", timed(root, XPS))
    build(root := stage.folder / "many", folds=XPS)
    yield figure("1,000 XPs that each read a file of their own", timed(root, 0))


if __name__ == "__main__":
    look(Path.cwd())
