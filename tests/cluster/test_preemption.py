"""Real preemption, and what else only Slurm does to a job."""

import signal
import subprocess
import sys

import pytest
from harness import Project, in_full, wait_until
from trouble import HANG, ONCE, TWO_NODES, Flock, preempt

PARTITIONS = """
PartitionName=sudden Nodes=node[1-3] PriorityTier=1 PreemptMode=REQUEUE
PartitionName=cancels Nodes=node[1-3] PriorityTier=1 PreemptMode=CANCEL GraceTime=60
PartitionName=ruthless Nodes=node[1-3] PriorityTier=1 PreemptMode=CANCEL
PartitionName=patient Nodes=node[1-3] PriorityTier=1 PreemptMode=REQUEUE GraceTime=600
"""
SLOW_TO_SAVE = "if attempt == 1: on_preemption(lambda: note('saving') or time.sleep(600))"
LOADER = """
import torch
if attempt == 1:
    data = torch.utils.data.DataLoader(
        range(10**9), num_workers=1, multiprocessing_context={!r}
    )
    for step, batch in enumerate(data):
        if step == 0:
            xp.should_stop(), note("looping")
        time.sleep(0.1)
        if xp.should_stop():
            break
    for _, batch in zip(range(5), data):
        pass
    note("saved")
"""


@pytest.mark.parametrize("conf", ["", in_full("SlurmctldParameters=preempt_send_user_signal")])
def test_a_preempted_job_resumes_and_spends_no_budget(tmp_path, new_cluster, conf):
    cluster = new_cluster(NO_ACCOUNTING="1", EXTRA_CONF=PARTITIONS + conf)
    counted = {"count_preemption_as_failure": True, "signal_delay_s": 3}
    flock = Flock(
        Project(tmp_path / "project", cluster).train(),
        {"partition": "scavenge", "max_num_timeout": 0, **ONCE},
        polite={"polite": True, **TWO_NODES},
        deaf={},
        hung={"before": HANG},
        outlasts_the_grace={"before": SLOW_TO_SAVE},
        no_grace={"partition": "sudden", "polite": True},
        site_cancels={"partition": "cancels", "signal_delay_s": 3},
        site_cancels_at_once={"partition": "ruthless"},
        then_fails={"fail": "a real bug"},
        counted={**counted},
        counted_no_grace={**counted, "partition": "sudden"},
        counted_with_room={**counted, "max_failures": 1},
        cancelled_in_the_grace={"partition": "patient", "signal_delay_s": 900, "before": (
            "xp.should_stop(); note('looping')\nwhile not xp.should_stop(): time.sleep(0.1)\n"
            "note('saving'); wait_for('cancelled'); raise SystemExit"
        )},
    )  # fmt: skip
    flock.reach("looping")
    preempt(cluster)
    flock.reach("saving", "cancelled_in_the_grace")
    cluster.run("sleep", "1")  # Slurm's times are in whole seconds.
    cluster.run("scancel", flock.jobs["cancelled_in_the_grace"])
    flock.project.open_gate("cancelled")
    ends = flock.finish()
    assert ends.pop("cancelled_in_the_grace").split()[0] == "CANCELLED"
    assert len(flock.events("cancelled_in_the_grace", "start")) == 1
    assert ends == {
        **dict.fromkeys(ends, "COMPLETED preempted completed"),
        "then_fails": "FAILED preempted failed",
        "counted": "FAILED preempted",
        "counted_no_grace": "FAILED preempted",
    }
    assert len(flock.events("polite", "stop")) == len(flock.events("polite", "callback")) == 2
    for name in ("counted", "counted_no_grace"):
        assert "max_failures=0 is used up" in flock.infos[name]["reason"]


@pytest.mark.full
def test_the_preempted_demo_ends_with_the_weights_of_an_uninterrupted_run(slurm_project):
    project = slurm_project
    project.xp("init", ".")
    project.grid("launcher.slurm(partition='scavenge', gpus=2, placement='spread')(epochs=4)")
    [row] = project.finish("--check")
    folder = project.outputs / "xps" / row["sig"]
    straight = folder.rename(project.scratch / "straight")

    project.grid(
        "launcher.slurm(partition='scavenge', gpus=2, placement='spread')(epochs=4, pause=3)"
    )
    project.submit()
    wait_until(lambda: list(folder.glob("checkpoints/0*")), timeout=400, what=project.logs)
    preempt(project.cluster)
    [row] = project.finish("--check")
    ends = [attempt["end"] for attempt in project.info(row["sig"])["attempt_list"]]
    assert ends == ["preempted", "completed"] and "Resuming after epoch" in project.logs()
    assert row["steps"] == 4
    assert (folder / "history.json").read_text() == (straight / "history.json").read_text()
    compare = (
        "import sys, torch; a, b = (torch.load(path)['model'] for path in sys.argv[1:])\n"
        "assert a and all(torch.equal(a[key], b[key]) for key in a)"
    )
    last = [max(one.glob("checkpoints/*/state.pt")) for one in (folder, straight)]
    subprocess.run([sys.executable, "-c", compare, *last], check=True)


@pytest.mark.full
def test_data_loader_workers_outlive_the_warning_and_sigterm_costs_no_budget(slurm_project):
    """This cluster signals every process of a step, and torch's workers die of any SIGTERM."""
    flock = Flock(
        slurm_project.train(),
        fork={"before": LOADER.format("fork"), "partition": "cpu"},
        spawn={"before": LOADER.format("spawn"), "partition": "cpu"},
        preempted={"before": LOADER.format("fork"), "partition": "scavenge"},
    )
    flock.reach("looping")
    flock.signal(signal.SIGUSR2, "fork", "spawn")
    preempt(slurm_project.cluster)
    assert flock.finish() == {
        "fork": "COMPLETED timeout completed",
        "spawn": "COMPLETED timeout completed",
        "preempted": "COMPLETED preempted completed",
    }
    assert flock.events("fork", "saved") and flock.events("spawn", "saved")


def test_a_requeue_that_slurm_refuses_is_reported(slurm_project):
    project = slurm_project.train()
    project.wrap_command(
        "scontrol",
        '[ "$1" = requeue ] && { echo "Requested operation is presently disabled" >&2; exit 1; }\n'
        'exec $REAL "$@"',
    )
    flock = Flock(project, xp={"polite": True, **ONCE})
    flock.reach("looping")
    flock.warn()
    assert flock.finish() == {"xp": "TIMEOUT timeout"}
    assert "presently disabled" in flock.infos["xp"]["reason"]
    assert "dependents" in flock.infos["xp"]["hint"]


def test_a_superseded_job_fails_without_touching_the_folder(slurm_project):
    project, cluster = slurm_project.train(), slurm_project.cluster
    flock = Flock(project, xp={"additional_parameters": {"hold": True}, **TWO_NODES})
    project.wrap_command("scancel", "exit 0")  # The old job outlives its replacement.
    project.submit("--replace")

    def contents():
        return {path: path.lstat().st_mtime_ns for path in flock.folder("xp").rglob("*")}

    before, old = contents(), flock.jobs["xp"]
    cluster.run("scontrol", "release", old)
    wait_until(lambda: old in cluster.queue(states="FAILED"), what=project.logs)
    assert "a newer job has taken its place" in project.logs()
    assert contents() == before and not project.events()
