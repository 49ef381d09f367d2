"""Numbers belong to the code that made them: reruns, evaluations, helpers and longer runs."""

import csv
import json
import re
import sys

import pytest
from checkouts import commit_all
from faults import SMALL, files_of
from harness import states

pytestmark = pytest.mark.slow
TRAIN = """
import argparse
from dora_like import argparse_main, get_xp
from .model import SCALE

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--more", type=int, default=0)
parser.add_argument("--show", action="store_true")

@argparse_main(parser, exclude=["show", "more"], git_save=True)
def main():
    xp = get_xp()
    done = xp.checkpoints.load_latest() or 0
    if xp.cfg.show:
        return
    for step in range(done, xp.cfg.steps + xp.cfg.more):
        row = {"loss": SCALE * xp.cfg.lr + xp.cfg.seed, "step": step}
        xp.link.push_metrics(row)
        xp.checkpoints.save(step + 1, row)
        with open(xp.folder / "own.txt", "a") as file:
            file.write(f"{step} ")
"""


def version(project, scale):
    project.write(".gitignore", "outputs\n__pycache__\n")
    project.write("proj/model.py", f"SCALE = {scale}")
    return commit_all(project.root)


@pytest.fixture
def trained(project):
    project.train(TRAIN).grid("for lr in (0.1, 0.15): launcher(lr=lr)")
    project.first = version(project, 1)
    project.sig, project.other = (row["sig"] for row in project.finish("--check"))
    return project


def commits(project):
    return {row["sig"]: row["columns"]["commit"] for row in project.json("ls", "-c", "commit")}


def test_a_rerun_that_pushes_nothing_says_so_and_is_not_credited(trained):
    project = trained
    fixed = version(project, 100)
    project.xp("accept", "g")
    [row] = project.finish("--replace_done", "0")
    assert "pushed no metrics" in row["reason"] and row["metrics"]["loss"] == 0.1
    project.xp("gc", "--yes")
    info = project.info(project.sig)
    assert info["commit"] == commits(project)[project.sig] == project.first != fixed
    assert project.json("diff", project.sig, project.other)["code"] == {}


def test_code_that_changed_on_the_way_shows_everywhere(trained):
    project = trained
    fixed = version(project, 100)
    project.xp("accept", project.sig)
    project.xp("run", "--replace_done", "--", "--more=1")
    assert commits(project)[project.sig] == f"{project.first} -> {fixed}"
    for command in (["info", "-f", project.sig], ["diff", project.sig, project.other]):
        shown = project.xp(*command).stdout
        assert "changed on the way" in shown and f"from row 3, attempt 2: {fixed}" in shown
    project.xp("report", "g", "-o", "page.html")
    assert f"{project.first[:8]} -> {fixed[:8]}" in (project.root / "page.html").read_text()


def test_a_job_with_no_snapshot_is_credited_to_the_code_that_it_found(slurm_project):
    project = slurm_project.train(TRAIN)
    project.grid(f"launcher.slurm({SMALL}, additional_parameters={{'hold': True}})()")
    version(project, 1)
    [row] = project.submit("--no_git_save")
    fixed = version(project, 100)
    project.run("scontrol", "release", row["job_id"])
    assert project.wait_for(row["sig"], "COMPLETED")["commit"] == fixed


def test_rerun_redoes_what_a_filter_selects_and_keeps_the_old_work_until_gc(trained):
    project = trained
    fixed = version(project, 100)
    assert "use --where lr=0.1" not in project.xp("grid", "g", "lr=0.15", "--dry_run").stderr
    [row] = project.finish("--where", "lr=0.1", "--rerun", "--check")
    assert (row["sig"], row["metrics"]["loss"], row["steps"]) == (project.sig, 10, 2)
    assert commits(project) == {project.sig: fixed, project.other: project.first}
    [earlier] = project.info(project.sig)["earlier"]
    assert json.loads(project.root.joinpath(earlier, "history.json").read_text())[0]["loss"] == 0.1
    assert {"kind": "earlier", "path": earlier}.items() <= next(
        item for item in project.json("gc", "--yes")["items"] if item["kind"] == "earlier"
    ).items()
    assert project.info(project.sig)["earlier"] == []


def test_a_pattern_matches_a_whole_value_and_where_sees_new_xps(project):
    project.train().grid("for lr in (0.2, 0.25): launcher(lr=lr)")
    assert [row["name"] for row in project.submit("lr=0.2", "--dry_run")] == ["lr=0.2"]
    project.grid("for lr in (0.1, 0.15): launcher(lr=lr)")
    assert [row["name"] for row in project.submit("--dry_run", "--where", "lr=0.1")] == [""]


