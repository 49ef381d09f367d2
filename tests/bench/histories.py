"""What a long history costs the attempt that resumes it."""

from figures import Figure, duration
from harness import XP
from stage import timed, typical

ROWS, REDONE = 1_000_000, 1000
PROGRAM = f"""
    import argparse
    from dora_like import argparse_main, get_xp

    @argparse_main(argparse.ArgumentParser())
    def main():
        xp = get_xp()
        for step in range(xp.checkpoints.load_latest() or 0, {ROWS}):
            if step == {ROWS - REDONE}:
                xp.checkpoints.save(step)
            xp.link.push_metrics({{"train": {{"loss": 1 / (step + 1), "lr": 0.001}}}}, step=step)
"""


def measure(stage, options):
    project = stage.project(on_slurm=False).train(PROGRAM)
    first = timed(project, XP, "run")
    yield Figure(
        f"push {ROWS:,} rows with steps", f"{duration(first.seconds)} and {first.megabytes:.0f} MB"
    )
    again = typical([timed(project, XP, "run") for _ in range(3)])
    assert project.json("ls")[0]["steps"] == ROWS
    yield Figure(
        f"resume them, and push the last {REDONE:,} again",
        f"{duration(again.seconds)} and {again.megabytes:.0f} MB",
        "under 5 s and 200 MB",
        again.seconds < 5 and again.megabytes < 200,
    )
