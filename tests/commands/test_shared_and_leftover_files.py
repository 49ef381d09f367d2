"""Caches that hold code, folders that XPs share, and what a run by hand has left behind."""

import pytest
from harness import states
from working_folders import commit, own_files

pytestmark = pytest.mark.slow

LOSS = r'metrics=r"loss (?P<loss>\S+)"'
WAIT = "launcher.program(\"sh -c 'until [ -e $SCRATCH/gate ]; do sleep 0.1; done'\")()"


@pytest.mark.parametrize("as_settings", [False, pytest.param(True, marks=pytest.mark.full)])
def test_code_in_a_cache_or_an_output_is_frozen_and_recorded(project, as_settings):
    declared = "caches=['data']\noutputs=['runs']"
    project.write("pyproject.toml", f"[tool.xp]\n{declared * as_settings}")
    options = "" if as_settings else declared.replace("\n", ", ")
    project.write("data/char/prepare.py", """
        import os, shutil
        os.chdir(os.path.dirname(__file__))
        open("train.bin", "w").write("1")
        os.rename("raw", "used")
        shutil.rmtree("shards")
        os.makedirs("shards/new")
    """)  # fmt: skip
    for name in ("data/char/raw/a.bin", "data/char/shards/old.bin", "runs/1/backup.bin"):
        project.write(name, "")
    project.write("data/scale.yaml", "10")
    project.write("runs/offset.py", "OFFSET = 100")
    project.write("train.py", """
        import os
        from runs.offset import OFFSET
        assert not os.path.exists("runs/1")
        read = lambda name: int(open(f"data/{name}").read())
        print("loss", read("char/train.bin") + read("scale.yaml") + OFFSET)
    """)  # fmt: skip
    project.grid(f"""
        launcher.slurm_(gpus=0)
        data = launcher.after({WAIT}).program("python data/char/prepare.py", {options})()
        launcher.after(data).program("python train.py", {LOSS}, {options})()
    """)
    commit(project, "*.bin")
    project.submit()
    project.write("data/char/prepare.py", "raise SystemExit(1)")
    project.write("data/scale.yaml", "20")
    project.write("runs/offset.py", "OFFSET = 200")
    project.open_gate()
    _, prepared, trained = project.finish()
    assert trained["metrics"] == {"loss": 111}
    assert prepared["changed"] == ["data/char/prepare.py"]
    assert {"data/scale.yaml", "runs/offset.py"} <= set(trained["changed"])
    char = project.root / "data/char"
    assert {str(path.relative_to(char)) for path in char.rglob("*")} == {
        "prepare.py", "train.bin", "used", "used/a.bin", "shards", "shards/new",
    }  # fmt: skip
    assert own_files(project, prepared) == own_files(project, trained) == {}


def test_runs_that_read_two_versions_of_a_cache_share_no_mean(project):
    project.write("train.py", "print('loss', open('data/set').read())")
    grid = f"""
        train = launcher.slurm(gpus=0).program("python train.py", {LOSS}, caches="data")
        for seed in range(COUNT):
            train(seed=seed)
    """
    for count, value in (("2", "1"), ("3", "100")):
        project.write("data/set", value)
        project.grid(grid.replace("COUNT", count))
        project.finish("--check")
    means = project.xp("ls", "--mean_over", "seed").stdout
    assert "version" in means and "100" in means and "34" not in means, means


@pytest.mark.parametrize("in_git", [True, False])
def test_only_a_folder_that_a_rule_ignores_is_shared(project, in_git):
    folders = ("out", "out/deep", "proj/out", "named", "starred", "many")
    for folder in folders:
        project.write(f"{folder}/last.pt", "by hand")
    for number in range(400):
        project.write(f"many/{number}.pt", "")
    project.write("sets/train.pt", "7")
    project.write("train.py", f"""
        print("loss", open("sets/train.pt").read())
        for folder in {folders}:
            open(folder + ("/last.pt" if "out" in folder else "/new.pt"), "w").write("XP")
    """)  # fmt: skip
    project.grid(f"launcher.slurm(gpus=0).program('python train.py', {LOSS})()")
    project.write(".gitignore", rules := "*.pt\nnamed\nstarred/*")
    if in_git:
        commit(project, rules)
    [row] = project.finish("--check")
    assert row["metrics"] == {"loss": 7}
    assert own_files(project, row) == {f"{folder}/last.pt": "XP" for folder in folders[:3]}
    assert {(project.root / name / "last.pt").read_text() for name in folders} == {"by hand"}
    assert all((project.root / name / "new.pt").exists() for name in folders[3:])