def test_diff_shows_the_imported_packages_that_differ(project):
    project.train()
    for seed in (1, 2):
        site = f"env{seed}/site-packages"
        for name in "some_lib", "unused":
            project.write(f"{site}/{name}-{seed}.0.dist-info/METADATA", "")
            project.write(f"{site}/{name}.py", "")
        words = f"--seed={seed}", "--before=import some_lib"
        project.xp("run", "--", *words, env={"PYTHONPATH": str(project.root / site)})
    one, two = (row["sig"] for row in project.json("ls", "--sort", "seed"))
    assert project.json("diff", one, two)["packages"] == {"some-lib": {"a": "1.0", "b": "2.0"}}
    assert re.search(r"some-lib +1\.0 +2\.0", project.xp("diff", one, two).stdout)


def test_an_evaluation_deletes_no_row_and_a_resume_keeps_those_it_drops(project):
    project.train(TRAIN + "    xp.link.push_metrics({'test': 0.93})\n")
    version(project, 1)
    project.xp("run")
    project.xp("run", "--", "--show")
    assert project.info("97d170e1")["metrics"]["test"] == 0.93
    project.xp("run", "--replace_done", "--", "--more=1")
    history = project.json("info", "-f", "97d170e1", "-m")["history"]
    assert [row.get("step") for row in history] == [0, 1, 2, None]
    first = project.outputs / "xps/97d170e1/.xp/history.1.97d170e1-1.jsonl"
    assert '{"test": 0.93}' in first.read_text()


def test_early_stopping_forgets_the_values_of_a_history_that_started_again(project):
    pushes = (
        "for _ in range(4): xp.link.push_metrics({'v': xp.cfg.lr * float(open('scale').read())})"
    )
    project.env["XP_LOCAL_CORES"] = "1"
    grid = f"""
        launcher.early_stop_("v", "min", grace=2, factor=2).bind_(steps=0, before={pushes!r})
        for lr in LRS: launcher(lr=lr)
    """
    project.train().grid(grid.replace("LRS", "[5]"))
    project.write("scale", "0.001")
    project.finish()
    project.write("scale", "1")
    project.xp("accept", "g")
    project.finish("--replace_done")
    project.grid(grid.replace("LRS", "[5, 1]"))
    assert states(project.finish()) == ["COMPLETED"] * 2


def test_an_extended_xp_goes_on_from_its_parent_and_seeds_still_average(either_project):
    project = either_project.train(TRAIN)
    project.grid(f"""
        launcher.slurm_({SMALL})
        for seed in (0, 1):
            launcher.extend(launcher(seed=seed, lr=0.5))(steps=4)
        launcher(lr=0.5, steps=4)
    """)
    first = version(project, 1)
    parent, longer, _, _, afresh = project.finish("--check")
    folder = project.outputs / "xps" / parent["sig"]
    work = files_of(folder)
    assert longer["sig"] != afresh["sig"] and (longer["steps"], parent["steps"]) == (4, 2)
    assert (folder.with_name(longer["sig"]) / "own.txt").read_text() == "0 1 2 3 "
    assert [(s["first_step"], s["sig"]) for s in project.info(longer["sig"])["made_by"]] == [
        (1, parent["sig"]), (3, longer["sig"]),
    ]  # fmt: skip
    means = csv.DictReader(project.xp("ls", "--mean_over", "seed", "--csv").stdout.splitlines())
    assert sorted((row["steps"], row["xp.extends"], row["count"]) for row in means) == [
        ("2", "", "2"), ("4", "", "1"), ("4", "steps=2", "2"),
    ]  # fmt: skip

    project.grid(f"launcher.slurm({SMALL}).extend({longer['sig'][:6]!r})(more=0, steps=5)", "h")
    fixed = version(project, 2)
    [longest] = project.finish("--check", name="h", code=1)  # It goes on from stale work.
    assert (longest["state"], longest["changed"]) == ("COMPLETED", ["proj/model.py"])
    assert commits(project)[longest["sig"]] == f"{first} -> {fixed}"
    shared = folder.with_name(longest["sig"]) / "checkpoints/000004/state.pkl"
    assert shared.stat().st_nlink == 2
    project.xp("run", "-f", longer["sig"], "--clear", "--yes")
    assert project.info(longer["sig"])["made_by"][0]["sig"] == parent["sig"]
    assert files_of(folder) == work and len(project.json("ls")) == 6
    by_first, others = (
        project.json("ls", "-w", f"commit{sign}{first[:7]}") for sign in ("=", "!=")
    )
    assert (len(by_first), len(others)) == (4, 2)

    project.finish("--rerun", "--where", "steps=2", "--where", "seed=0")
    again = ("--replace_done", "--where", f"sig={longer['sig']}")
    assert f"parent {parent['sig']} was run again" in project.xp("grid", "g", *again, code=1).stderr
    project.xp("accept", longer["sig"])
    [stale] = project.finish(*again)
    assert stale["state"] == "FAILED" and "--rerun starts it" in stale["reason"]


HELPED = """
import argparse
from dora_like import argparse_main, get_xp
from common import choose
from .model import build

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=choose.usual_lr())
parser.add_argument("--device", default=choose.device())

@argparse_main(parser)
def main():
    get_xp().link.push_metrics({"loss": build()})
"""
CHOOSE = """
import os
def _base(): return {}
def usual_lr(): return _base() * (2 if os.path.exists("gpu") else 1)
def device(): return "cuda" if os.path.exists("gpu") else "cpu"
"""


