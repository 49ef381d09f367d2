"""Which files are a run's inputs, and which are its own."""

import pytest
from harness import wait_until
from sites import install

from dora_like.versions.recording import named

pytestmark = pytest.mark.slow


def test_a_file_that_hydra_looked_for_in_vain_is_part_of_what_an_xp_used(project):
    project.train(
        """
        from dora_like import hydra_main

        @hydra_main(config_path="conf", config_name="config", version_base="1.3")
        def main(cfg):
            pass
        """
    )
    project.write(
        "proj/conf/config.yaml",
        """
        defaults: [_self_, {optim: adam}, {optional local: default}]
        hydra: {searchpath: [pkg://proj.shared]}
        dora: {exclude: [workers]}
        hidden: 8
        workers: 1
        """,
    )
    project.write("proj/shared/__init__.py", ""), project.write("proj/shared/optim/adam.yaml", "")
    project.grid("launcher(); launcher(hidden=2)")
    project.finish()

    def changed():
        return [row["changed"] for row in project.json("ls", "g")]

    local, adam = "proj/conf/local/default.yaml", "proj/conf/optim/adam.yaml"
    project.write("proj/conf/local/other.yaml", "# @package _global_\nhidden: 99\n")
    project.write(local, "# @package _global_\nworkers: 4\n")
    assert changed() == [[], []]
    project.write(local, "# @package _global_\nhidden: 99\n")
    assert changed() == [[local], []]
    assert "+hidden: 99" in project.xp("diff", project.json("ls", "g")[0]["sig"]).stdout
    project.xp("accept", "g")
    project.write(adam, "lr: 1\n")
    assert changed() == [[adam], [adam]]


PROGRAM = """
    import argparse, ctypes, os, shutil, sqlite3, subprocess, time
    from pathlib import Path
    from dora_like import argparse_main, get_xp, to_absolute_path

    parser = argparse.ArgumentParser()
    for flag in ("--data", "--root", "--mode", "--file", "--place"):
        parser.add_argument(flag)

    def wait():
        scratch = Path(os.environ["SCRATCH"])
        (scratch / "waiting").touch()
        while not (scratch / "gate").exists():
            time.sleep(0.05)

    def write_natively(path, text):
        libc = ctypes.CDLL(None)
        descriptor = libc.creat(os.fsencode(path), 0o666)
        libc.write(descriptor, text.encode(), len(text)), libc.close(descriptor)

    @argparse_main(parser)
    def main():
        xp = get_xp()
"""


def start(project, body, files):
    project.train(PROGRAM + body)
    project.write("pyproject.toml", '[tool.xp]\nmain = "proj.train"\n')
    project.write(".gitignore", "/store/\n/outputs/\n__pycache__/\n")
    project.run("git", "init", "-q")
    for name in files:
        project.write(name, "old")


def changed(project):
    return [sorted(row["changed"]) for row in project.json("ls", "g")]


def test_what_others_write_while_a_job_runs_is_an_input(project):
    start(
        project,
        """
        subprocess.run(["cat", "store/given.txt"], check=True), os.system("cat store/piped.txt")
        tracked = to_absolute_path("splits/test.txt")
        process = subprocess.Popen(["tail", "-f", tracked])
        Path("store/native/mine.log").write_text("")
        wait()
        process.kill(), process.wait()
        Path(to_absolute_path("splits/val.txt")).read_text()
        for name in ("again.pt", "moved.h5", "new.txt", "named/new.txt"):
            Path("store", name).read_text()
        """,
        ["splits/val.txt", "splits/test.txt", "store/named/x.txt", "store/native/x.bin"]
        + [f"store/{name}" for name in ("again.pt", "given.txt", "piped.txt")],
    )
    project.grid("launcher(data='store/named', root='store/native')")
    project.submit()
    wait_until((project.scratch / "waiting").exists)
    read_later = ["splits/val.txt", "store/again.pt", "store/named/new.txt", "store/new.txt"]
    read_before = ["splits/test.txt", "store/given.txt", "store/piped.txt"]
    for name in (*read_later, *read_before, "store/next", "store/native/x.bin"):
        project.write(name, "new")
    (project.root / "store/next").rename(project.root / "store/moved.h5")
    project.open_gate()
    wait_until(lambda: project.json("ls", "g")[0]["state"] == "COMPLETED")
    assert changed(project) == [sorted([*read_before, "store/native"])]
    for name in (*read_later, "store/moved.h5"):
        project.write(name, "newer")
    assert changed(project) == [
        sorted([*read_before, *read_later, "store/moved.h5", "store/native"])
    ]