def in_turn(project, steps, options=LOSS):
    """Write a grid whose XPs each run one of these lines of Python, one after another."""
    project.env["XP_LOCAL_CORES"] = "1"
    lines = "".join(f"if step == {number}:\n    {line}\n" for number, line in enumerate(steps))
    head = "import os, shutil, sys\nfrom pathlib import Path\nstep = int(sys.argv[1][7:])\n"
    project.write("train.py", head + lines)
    project.grid(f"""
        for step in range({len(steps)}):
            launcher.slurm(gpus=0).program("python train.py", {options})(step=step)
    """)


def test_an_xp_may_not_remove_or_overwrite_anothers_file_anywhere_in_the_checkout(project):
    project.write("runs/exp/a-note", "mine")
    for number in range(400):
        project.write(f"many/{number}.pt", "by hand")
    model = f"Path('{project.root}/model')"
    in_turn(project, [
        f"Path('runs/exp/last').write_text('first'), {model}.write_text('first')",
        "shutil.rmtree('runs/exp', ignore_errors=True)",
        "os.unlink('runs/exp/last')",
        "os.rename('runs/exp', 'runs/old')",
        f"{model}.write_text('second')",
        "Path('many/1.pt').write_text('second')",
        "os.mkdir('runs/own'), Path('runs/own/x').write_text('1'), shutil.rmtree('runs/own')",
    ])  # fmt: skip
    commit(project, "runs\n*.pt")
    first, *refused, big, tidy = project.finish(code=None)
    assert states([first, tidy]) == ["COMPLETED"] * 2, project.logs()
    for row, what in zip(refused, ["remove runs/exp/last"] * 3 + ["overwrite model"], strict=True):
        assert f"would {what}, which XP {first['sig']} wrote" in row["reason"]
    assert 'outputs=["many"]' in big["reason"]
    kept = ("runs/exp/a-note", "runs/exp/last", "model", "many/1.pt")
    assert [(project.root / n).read_text() for n in kept] == ["mine", "first", "first", "by hand"]


def test_a_rename_of_the_same_content_is_no_overwrite(project):
    for name in ("data/note", "sets/given", "runs/note"):
        project.write(name, "mine")
    put = "Path(t := '{0}%d' % step).write_text('{1}'), os.replace(t, '{0}')".format
    first = ", ".join(put(f"{folder}/x", 1) for folder in ("data", "sets", "runs"))
    in_turn(project, [
        f"({put('data/x', 2)}) if os.path.exists('data/again') else ({first})",
        put("data/x", 1),
        put("data/x", 2),
        "open('sets/given').read(), open('sets/x', 'w')",
        "open('runs/note').read(), open('runs/x', 'w')",
    ])  # fmt: skip
    commit(project, "data\nsets\nruns")
    rows = project.finish(code=None)
    assert states(rows) == ["COMPLETED"] * 2 + ["FAILED"] * 3, project.logs()
    reasons = [row["reason"] for row in rows[2:]]
    assert [one.index("caches=") < one.index("outputs=") for one in reasons] == [True, True, False]
    project.write("data/again", "")
    again = project.xp("run", "-f", rows[0]["sig"], "--rerun", code=None)
    assert f"overwrite data/x, which XP {rows[1]['sig']} wrote" in again.stdout + again.stderr
    assert (project.root / "data/x").read_text() == "1"


