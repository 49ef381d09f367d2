"""What makes an XP stale, and `xp accept` and `harmless`, through the real command."""

import json
import os
import shutil

import pytest

pytestmark = pytest.mark.slow

TRAIN = """\
import argparse, os
from dora_like import argparse_main, get_xp
from . import model, plots

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--crash", default="")
parser.add_argument("--epochs", type=int, default=2)
if os.environ.get("NO_IMPORT"):
    raise SystemExit("imported")

@argparse_main(parser)
def main():
    xp = get_xp()
    (xp.folder / "args.json").write_text("{}")
    assert xp.cfg.crash != "at_once" or model.IS_FIXED
    for epoch in range(xp.checkpoints.load_latest() or 0, xp.cfg.epochs):
        assert xp.cfg.crash != "later" or model.IS_FIXED or not epoch
        xp.link.push_metrics({"score": model.Net().score()})
        xp.checkpoints.save(epoch + 1)
"""
MODEL = "IS_FIXED = False\nclass Net:\n    def score(self):\n        return 1\n"
NO_IMPORT = {"NO_IMPORT": "1"}


@pytest.fixture
def project(project):
    project.train(TRAIN).write("pyproject.toml", '[tool.xp]\nmain = "proj.train"\ndir = "outputs"')
    project.write("proj/model.py", MODEL)
    project.write("proj/plots.py", "COLOUR = 'red'\n")
    return project


def edit(project, name, old, new):
    text = (project.root / name).read_text()
    assert old in text
    project.write(name, text.replace(old, new))


def changed(project, *targets):
    return [row["changed"] for row in project.json("ls", *targets, env=NO_IMPORT)]


def test_an_accepted_xp_shares_a_mean_and_later_edits_are_still_caught(project):
    project.grid("for seed in (1, 2): launcher(seed=seed)")
    first, second = (row["sig"] for row in project.finish())
    inodes = sorted((project.outputs / "xps").glob("**/*"))
    assert "nothing to accept" in project.xp("accept", "g").stderr
    project.write("proj/ops.py", "ONE = 1\n")
    edit(project, "proj/model.py", "return 1", "from .ops import ONE; return ONE")
    assert "Would accept for 2 XPs" in project.xp("accept", "g", "--dry_run").stderr
    said = project.xp("accept", "g", "--where", "seed=1", env=NO_IMPORT).stderr
    assert "Accepted for 1 XP: proj/model.py (Net.score) changed." in said
    assert sorted((project.outputs / "xps").glob("**/*")) == inodes

    project.grid("for seed in (1, 2, 3): launcher(seed=seed)")
    rows = project.finish()
    assert [row["stale"] for row in rows] == [False, True, False]
    assert rows[0]["version"] == rows[2]["version"] != rows[1]["version"]
    means = project.json("ls", "g", "--mean_over", "seed")
    assert sorted(len(row["sigs"]) for row in means) == [1, 2]
    edit(project, "proj/ops.py", "1", "2")
    assert changed(project, first) == [["proj/ops.py"]]
    (project.root / "proj/ops.py").unlink()
    project.write("proj/model.py", f"# As it ran.\n{MODEL}def unused(): pass\n")
    assert changed(project, first, second) == [[], []]

    # The run that was set aside keeps its acceptance, and the new one has none.
    project.finish("--where", "seed=1", "--rerun", "--yes")
    project.write("proj/ops.py", "ONE = 1\n")
    project.write("proj/model.py", MODEL.replace("return 1", "from .ops import ONE; return ONE"))
    assert changed(project, first, f"{first}@1") == [["proj/model.py"], []]

    edit(project, "proj/plots.py", "red", "blue")
    edit(project, "proj/train.py", "_main(parser)", "_main(parser, harmless=['model.py'])")
    assert changed(project, first) == [["proj/plots.py"]]
    project.xp("rm", first, "--yes")
    assert json.loads((project.outputs / "accepted.json").read_text())["runs"] == {}


def test_a_run_has_the_versions_of_the_attempts_whose_work_is_in_it(project):
    grid = "launcher(crash='at_once'); launcher(crash='later'); short = launcher()"
    project.grid(grid)
    before = project.finish(code=None)
    assert before[0]["version"] is None and before[1]["version"] == before[2]["version"]
    edit(project, "proj/model.py", "False", "True")
    project.grid(f"{grid}; launcher.extend(short)(epochs=3)")
    rows = project.finish("--retry")
    old, new = before[2]["version"], rows[0]["version"]
    both = f"{old} -> {new}"
    assert [(row["version"], row["stale"]) for row in rows] == [
        (new, False), (both, True), (old, True), (both, True),
    ]  # fmt: skip
    assert "is stale" in project.xp("accept", rows[3]["sig"]).stderr.splitlines()[-2]
    rows = project.json("accept", "g")
    assert [(row["version"], row["stale"]) for row in rows] == [(new, False)] * 4
    assert [row["accepted"] for row in rows] == [False, True, True, False]


