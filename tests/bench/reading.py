"""What it costs a job to copy the metrics of a program that logs to TensorBoard."""

import json

import psutil
from figures import Figure
from harness import wait_until

from dora_like.history.reader import History

PROGRAM = """
    import itertools, os, time
    from torch.utils.tensorboard import SummaryWriter

    writer, began = SummaryWriter(os.environ["XP_FOLDER"], flush_secs=1), time.time()
    for step in itertools.count():
        for number in range(10):
            writer.add_scalar(f"train/metric{number}", 1 / (step + number + 1), step)
        time.sleep(max(began + step / 10 - time.time(), 0))
"""


def measure(stage, options):
    project = stage.project(on_slurm=False)
    project.write("train.py", PROGRAM)
    project.grid("launcher.program('python train.py')()")
    folder = project.outputs / "xps" / project.submit()[0]["sig"]

    def at_row(rows):
        history = History(folder / "history.json")
        wait_until(lambda: history.summary().rows >= rows, what=project.logs)
        start = json.loads((folder / ".xp/attempts/1/start.json").read_text())
        [supervisor] = psutil.Process(start["pid"]).children()
        return sum(supervisor.cpu_times()[:2]), history.summary().rows / 10

    (cpu, first), (more, last) = at_row(50), at_row(450)
    project.close()
    share = (more - cpu) / (last - first)
    yield Figure("100 scalars a second", f"{share:.1%} of a core", "under 2%", share < 0.02)
