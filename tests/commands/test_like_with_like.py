"""Searches and early stopping compare only runs of the same code."""

import json

import pytest
from harness import states, wait_until

pytestmark = pytest.mark.slow
TRAIN = """
import argparse, importlib, os, time
from dora_like import argparse_main, get_xp
from .model import loss
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=float, default=0)
parser.add_argument("--also", default="os")
parser.add_argument("--gate", default=".")
@argparse_main(parser)
def main():
    xp = get_xp()
    importlib.import_module(xp.cfg.also)
    for _ in range(3):
        xp.link.push_metrics({"loss": loss(xp.cfg.width)})
        while not os.path.exists(os.path.join(os.environ["SCRATCH"], xp.cfg.gate)):
            time.sleep(0.05)
"""
SMALL = "launcher.slurm_(gpus=0, cpus_per_task=1, mem_per_gpu=1)\n"


def model(project, loss):
    project.train(TRAIN).write("proj/model.py", f"def loss(width):\n    return {loss}\n")


def search(project, space, settings, before=""):
    call = f"launcher.search({{'width': {space}}}, metric='loss', {settings})"
    project.grid(f"from optuna.distributions import FloatDistribution\n{SMALL}{before}\n{call}")


def line(project):
    lines = project.xp("ls", "g").stdout.splitlines()
    return next(one for one in lines if one.startswith("Search for"))


def test_a_search_names_no_stale_run_as_its_best_and_reruns_none(project):
    model(project, 0.0123)
    project.xp("run", "--", "--width=1")
    [buggy] = [row["sig"] for row in project.json("ls")]
    model(project, "3 / width")
    search(project, [1, 2, 3], "trials=3, sampler='random'")
    rows = project.finish("--check", code=1)
    assert states(rows) == ["COMPLETED"] * 2
    shown = line(project)
    assert "Best: 1, by" in shown and f"Left out, since stale: {buggy}." in shown
    assert f"`xp accept {buggy}` or `xp launch -f {buggy} --rerun`" in shown

    model(project, "30 / width")
    assert [row["job_id"] for row in project.submit()] == [row["job_id"] for row in rows]
    shown = line(project)
    assert "Best:" not in shown and "Its best trial is stale: 1, by" in shown
    assert "`xp grid g --where stale=true --rerun`" in shown
    project.finish("--where", "stale=true", "--rerun")
    assert "Best: 10, by" in line(project)
    project.xp("accept", buggy)
    assert line(project).endswith(f"Best: 0.0123, by {buggy} (width=1). No point is left.")


# The sampler's own module is wrapped, in the job too, to see what it is told.
SPY = """
import json, os
from dora_like.search import sampler
def candidates(search, evidence, real=getattr(sampler, "real", sampler.candidates)):
    with open(os.environ["SCRATCH"] + "/told", "a") as file:
        print(json.dumps([result.value for _, result in evidence]), file=file)
    return real(search, evidence)
sampler.real, sampler.candidates = candidates.__defaults__[0], candidates
"""


def test_a_jobs_evidence_goes_by_its_snapshot_and_a_commands_by_the_checkout(project):
    def told():
        lines = (project.scratch / "told").read_text().splitlines()
        return json.loads(lines[-1])

    def submit(trials):
        search(project, "FloatDistribution(0, 1)", f"trials={trials}", "launcher.bind_(gate='go')")
        return project.submit()

    model(project, 1)
    project.write("proj/__init__.py", SPY)
    submit(3)
    project.write("proj/model.py", "def loss(width):\n    return 22\n")
    project.open_gate("go")
    assert [row["metrics"]["loss"] for row in project.finish()] == [1, 1, 1] and told() == [1, 1]
    submit(5)
    rows = project.finish()
    assert [row["metrics"]["loss"] for row in rows] == [1, 1, 1, 22, 22] and told() == [22]
    assert "Best: 22, by" in line(project)

    outcome = project.outputs / f"xps/{rows[3]['sig']}/.xp/attempts/1/outcome.json"
    outcome.write_text(json.dumps({**json.loads(outcome.read_text()), "used": ""}))
    project.xp("accept", rows[0]["sig"])
    submit(6)
    project.finish()
    assert told() == [1, 22]
    assert f"since of an unknown version: {rows[3]['sig']}." in line(project)


def test_an_xp_is_stopped_only_by_runs_of_its_code_and_goes_stale_with_them(project):
    def add(*calls):
        listed.extend(calls)
        rule = "launcher.early_stop_(metric='loss', grace=1, factor=2)\n"
        project.grid(SMALL + rule + "\n".join(f"launcher({one})" for one in listed))
        return project.submit()[-1]["sig"]

    def end(sig):
        return project.wait_for(sig, "COMPLETED", "STOPPED")["state"]

    listed = []
    model(project, 0.0123)
    buggy = add("width=1, gate='go'")
    wait_until(lambda: project.info(buggy)["steps"])
    model(project, "width")
    project.write("proj/extra.py", "A = 1")
    good = add("width=2, also='proj.extra', gate='go'")
    wait_until(lambda: project.info(good)["steps"])
    project.write("proj/model.py", "def loss(width):\n    return width  # The same.\n")
    beaten = add("width=3")
    assert end(beaten) == "STOPPED" and "ranked 2 of 2" in project.info(beaten)["reason"]
    project.open_gate("go")
    assert [end(buggy), end(good)] == ["COMPLETED"] * 2
    assert [row["stale"] for row in project.json("ls", "g")] == [True, False, False]

    project.write("proj/extra.py", "A = 22")
    assert [row["changed"] for row in project.json("ls", "g")[1:]] == [["proj/extra.py"]] * 2
    assert list(project.json("diff", beaten)["code"]) == ["proj/extra.py"]
    found = project.json("diff", good, beaten)
    assert list(found["code"]) == ["proj/model.py"] and not found["code_doubts"]
    assert end(add("width=4")) == "COMPLETED"
