"""The keys that say where and when an XP ran, and with which excluded arguments."""

import csv
import json
import os
import time
from datetime import datetime

import pytest
from bench.results import add_history, add_job, add_xp
from sweeps import DEFAULTS, add, matching, small_sweep

import dora_like
from dora_like.registry import grids, labels
from dora_like.registry.attempts import Outcome
from dora_like.report import entries
from dora_like.report.keys import Keys
from dora_like.report.query import Query

pytestmark = pytest.mark.slow


def test_grids_disk_started_and_ended(project):
    registry, sigs = small_sweep(project)
    base, old, new = sigs["base"], add(registry, lr=2), add(registry, lr=3)
    noon = datetime(2024, 3, 1, 12).timestamp()
    ends = [
        Outcome("preempted", requeued=True, ended=noon),
        Outcome("completed", ended=noon + 7200),
    ]
    add_job(registry, {old: ends})
    grids.write_grid(registry, "h", grids.Grid([base, old]))
    (project.outputs / "xps" / old).rename(project.scratch / "large_disk")
    (project.outputs / "xps" / old).symlink_to(project.scratch / "large_disk")
    (project.scratch / "large_disk/weights").write_bytes(bytes(3_000_000))

    args = ("ls", "--columns", "grids,started,ended", "--sort", "disk", "--reverse")
    rows = {row["sig"]: row["columns"] for row in project.json(*args)}
    assert next(iter(rows)) == old and rows[base]["grids"] == ["g", "h"]
    assert 3_000_000 < rows[old].pop("disk") < 3_010_000 and rows[new].pop("disk") < 10_000
    assert rows[old] == {"grids": ["h"], "started": noon - 3600, "ended": noon + 7200}
    assert rows[new] == {"grids": [], "started": None, "ended": None}
    line = " ".join(project.xp(*args).stdout.splitlines()[1].split())
    assert line == f"{old} 3 MB h 2024-03-01 11:00:00 2024-03-01 14:00:00"
    frame = dora_like.results(old, columns=["ended", "disk"], dir=project.outputs)
    assert frame.ended[old] == datetime(2024, 3, 1, 14) and frame.disk[old] > 3e6

    for only_old in ("disk>2.5MB", "disk>2e6", "ended<2024-03-01 14:01", "started=2024-03-01"):
        assert matching(registry, only_old) == {old}, only_old
    assert matching(registry, "started>2024-03-02") == set(sigs.values())
    for day_of_old in ("ended<=2024-03-01", "started<=2024-03-01T11"):
        assert matching(registry, day_of_old) == {old}, day_of_old
    assert matching(registry, "ended>2024-03-01") == set(sigs.values())
    assert old in matching(registry, "ended>=2024-03-01") - matching(registry, "ended<2024-03-01")
    assert matching(registry, "grids=h") == {base, old} and matching(registry, "grids=") == {new}
    assert "needs a date" in project.xp("ls", "-w", "ended>March", code=2).stderr


@pytest.mark.parametrize("name", ["tags", "note", "grids", "disk", "started", "ended"])
def test_an_argument_or_a_metric_keeps_its_name(project, name):
    registry, sigs = small_sweep(project)
    labels.tag(registry, [sigs["base"]], ["5"])
    labels.note(registry, [sigs["base"]], "5")
    add_history(registry, sigs["failed"], [json.dumps({name: 5})])
    assert matching(registry, f"{name}=5") == {sigs["failed"]}

    late = add_xp(registry, {"lr": 9}, {**DEFAULTS, name: 5})  # A default that only it has.
    loaded = entries.load(registry, [sigs["base"], late])
    assert [entry.sig for entry in Query([f"{name}=5"]).run(loaded).shown] == [late]
    assert Keys(loaded).find(f"xp.{name}") == (f"xp.{name}", "field", name)


def test_a_filter_says_when_it_is_not_on_the_tags_of_xp_tag(project, capsys):
    registry, sigs = small_sweep(project)
    labels.tag(registry, [sigs["base"]], ["paper"])
    assert not project.xp("ls", "--where", "tags=paper").stderr
    add(registry, tags=["dev"])
    assert "filter on xp.tags" in project.xp("ls", "--where", "tags=paper").stderr
    assert dora_like.results(where="tags=paper", dir=project.outputs).empty
    assert "filter on xp.tags" in capsys.readouterr().err


def test_a_row_of_means_lists_the_values_that_have_no_mean(project):
    registry, sigs = small_sweep(project)
    labels.tag(registry, [sigs["base"]], ["paper", "sweep"])
    labels.tag(registry, [sigs["base1"]], ["sweep"])
    args = ("--mean_over", "seed", "--columns", "tags,optim.name,state,ended,valid.loss", "--csv")
    [row] = csv.DictReader(project.xp("ls", "--where", "lr=0.1", *args).stdout.splitlines())
    assert (row["tags"], row["optim.name"], row["state"]) == ("paper,sweep", "adam", "COMPLETED")
    assert datetime.fromisoformat(row["ended"].split(",")[0]) and row["valid.loss.mean"] == "0.5"


def test_excluded_arguments_are_those_of_the_last_attempt(project):
    project.train().xp("run", "--", "--lr=1", "--show")
    [shown] = os.listdir(project.outputs / "xps")
    project.xp("run", "--", "--lr=2", "--show")
    before = time.time()
    project.xp("run", "--", "--lr=2")
    first, second = project.json("ls", "--sort", "lr", "--columns", "show,started,ended")
    assert (first["columns"]["show"], second["columns"]["show"]) == (True, None)
    assert second["columns"]["started"] < before < second["columns"]["ended"]
    assert [row["sig"] for row in project.json("ls", "--where", "show=true")] == [shown]
    assert "Did you mean show?" in project.xp("ls", "--columns", "shoow", code=1).stderr
