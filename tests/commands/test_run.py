import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from distributed import attempts, await_events, ends, finished
from harness import XP, wait_until

from dora_like.process.machine import process_started

HEAD = """\
import argparse, os, subprocess, sys
from dora_like import argparse_main, distrib, get_xp
parser = argparse.ArgumentParser()
parser.add_argument("--n", type=int, default=0)
@argparse_main(parser)
def main():
    xp = get_xp()
"""


def program(project, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    return project.train(f"{HEAD}{body}if __name__ == '__main__':\n    main()\n")


def log_of(project, rank=0):
    return (project.outputs / attempts(project)[-1]["log"].format(rank=rank)).read_text()


def test_output_of_python_and_of_children_goes_to_its_stream_and_to_the_log(project):
    program(project, "sys.stdout.write('out\\n')", "os.system('echo child >&2')")
    done = project.xp("run")
    assert (done.stdout, done.stderr) == ("out\n", "child\n")
    assert sorted(log_of(project).split()) == ["child", "out"]
    assert ends(project) == [(1, "completed")]
    assert list(project.outputs.glob("xps/*/latest/*_0_log.out"))


def test_last_words_before_a_crash_are_logged_and_the_claim_is_free_again(project):
    program(project, "print('last words')", "os.kill(os.getpid(), 9)")
    for _ in range(2):
        assert project.xp("run", code=-9).stdout == "last words\n"
    assert ends(project) == [(1, "failed")] * 2 and log_of(project) == "last words\n"
    assert project.info("97d170e1")["reason"] == "killed by SIGKILL"


LEAVES_A_CHILD = "note('child', child=subprocess.Popen(['setsid', 'sleep', '999']).pid)"


@pytest.mark.parametrize(
    ("ending", "state", "reason"),
    [
        ("os._exit(0)", "COMPLETED", ""),
        ("os._exit(3)", "FAILED", "exit status 3"),
        ("raise SystemExit(3)", "FAILED", "exit status 3"),
        ("os.execlp('true', 'true')", "COMPLETED", ""),
        ("os.kill(os.getpid(), 9)", "FAILED", "killed by SIGKILL"),
        ("pass", "COMPLETED", ""),
    ],
)
@pytest.mark.slow
def test_a_run_and_a_job_end_alike_and_leave_no_process(project, ending, state, reason):
    before = f"{LEAVES_A_CHILD}; {ending}"
    project.train().xp("run", "--", f"--before={before}", code=None)
    project.grid(f"launcher(seed=1, before={before!r})")
    project.finish()
    rows = project.json("ls")
    assert [(row["state"], row["reason"].split(": ")[-1]) for row in rows] == [(state, reason)] * 2
    children = [event["child"] for event in project.events("child")]
    assert len(children) == 2 and not any(map(process_started, children))


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_to_the_command_or_to_its_group_reaches_the_program_once(project, send):
    counts = "for n in (2, 10): signal.signal(n, lambda n, _: note('got', number=n))"
    run = project.train().start(XP, "run", "--", f"--before={counts}", "--gate=gate")
    await_events(project, "looping", 1)
    for sent, number in enumerate((signal.SIGINT, signal.SIGUSR1), 1):
        send(run.pid, number)
        await_events(project, "got", sent)
    os.kill(run.pid, signal.SIGHUP)  # It is passed on after any copy of the others.
    run.wait()
    assert [event["number"] for event in project.events("got")] == [2, 10]


def test_a_program_that_saves_in_its_own_handler_and_exits_has_not_completed(project):
    saves = "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))"
    run = project.train().start(XP, "run", "--", f"--before={saves}", "--gate=gate")
    await_events(project, "looping", 1)
    run.terminate()
    run.wait()
    assert ends(project) == [(1, "cancelled")]


def test_main_that_is_called_from_python_runs_in_that_very_process(project):
    program(project, "return os.getpid()")
    project.run(sys.executable, "-c", "import os, proj.train as t; assert t.main() == os.getpid()")


def test_an_override_for_a_program_that_takes_flags_gets_the_flag(project):
    assert "`xp run -- --lr=0.01`" in project.train().xp("run", "lr=0.01", code=1).stderr


@pytest.mark.parametrize(
    ("leave", "code", "end"),
    [("7", 7, "failed"), ("0", 0, "completed"), ("'no data'", 1, "failed")],
)
def test_exit_code_is_the_programs_own(project, leave, code, end):
    program(project, f"sys.exit({leave})").xp("run", code=code)
    assert ends(project) == [(1, end)]


def test_traceback_is_shown_whole_once_and_logged(project):
    errors = project.train().xp("run", "--", "--fail", "boom", code=1).stderr
    assert errors.count("ValueError: boom") == 1
    assert "in main" in errors and "in fail_if_asked" in errors and "foreground.py" not in errors
    assert "in fail_if_asked" in log_of(project)
    assert attempts(project)[0]["reason"] == "ValueError: boom"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2])