def test_a_run_by_hand_that_starts_from_nothing_is_simply_todays(project):
    work = "    (xp.folder / 'model.pt').write_text('1')\n"
    work += "    xp.link.push_metrics({'a': model.Net().score()})"
    project.train(TRAIN[: TRAIN.index("    assert")] + work)
    project.xp("run")
    edit(project, "proj/model.py", "return 1", "return 2")
    project.xp("run")
    [row] = project.json("ls")
    assert (row["metrics"], row["stale"], len(row["version"])) == ({"a": 2}, False, 6)


def test_an_edit_within_the_second_of_the_last_run_is_what_runs(project):
    project.xp("run")
    source = project.root / "proj/model.py"
    [bytecode] = source.parent.glob("__pycache__/model.*.pyc")
    second = int(source.stat().st_mtime)
    edit(project, "proj/model.py", "return 1", "return 2")
    os.utime(bytecode, (second + 0.25,) * 2)
    os.utime(source, (second + 0.75,) * 2)
    project.xp("run", "--", "--seed=1")
    rows = {row["metrics"]["score"]: row["stale"] for row in project.json("ls")}
    assert rows == {1: True, 2: False}


def test_doras_xp_is_accepted_and_stays_so_when_it_goes_on(project):
    project.xp("run", "--", "--epochs=1")
    [folder] = (project.outputs / "xps").iterdir()
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / ".argv.json").write_text('["--epochs=1"]')
    (folder / "history.json").write_text('[{"score": 1}]')
    assert [row["version"] for row in project.json("ls")] == ["unknown"]
    [row] = project.json("accept", folder.name)
    project.xp("run", "--", "--epochs=1")
    assert [one["version"] for one in project.json("ls")] == [row["version"]] != ["unknown"]
    edit(project, "proj/model.py", "return 1", "return 2")
    assert changed(project) == [["proj/model.py"]]


HYDRA = """\
import hydra
from dora_like import get_xp, hydra_main

@hydra_main(config_name="config", config_path="conf", version_base="1.3")
def main(cfg):
    get_xp().link.push_metrics({"score": hydra.utils.instantiate(cfg.net).score() * cfg.optim.lr})
"""
CONFIG = """\
defaults: [_self_, {optim: adam}]
net: {_target_: proj.model.Net}
workers: 1
data: data.txt
slurm: {gpus: 0}
dora: {dir: outputs, exclude: [workers]}
"""


def forget_what_was_used(project):
    """Make the registry as an earlier release would have left it."""
    shutil.rmtree(project.outputs / "used")
    for path in project.outputs.glob("xps/*/.xp/attempts/*/outcome.json"):
        record = json.loads(path.read_text())
        del record["used"], record["left_files"]
        path.write_text(json.dumps(record))


def test_hydras_files_and_commands_are_judged_alike_once_an_old_xp_is_accepted(project):
    project.train(HYDRA).write("proj/conf/config.yaml", CONFIG)
    project.write("proj/conf/optim/adam.yaml", "lr: 1\n")
    project.write("proj/conf/optim/sgd.yaml", "lr: 2\n")
    project.write("data.txt", "1\n")
    project.write("plain.py", "from proj import plots\n")
    project.grid(
        "launcher(); launcher({'optim.lr': 3}); launcher(optim='sgd')\n"
        "launcher.program('python plain.py')()"
    )
    project.finish()

    def check_each_edit():
        for name, old, new, stale in [
            ("proj/conf/config.yaml", "workers: 1", "# Faster.\nworkers: 8", []),
            ("proj/conf/optim/adam.yaml", "1", "5", [0]),
            ("proj/model.py", "return 1", "return 2", [0, 1, 2]),
            ("data.txt", "1", "2", [0, 1, 2]),
            ("proj/plots.py", "red", "blue", [3]),
        ]:
            edit(project, name, old, new)
            assert changed(project, "g") == [[name] * (n in stale) for n in range(4)]
            edit(project, name, new, old)

    check_each_edit()
    forget_what_was_used(project)
    edit(project, "proj/model.py", "False", "True")
    assert {(r["version"], r["stale"]) for r in project.json("ls", "g")} == {("unknown", False)}
    assert "today's version for 4 XPs" in project.xp("accept", "g").stderr
    check_each_edit()
    edit(project, "proj/conf/config.yaml", "[workers]", "[workers], harmless: [model.py]")
    edit(project, "proj/model.py", "return 1", "return 2")
    assert changed(project, "g") == [[]] * 4
