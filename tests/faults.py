"""What the tests of faults share."""

import sys
from collections import Counter
from contextlib import contextmanager

from harness import TESTS, wait_until

KILLED_AT = (sys.executable, TESTS / "fixtures/killed_at.py")
PARKED = "partition='parked'"  # Its jobs never start.
SMALL = "gpus=0, cpus_per_task=1, mem_per_gpu=1"


def sweep(project, seeds, slurm=SMALL, arguments="", name="g"):
    """Write a grid with one XP for each seed."""
    body = f"for seed in {list(seeds)}:\n    launcher.slurm({slurm})(seed=seed, {arguments})"
    project.grid(body, name)


def was_killed(project, step, *args, **options):
    """Run `xp`, kill it at this step, and say whether it got that far."""
    done = project.run(*KILLED_AT, step, *args, code=None, **options)
    assert done.returncode in (0, -9, 137), done.stderr
    return done.returncode != 0


def job_ids(rows):
    return [row["job_id"] for row in rows]


def assert_each_ran_once(project, rows):
    """By the programs' own evidence."""
    assert {row["state"] for row in rows} == {"COMPLETED"}, (rows, project.logs())
    for kind in ("start", "end"):
        assert Counter(e["sig"] for e in project.events(kind)) == Counter(r["sig"] for r in rows)


def assert_queue_holds(project, rows):
    """The live jobs are these rows' jobs, and no others."""
    assert sorted(project.cluster.queue()) == sorted(job_ids(rows))


def wait_for_starts(project, count):
    wait_until(lambda: len(project.events("start")) >= count, what=project.logs)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def log_calls(project, *commands):
    """Returns a function that gives the Slurm commands that were run since it was last called."""
    log = project.scratch / "calls"
    log.touch()
    for name in commands or ("sbatch", "squeue", "sacct", "scancel", "sinfo", "scontrol"):
        project.wrap_command(
            name, f'[ -n "$SLURM_JOB_ID" ] || echo {name} >>{log}; exec $REAL "$@"'
        )

    def calls():
        made = log.read_text().split()
        log.write_text("")
        return made

    return calls


@contextmanager
def mounted(project, *how):
    """Mount something on the registry, for the cluster's hosts alone."""
    project.outputs.mkdir(exist_ok=True)
    project.cluster.run("mount", *how, project.outputs)
    try:
        yield
    finally:
        project.cluster.run("umount", "--lazy", project.outputs)