def test_interrupted_run_is_cancelled(project, number):
    process = project.train().start(XP, "run", "--", "--gate", "never")
    await_events(project, "start", 1, process)
    os.killpg(process.pid, number)
    assert finished(process)[0] == 128 + number
    assert ends(project) == [(1, "cancelled")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2])
def test_signal_that_comes_during_a_fork_ends_the_run(project, number):
    program(project, "os.fork() or os._exit(0)", "import time; time.sleep(60)", "print('went on')")
    project.write(
        "proj/__init__.py",
        f"""
        import os, sys

        def signal_this_process():
            if sys._getframe(1).f_code.co_name == "main":
                os.kill(os.getpid(), {number.value})

        os.register_at_fork(before=signal_this_process)
        """,
    )
    done = project.xp("run", code=128 + number)
    assert not done.stdout and "Exception ignored" not in done.stderr
    assert ends(project) == [(1, "cancelled")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_program_that_listens_is_asked_to_stop_and_has_not_completed(project, number):
    process = project.train().start(XP, "run", "--", "--polite", "--gate", "never")
    await_events(project, "looping", 1, process)
    process.send_signal(number)
    assert finished(process)[0] == 128 + number
    assert len(project.events("stop")) == len(project.events("callback")) == 1
    assert [(a["end"], a["reason"]) for a in attempts(project)] == [
        ("cancelled", f"ended by {number.name}")
    ]


def test_log_goes_on_while_the_program_saves_even_if_every_process_is_signalled(project):
    program(
        project,
        "import psutil",
        "xp.should_stop()",
        "for process in (*psutil.Process().children(), psutil.Process()): process.terminate()",
        "print('saved', xp.should_stop())",
    )
    assert project.xp("run", code=143).stdout == log_of(project) == "saved True\n"


def test_sigterm_after_another_ranks_failure_asks_nobody_to_save(project):
    command = [XP, "run", "--", "--polite", "--gate=never", "--before=assert rank == 0"]
    rank_0 = project.train().start(*command, env={"RANK": "0", "WORLD_SIZE": "2"})
    project.run(*command, env={"RANK": "1", "WORLD_SIZE": "2"}, code=1)
    await_events(project, "looping", 1, rank_0)
    rank_0.terminate()
    assert finished(rank_0)[0] == 143
    assert not project.events("callback") and ends(project) == [(2, "failed")]


@pytest.mark.slow
def test_second_run_is_refused_unless_forced(project):
    first = project.train().start(XP, "run", "--", "--gate", "gate")
    await_events(project, "start", 1, first)
    assert f"process {first.pid}" in project.xp("run", "--", "--gate", "gate", code=1).stderr
    direct = [sys.executable, "-c", "from proj.train import main; main()", "--gate", "gate"]
    assert project.run(*direct, code=1).stderr.startswith("error: XP ")
    later_rank = {"RANK": "1", "WORLD_SIZE": "2"}  # It would wait for a rank 0 that was refused.
    assert "is held" in project.xp("run", "--", "--gate", "gate", env=later_rank, code=1).stderr
    project.xp("run", "--force", "--", "--gate", "gate", "--show")
    assert ends(project) == [(1, None), (1, "completed")]


def test_debugger_works_on_a_terminal(project):
    program(project, "secret = 6 * 7", "breakpoint()", "print('tty', sys.stdout.isatty())")
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([XP, "run"], cwd=project.root, env=project.env, **streams) as process:
        os.close(theirs)
        for expected, typed in (
            (b"(Pdb) ", b"p secret\n"),
            (b"42\r\n(Pdb) ", b"c\n"),
            (b"tty True", b""),
        ):
            screen = b""
            while expected not in screen:
                screen += os.read(ours, 4096)
            os.write(ours, typed)
    os.close(ours)
    assert process.returncode == 0
    assert "tty True\n" in log_of(project)


def test_child_that_runs_the_same_xp_inherits_the_claim(project):
    again = "subprocess.check_call(['env', 'CHILD=1', sys.executable, '-m', 'proj.train'])"
    program(project, f"print('child') if 'CHILD' in os.environ else {again}")
    assert project.xp("run").stdout == "child\n"
    assert ends(project) == [(1, "completed")]


def test_forked_child_that_exits_does_not_end_the_attempt(project):
    program(
        project,
        "if not (pid := os.fork()): sys.exit(3)",
        "print(os.waitpid(pid, 0)[1] >> 8)",
        "print(list(xp.folder.glob('.xp/attempts/*/outcome.json')))",
    )
    assert project.xp("run").stdout == "3\n[]\n"
    assert ends(project) == [(1, "completed")]


def test_another_xp_run_from_one_rank_has_its_own_claim_and_is_alone(project):
    program(
        project,
        "print(xp.cfg.n, distrib.rank(), distrib.world_size())",
        f"if distrib.rank() == 1: subprocess.check_call([{XP!r}, 'run', '--', '--n=1'])",
    )
    rank_0 = project.start(XP, "run", env={"RANK": "0", "WORLD_SIZE": "2"})
    assert project.xp("run", env={"RANK": "1", "WORLD_SIZE": "2"}).stdout == "0 1 2\n1 0 1\n"
    assert finished(rank_0)[0] == 0
    assert ends(project) == [(2, "completed"), (1, "completed")]


def test_run_is_completed_only_if_every_rank_succeeds(project):
    command = [XP, "run", "--", "--fail", "boom", "--fail_rank", "1"]
    rank_1 = project.train().start(*command, env={"RANK": "1", "WORLD_SIZE": "2"})
    project.run(*command, env={"RANK": "0", "WORLD_SIZE": "2"})
    assert finished(rank_1)[0] == 1
    (attempt,) = attempts(project)
    assert (attempt["end"], attempt["rank"]) == ("failed", 1)
    assert "ValueError: boom" in log_of(project, 1)


def test_from_sig_puts_its_arguments_first_and_clear_starts_afresh(project):
    project.train().xp("run", "--", "--lr", "0.5", "--seed", "1")
    sig = project.events()[0]["sig"]
    project.xp("run", "-f", sig[:5], "--", "--seed", "2")
    args = project.events("start")[1]["args"]
    assert (args["lr"], args["seed"]) == (0.5, 2)
    old = project.write(f"outputs/xps/{sig}/old.th", "")
    project.xp("run", "--clear", "--sig", sig)
    assert not old.exists() and (old.parent / "history.json").exists()


def test_drift_stops_the_run_until_a_choice_is_made(project):
    train = program(project, "print(xp.cfg.n)").root / "proj/train.py"
    project.xp("run")
    train.write_text(train.read_text().replace("default=0", "default=10"))
    assert "--on_drift" in project.xp("run", code=1).stderr
    assert project.xp("run", "--on_drift", "keep").stdout == "0\n"


def test_hydra_overrides_mix_with_flags(project):
    project.write("proj/conf/config.yaml", "a: 1\nb: 1\n")
    project.train("""
        from dora_like import hydra_main
        @hydra_main(config_path="conf", config_name="config")
        def main(cfg):
            print(cfg.a, cfg.b)
    """)
    assert project.xp("run", "a=2", "--force", "b=3").stdout == "2 3\n"


def test_git_save_runs_the_snapshot_and_records_the_commit(project):
    program(project, "print(os.path.abspath(__file__))").write(".gitignore", "outputs\n*.pyc\n")
    project.run(
        "sh", "-c", "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    )
    commit = project.run("git", "rev-parse", "HEAD").stdout.strip()
    ran, [code] = project.xp("run", "--git_save").stdout, project.outputs.glob("xps/*/code")
    assert ran == f"{code.parent}/work/project/proj/train.py\n"
    assert code.resolve().parent == project.outputs / "codes"
    assert project.xp("run").stdout == f"{project.root}/proj/train.py\n"
    assert [(a["git"]["commit"], a["git"]["dirty"]) for a in attempts(project)] == [
        (commit, False)
    ] * 2


def test_single_process_never_imports_torch(project):
    program(project, "distrib.init()", "print(distrib.shutdown(), 'torch' in sys.modules)")
    assert project.run(sys.executable, "-m", "proj.train").stdout == "True False\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nproc_per_node 0", "--nproc_per_node 0 must be"),
        ("--min_nodes 3 --max_nodes 2", "--min_nodes 3 is more than --max_nodes 2"),
        ("--start_method thread", "spawn or fork"),
        ("--rdzv_endpoint a:0", "each host would run alone"),
        ("--rdzv_backend static", "--rdzv_endpoint"),
        ("--rdzv_conf a", "--rdzv_conf"),
        ("--rdzv_conf keep_alive_interval=0", "keep_alive_interval=0 must be"),
        ("--rdzv_conf keepalive_interval=9", "Did you mean keep_alive_interval"),
        ("-H a --include=", "--include: cannot read ''"),
        ("--ddp_workers 2 --nproc_per_node 3", "contradicts --nproc_per_node"),
        ("--include a", "--include needs hosts"),
        ("-H a --hostfile b", "--host and --hostfile contradict"),
        ("-H a,b --max_nodes 1", "--max_nodes 1 contradicts the 2 hosts"),
        ("-H a,b --min_nodes 1 --launcher slurm", "contradicts --launcher slurm"),
        ("-H a,b --local_addr a", "--local_addr names one host"),
        ("--script missing.py", "no such file"),
    ],
)
def test_flags_that_make_no_sense_get_a_message_and_write_nothing(project, flags, message):
    assert message in project.train().xp("run", "--dry_run", *flags.split(), code=2).stderr
    assert not list(project.outputs.glob("xps/*"))


