"""The figures of `xp ls` and `xp report`."""

import json
import subprocess
import sys

from figures import Figure, duration
from harness import clean_environment
from stage import HERE


def measured(function, folder):
    """In a new process, since a command's peak memory starts from its parent's."""
    code = f"import json, results; print(json.dumps(results.{function}({str(folder)!r})))"
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=HERE, env=clean_environment()))


def measure(stage, options):
    ls = measured("measure_ls", stage.folder / "ls")
    yield Figure(
        "`xp ls --sort` over 10,000 XPs",
        f"{duration(ls['wall_s'])} and {ls['peak_mb']} MB",
        "under 2 s and 300 MB",
        ls["wall_s"] < 2 and ls["peak_mb"] < 300,
    )
    first = f"{duration(ls['first']['wall_s'])} and {ls['first']['peak_mb']} MB"
    work = "the same, as the first command to see that they have all ended"
    yield Figure(work, first, "under 3 s", ls["first"]["wall_s"] < 3)
    report = measured("measure_report", stage.folder / "report")
    yield Figure(
        "a report on 1,000 XPs with 10,000 rows each, with every curve's peak",
        f"{report['size_mb']} MB, written in {duration(report['wall_s'])}",
        "under 20 MB and 15 s",
        report["size_mb"] < 20 and report["wall_s"] < 15,
    )
