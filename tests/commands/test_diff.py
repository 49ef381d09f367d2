"""`xp diff`: the code, input files and packages of two runs, or of one run and today."""

import json
import re
import shutil
import sys

import pytest
from checkouts import git

pytestmark = pytest.mark.slow
TRAIN = """
import argparse, importlib
from dora_like import argparse_main, get_xp
from .model import SCALE
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--also", default="os")
@argparse_main(parser)
def main():
    importlib.import_module(get_xp().cfg.also)
    get_xp().link.push_metrics({"score": SCALE * int(open("data.bin", "rb").read(1))})
"""


def start(project):
    project.train(TRAIN).write("proj/model.py", "SCALE = 1\n")
    project.write("data.bin", "1\0")
    project.write(".gitignore", "outputs\n__pycache__\n")
    git(project.root, "init", "-q")
    commit(project)


def commit(project):
    git(project.root, "add", "-A")
    git(project.root, "commit", "-qm", "More")


def run(project, *args):
    before = set(project.outputs.glob("xps/*"))
    project.xp("run", "--", *args)
    [new] = set(project.outputs.glob("xps/*")) - before
    return new.name


def test_uncommitted_edits_show_with_no_snapshot_and_no_secret(project):
    start(project)
    project.write("proj/model.py", "SCALE = 2  # first idea\n")
    first = run(project, "--seed=1")
    assert "is not stale.\n\nCode: the same as today's." in project.xp("diff", first).stdout
    project.write("proj/model.py", "SCALE = 2  # first idea, again\n")
    assert "is not stale: the changes below" in project.xp("diff", first).stdout

    project.write("proj/model.py", "SCALE = 3  # second \x1b[2J idea\n")
    project.write("proj/extra.py", "")
    project.write("data.bin", "2\0")
    second = run(project, "--seed=2", "--also=proj.extra")
    project.write("proj/model.py", 'SCALE = 40\nAPI_KEY = "madeUP9x8Y7z6W5v4"\n')
    shown = project.xp("diff", first, second).stdout
    assert "-SCALE = 2  # first idea\n+SCALE = 3  # second \\x1b[2J idea" in shown
    assert re.search(r"score +2† +6† +\+4 \(stale\)", shown)
    assert f"only {second} is known to have had proj/extra.py" in shown
    assert re.search(r"Input files.*\n(.*\n)?data\.bin +\w{8} +\w{8}", shown)

    found = project.json("diff", first)
    assert found["stale"] and found["b"] is None and list(found["inputs"]) == ["data.bin"]
    assert found["code"]["proj/model.py"][-2:] == ["+SCALE = 40", '+API_KEY = "<hidden>"']
    assert list(found["code"]) == ["proj/model.py"] and "madeUP" not in json.dumps(found)
    assert f"XP {first} is stale: " in project.xp("diff", first).stdout
    assert "takes signatures" in project.xp("diff", "mygrid", code=2).stderr


def as_of_an_earlier_release(project, sig):
    for path in project.outputs.glob(f"xps/{sig}/.xp/attempts/*/outcome.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "used": ""}))


def test_runs_with_only_a_commit_or_a_snapshot_are_compared_as_far_as_is_known(project):
    start(project)
    first = run(project, "--seed=1")
    project.write("notes.txt", "Not committed.")
    dirty = run(project, "--seed=2")
    project.write("proj/model.py", "SCALE = 22\n")
    commit(project)
    second = run(project, "--seed=3")
    project.xp("run", "--git_save", "--", "--seed=4")
    saved = project.json("ls", "--where", "seed=4")[0]["sig"]
    for sig in first, dirty, second, saved:
        as_of_an_earlier_release(project, sig)
    shutil.rmtree(project.outputs / "used")

    for other in second, saved:
        code = project.json("diff", first, other)["code"]
        assert code["proj/model.py"][-2:] == ["-SCALE = 1", "+SCALE = 22"]
    assert project.json("diff", second, saved)["code"] == {}
    shown = project.xp("diff", first, dirty).stdout
    assert f"not compared in full, since {dirty} also had uncommitted changes" in shown
    shown = project.xp("diff", first).stdout
    assert "never marked as stale" in shown and "-SCALE = 1\n+SCALE = 22" in shown
    project.xp("accept", first)
    project.write("proj/model.py", "SCALE = 333\n")
    shown = project.xp("diff", first).stdout
    assert (
        "is stale" in shown
        and "as of `xp accept`" in shown
        and "-SCALE = 22\n+SCALE = 333" in shown
    )
    shutil.rmtree(project.root / ".git")
    assert project.json("diff", first, second)["code"] is None


def test_a_command_has_the_packages_of_its_own_python_and_the_code_of_its_last_run(project):
    project.run(sys.executable, "-m", "venv", "--without-pip", project.scratch / "env")
    [site] = project.scratch.glob("env/lib/*/site-packages")

    def install(version):
        for old in site.glob("tinylib-*"):
            shutil.rmtree(old)
        (site / f"tinylib-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: tinylib\nVersion: {version}\n"
        (site / f"tinylib-{version}.dist-info/METADATA").write_text(metadata)
        (site / "tinylib.py").write_text(f"VERSION = {version}")

    project.write("t.py", "import tinylib\nprint('score', tinylib.VERSION)\n")
    project.grid(f"""
        launcher.slurm_(gpus=0)
        for seed in (0, 1):
            launcher.program("{project.scratch}/env/bin/python -B t.py", metrics=r"score (?P<score>.+)")(seed=seed)
    """)  # noqa: E501
    install("1.0")
    [one] = project.finish("--where", "seed=0")
    install("2.0")
    [two] = project.finish("--where", "seed=1")
    found = project.json("diff", one["sig"], two["sig"])
    assert (found["packages"], found["code"]) == ({"tinylib": {"a": "1.0", "b": "2.0"}}, {})
    assert re.search(r"tinylib +1\.0 +2\.0", project.xp("diff", one["sig"]).stdout)

    project.write("t.py", "import tinylib\nprint('score', tinylib.VERSION + 10)\n")
    project.xp("run", "-f", two["sig"], "--rerun")
    shown = project.xp("diff", f"{two['sig']}@1", two["sig"]).stdout
    assert "+print('score', tinylib.VERSION + 10)" in shown and "Code: the same" not in shown