def test_an_xp_that_resumes_from_a_leftover_fails_or_is_pointed_out(project):
    for name in ("out/ckpt.pt", "runs/ckpt.pt", "count.txt"):
        project.write(name, "99")
    resume = "Path({0!r}).write_text(Path({0!r}).read_text() + '1')".format
    in_turn(project, [
        resume("out/ckpt.pt"),
        resume("runs/ckpt.pt"),
        "open('out/ckpt.pt').read(), os.remove('out/ckpt.pt'), open('out/ckpt.pt', 'w')",
        resume("count.txt"),
        f"Path('out/ckpt.pt').write_text('own'), {resume('out/ckpt.pt')}",
        *["print('loss', open('out/ckpt.pt').read())"] * 2,
        "Path('runs/last.pt').write_text('7'), print('loss 7')",
        "open('runs/last.pt').read()",
    ])  # fmt: skip
    commit(project, "runs\n*.pt")
    rows = project.finish(code=None)
    assert states(rows) == ["FAILED"] * 3 + ["COMPLETED"] * 6, project.logs()
    for row, folder in zip(rows, ("out", "runs", "out"), strict=False):
        assert f'outputs=["{folder}"]' in row["reason"]
    assert (project.root / "runs/ckpt.pt").read_text() == "99"
    said = project.xp("grid", "g", "--no_monitoring", code=None).stdout
    assert f"2 XPs ({rows[5]['sig']}, ...) read the checkout's out/ckpt.pt" in said
    assert f"read runs/last.pt, which XP {rows[7]['sig']} wrote, and reported nothing new" in said
    project.write("eval.py", "print('acc', open('runs/last.pt').read())")
    project.xp("run", "--", "python", "eval.py")
    listed = project.xp("ls")
    assert f"1 XP ({rows[8]['sig']}) read runs/last.pt" in listed.stdout + listed.stderr


def test_metrics_hold_only_the_xps_own_rows(project):
    for name in ("log.csv", "logs/a.csv", "tracked.csv"):
        project.write(name, "loss\n0\n0\n")
    project.write("add.py", "import sys; open(sys.argv[1], 'a').write('5\\n')")
    project.write("add.sh", "[ -e log.csv ] || echo loss > log.csv; echo 5 >> log.csv")
    project.grid("""
        launcher.slurm_(gpus=0)
        launcher.program("sh add.sh", metrics="log.csv")()
        launcher.program("python add.py logs/a.csv", metrics="logs/*.csv")()
        launcher.program("python add.py tracked.csv", metrics="tracked.csv")()
    """)
    commit(project, "log.csv\na.csv")
    rows = project.finish("--check")
    assert [row["metrics"] for row in rows] == [{"loss": 5}] * 3
    assert [list(own_files(project, row).values()) for row in rows] == [["loss\n5\n"]] * 3
    assert (project.root / "log.csv").read_text() == "loss\n0\n0\n"


def test_own_events_in_a_shared_folder_are_read_and_other_writes_are_pointed_out(project):
    pytest.importorskip("tensorboard")
    project.write("train.py", """
        import sys
        from tensorboard.summary import Writer
        writer = Writer("runs/all")
        writer.add_scalar("score", int(sys.argv[1][7:]), step=1)
        writer.close()
        open("runs/metrics.csv", "a").write("other\\n1\\n")
    """)  # fmt: skip
    project.write("run.sh", 'python train.py "$@" > runs/train.txt')
    project.grid("for seed in 1, 2: launcher.slurm(gpus=0).program('sh run.sh')(seed=seed)")
    commit(project, "runs")
    project.run("python", "train.py", "--seed=99")
    rows = project.finish("--check")
    assert [row["metrics"] for row in rows] == [{"score": 1}, {"score": 2}]
    unread = "metrics in runs are not read, since XPs share it. To give each XP its own, set outp"
    table = project.xp("grid", "g", "--no_monitoring").stdout
    assert unread in table and "both sent their output to runs/train.txt" in table
    assert unread in project.xp("info", rows[0]["sig"]).stdout
    assert unread in project.xp("ls").stderr


@pytest.mark.parametrize("flags", [[], pytest.param(["--no_git_save"], marks=pytest.mark.full)])
def test_a_retry_gets_the_fix_to_a_source_that_the_xp_has_edited(project, flags):
    project.write("config.py", "LR = 1\nSCALE = 0\n")
    project.write("other.py", "RUNS = 1\n")
    project.write(
        "train.py", "import config as c, other; print('loss', c.LR / c.SCALE * other.RUNS)"
    )
    project.write("run.sh", "sed -i s/1/6/ config.py; sed -i 's/$/0/' other.py; python train.py")
    project.grid(f"launcher.slurm(gpus=0).program('sh run.sh', {LOSS})()")
    assert states(project.finish(*flags, code=None)) == ["FAILED"]
    project.write("config.py", "LR = 1\nSCALE = 2\n")
    [row] = project.finish("--retry", *flags)
    assert not row["stale"]
    assert row["metrics"] == {"loss": 300}  # It has kept its other.py, which nobody has changed.
    assert own_files(project, row)["config.py.before-attempt-2"] == "LR = 6\nSCALE = 0\n"
    project.write("other.py", "RUNS = 2\n")
    assert "other.py" in project.json("ls")[0]["changed"]
