"""Command lines and further programs in grids, through the real command."""

import json
import signal
import textwrap

import pytest
from harness import XP, states, wait_until

ECHO = """
    import json, os, sys
    seen = {"argv": sys.argv[1:], "sig": os.environ["XP_SIG"], "cwd": os.getcwd()}
    open(os.environ["XP_FOLDER"] + "/seen.json", "w").write(json.dumps(seen))
"""
DECORATED = """
    import argparse
    from dora_like import argparse_main, get_xp
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    @argparse_main(parser)
    def main():
        get_xp().link.push_metrics({"who": __name__, "seed": get_xp().cfg.seed})
"""


def seen(project, row):
    return json.loads((project.outputs / "xps" / row["sig"] / "seen.json").read_text())


def sigs(project, body):
    project.grid(body)
    return [row["sig"] for row in project.json("grid", "g", "--dry_run")]


@pytest.fixture
def bare(project):
    project.write("echo.py", ECHO)
    return project


def test_a_folder_of_grids_is_a_project_and_values_stay_text(bare):
    bare.grid("""
        values = dict(a_b="$(touch x); ${folder}", on=True, off=False, none=None, items=[1, 2.5])
        for n, style in enumerate(["--key=value", "--dashed-key value", "key=value"]):
            launcher.program(f"python echo.py {n} --to={{folder}}/x {{sig}}", style=style)(values)
    """)
    rows = bare.finish()
    assert states(rows) == ["COMPLETED"] * 3, bare.logs()
    argvs = [seen(bare, row)["argv"] for row in rows]
    assert argvs[0][1:3] == [f"--to={bare.outputs}/xps/{rows[0]['sig']}/x", rows[0]["sig"]]
    text = "$(touch x); ${folder}"
    assert [argv[3:] for argv in argvs] == [
        [f"--a_b={text}", "--on", "--no-off", "--items", "1", "2.5"],
        ["--a-b", text, "--on", "--no-off", "--items", "1", "2.5"],
        [f"a_b={text}", "on=true", "off=false", "none=null", "items=[1,2.5]"],
    ]
    assert len(bare.json("ls", "--where", "on=true")) == 3
    bare.xp("doctor")


def test_the_signature_is_over_the_command_and_its_keywords(bare):
    first, second = sigs(bare, """
        echo = launcher.program("python echo.py", exclude=["work*"])
        echo(a=1, b=2), echo(b=2, a="1", workers=4, c=None), echo(a=2, b=2)
        launcher.bind(a=1).program(["python", "echo.py"], style="--key value")(b=2)
    """)  # fmt: skip
    assert sigs(bare, "launcher.program('python  echo.py')(a=1, b=2)")[0] == first != second
    assert sigs(bare, "launcher.program('python echo.py x')(a=1, b=2)")[0] != first


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("program('pyhton echo.py')()", "there is no command pyhton"),
        ("program('python nope.py')()", "there is no script nope.py"),
        ("program('python echo.py > log')()", "no shell reads"),
        ("program('python echo.py', stile='x')()", "Did you mean style?"),
        ("program('python echo.py', metrics='loss')()", "named groups"),
        ("program('python echo.py', signal='KILL')()", "must name a signal"),
        ("program('python echo.py', style='--key value')(a='--b')", "would misread"),
        ("bind(a=1)()", "no decorated `main`"),
    ],
)
def test_a_slip_is_refused_before_anything_is_sent(bare, call, said):
    bare.grid(f"launcher.{call}")
    assert said in bare.xp("grid", "g", code=1).stderr
    assert not list(bare.outputs.glob("tickets/*"))


def test_setup_may_provide_the_command(bare):
    bare.write("tools/tool", "#!/bin/sh\necho loss 3\n").chmod(0o755)
    bare.grid(f"""
        launcher.slurm_(setup=["PATH={bare.root}/tools:$PATH"])
        launcher.program("tool", metrics=r"loss (?P<loss>\\d)")()
    """)
    assert bare.finish()[0]["metrics"] == {"loss": 3}