def test_what_a_run_writes_unseen_is_no_input_in_this_attempt_or_the_next(project):
    start(
        project,
        """
        xp.link.push_metrics({"loss": 1})
        is_first = not os.path.exists(xp.cfg.file)
        if is_first:
            os.mkdir("store/part"), Path("store/part/a.txt").write_text("")
            os.rename("store/part", "store/whole")
            Path("store/archive.zip").read_text(), os.remove("store/archive.zip")
            write_natively("store/once.h5", "1")
            for number in range(300):
                Path(f"store/tiles/{number}.png").write_text("")
        for turn in "12":
            text = f"{is_first} {turn}"
            subprocess.run(["sh", "-c", f"echo {text} > store/shell.h5"], check=True)
            with sqlite3.connect("store/new.db") as database:
                database.execute(f"create table t_{is_first}_{turn} (loss)")
            for name in (xp.cfg.file, f"{xp.cfg.place}/last.h5", f"store/{xp.sig}.h5"):
                write_natively(name, text)
            for name in ("shell.h5", "new.db", f"{xp.sig}.h5", "whole/a.txt", "once.h5"):
                Path("store", name).read_bytes()
            Path("store/tiles/299.png").read_text()
        assert not is_first
        """,
        ["store/archive.zip", "store/results/notes.txt", "store/tiles/.keep"],
    )
    project.grid("launcher(file='store/model.h5', place='store/results')")
    project.xp("grid", "g", "--check", "-i", "0.01", code=1)
    assert changed(project) == [[]]
    [row] = project.finish("--retry")
    assert (row["state"], row["stale"]) == ("COMPLETED", False)
    inputs = {name for name in project.info(row["sig"])["files"] if name.startswith("store/")}
    assert inputs == {"store/once.h5", "store/results/*.txt"}


def test_a_named_folder_counts_as_far_as_the_run_used_it(project):
    start(
        project,
        """
        if xp.cfg.mode == "lists":
            os.listdir(xp.cfg.data)
        if xp.cfg.mode == "tables":
            import polars
        if xp.cfg.mode != "unseen":
            Path(xp.cfg.data, "toy/x.txt").read_text()
        """,
        [f"store/{name}" for name in ("toy/x.txt", "toy/y.txt", "other/a.txt", "big/a.parquet")],
    )
    install(site := project.scratch / "site-packages", "polars", "1", ["polars.py"])
    project.env["PYTHONPATH"] = f"{project.root}:{site}"
    project.grid(
        """
        launcher.bind_(data="store")
        for mode in ("reads", "tables", "lists", "unseen"):
            launcher(mode=mode)
        launcher(root="store/toy")
        """
    )
    rows = project.finish()
    project.write("store/cifar/b.parquet", "new"), project.write("store/README.md", "new")
    project.write("store/other/a.txt", "other")
    assert changed(project) == [[], [], ["store"], ["store"], []]
    project.write("store/big/a.parquet", "new"), (project.root / "store/toy/y.txt").unlink()
    assert changed(project) == [
        ["store/toy"], ["store/big", "store/toy"], ["store", "store/toy"], ["store"], [],
    ]  # fmt: skip
    assert (
        "store: 2 added (README.md, cifar/b.parquet), 1 removed (toy/y.txt), 2 changed "
        "(big/a.parquet, other/a.txt). It went from 4 files (12 bytes) to 5 files (17 bytes)."
    ) in project.xp("diff", rows[3]["sig"]).stdout
    project.write("store/toy/x.txt", "new")
    assert changed(project)[-1] == ["store/toy/x.txt"]


def test_data_beside_the_project_is_an_input_and_a_backup_of_a_source_is_not(project):
    start(
        project,
        """
        data = Path(os.environ["SCRATCH"], "data")
        (data / "mine.txt").write_text(xp.sig)
        for path in [*data.rglob("*.*"), Path("/etc/passwd")]:
            path.read_bytes()
        for name in ("plot.py", "tool.py"):
            shutil.copy(name, xp.folder)
        subprocess.run([os.sys.executable, xp.folder / "tool.py"], check=True)
        """,
        [],
    )
    data = project.scratch / "data"
    for name in (
        "labels.txt",
        "hub_cache/x.txt",
        *(f"images/{n % 30}/{n}.jpg" for n in range(150)),
    ):
        project.write(data / name, "old")
    project.write("plot.py", ""), project.write("tool.py", "")
    project.grid("launcher()")
    [row] = project.finish()
    ours = ("__init__.py", "train.py", "sitecustomize.py")
    files = {name for name in project.info(row["sig"])["files"] if not name.endswith(ours)}
    assert files == {f"{data}/labels.txt", f"{data}/images/**/*.jpg", "tool.py"}
    project.write(data / "labels.txt", "new")
    assert changed(project) == [[f"{data}/labels.txt"]]


def test_a_script_that_makes_a_folder_for_its_logs_does_not_name_an_input(tmp_path):
    script = "mkdir -p logs && ./fit --data data 2>&1 | tee -a fit.log\ncp a.cfg b.cfg; rm -f c.h5"
    (tmp_path / "run.sh").write_text(script)
    words = {word for _, word in named.in_command(["sh", "run.sh"], str(tmp_path), str(tmp_path))}
    assert words >= {"data", "a.cfg"} and words.isdisjoint({"logs", "fit.log", "b.cfg", "c.h5"})
