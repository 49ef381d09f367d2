"""`xp top` on real Slurm. The `async` function is a scenario for tests/pilot.py."""

import os
import subprocess
import time
from itertools import pairwise
from pathlib import Path

from faults import SMALL
from pilot import QUICK, drive

from dora_like.dashboard import rounds


def queue(fields):
    """With SLURM_JOB_ID, the wrapper passes it over."""
    env = {**os.environ, "SLURM_JOB_ID": "0"}
    return subprocess.check_output(["squeue", "-h", "-o", fields], env=env, text=True).split()


async def watching_slurm(top, late):
    scratch = Path(os.environ["SCRATCH"])

    def calls():
        lines = (scratch / "calls").read_text().splitlines()
        return [(name, float(when)) for name, when in map(str.split, lines)]

    [start] = queue("%S")
    when = time.strftime("%a %H:%M", time.strptime(start, "%Y-%m-%dT%H:%M:%S"))
    await top.sees(f"{late} PENDING: BeginTime. Slurm expects it to start {when}, in 3.0 d")
    (scratch / "down").touch()
    await top.press(*"23zz1jkpLmu", "shift+tab", "j", "k", "tab", "escape")
    await top.answer("s", "job_id")
    await top.answer("t", "mine")
    await top.sees(f"{late}  UNKNOWN", "Unable to contact slurm controller", "g .* 1 unknown")
    (scratch / "down").unlink()
    await top.press("u", "3", "1")
    await top.sees(f"{late}  PENDING")
    await top.until(lambda: "Unable" not in top.screen())
    names, times = zip(*calls(), strict=True)
    assert set(names) == {"squeue"} and len(times) >= 3
    assert all(later - earlier >= 10 for earlier, later in pairwise(times)), times

    vars(rounds).update(QUICK)
    [job], settings = queue("%i"), queue("%l,%P,%k,%m")
    for answer in ("enter", "y"):
        assert queue("%i") == [job]
        await top.until(lambda: "y yes" not in top.screen())
        await top.press("c")
        await top.sees("Cancel 1 XP", f"│ +{late} PENDING")
        await top.press(answer)
    await top.sees("Cancelled 1 XP", f"{late}  CANCELLED")
    assert queue("%i") == []
    await top.press("r")
    await top.sees("Submit 1 XP again", "time=17")
    await top.press("y")
    await top.sees("Submitted 1 XP", f"{late}  PENDING")
    assert queue("%i") != [job] and queue("%l,%P,%k,%m") == settings
    assert settings[0].startswith("17:00,cpu,mine,")

    await top.press("c")
    await top.sees("Cancel 1 XP")
    await top.press("y")
    await top.sees(f"{late}  CANCELLED")
    await top.press("r")
    await top.sees("Submit 1 XP again")
    subprocess.run(["xp", "grid", "g", "--retry", "--no_monitoring"], check=True)
    theirs = queue("%i")
    await top.press("y")
    await top.sees(f"{late} is not submitted: it is PENDING now")
    assert queue("%i") == theirs and len(theirs) == 1


def test_it_asks_slurm_every_ten_seconds_outlives_an_outage_and_cancels_and_retries(slurm_project):
    project = slurm_project.train()
    later = "additional_parameters={'begin': 'now+3days'}"
    project.grid(f"launcher.slurm({SMALL}, time=17, partition='cpu', comment='mine', {later})()")
    [row] = project.submit()
    (project.scratch / "calls").touch()
    for name in ("squeue", "sacct", "scontrol", "sinfo"):
        script = f"""
            [ -n "$SLURM_JOB_ID" ] && exec $REAL "$@"
            echo {name} $(date +%s.%N) >>$SCRATCH/calls
            [ -e $SCRATCH/down ] || exec $REAL "$@"
            echo "{name}: error: Unable to contact slurm controller" >&2; exit 1
        """
        project.wrap_command(name, script)
    drive(project, watching_slurm, pace={}, late=row["sig"])