@pytest.mark.parametrize(
    ("launcher", "tool", "count"),
    [("torch", "ssh", 2), ("openmpi", "mpirun", 1), ("slurm", "srun", 1)],
)
def test_dry_run_shows_the_plan_and_no_secret(project, launcher, tool, count):
    project.train().write("hosts", "gpu[1-3] slots=4\n")
    flags = f"--hostfile hosts --exclude gpu1@gpu3:0,2 --launcher {launcher} --launcher_args=-q"
    env = {"TOKEN": "hunter2", "XP_FORWARD_ENV": "TOK*"}
    shown = project.xp("run", "--dry_run", *flags.split(), env=env).stdout
    lines = shown.splitlines()
    assert lines[:2] == ["# gpu2: 4 workers", "# gpu3: 2 workers on devices 1,3"]
    assert [(line.split()[0], "-q" in line.split()) for line in lines[3:]] == [(tool, True)] * count
    assert "TOKEN" in lines[2] and "hunter2" not in shown
    assert not list(project.outputs.glob("xps/*"))


def test_script_is_an_xp_named_by_its_path_and_arguments_even_with_no_project(project):
    project.write("tools/go.py", "import sys\nprint(__name__, sys.argv[1:])")
    for path, word in (
        ("tools/go.py", "a b"),
        ("./tools/../tools/go.py", "a b"),
        ("tools/go.py", "c"),
    ):
        done = project.xp("run", "--script", path, "--", "--x", word)
        assert done.stdout == f"__main__ ['--x', '{word}']\n"
    rows = project.json("ls", cwd="tools")
    assert [row["state"] for row in rows] == ["COMPLETED"] * 2
    sig = next(row["sig"] for row in rows if "a b" in row["name"])
    assert project.xp("run", "-f", sig, cwd="tools").stdout == "__main__ ['--x', 'a b']\n"
    assert project.info(sig)["attempts"] == 3
    assert "no project found" in project.xp("run", code=1).stderr


