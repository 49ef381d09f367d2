"""A plain grid needs only a small core, so that a reader can follow it to `sbatch`."""

import json
import sys

from harness import TESTS

MOST_FILES = 60
FEATURES = {"search", "early_stop", "on_done", "recovery", "readers", "elastic", "remote"}


def test_a_plain_grid_runs_few_of_our_files_and_imports_no_feature(slurm_project):
    project = slurm_project
    project.xp("init", "plain")
    report = project.root / "report.json"
    command = TESTS / "fixtures/files_run.py", report, "grid", "mygrid", "--no_monitoring"
    project.run(sys.executable, *map(str, command), cwd="plain")
    used = json.loads(report.read_text())
    assert len(used["receipts"]) == 1 and "shepherd/send.py" in used["files"]
    assert len(used["files"]) <= MOST_FILES, "\n".join(used["files"])
    assert [name for name in used["modules"] if name.split(".")[1] in FEATURES] == []
