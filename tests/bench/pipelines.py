"""Whether the time of a pipeline grows with its XPs, and not with its edges."""

from figures import Figure, duration

HEAD = """
from dora import Explorer


@Explorer
def explorer(launcher):
    launcher.slurm_(partition="parked")
"""
SHAPES = {
    "one child of 20,000 parents": (20_000, 1, """
    launcher.after(*[launcher(seed=seed) for seed in range({size})])(lr=1)
"""),
    "2,000 children of 2,000 parents": (2000, None, """
    parents = [launcher(seed=seed) for seed in range({size})]
    for seed in range({size}):
        launcher.after(*parents)(lr=1, seed=seed)
"""),
    "a chain of 10,000": (10_000, 0, """
    link = launcher(seed=0)
    for seed in range(1, {size}):
        link = launcher.after(link)(seed=seed)
"""),
}  # fmt: skip


def submit_and_rerun(stage, body, size, children):
    project = stage.plain(0)
    project.write("proj/grids/bench.py", HEAD + body.format(size=size))
    total = size + (size if children is None else children)
    timings = [stage.grid(project, total) for _ in range(2)]
    stage.close()
    return timings


def measure(stage, options):
    for name, (size, children, body) in SHAPES.items():
        few, many = (submit_and_rerun(stage, body, n, children) for n in (size // 4, size))
        for work, small, large in zip(("submit", "run again"), few, many, strict=True):
            ratio = large.seconds / small.seconds
            yield Figure(
                f"{work} {name}",
                f"{duration(large.seconds)}, {ratio:.1f} times that of a quarter of the XPs; "
                f"{large.megabytes:.0f} MB",
                "at most 6 times",
                ratio <= 6,
            )
