"""What keeps commands quick, as far as it shows without a clock. `make bench` has the times."""

import json
import sys
from collections import Counter

import pytest
from harness import TESTS, states

from dora_like import Explorer, Link
from dora_like.history import log

HEAVY = {"proj", "torch", "hydra", "omegaconf", "submitit", "git", "psutil", "treetable"}
HYDRA_PROGRAM = """
    from dora_like import hydra_main

    @hydra_main(config_path="conf", config_name="config", version_base=None)
    def main(cfg): ...
"""


def watched(project, *args, latency=0):
    """The `calls` that a command made in the registry, and the `modules` that it imported."""
    report = project.scratch / "watched.json"
    project.run(sys.executable, TESTS / "fixtures/slow_disk.py", report, latency, *args)
    return json.loads(report.read_text())


def seeds(project, count):
    project.grid(f"for seed in range({count}): launcher.slurm(partition='parked')(seed=seed)")


@pytest.fixture
def hydra_project(slurm_project):
    slurm_project.train(HYDRA_PROGRAM).write(
        "proj/conf/config.yaml", "defaults: [_self_, {db: a}]\nseed: -1"
    )
    slurm_project.write("proj/conf/db/a.yaml", "port: 1")
    seeds(slurm_project, 1)
    return slurm_project


def test_info_by_signature_imports_no_user_code_and_nothing_slow(hydra_project):
    def heavy(*args):
        return HEAVY & {name.partition(".")[0] for name in watched(hydra_project, *args)["modules"]}

    [row] = hydra_project.submit()
    assert heavy("info", "--sig", row["sig"]) == set()
    assert heavy("info", "seed=0") >= {"proj", "hydra"}


def test_a_grid_sees_an_edit_to_a_group_and_to_itself(hydra_project):
    [first] = hydra_project.submit()
    hydra_project.write("proj/conf/db/a.yaml", "port: 2")
    assert "db.port" in hydra_project.xp("grid", "g", "--no_monitoring", code=1).stderr
    hydra_project.write("proj/conf/db/a.yaml", "port: 1")
    seeds(hydra_project, 2)  # The file keeps its size.
    rows = hydra_project.submit()
    assert states(rows) == ["PENDING"] * 2 and rows[0]["job_id"] == first["job_id"]


def test_info_makes_the_same_calls_however_many_xps_there_are(project):
    def calls(count):
        project.train().grid(f"for seed in range({count}): launcher(seed=seed)")
        rows = project.submit("--dry_run")
        assert len(rows) == count
        return watched(project, "info", "--sig", rows[0]["sig"])["calls"]

    few = calls(2)
    assert few and calls(200) == few
    assert not any((call["call"], call["path"]) == ("os.listdir", "/xps") for call in few)


def test_a_slow_disk_is_never_asked_about_each_xp_in_turn(slurm_project):
    project, size = slurm_project.train(), 200

    def overlaps(*flags):
        calls = watched(project, "grid", "g", "--no_monitoring", *flags, latency=0.001)["calls"]
        in_turn = Counter(
            call["path"].split("/")[2].lstrip(".")[:8]
            for call in calls
            if call["in_turn"] and call["path"].startswith("/xps/")
        )
        assert len(calls) > size and len(in_turn) < size / 2, (flags, len(in_turn))

    seeds(project, size)
    overlaps("--dry_run")
    overlaps()
    assert len(project.cluster.queue()) == size
    program = (project.root / "proj/train.py").read_text()
    project.train(program.replace("\n\n\ndef note", "\nparser.add_argument('--new')\n\n\ndef note"))
    overlaps("--trim_last")  # Reads every config, and every history.
    seeds(project, 1)
    overlaps()
    assert len(project.cluster.queue("%i", "PENDING")) == 1


def test_a_refreshed_table_parses_only_the_rows_that_were_added(tmp_path, monkeypatch):
    from dora_like import XP, DoraConfig, Sheep
    from dora_like.grid.view import View

    class Whole(Explorer):
        def process_history(self, history):
            return {"total": sum(row["step"] for row in history)}

    def counting(some):
        lines.append(len(some))
        return decode(some)

    xp, decode, lines = XP(DoraConfig(dir=tmp_path), "0" * 8, [], []), log.decode_lines, []
    link, views = Link(xp.history), [View(Explorer(print)), View(Whole(print))]
    link.update_history([{"step": 1}] * 500)
    assert all("500" in view.text([Sheep(xp)]) for view in views)
    link.push_metrics({"step": 1})
    monkeypatch.setattr(log, "decode_lines", counting)
    assert all("501" in view.text([Sheep(xp)]) for view in views)
    assert set(lines) == {1}
