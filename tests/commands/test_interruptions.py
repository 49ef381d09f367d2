"""On both backends. A user's SIGUSR2 is the same to a job as the warning of its time limit."""

import signal

import pytest
from harness import wait_until
from trouble import HANG, ONCE, TWO_NODES, Flock

pytestmark = pytest.mark.slow

OWN_HANDLER = """
if attempt == 1:
    signal.signal(signal.SIGUSR2, lambda *_: setattr(xp.cfg, "gate", ""))
"""
TERMINATES_FORKS = """
import ctypes, multiprocessing
fork = multiprocessing.get_context("fork")

def hang_in_native_code(started):
    lock = ctypes.create_string_buffer(64)
    ctypes.PyDLL(None).pthread_mutex_lock(lock)
    started.set()
    ctypes.PyDLL(None).pthread_mutex_lock(lock)

def tick(started):
    started.set()
    while True:
        time.sleep(0.01)

def terminate(target, once_started):
    started = fork.Event()
    child = fork.Process(target=target, args=[started])
    child.start()
    if once_started:
        started.wait()
        os.kill(child.pid, signal.SIGUSR2)
    child.terminate(), child.join(60), child.kill()
    assert child.exitcode == -signal.SIGTERM, (target, once_started, child.exitcode)

for once_started in [True, False] * 10:
    terminate(hang_in_native_code, once_started)
assert not signal.pthread_sigmask(signal.SIG_BLOCK, ()) & {signal.SIGTERM, signal.SIGUSR2}
ours = signal.signal(signal.SIGTERM, lambda *args: ours(*args))  # As Lightning chains handlers.
terminate(tick, once_started=True)
signal.signal(signal.SIGTERM, ours)
"""
SUBPROCESS = """
if attempt == 1:
    script = 'touch "$SCRATCH/ready"; until [ -e "$SCRATCH/warned" ]; do sleep 0.1 || exit; done'
    subprocess.run(["sh", "-c", script], check=True)
    note("survived")
"""
CANNOT_SAVE = """
note("looping")
while not xp.should_stop():
    time.sleep(0.1)
open("/dev/full", "wb", buffering=0).write(b"weights")
"""


def test_a_warned_job_is_requeued_unless_it_has_done_its_work(either_project):
    flock = Flock(
        either_project,
        ONCE,
        polite={"polite": True, **TWO_NODES},
        deaf={"signal_delay_s": 3},
        hung={"signal_delay_s": 3, "before": HANG},
        own_handler={"before": OWN_HANDLER},
        subprocess={"polite": True, "before": SUBPROCESS},
        just_in_time={"gate": "warned"},
        last_chance={"polite": True, "max_num_timeout": 0},
        cannot_save={"before": CANNOT_SAVE, "max_num_timeout": 0},
    )
    flock.reach("looping", *flock.cases.keys() - {"subprocess"})
    wait_until((either_project.scratch / "ready").exists)
    flock.warn()
    flock.reach("callback", "subprocess")
    either_project.open_gate("warned")
    resumed = ["polite", "deaf", "hung", "own_handler", "subprocess"]
    assert flock.finish() == {
        **dict.fromkeys(resumed, "COMPLETED timeout completed"),
        "just_in_time": "COMPLETED completed",
        "last_chance": "TIMEOUT timeout",
        "cannot_save": "TIMEOUT timeout",
    }
    assert sorted(event["rank"] for event in flock.events("polite", "callback")) == [0, 1]
    assert flock.events("subprocess", "survived")
    assert {flock.infos[name]["steps"] for name in resumed} == {2}
    assert "max_num_timeout=0 is used up" in flock.infos["last_chance"]["reason"]
    assert "No space left" in flock.infos["cannot_save"]["reason"]


IN_A_CHILD = """
import multiprocessing
def work():
    note("looping")
    while attempt == 1 and not {}:
        time.sleep(0.05)
xp.should_stop()
child = multiprocessing.get_context("fork").Process(target=work)
child.start(), note("child", child=child.pid, parent=os.getppid()), child.join()
"""


def test_sigterm_that_kills_a_fork_servers_child_is_no_success(project):
    before = """
import multiprocessing
xp.should_stop()
child = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[600])
child.start(), note("child", child=child.pid, parent=os.getppid()), child.join()
"""
    flock = Flock(project.train(), xp={"before": before})
    flock.reach("child")
    [ids] = flock.events("xp", "child")
    project.run("kill", ids["parent"], ids["child"])
    assert flock.finish() == {"xp": "CANCELLED cancelled"}


