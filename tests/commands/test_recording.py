"""What an attempt records that it used, and what it leaves out."""

import json
import os
import signal
from importlib.metadata import version

import pytest
from harness import XP, states, wait_until
from sites import bare_environment, install

HEAD = """
    import argparse, os, sqlite3, subprocess, sys, time, traceback
    from pathlib import Path
    from dora_like import argparse_main, get_xp

    parser = argparse.ArgumentParser()
    for flag in ("--seed", "--data", "--save_dir", "--init", "--mode", "--separator"):
        parser.add_argument(flag)

    @argparse_main(parser, exclude=["data", "save_dir"], caches=["store/downloads"])
    def main():
        xp = get_xp()
"""
SECRET = "sk-4eC39HqLyjWDarjtT1zdp7dcXb"


def start_project(project, body):
    project.train(HEAD + body)
    project.write("pyproject.toml", '[tool.xp]\nmain = "proj.train"\n')
    project.write(".gitignore", "/store/\n/outputs/\n/.venv/\n.env\n__pycache__/\n")
    project.run("git", "init", "-q")


def files_of(project, sig):
    return set(project.info(sig)["files"]) - {"proj/__init__.py", "proj/train.py"}


def stored(project):
    paths = [
        path
        for path in project.outputs.rglob("*")
        if "used" in str(path.relative_to(project.outputs))
    ]
    return "".join(path.read_text() for path in paths if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("command", [["run"], ["launch", "--check"]])
def test_what_a_run_wrote_and_what_is_secret_or_ours_is_no_input(project, command):
    start_project(
        project,
        """
        import msgspec, proj.keyed, proj.plain
        Path("store/mine.txt").write_text(xp.sig)
        Path("store/next.tmp").write_text(xp.sig), os.replace("store/next.tmp", "store/moved.txt")
        os.system(f"echo {xp.sig} | tee store/model.p? store/native.$$ > /dev/null")
        (xp.folder / "own.txt").write_text("")
        with sqlite3.connect("store/runs.db") as database:
            database.execute(f"create table run_{xp.sig} (loss)")
        Path(xp.cfg.data, "features.cache").write_text(xp.sig)
        for path in [*Path("store").rglob("*.*"), *Path(xp.cfg.data).iterdir()]:
            path.read_bytes()
        for path in (".env", "secrets.json", xp.folder / "own.txt", xp.cfg.init):
            Path(path).read_bytes()
        traceback.extract_stack()
        code = "import inside, sys; assert sys.customized"
        subprocess.run([".venv/bin/python", "-c", code], check=True)
        """,
    )
    site = bare_environment(project.root / ".venv")
    install(site, "inside", "1.0", ["inside.py"])
    project.write(site / "sitecustomize.py", "import sys; sys.customized = True")
    project.env["PYTHONPATH"] = ""
    project.write("proj/keyed.py", f'API_KEY = "{SECRET}"\n')
    project.write("proj/plain.py", "def log_in(args):\n    return dict(token=args.hub_token)\n")
    project.write("secrets.json", json.dumps({"hub": SECRET}))
    project.write(".env", f"HUB={SECRET}")
    project.grid("launcher()")
    for name in ("mine.txt", "model.pt", "runs.db", "downloads/weights.txt", "real.txt"):
        project.write(f"store/{name}", "")
    data, results = project.scratch / "data", project.scratch / "results"
    project.write(data / "train.csv", "1"), project.write(results / "old.txt", "")
    parent = project.write("outputs/xps/0123abcd/last.ckpt", "")

    flags = (
        f"--data={data}",
        f"--save_dir={results}",
        f"--init={parent}",
        "--separator=/",
        "--mode=.",
    )
    project.xp(*command, "--", *flags)
    parent.unlink(), parent.parent.rmdir()
    [row] = project.json("ls")
    info = project.info(row["sig"])
    expected = {"proj/keyed.py", "proj/plain.py", "store/real.txt"}
    assert files_of(project, row["sig"]) == {*expected, f"{data}/*.csv", f"{data}/train.csv"}
    assert info["imported"] == {"inside": ["1.0"], "msgspec": [version("msgspec")]}
    assert SECRET not in stored(project) and "args.hub_token" in stored(project)
    assert not row["stale"]
    assert os.listdir(f"{info['folder']}/.xp/attempts/1") == ["outcome.json"]

    moved = project.root.rename(project.root.with_name("moved"))
    install(moved / site.relative_to(project.root), "inside", "1.1", ["inside.py"])
    project.write(data / "test.csv", "2")
    assert set(project.json("ls", cwd=moved)[0]["changed"]) == {"inside", f"{data}/*.csv"}


@pytest.mark.slow
def test_the_record_is_there_while_a_run_goes_on_and_after_a_kill(project):
    start_project(
        project,
        """
        import proj.model
        xp.link.push_metrics({"loss": 1})
        if Path("store/progress.txt").exists():
            return Path("store/progress.txt").read_text(), Path("store/table.txt").read_text()
        os.system("echo 1 > store/progress.txt")
        scratch = Path(os.environ["SCRATCH"])
        Path("store/table.txt").read_text(), (scratch / "read").touch()
        while not (scratch / "gate").exists():
            time.sleep(0.05)
        Path("store/table.txt").read_text(), (scratch / "read again").touch()
        time.sleep(600)
        """,
    )
    project.write("proj/model.py", "WIDTH = 1\n"), project.write("store/table.txt", "old")
    process = project.start(XP, "run")
    wait_until((project.scratch / "read").exists)
    project.write("proj/model.py", "WIDTH = 1  # A comment.\n")
    [row] = project.json("ls")
    assert (row["state"], row["stale"]) == ("RUNNING", False)
    project.write("store/table.txt", "new"), project.open_gate()
    wait_until((project.scratch / "read again").exists)
    os.killpg(process.pid, signal.SIGKILL), process.wait()
    project.write("store/table.txt", "old")
    assert project.json("ls")[0]["changed"] == ["store/table.txt"]
    project.xp("run", "--on_drift", "accept")
    files = project.info(row["sig"])["files"]
    assert len(files["store/table.txt"]) == 3 and "store/progress.txt" not in files


@pytest.mark.slow
def test_a_python_that_loses_our_path_still_has_its_code_recorded(project):
    project.write("pyproject.toml", '[tool.xp]\ndir = "outputs"\n')
    project.write("tools/fit.py", "from lib import model\nopen('rates.txt')\n")
    project.write("src/lib/__init__.py", ""), project.write("src/lib/unused.py", "")
    (
        project.write("src/lib/model.py", "from .layers import *"),
        project.write("src/lib/layers.py", ""),
    )
    project.write("rates.txt", ""), project.write("log.txt", "")
    project.write(
        "fit.sh", f"PYTHONPATH={project.root}/src python tools/fit.py > log.txt  # not rates.txt\n"
    )
    project.xp("run", "--", "bash", "fit.sh")
    project.xp("run", "--", "env", "PYTHONPATH=src", "python", "tools/fit.py")
    code = {"tools/fit.py", "src/lib/__init__.py", "src/lib/model.py", "src/lib/layers.py"}
    found = [files_of(project, row["sig"]) for row in project.json("ls")]
    assert sorted(found, key=sorted) == [{*code, "fit.sh"}, {*code, "rates.txt"}]


@pytest.mark.slow
def test_a_script_that_replaces_pythonpath_never_hides_an_edit(project):
    project.write("pyproject.toml", '[tool.xp]\ndir = "outputs"\n')
    project.write(".gitignore", "/outputs/\n/.venv/\n__pycache__/\n")
    project.run("git", "init", "-q")
    site = bare_environment(project.root / ".venv")
    project.write(site / "__editable__.pkg.pth", f"{project.root}/src\n")
    project.write(site / "sitecustomize.py", "import sys; sys.customized = True")
    train = f"#!{project.root}/.venv/bin/python\nimport pkg, sys; assert sys.customized\n"
    project.write(".venv/bin/train", train).chmod(0o755)
    code = "open('rates.txt'); print('loss', {})\n"
    project.write("src/pkg/__init__.py", code.format(1)), project.write("rates.txt", "")
    project.write("lib/extra.py", "")
    project.write(
        "start.py",
        """
        import os, subprocess
        subprocess.run("train", env={**os.environ, "PYTHONPATH": "/nowhere"}, check=True)
        """,
    )
    project.write(
        "sh/wait.sh", 'until [ -e "$SCRATCH/gate" ]; do sleep 0.1; done\n. .venv/bin/activate\n'
    )
    scripts = {
        "root": "export PYTHONPATH=$PWD\ntrain",
        "folders": "LIB=$PWD/lib\nPYTHONPATH=$LIB:. train",
        "child": "python start.py",
        "hidden": "unset PYTHONPATH\ntrain",
    }
    for name, text in scripts.items():
        project.write(f"sh/{name}.sh", f'. "$(dirname "$0")/wait.sh"\n{text}\n')
    program = 'launcher.program(f"sh sh/{name}.sh", metrics=r"loss (?P<loss>\\d)")()'
    project.grid(f"for name in {list(scripts)}: {program}")
    project.submit()
    project.write("src/pkg/__init__.py", code.format(2)), project.open_gate()
    wait_until(lambda: states(project.json("ls")) == ["COMPLETED"] * 4)
    project.write("src/pkg/__init__.py", code.format(1))
    rows = project.finish()
    found = [(row["metrics"]["loss"], row["stale"]) for row in rows]
    assert found == [(1, False), (1, False), (1, False), (2, True)]
    for row in rows[:3]:
        assert {"sh/wait.sh", "rates.txt", "src/pkg/__init__.py"} <= files_of(project, row["sig"])
    assert not list(project.outputs.rglob("sitecustomize.py"))


@pytest.mark.slow
def test_each_xp_of_a_pack_has_the_import_and_only_its_own_reads(project):
    start_project(project, "        Path(f'store/fold{xp.cfg.seed}.txt').read_text()\n")
    project.write("proj/__init__.py", "open('store/words.txt').read()")
    for name in ("words", "fold1", "fold2"):
        project.write(f"store/{name}.txt", name)
    project.grid("for seed in 1, 2: launcher.slurm(gpus=0).pack(slots=1)(seed=seed)")
    found = [files_of(project, row["sig"]) for row in project.finish()]
    assert found == [{"store/words.txt", f"store/fold{seed}.txt"} for seed in (1, 2)]


@pytest.mark.full
def test_the_ranks_of_several_hosts_all_record_on_nfs(nfs_project):
    start_project(
        nfs_project,
        """
        for part in range(20):
            Path(f"store/{os.environ['SLURM_PROCID']}-{part}.txt").read_text()
        """,
    )
    names = {f"store/{rank}-{part}.txt" for rank in range(4) for part in range(20)}
    for name in names:
        nfs_project.write(name, name)
    nfs_project.grid("launcher.slurm(gpus=4, time=5)()")
    [row] = rows = nfs_project.finish()
    assert states(rows) == ["COMPLETED"] and files_of(nfs_project, row["sig"]) == names


@pytest.mark.slow
def test_a_run_that_reads_what_older_code_made_is_stale(project):
    start_project(
        project,
        """
        import urllib.request
        if not os.path.exists("store/features.txt"):
            from proj.prep import prepare
            urllib.request.urlretrieve(f"data:,{prepare()}", "store/download.txt")
            Path("store/next.tmp").write_text(str(prepare()))
            os.replace("store/next.tmp", "store/features.txt")
        from proj.model import fit
        Path("store/download.txt").read_text()
        xp.link.push_metrics({"loss": fit(int(Path("store/features.txt").read_text()))})
        """,
    )
    project.write("store/raw.txt", "")
    project.write("proj/prep.py", "def prepare(): return 1\n")
    project.write("proj/model.py", "def fit(value): return value\n")
    project.grid("launcher(seed=1)"), project.finish()

    def rerun():
        project.xp("run", "--clear", "--yes", "--", "--seed=1")
        [row] = project.json("ls")
        return row["metrics"]["loss"], row["changed"]

    project.write("proj/model.py", "def fit(value): return 10 * value\n")
    assert rerun() == (10, [])
    project.write("proj/prep.py", "def prepare(): return 2\n")
    assert rerun() == (10, ["store/features.txt"])
    table = project.xp("ls")
    assert "older code made store/features.txt (proj/prep.py: prepare)" in table.stdout
    assert "Delete store/features.txt first" in table.stdout
    project.xp("accept", project.json("ls")[0]["sig"])
    assert rerun() == (10, [])
    project.write("proj/prep.py", "def prepare(): return 3\n")
    assert project.json("ls")[0]["stale"]
    (project.root / "store/features.txt").unlink()
    assert rerun() == (30, [])