def test_a_failure_is_told_by_the_status_and_the_log(bare):
    bare.write("oom.py", "raise RuntimeError('CUDA out of memory. Tried 2 GiB')")
    bare.grid("""
        launcher.program("python oom.py")()
        launcher.program("sh -c 'echo no such dataset; exit 3'")()
        launcher.program("sh -c 'kill -SEGV $$'")()
    """)
    rows = bare.finish()
    assert states(rows) == ["FAILED"] * 3
    assert "CUDA out of memory" in rows[0]["reason"] and "batch size" in rows[0]["hint"]
    assert rows[1]["reason"].endswith("exit status 3: no such dataset")
    assert "SIGSEGV" in rows[2]["reason"]


@pytest.mark.slow
def test_launch_and_run_need_no_project_and_an_edited_script_is_marked(bare):
    (bare.root / ".git").mkdir()
    bare.xp("launch", "--check", "--", "python", "echo.py", "--lr", "1")
    [row] = bare.json("ls")
    assert seen(bare, row)["argv"] == ["--lr", "1"]
    bare.write("echo.py", ECHO + "    sys.exit(4)\n")
    assert [(one["stale"], one["changed"]) for one in bare.json("ls")] == [(True, ["echo.py"])]
    bare.xp("accept", row["sig"])
    bare.xp("run", "-f", row["sig"], "--replace_done", code=4)
    assert len(bare.info(row["sig"])["files"]["echo.py"]) == 2
    (bare.root / "sub").mkdir()
    bare.xp("run", "--", "sh", "-c", "touch here", cwd="sub")
    assert any(bare.outputs.glob("xps/*/work/project/sub/here")) and len(bare.json("ls")) == 2


def test_a_script_called_train_is_not_imported(bare):
    bare.write("src/__init__.py", "")
    bare.write("src/train.py", "import lacking\n@hydra.main(\n    x=1,\n)\ndef main(cfg): ...\n")
    assert len(sigs(bare, "launcher.program('python src/train.py')()")) == 1


def test_a_snapshot_holds_the_script_as_it_was_sent(bare):
    bare.write("pyproject.toml", "[tool.xp]\ngit_save = true\n")
    bare.run("git", "init", "-q")
    bare.grid("launcher.program('python echo.py')()")
    [row] = bare.finish()
    assert seen(bare, row)["cwd"] == f"{bare.outputs}/xps/{row['sig']}/work/project"
    assert (bare.outputs / "xps" / row["sig"] / "code/echo.py").read_text() == textwrap.dedent(ECHO)


@pytest.mark.slow
def test_one_pipeline_mixes_two_mains_and_a_command(bare):
    bare.train(DECORATED).write("proj/other.py", DECORATED)
    bare.grid("""
        from proj.other import main
        first = launcher(seed=2)
        second = launcher.after(first).program(main)(seed=2)
        third = launcher.after(second).program("python echo.py")(parent=second.folder)
        launcher.extend(third)(more=1)
    """)
    rows = bare.finish()
    assert states(rows) == ["COMPLETED"] * 4, bare.logs()
    assert [row["metrics"].get("who") for row in rows[:2]] == ["proj.train", "proj.other"]
    assert seen(bare, rows[3])["argv"] == [
        f"--parent={bare.outputs}/xps/{rows[1]['sig']}",
        "--more=1",
    ]
    assert [row["job_id"] for row in bare.finish()] == [row["job_id"] for row in rows]
    bare.xp("run", "--", "python", "echo.py")
    assert "runs a command" in bare.xp("export", rows[2]["sig"], code=1).stderr