def test_a_program_whose_child_was_cut_short_has_not_completed(either_project):
    asks, deaf = IN_A_CHILD.format("xp.should_stop()"), IN_A_CHILD.format("False")
    flock = Flock(either_project, asks={"before": asks}, killed={"before": deaf})
    flock.reach("looping")
    flock.reach("child")
    flock.warn("asks")
    [ids] = flock.events("killed", "child")
    either_project.run("kill", ids["child"], ids["parent"])  # As a site that signals them all.
    assert flock.finish() == {
        "asks": "COMPLETED timeout completed",
        "killed": "CANCELLED cancelled",
    }


def test_should_stop_turns_true_on_the_same_step_when_one_rank_is_warned(either_project):
    before = "note('supervisor', parent=os.getppid())"
    flock = Flock(
        either_project, ONCE, xp={"polite": True, "ddp": True, "before": before, **TWO_NODES}
    )
    flock.reach("looping")
    [second] = [event for event in flock.events("xp", "supervisor") if event["rank"] == 1]
    either_project.run("kill", "-USR2", second["parent"])
    assert flock.finish() == {"xp": "COMPLETED timeout completed"}
    stops = flock.events("xp", "stop")
    assert len(stops) == 2 and stops[0]["tick"] == stops[1]["tick"]
    assert sorted(event["rank"] for event in flock.events("xp", "callback")) == [0, 1]


def test_a_warning_during_start_up_requeues_the_job(either_project):
    project = either_project
    held = 'touch "$SCRATCH/{0}"; until [ -e "$SCRATCH/go" ]; do sleep 0.1; done'
    project.write(
        "proj/__init__.py",
        f"import os\nif 'XP_ATTEMPT' in os.environ: os.system({held.format('importing')!r})",
    )
    cases = {"importing": {"polite": True, **ONCE}}
    if project.cluster:  # Only there can it come before Python has run a line of ours.
        python = project.write("python", f'#!/bin/sh\n{held.format("booting")}\nexec python "$@"')
        python.chmod(0o755)
        cases["booting"] = {"python": str(python)}
    flock = Flock(project, **cases)
    wait_until(lambda: all((project.scratch / name).exists() for name in cases))
    flock.warn()
    wait_until(lambda: list(flock.folder("importing").glob("**/rank-0.json")))
    if project.cluster:
        wait_until(lambda: "signal 2" in project.logs(), what=project.logs)
    project.open_gate("go")
    expected = {"importing": "COMPLETED timeout completed", "booting": "COMPLETED completed"}
    assert flock.finish() == {name: expected[name] for name in cases}


@pytest.mark.local_too
def test_failures_and_timeouts_have_separate_budgets(either_project):
    flock = Flock(
        either_project,
        {"fail": "flaky"},
        default={},
        enough={"max_failures": 1, "fail_times": 1},
        too_few={"max_failures": 1},
        unlimited={"max_failures": -1, "fail_times": 2, "fail": "KILL"},
        both={"max_failures": 1, "max_num_timeout": 1, "fail_times": 1, "polite": True, **ONCE},
    )
    flock.reach("looping", "both")
    flock.warn("both")
    assert flock.finish() == {
        "default": "FAILED failed",
        "enough": "COMPLETED failed completed",
        "too_few": "FAILED failed failed",
        "unlimited": "COMPLETED failed failed completed",
        "both": "COMPLETED timeout failed completed",
    }
    shown = either_project.xp("info", "-f", flock.sigs["both"]).stdout
    lines = shown.partition("Attempts")[2].splitlines()
    assert "reached its time limit (requeued)" in lines[0]
    assert "ValueError: flaky (requeued)" in lines[1] and "completed after" in lines[2]


@pytest.mark.local_too
def test_a_cancelled_job_stays_cancelled(either_project):
    project = either_project
    flock = Flock(
        project,
        {"gate": "never", "max_failures": -1},
        by_xp={"polite": True, "dependents": 2},
        while_warned={"signal_delay_s": 3600},
        by_hand={"polite": True, "dependents": 1},
        hung={"before": HANG},
    )
    flock.reach("looping")
    flock.warn("while_warned")
    project.xp("info", "-f", flock.sigs["by_xp"], "--cancel")
    by_hand = ["while_warned", "by_hand", "hung"]
    if project.cluster:
        project.cluster.run("scancel", *(flock.jobs[name] for name in by_hand))
    else:
        flock.signal(signal.SIGTERM, *by_hand)
    assert flock.finish() == dict.fromkeys(flock.cases, "CANCELLED cancelled")
    assert len(project.events("start")) == 4 and flock.events("by_xp", "stop")
    assert len(list(project.outputs.glob(f"arrays/*/{flock.jobs['by_xp']}_*"))) == 1
    if project.cluster:
        wait_until(lambda: not project.cluster.queue())
        [log] = project.outputs.glob(f"arrays/*/{flock.jobs['by_xp']}_*")
        assert list(log.parent.iterdir()) == [log], "a follow-up job started"


