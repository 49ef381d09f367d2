"""How time and memory grow with the grid, the registry and the histories."""

import os

from figures import Figure, duration
from harness import XP
from stage import timed, typical

from dora_like import Link

SAME_TIME = 1.15  # Two medians of one command differ by up to this much.


def measure(stage, options):
    yield from large_grids(stage)
    yield large_registry(stage)
    yield refusal(stage)
    yield long_histories(stage)


def submit_and_rerun(stage, make, size, times):
    firsts = []
    for _ in range(times):
        stage.cluster.cancel_all()
        project = make(size)
        firsts.append(stage.grid(project, size))
    return typical(firsts), typical([stage.grid(project, size) for _ in range(times)])


def large_grids(stage):
    for kind, make, times in (("argparse", stage.plain, 3), ("Demucs", stage.demucs, 1)):
        few, many = (submit_and_rerun(stage, make, size, times) for size in (1000, 10_000))
        for work, small, large in zip(("submit", "run again"), few, many, strict=True):
            ratio = large.seconds / small.seconds
            yield Figure(
                f"{work} 10,000 {kind} XPs",
                f"{duration(large.seconds)}, {ratio:.1f} times the {duration(small.seconds)} "
                f"of 1,000; {large.megabytes:.0f} MB",
                "at most 12 times; under 500 MB",
                ratio <= 12 and large.megabytes < 500,
            )
        stage.close()


def registered(stage, size):
    """A project with this many XPs and no jobs, and their signatures."""
    project = stage.plain(size, on_slurm=False)
    sigs = [row["sig"] for row in project.submit("--dry_run", name="bench")]
    assert len(os.listdir(project.outputs / "xps")) == size
    return project, sigs


def large_registry(stage):
    (few, sigs), (many, _) = registered(stage, 10), registered(stage, 50_000)
    turns = [[timed(one, XP, "info", "--sig", sigs[0]) for one in (few, many)] for _ in range(21)]
    assert all("seed=0" in timing.output for turn in turns for timing in turn)
    small, large = (typical(timings).seconds for timings in zip(*turns, strict=True))
    return Figure(
        "`xp info --sig` among 50,000 XPs",
        f"{duration(large)}, and {duration(small)} among 10",
        f"the same, within {SAME_TIME - 1:.0%}",
        large <= small * SAME_TIME,
    )


def refusal(stage):
    project = stage.plain(10**9, on_slurm=False)
    timings = [timed(project, "sh", "-c", '! "$0" grid bench 2>&1', XP) for _ in range(3)]
    assert all("max_grid_size" in timing.output for timing in timings), timings[0].output
    assert not list(project.outputs.glob("xps/*"))
    seconds = typical(timings).seconds
    work = "refuse a grid of over 100,000 XPs, naming `max_grid_size`"
    return Figure(work, duration(seconds), "under 2 s", seconds < 2)


def long_histories(stage, rows=100_000):
    project, sigs = registered(stage, 100)
    first, *others = (project.outputs / "xps" / sig for sig in sigs)
    before, link = set(first.rglob("*")), Link(first / "history.json")
    for step in range(rows):
        link.push_metrics({"train": {"loss": 1 / (step + 1)}, "valid": {"loss": 2 / (step + 1)}})
    for path in set(first.rglob("*")) - before:  # Pushing 10 million rows would take minutes.
        for folder in others:
            os.link(path, folder / path.relative_to(first))
    project.env.pop("XP_BACKEND")
    project.cluster = stage.cluster
    stage.grid(project, 100)
    timings = [stage.grid(project, 100) for _ in range(5)]
    assert all(timing.output.split().count(str(rows)) == 100 for timing in timings)
    stage.cluster.cancel_all()
    seconds = typical(timings).seconds
    work = "the table of 100 XPs with 100,000 rows of metrics each"
    return Figure(work, duration(seconds), "under 1 s", seconds < 1)
