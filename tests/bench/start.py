"""How much later a program's first line runs under `xp` than under plain Python."""

import re
import sys
from statistics import median

from figures import Figure, duration
from harness import XP, states, wait_until
from stage import PLAIN_PROGRAM, timed

JOBS = 7
BARE_PROGRAM = (
    PLAIN_PROGRAM.replace("from dora import argparse_main", "").replace(
        "@argparse_main(parser)", ""
    )
    + "    parser.parse_args()\n    main()\n"
)
CLOCK = "echo script at $(date +%s.%N)"


def moment(what, text):
    return float(re.search(rf"{what} at ([\d.]+)", text)[1])


def added(work, pairs, most):
    bare, ours = map(median, zip(*pairs, strict=True))
    measured = f"{duration(ours - bare)} more than the {duration(bare)} without it"
    return Figure(work, measured, f"at most {duration(most)}", ours - bare <= most)


def foreground(project, seed):
    commands = [sys.executable, "bare.py"], [XP, "run", "--", f"--seed={seed}"]
    timings = [timed(project, *command) for command in commands]
    return [moment("started", timing.output) - timing.started for timing in timings]


def job(project, seed):
    """From the batch script's first line, which leaves the scheduler out."""
    log = project.scratch / f"bare-{seed}.log"
    project.run(
        "sbatch", "-o", log, "--gpus=1", "--wrap", f"{CLOCK}; srun {sys.executable} bare.py"
    )
    wait_until(lambda: not project.cluster.queue())
    project.grid(f"launcher.slurm(gpus=1, time=5, setup=[{CLOCK!r}])(seed={seed})")
    project.submit()
    wait_until(lambda: not project.cluster.queue())
    [row] = rows = project.submit()
    assert states(rows) == ["COMPLETED"], rows
    ours = "".join(path.read_text() for path in project.outputs.glob(f"arrays/*/{row['job_id']}_*"))
    return [moment("started", text) - moment("script", text) for text in (log.read_text(), ours)]


def measure(stage, options):
    project = stage.project().train(PLAIN_PROGRAM)
    project.write("bare.py", BARE_PROGRAM)
    yield added("`xp run`, on a new XP", [foreground(project, seed) for seed in range(21)], 0.15)
    yield added("a Slurm job", [job(project, 100 + seed) for seed in range(JOBS)], 0.5)