SLOW = """
    import os, sys, time
    loss, folder = float(sys.argv[1].partition("=")[2]), os.environ["XP_FOLDER"]
    with open(folder + "/metrics.csv", "w", buffering=1) as file:
        print("step,loss", *(f"{n}00,{loss}" for n in (1, 2)), sep="\\n", file=file)
    time.sleep(0 if loss == 1 else 600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("decorated", [False, True])
def test_early_stopping_ends_a_program_that_only_writes_a_file(project, decorated):
    project.write("slow.py", SLOW)
    project.train("""
        import argparse, os, runpy
        from dora_like import argparse_main, get_xp
        parser = argparse.ArgumentParser()
        parser.add_argument("--loss")
        @argparse_main(parser)
        def main():
            os.environ["XP_FOLDER"] = str(get_xp().folder)
            runpy.run_path("slow.py")
    """)
    project.grid(f"""
        launcher.early_stop_("loss", grace=150, factor=2, count="steps")
        {"pass" if decorated else "launcher.program_('python slow.py')"}
        launcher.after(launcher(loss=1))(loss=2)
    """)
    rows = project.finish()
    assert states(rows) == ["COMPLETED", "STOPPED"], project.logs()
    assert "at rung 150" in rows[1]["reason"]
    [points] = project.json("plot", rows[0]["sig"])
    assert points["steps"] == [100, 200]
    assert project.json("plot", rows[1]["sig"], "--x", "loss")[0]["steps"] == [2, 2]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_command_that_saves_and_exits_0_on_a_signal_has_not_completed(bare, number):
    script = "trap 'exit 0' TERM INT HUP; touch $SCRATCH/up; while :; do sleep 0.1; done"
    running = bare.start(XP, "run", "--", "sh", "-c", script)
    wait_until((bare.scratch / "up").exists)
    running.send_signal(number)
    assert running.wait(60) == 128 + number
    assert states(bare.json("ls")) == ["CANCELLED"]


@pytest.mark.slow
def test_a_command_gets_a_signal_that_did_not_wake_its_rank(bare):
    """One that goes to another thread is as one that comes just before the wait begins."""
    hook = """
        import os, signal, sys, threading, time

        def take_the_signal():
            while not os.path.exists(os.environ["SCRATCH"] + "/started"):
                time.sleep(0.05)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

        def on_event(event, args):
            if event == "subprocess.Popen" and args[0] == "sh":
                threading.Thread(target=take_the_signal, daemon=True).start()

        sys.addaudithook(on_event)
    """
    site = bare.write("site/sitecustomize.py", hook).parent
    script = "trap 'echo saved; exit' TERM; touch $SCRATCH/started; sleep 60 & wait"
    done = bare.xp("run", "--", "sh", "-c", script, env={"PYTHONPATH": str(site)}, code=143)
    assert done.stdout == "saved\n"


@pytest.mark.slow
def test_children_that_are_not_forked_have_the_xp(project):
    project.train("""
        import argparse, multiprocessing
        from dora_like import argparse_main, get_xp
        parser = argparse.ArgumentParser()
        parser.add_argument("--n", type=int, default=0)
        def child(): return get_xp().cfg.n
        @argparse_main(parser)
        def main():
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    get_xp().link.push_metrics({method: pool.apply(child)})
    """)
    project.grid("launcher(n=1)")
    assert project.finish()[0]["metrics"] == {"spawn": 1, "forkserver": 1}, project.logs()
    project.xp("run", "--", "--n=2")
    assert project.json("ls", "--where", "n=2")[0]["metrics"] == {"spawn": 2, "forkserver": 2}


def test_a_command_that_did_not_ask_gets_no_warning_and_one_rank_gets_no_rank(bare):
    bare.write("own.py", """
        import os, signal, sys
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))
        os.kill(os.getpid(), signal.SIGUSR2)
        print("variables", len({"RANK", "LOCAL_RANK", "WORLD_SIZE"} & os.environ.keys()))
    """)  # fmt: skip
    bare.grid(r"launcher.program('python own.py', metrics=r'variables (?P<count>\d)')()")
    assert bare.finish()[0]["metrics"] == {"count": 0}


@pytest.mark.slow
def test_a_corrected_pattern_reads_the_finished_log_again(project):
    project.write("t.sh", 'test -e again && echo "step 2 train 0.25 val 0.5" && exit\ntouch again\n'
        'for n in 1 2 3; do echo "step $n train 1 val 2"; done; exit 1')  # fmt: skip

    def history(pattern):
        program = f"launcher.slurm(max_failures=1).program('bash t.sh', metrics={pattern!r})"
        project.grid(f"{program}(seed=0)")
        [row] = project.finish("--check")
        assert (row["attempts"], row["reason"]) == (2, "")
        return project.json("info", "--sig", row["sig"], "--metrics")["history"]

    train = r"step (?P<step>\d+) train (?P<train>\S+)"
    assert history(train) == [{"train": 1}, {"train": 0.25}]
    both = [{"train": 1, "val": 2}, {"train": 0.25, "val": 0.5}]
    assert history(train + r" val (?P<val>\S+)") == both
    assert history(r"no such (?P<line>\d)") == both
