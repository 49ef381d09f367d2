"""Installed outside the checkout, it runs the main job."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from harness import REPOSITORY, in_full

pytestmark = pytest.mark.slow


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the files as they are now, committed or not."""
    clone = tmp_path / "clone"
    shutil.copytree(REPOSITORY / "dora_like", clone / "dora_like")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    run("git", "init", "-q", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "All", cwd=clone)
    return clone


@pytest.mark.parametrize("source", ["wheel", in_full("git")])
def test_an_installed_copy_trains_a_grid(project, clone, tmp_path, source):
    pip, venv = [sys.executable, "-m", "pip"], tmp_path / "venv"
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path / "dist", clone)
        [requirement] = (tmp_path / "dist").iterdir()
        tops = {name.split("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"dora_like"}
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", "--no-deps", requirement)
    shutil.rmtree(clone)
    # The dependencies are borrowed, to spare a second torch. The checkout is not on this path.
    [site] = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    xp = venv / "bin/xp"
    project.run(xp, "init", "new")
    done = project.run(xp, "grid", "mygrid", "width=64", "--check", cwd="new")
    assert "1 completed" in done.stdout
    [script] = project.root.glob("new/outputs/tickets/*/job.sh")
    assert str(venv) in script.read_text()
    where = project.run(venv / "bin/python", "-c", "import dora_like; print(dora_like.__file__)")
    assert where.stdout.startswith(str(site))
