"""What a running job asks of Slurm about itself."""

import os
import re
from dataclasses import dataclass

from dora_like.backends.protocol import Unclear, Unreachable
from dora_like.backends.slurm import commands
from dora_like.errors import XPError

_REQUEUE_PATIENCE = 900  # Seconds. An idle allocation costs less than a lost job.
_ROLL_CALL_TIMEOUT = 25


@dataclass
class Situation:
    """Why a job's program may have been interrupted."""

    running: bool = True
    preempted: bool = False
    timed_out: bool = False
    being_requeued: bool = False


def job_id() -> str:
    """An array member is `ARRAY_INDEX`: the bare id of an array means all its members."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def array_index() -> int:
    return int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def situation() -> Situation:
    show = ("scontrol", "--oneliner", "show", "job", job_id())
    text = commands.patiently(lambda: commands.ask(*show), _REQUEUE_PATIENCE)

    def value(key: str) -> str:
        match = re.search(rf"(?:^|\s){key}=(\S*)", text)
        return match[1] if match else ""

    state, restarts, notice = value("JobState"), value("Restarts"), value("PreemptTime")
    # COMPLETING hides why a job ends. Preemption that ends it moves PreemptTime to EndTime, and
    # an `scancel` in the grace time does not.
    noticed = notice not in ("", "None") and (state == "RUNNING" or notice == value("EndTime"))
    return Situation(
        running=state == "RUNNING",
        preempted=state == "PREEMPTED" or noticed,
        timed_out=state == "TIMEOUT" or value("Reason") == "TimeLimit",
        being_requeued=restarts.isdecimal() and int(restarts) > restart_count(),
    )


def nodes_answer() -> bool:
    """Slurm takes minutes to notice a dead node, and by then the job would have failed."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
    if nodes == "1":
        return True
    roll_call = (
        "srun",
        "--overlap",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
    )
    try:
        commands.run(*roll_call, "true", timeout=_ROLL_CALL_TIMEOUT)
    except XPError as error:
        silent = ("launch failed", "Task launch", "did not answer", "Node failure", "on node")
        return not (isinstance(error, Unclear) or any(words in str(error) for words in silent))
    return True


def requeue() -> None:
    """Asks again before each try: `scontrol requeue` would revive a job that was cancelled."""

    def call() -> None:
        now = situation()
        if not now.being_requeued and (now.running or now.timed_out or now.preempted):
            try:
                commands.run("scontrol", "requeue", job_id())
            except Unclear as error:
                raise Unreachable(str(error)) from None

    commands.patiently(call, _REQUEUE_PATIENCE)
