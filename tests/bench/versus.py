"""The same work, on the same files and the same cluster, by Dora and by `xp`."""

import json
import re
import sys
import time

from figures import Figure, duration
from harness import XP, wait_until
from stage import KEPT, Timing, sigs_of, timed, typical

SIZE, ROWS = 1000, 2000
SAVED = KEPT / "timings.json"
WORK = {
    "submit": ("submit 1,000 new XPs of Demucs", 40),
    "rerun": ("run the grid again on 1,000 queued argparse XPs", 40),
    "info": ("`info` on one of the queued Demucs XPs", 20),
    "push": ("push 2,000 rows of metrics (the loop alone)", 100),
}
PUSHER = f"""
    import argparse
    import time

    from dora import argparse_main, get_xp


    @argparse_main(argparse.ArgumentParser())
    def main():
        link = get_xp().link
        start = time.perf_counter()
        for step in range({ROWS}):
            loss = 1 / (step + 1)
            train = {{"loss": loss, "grad": loss * 3, "lr": 3e-4}}
            link.push_metrics({{"train": train, "valid": {{"loss": loss * 2, "best": loss}}}})
        print("the loop took", time.perf_counter() - start)
"""


def submit_and_info(stage, tool, times):
    submissions = []
    for _ in range(times["submit"]):
        stage.cluster.cancel_all()
        project = stage.demucs(SIZE)
        submissions.append(stage.grid(project, SIZE, tool))
    sigs = sigs_of(project)
    command = [tool, "info", "-f", sigs[0]]
    wait_until(lambda: "PENDING" in timed(project, *command).output)  # Dora asks sacct, which lags.
    infos = [timed(project, *command) for _ in range(times["info"])]
    for info in infos:
        assert sigs[0] in info.output and "PENDING" in info.output, info.output
    return typical(submissions), typical(infos), sigs


def rerun(stage, tool, times):
    stage.close()
    project = stage.plain(SIZE)
    stage.grid(project, SIZE, tool)
    return typical([stage.grid(project, SIZE, tool) for _ in range(times)]), sigs_of(project)


def push(stage, tool):
    project = stage.project(on_slurm=False).train(PUSHER)
    timing = timed(project, tool, "run")
    [history] = project.outputs.glob("xps/*/history.json")
    assert len(json.loads(history.read_text())) == ROWS
    return Timing(float(re.search(r"the loop took (\S+)", timing.output)[1]), timing.megabytes)


def run_all(stage, tool, times):
    print(f"Timing {tool}.", file=sys.stderr, flush=True)
    timings = {}
    timings["submit"], timings["info"], demucs_sigs = submit_and_info(stage, tool, times)
    timings["rerun"], plain_sigs = rerun(stage, tool, times["rerun"])
    stage.close()
    timings["push"] = typical([push(stage, tool) for _ in range(times["push"])])
    return {
        "timings": {name: vars(timing) for name, timing in timings.items()},
        "sigs": demucs_sigs + plain_sigs,
        "when": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
    }


def measure(stage, options):
    if options.reuse and SAVED.exists():
        dora = json.loads(SAVED.read_text())
        print(f"Reusing Dora's timings of {dora['when']}.", file=sys.stderr)
    else:
        dora = run_all(stage, stage.dora, {"submit": 1, "info": 5, "rerun": 3, "push": 3})
        SAVED.parent.mkdir(exist_ok=True)
        SAVED.write_text(json.dumps(dora))
    ours = run_all(stage, XP, {"submit": 5, "info": 21, "rerun": 9, "push": 5})
    assert ours["sigs"] == dora["sigs"], "the two tools did not run the same XPs"
    for name, (work, target) in WORK.items():
        slow, fast = Timing(**dora["timings"][name]), Timing(**ours["timings"][name])
        ratio = slow.seconds / fast.seconds
        measured = f"**{ratio:.0f} times**: {_cost(fast)}, against Dora's {_cost(slow)}"
        yield Figure(work, measured, f"{target} times faster", ratio >= target)


def _cost(timing):
    return f"{duration(timing.seconds)} and {timing.megabytes:.0f} MB"