def test_follow_up_jobs_take_the_place_of_requeueing(either_project):
    flock = Flock(
        either_project,
        {"polite": True, "gate": "never", "max_num_timeout": 0},
        enough={"dependents": 2, "gate_times": 1},
        too_few={"dependents": 1},
    )
    flock.reach("looping")
    flock.warn()
    flock.reach("looping", "too_few", times=2)
    flock.jobs["too_few"] = either_project.info(flock.sigs["too_few"])["job_id"]
    flock.warn("too_few")
    assert flock.finish() == {
        "enough": "COMPLETED timeout completed",
        "too_few": "TIMEOUT timeout timeout",
    }
    if either_project.cluster:
        assert len({one["job_id"] for one in flock.infos["enough"]["attempt_list"]}) == 2
        wait_until(lambda: not either_project.cluster.queue())


def test_one_dead_rank_ends_the_whole_job_and_its_children(either_project):
    """The other rank would wait for ever, and does not die of SIGTERM."""
    dies = "while rank and not (xp.folder / 'step').exists(): time.sleep(0.1)\nif rank: {}"
    flock = Flock(
        either_project,
        {**TWO_NODES, "gate": "never", "child": True, "polite": True},
        raises={"before": dies.format("1 / 0")},
        terminated={
            "before": dies.format("signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15)")
        },
        unreported={"before": dies.format("os.kill(os.getppid(), 9); time.sleep(600)")},
    )
    assert flock.finish() == dict.fromkeys(flock.cases, "FAILED failed")
    assert flock.infos["raises"]["reason"].endswith("ZeroDivisionError: division by zero")
    assert flock.infos["terminated"]["reason"].endswith("killed by SIGTERM")
    assert all(info["reason"].startswith("rank 1 ") for info in flock.infos.values())
    assert not flock.events("raises", "callback"), "a crash is no preemption"
    started = either_project.events("start")
    if either_project.cluster:  # With its supervisor dead, only a cgroup could find this child.
        [lost] = [
            event for event in started if event["rank"] and event["args"]["text"] == "unreported"
        ]
        either_project.run("kill", lost.pop("child"), code=None)
    pids = [event[key] for event in started for key in ("pid", "child") if key in event]
    assert not [pid for pid in pids if flock.is_running(pid)]


def test_a_replacement_waits_for_the_last_rank_of_the_job_it_replaces(project):
    before = "if rank and attempt == 1: on_preemption(lambda: wait_for('saved'))"
    flock = Flock(project.train(), xp={"polite": True, "gpus": 2, "before": before, **ONCE})
    flock.reach("looping")
    project.submit("--replace")
    wait_until(lambda: flock.events("xp", "waiting") and "xp: waiting" in project.logs())
    first = next(event for event in project.events("start") if event["rank"] == 0)
    wait_until(lambda: not flock.is_running(first["pid"]))
    project.xp("grid", "g", "--no_monitoring")
    assert len(project.events("start")) == 2
    project.open_gate("saved")
    assert flock.finish() == {"xp": "COMPLETED cancelled completed"}


def test_a_program_that_listens_for_sigterm_can_still_terminate_its_children(project):
    flock = Flock(project.train(), xp={"polite": True, "before": TERMINATES_FORKS})
    assert flock.finish() == {"xp": "COMPLETED completed"}
    project.xp("run", "--", "--polite", f"--before={TERMINATES_FORKS}")


def test_a_process_group_that_hangs_on_shutdown_does_not_hold_the_job(either_project):
    project = either_project
    path = project.root / "proj/train.py"
    path.write_text(path.read_text() + "\nmain.dora.shutdown_timeout = 1\n")
    project.env["XP_FORCE_DISTRIB"] = "1"
    before = "import torch.distributed as d; d.destroy_process_group = lambda: time.sleep(3600)"
    assert Flock(project, xp={"ddp": True, "before": before}).finish() == {
        "xp": "COMPLETED completed"
    }
    assert "did not shut down in 1 s" in project.logs()


@pytest.mark.local_too
def test_a_job_that_reaches_its_real_time_limit_resumes(either_project):
    # The warning is lost on a job that is still in its `setup` lines.
    late = '[ -e "$SCRATCH/late" ] || { touch "$SCRATCH/late"; sleep 48; }'
    flock = Flock(
        either_project,
        {"time": 1, **ONCE},
        polite={"polite": True},
        deaf={},
        unwarned={"setup": [late]},
        last_chance={"max_num_timeout": 0},
        never_starts={"setup": ["sleep 3600"]},
    )
    assert flock.finish() == {
        **dict.fromkeys(["polite", "deaf", "unwarned"], "COMPLETED timeout completed"),
        "last_chance": "TIMEOUT timeout",
        "never_starts": "TIMEOUT",
    }
    assert flock.events("polite", "stop") and flock.infos["deaf"]["steps"] == 2
