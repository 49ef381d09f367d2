"""`xp init`, and the demo that it copies."""

import json
import os
import signal
import sys

import pytest
from harness import REPOSITORY, XP, states, wait_until

from dora_like.history.reader import History


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def demo(project):
    project.xp("init", ".")
    return project


def test_init_copies_the_demo_and_its_grid_and_says_what_to_type(project):
    done = project.xp("init", "new/my project")
    assert "cd 'new/my project' && xp grid mygrid" in done.stderr
    made = project.root / "new/my project"
    assert (made / "grids/mygrid.py").read_text() == (REPOSITORY / "grids/mygrid.py").read_text()
    assert sorted(os.listdir(made)) == [".gitignore", "grids", "myproj", "pyproject.toml"]


@pytest.mark.parametrize("name", ["pyproject.toml", ".gitignore", "myproj/train.py", "myproj"])
def test_init_writes_nothing_if_a_file_is_in_its_way(project, name):
    project.write(name, "mine")
    before = contents(project.root)
    error = project.xp("init", ".", code=1).stderr
    assert name in error and "othing was written" in error
    assert contents(project.root) == before


def test_listing_the_demos_xps_does_not_import_torch(demo):
    script = (
        "import sys, myproj.train as t; t.main.get_xp(['--lr=1']); print('torch' in sys.modules)"
    )
    assert demo.run(sys.executable, "-c", script).stdout == "False\n"


@pytest.mark.slow
def test_the_grid_of_a_new_project_trains_to_the_end(demo):
    rows = demo.finish("--check", name="mygrid")
    assert states(rows) == ["COMPLETED"] * 4, demo.logs()
    for row in rows:
        history = json.loads((demo.outputs / "xps" / row["sig"] / "history.json").read_text())
        assert len(history) == 10
        assert row["metrics"]["valid.loss"] == history[-1]["valid"]["loss"]
        assert history[-1]["valid"]["loss"] < history[0]["valid"]["loss"]


@pytest.mark.slow
@pytest.mark.full
def test_after_a_kill_the_demo_ends_with_the_weights_of_an_uninterrupted_run(demo):
    import torch

    def train(*flags):
        output = demo.xp("run", *flags, "--", "--epochs=5").stdout
        [folder] = demo.outputs.glob("xps/*")
        newest = max(folder.glob("checkpoints/*/state.pt"))
        return output, torch.load(newest)["model"], History(folder / "history.json").rows()

    _, weights, history = train()
    demo.outputs.rename(demo.scratch / "uninterrupted")
    process = demo.start(XP, "run", "--", "--epochs=5", "--pause=3600")
    wait_until(lambda: list(demo.outputs.glob("xps/*/checkpoints/000001")))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    output, resumed_weights, resumed_history = train()
    assert "Resuming after epoch 1." in output
    assert resumed_history == history and len(history) == 5
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