def test_an_edited_helper_is_drift_and_a_default_of_the_machine_is_not(project):
    project.train(HELPED).write("proj/model.py", "def build(): ...")
    project.write("common/choose.py", CHOOSE.format(1))
    project.xp("run")
    project.write("common/choose.py", CHOOSE.format(10))
    assert "lr: 1 -> 10" in project.xp("run", code=1).stderr
    project.write("common/choose.py", "# A comment.\n" + CHOOSE.format(1))
    project.write("proj/model.py", "def build(): return 'edited'")
    gpu = project.write("gpu", "")
    assert "machine-dependent" in project.xp("run").stderr
    project.train(HELPED + "    print('edited')\n").xp("run")
    assert project.json("ls", "-c", "device")[0]["columns"] == {"device": "cuda"}
    gpu.unlink()
    project.write("common/choose.py", CHOOSE.format(100))
    assert "lr: 1 -> 100" in project.xp("run", code=1).stderr


def test_two_scripts_that_python_runs_have_their_own_xps(project):
    script = HELPED.replace("choose.usual_lr()", "1").replace("choose.device()", "''")
    script = re.sub(r"from (common|.model).*", "", script) + "def build(): ...\nmain()\n"
    for name in ("ppo/train.py", "dqn/train.py"):
        project.write("pyproject.toml", "")
        project.run(sys.executable, project.write(name, script))
    assert len(list(project.outputs.glob("xps/*/.xp/record.json"))) == 2


@pytest.mark.parametrize(
    ("helper", "declaration"),
    [
        ("def wd(): return 11", "def add(d): parser.add_argument('--wd', default=d)\nadd(h.wd())"),
        ("D = {}\nD.update(wd=11)", "parser.add_argument('--wd', default=h.D['wd'])"),
        (
            "D = {}\ndef preset(f): D[f.__name__] = f\n@preset\ndef small(): return 11",
            "parser.add_argument('--wd', default=h.D['small']())",
        ),
    ],
    ids=["parameter", "filled", "registered"],
)
def test_a_helper_is_followed_however_its_value_travels(project, helper, declaration):
    head = "import argparse, h\nfrom dora_like import *\nparser = argparse.ArgumentParser()\n"
    project.train(f"{head}{declaration}\n@argparse_main(parser)\ndef main(): ...")
    project.write("h.py", helper)
    project.xp("run")
    project.write("h.py", helper.replace("11", "777"))
    assert "wd: 11 -> 777" in project.xp("run", code=1).stderr


def test_two_programs_from_one_factory_have_their_own_xps(project):
    project.train("from .common import make\nmain = make('ppo')").grid("launcher()")
    project.write("proj/dqn.py", "from .common import make\nmain = make('dqn')")
    project.write("proj/common.py", """
        import argparse
        from dora_like import argparse_main, get_xp
        def make(name):
            @argparse_main(argparse.ArgumentParser())
            def main():
                get_xp().link.push_metrics({"name": name})
            return main
    """)  # fmt: skip
    for module, name in (("train", "ppo"), ("dqn", "dqn")):
        [row] = project.finish(env={"XP_MAIN_MODULE": module})
        assert row["metrics"] == {"name": name}, project.logs()


HYDRA = """
from dora_like import get_xp, hydra_main

@hydra_main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    get_xp().link.push_metrics({"loss": cfg.lr + cfg.seed})
"""


def test_means_see_through_interpolation_and_never_mix_configs(project):
    config = "seed: 0\nlr: {}\nloader: {{seed: '${{seed}}'}}\noptim: {{lr: '${{lr}}'}}\n"
    project.train(HYDRA).write("proj/conf/config.yaml", config.format(0.1))
    project.grid("for seed in (0, 1): launcher(seed=seed)")
    project.finish()
    project.write("proj/conf/config.yaml", config.format(0.9))
    project.xp("run", "seed=2")
    means = project.json("ls", "--mean_over", "seed")
    assert sorted((row["arguments"]["lr"], row["count"]) for row in means) == [(0.1, 2), (0.9, 1)]
    assert len(project.json("ls", "--where", "optim.lr<0.5")) == 2


def test_a_declaration_shows_in_the_next_query_and_in_the_grids_table(project):
    project.train(HYDRA).write("pyproject.toml", "[tool.xp]\ndir = 'outputs'")
    project.write("proj/conf/config.yaml", "seed: 0\nlr: 1")
    project.xp("run")
    project.write("proj/conf/config.yaml", "seed: 0\nlr: 1\np: 0.5\ndora: {added: {p: 0.0}}")
    assert len(project.json("ls", "--where", "p=0")) == 1
    project.grid("for p in (0.0, 0.5): launcher(p=p)")
    table = project.xp("grid", "g", "--dry_run").stdout
    assert re.search(r"keep +97d170e1 +p=0.0", table) and re.search(r"submit +\w+ +p=0.5", table)