@pytest.mark.parametrize("leave", ["return", "os._exit(0)"])
def test_a_program_that_catches_ctrl_c_has_not_completed(project, leave):
    """Its supervisor is held up, so that it learns of the signal and of the end together."""
    project.train(f"""
        import argparse, os, time
        from dora_like import argparse_main
        @argparse_main(argparse.ArgumentParser())
        def main():
            try:
                open("up", "w").close()
                time.sleep(600)
            except KeyboardInterrupt:
                {leave}
    """)
    running = project.start(XP, "run")
    wait_until((project.root / "up").exists)
    supervisor = psutil.Process(running.pid)
    program = min(supervisor.children(), key=lambda child: (child.create_time(), child.pid))
    supervisor.suspend()
    os.killpg(running.pid, signal.SIGINT)
    wait_until(lambda: program.status() == psutil.STATUS_ZOMBIE)
    supervisor.resume()
    running.communicate(timeout=120)
    assert (running.returncode, project.info("97d170e1")["state"]) == (130, "CANCELLED")


@pytest.mark.slow
@pytest.mark.parametrize(("command", "side_threads"), [("run", 1), ("launch", 2)])
def test_only_the_main_thread_of_a_supervisor_takes_signals(project, command, side_threads):
    """Another thread would, now and then, pass one on after the program's report."""
    up = project.scratch / "up"
    program(project, f"open('{up}', 'w').write(str(os.getppid()))", "os.system('sleep 600')")
    project.start(XP, command)
    wait_until(lambda: up.exists() and up.read_text())
    supervisor = psutil.Process(int(up.read_text()))

    def others():
        return {thread.id for thread in supervisor.threads()} - {supervisor.pid}

    wait_until(lambda: len(others()) >= side_threads)
    for thread in others():
        status = Path(f"/proc/{supervisor.pid}/task/{thread}/status").read_text()
        blocked = int(status.partition("SigBlk:")[2].split()[0], 16)
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR2):
            assert blocked >> (number - 1) & 1, number


@pytest.mark.slow
def test_a_local_job_that_the_program_submits_outlives_it(project):
    project.train("""
        import argparse, subprocess
        from dora_like import argparse_main
        @argparse_main(argparse.ArgumentParser())
        def main():
            wait = "until [ -e $SCRATCH/gate ]; do sleep 0.1; done"
            subprocess.run(["xp", "launch", "--no_tail", "--", "sh", "-c", wait], check=True)
    """).xp("run")
    [job] = project.json("ls", "--where", "state!=COMPLETED")
    project.open_gate()
    assert project.wait_for(job["sig"], "COMPLETED", "LOST")["state"] == "COMPLETED"
