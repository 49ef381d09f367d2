"""Records that are whole JSON, and hold what no release wrote or what a later one added."""

import json
import sys

import pytest
from faults import sweep, wait_for_starts
from harness import sample, states

from dora_like.cli import main

pytestmark = pytest.mark.slow
WRONG = [None, "bogus", 7, -1.5, float("inf"), [1], [{}], {"a": []}]


def test_any_one_wrong_field_spoils_its_own_row_at_most(project, monkeypatch, capsys):
    project.train().grid("launcher(seed=1)\nlauncher(seed=2, fail='no')")
    sound, spoilt = project.finish()
    monkeypatch.chdir(project.root)
    project.write("pyproject.toml", "[tool.xp]\ndir = 'outputs'")
    monkeypatch.setattr("os.environ", dict(project.env))
    monkeypatch.setattr("sys.path", list(sys.path))
    own = project.outputs / "xps" / spoilt["sig"] / ".xp"
    [final] = project.outputs.glob(f"tickets/*/final-{spoilt['sig']}.json")
    before = {path: path.read_text() for path in (final, *own.rglob("*.json"))}
    assert {"job.json", "outcome.json"} < {p.name for p in before}
    for path, text in before.items():
        for key, value in sample((key, value) for key in json.loads(text) for value in WRONG):
            for other, original in before.items():
                other.write_text(original)
            if path != final:  # Or it would hide the attempts.
                final.unlink()
            path.write_text(json.dumps({**json.loads(text), key: value}))
            statuses = main(["ls"]), main(["cancel", "g"]), main(["info", "-f", spoilt["sig"]])
            shown, said = capsys.readouterr()
            assert statuses[0] == 0 and "bug in xp" not in said, (path.name, key, value, said)
            assert "Traceback" not in said, (path.name, key, value, said)
            assert any(sound["sig"] in line and "COMPLETED" in line for line in shown.split("\n"))


def test_a_job_passes_over_settings_that_a_later_release_added(project):
    project.env["XP_LOCAL_CORES"] = "1"
    sweep(project.train(), [1, 2], arguments="gate='gate'")
    project.submit()
    wait_for_starts(project, 1)
    [path] = project.outputs.glob("tickets/*/ticket.json")
    ticket = json.loads(path.read_text())
    for settings in (ticket, ticket["slurm"], ticket["dora"], ticket["dora"]["elastic"]):
        settings["from_the_future"] = 1
    path.write_text(json.dumps(ticket))
    project.open_gate()
    assert states(project.finish()) == ["COMPLETED"] * 2
