"""Drift, queued jobs and typed configs, through the real command."""

import json
import sys

import pytest
from harness import TESTS, states, wait_until

pytestmark = pytest.mark.slow
TOY = (TESTS / "fixtures/toy.py").read_text()
EDITED = TOY.replace("type=float, default=0.1", "type=float, default=0.25")
TYPED = """
    from dataclasses import dataclass, field
    from typing import Literal
    from dora_like import get_xp, typed_main

    @dataclass
    class Plain:
        kind: Literal["plain"] = "plain"

    @dataclass
    class Pool:
        kind: Literal["pool"] = "pool"
        workers: int = 2

    @dataclass
    class Config:
        loader: Plain | Pool = field(default_factory=Plain)

    @typed_main(Config)
    def main(cfg):
        get_xp().link.push_metrics({"workers": getattr(cfg.loader, "workers", 0)})

    if __name__ == "__main__":
        main()
"""


def records(project):
    return {path: path.read_bytes() for path in project.outputs.glob("xps/*/.xp/*.json")}


def test_drift_exits_1_and_changes_nothing_until_a_choice_is_made(project):
    project.train().grid("launcher()")
    [first] = project.finish()
    before = records(project)
    project.train(EDITED).grid("launcher()\nlauncher(seed=1)")
    refused = project.xp("grid", "g", "--no_monitoring", code=1)
    assert "lr: 0.1 -> 0.25" in refused.stderr and "Traceback" not in refused.stderr
    assert records(project) == before
    fork, _ = project.finish("--on_drift", "fork")
    assert fork["sig"].startswith(first["sig"]) and fork["sig"] != first["sig"]
    assert [event["args"]["lr"] for event in project.events("start", fork["sig"])] == [0.25]
    assert project.submit()[0]["sig"] == fork["sig"]


def test_xp_whose_config_cannot_be_checked_is_refused_before_any_attempt(project):
    project.train().xp("run")
    for path in project.outputs.glob("xps/*/.xp/*.json"):
        if path.name in ("record.json", "config.json"):
            path.write_text("{")
    before = sorted(project.outputs.glob("xps/**/*"))
    for flags in ([], ["-d"], ["--clear"]):
        assert "cannot be checked" in project.xp("run", *flags, code=1).stderr
    assert sorted(project.outputs.glob("xps/**/*")) == before


def test_a_queued_job_never_runs_with_an_edited_default(project):
    project.env["XP_LOCAL_CORES"] = "1"
    project.train().grid("launcher(gate='gate')\nlauncher(seed=1, lr=0.1)\nlauncher(seed=2)")
    running, named, unnamed = [row["sig"] for row in project.submit("--no_git_save")]
    project.wait_for(running, "RUNNING")
    wait_until(lambda: project.events("start"))
    project.train(EDITED)
    project.open_gate()
    project.wait_for(named, "COMPLETED")
    assert "lr: 0.1 -> 0.25" in project.wait_for(unnamed, "FAILED")["reason"]
    assert states(project.finish("--retry", "--on_drift", "keep")) == ["COMPLETED"] * 3
    started = [(event["sig"], event["args"]["lr"]) for event in project.events("start")]
    assert started == [(running, 0.1), (named, 0.1), (unnamed, 0.1)]


@pytest.mark.parametrize("backend", ["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def test_a_typed_config_grid(request, backend):
    project = request.getfixturevalue("project" if backend == "local" else "slurm_project")
    project.train(TYPED).grid("launcher()\nlauncher({'loader.kind': 'pool'}, workers=4)")
    rows = project.finish("--check")
    assert [row["metrics"]["workers"] for row in rows] == [0, 4]
    assert rows[1]["name"] == "loa.kind=pool loa.workers=4"


def test_python_dash_m_runs_an_xp_without_pydantic(project):
    project.train(TYPED)
    project.write("pydantic.py", "raise ImportError('not installed')")
    command = (sys.executable, "-m", "proj.train")
    assert "--loader.workers" in project.run(*command, "--help").stdout
    assert "Did you mean --workers" in project.run(*command, "--wrkers=1", code=1).stderr
    assert not project.outputs.exists()
    project.run(*command, "--kind", "pool")
    [history] = project.outputs.glob("xps/*/history.json")
    assert json.loads(history.read_text()) == [{"workers": 2}]
