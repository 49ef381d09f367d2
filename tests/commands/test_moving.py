"""Projects, libraries and scripts that were written for Dora, with no edit."""

import json
import sys

import pytest
from real_dora import copy_demucs, dora_folder

NAMES = {
    "": "argparse_main hydra_main get_xp is_xp XP Link Explorer Launcher Sheep to_absolute_path",
    ".grid": "run_grid RunGridArgs",
    ".distrib": "init rank world_size is_master set_distrib_env get_distrib_spec",
    ".log": "fatal bold red colorize simple_log LogProgress",
    ".utils": "write_and_rename try_load jsonable",
    ".conf": "SlurmConfig SubmitRules DoraConfig ShepConfig",
    ".git_save": "to_absolute_path",
    ".xp": "XP get_xp is_xp",
    ".main": "DecoratedMain ArgparseMain",
    ".hydra": "HydraMain",
    ".explore": "Explorer Launcher",
    ".link": "Link",
    ".shep": "Shepherd Sheep register_preemption_callaback",
}
TRAIN = """
import argparse, subprocess, sys

import dora

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
WHOSE = "import dora; print(dora.XP.__module__)"


@dora.argparse_main(parser)
def main():
    child = subprocess.check_output([sys.executable, "-c", WHOSE], cwd="/", text=True)
    dora.get_xp().link.push_metrics({"child": child.strip(), "rank": dora.distrib.rank()})
"""
RUN_GRID = """
import dora_like.compat
from dora import Explorer
from dora.grid import RunGridArgs, run_grid
from proj.train import main

@Explorer
def explorer(launcher):
    for lr in (1, 2):
        launcher.slurm(gpus=0)(lr=lr)

sheeps = run_grid(main, explorer, "scripted", args=RunGridArgs(interval=0.01, %s))
print("RESULT", [(s.xp.cfg.lr, str(s.state()), s.is_done(), s.log.exists()) for s in sheeps])
"""
RESULT = "RESULT [(1.0, 'COMPLETED', True, True), (2.0, 'COMPLETED', True, True)]"


def python(project, source, **options):
    return project.run(sys.executable, project.write("script.py", source), **options)


def test_every_documented_name_is_there_after_one_line_and_a_bare_import(project):
    reads = [f"dora{module}.{name}" for module, names in NAMES.items() for name in names.split()]
    imports = [f"from dora{m} import {names.replace(' ', ', ')}" for m, names in NAMES.items()]
    lines = ["import sys, dora_like.compat, dora", "dora.get_xp, dora.log, dora.distrib.rank()"]
    lines += ["assert not {'torch', 'hydra', 'submitit', 'git'} & set(sys.modules)"]
    lines += [*reads, *imports, "assert XP is dora_like.XP and dora.distrib is dora_like.distrib"]
    python(project, "\n".join(lines))
    assert "No module named 'dora'" in python(project, "import dora_like, dora", code=1).stderr


@pytest.mark.slow
def test_runs_jobs_and_their_children_get_ours_though_dora_is_installed(project):
    project.train(TRAIN).grid("launcher.slurm(gpus=0)(lr=1)")
    project.env["PYTHONPATH"] = str(dora_folder())
    project.xp("run")
    [row] = project.finish()
    for sig in ("97d170e1", row["sig"]):
        history = json.loads((project.outputs / "xps" / sig / "history.json").read_text())
        assert history == [{"child": "dora_like", "rank": 0}]


@pytest.mark.slow
def test_what_dora_pickled_into_a_checkpoint_loads(project):
    dump = """
        import pickle
        from proj.train import main
        with open("old.pkl", "wb") as file:
            pickle.dump([main.get_xp(["--lr=1"]), main, main.get_slurm_config()], file)
        import dora_like.compat
    """
    late = python(project.train(TRAIN), dump, env={"PYTHONPATH": str(dora_folder())}, code=1)
    assert "Dora itself has been imported already" in late.stderr
    load = """
        import pickle, dora_like.compat
        xp, main, slurm = pickle.load(open("old.pkl", "rb"))
        xp.link.load()
        print(xp.sig, xp.cfg.lr, xp.folder.name, xp.link.history, slurm.checked().gpus)
        print(main.get_xp(xp.argv).sig, xp.excluded, xp.dora.to_json()["elastic"]["role"])
    """
    assert python(project, load).stdout == "4c234bbd 1.0 4c234bbd [] 1\n4c234bbd {} default\n"


def test_first_run_of_doras_grid_says_when_its_xps_are_not_those_listed_now(project):
    project.train(TRAIN).grid("launcher(lr=1)")
    links = project.outputs / "grids/g"
    links.mkdir(parents=True)
    (links / "97d170e1").symlink_to("../../xps/97d170e1")
    said = project.xp("grid", "g", "--dry_run").stderr
    assert "no longer lists 97d170e1, and now lists 4c234bbd" in said
    project.grid("launcher(lr=1)\nlauncher()")
    assert "no longer lists" not in project.xp("grid", "g", "--dry_run").stderr


def test_log_progress_logs_after_the_steps_that_update_announces(project):
    code = """
        import logging, dora_like.compat
        from dora.log import LogProgress
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        progress = LogProgress(logging.getLogger(), range(12), updates=3, name="Train")
        print([step for step in progress if progress.update(loss=step)])
    """
    done = python(project, code)
    assert done.stdout == "[4, 8]\n"
    lines = [line.split(" | ") for line in done.stderr.splitlines()]
    assert [line[:2] + line[3:] for line in lines] == [
        ["Train", "4/12", "Loss 4"],
        ["Train", "8/12", "Loss 8"],
    ]
    assert all(line[2].endswith("it/sec") for line in lines)


def test_write_that_fails_keeps_the_old_file_and_a_damaged_one_loads_as_none(project):
    code = """
        import contextlib, pickle, dora_like.compat
        from dora.utils import try_load, write_and_rename
        with write_and_rename("state") as file:
            pickle.dump("old", file)
        with contextlib.suppress(ZeroDivisionError), write_and_rename("state") as file:
            pickle.dump(1 / 0, file)
        print(try_load("state"), try_load("state.tmp"), try_load("missing"))
    """
    assert python(project, code).stdout == "old None None\n"


@pytest.mark.slow
def test_run_grid_from_a_script_then_from_a_notebook(project):
    done = python(project.train(TRAIN), RUN_GRID % "silent=True")
    assert (done.stdout.strip(), done.stderr) == (RESULT, "")
    cell = RUN_GRID.replace("(1, 2)", "(1, 2, 3)") % "jupyter=True"
    shell = [sys.executable, "-m", "IPython", f"--ipython-dir={project.scratch}", "-c"]
    shown = project.run(*shell, cell).stdout
    assert RESULT[:-1] + ", (3.0, 'COMPLETED', True, True)]" in shown and "lr=3" in shown
    assert len(list(project.outputs.glob("tickets/*"))) == 2


@pytest.mark.slow
@pytest.mark.full
def test_demucs_gives_its_published_signatures_and_its_stored_xps_open(project):
    copy_demucs(project)
    stored = sorted(path.name for path in project.outputs.glob("xps/*"))
    published = {
        "mmi": {"955717e8", "75fc33f5", "2899e11a"},
        "mmi_ft": {"f7e0c4bc", "d12395a8", "92cfc3b6", "04573f0d"},
    }
    assert project.info(stored[0])["sig"] == stored[0]
    for name, sigs in published.items():
        assert sigs <= {row["sig"] for row in project.submit("--dry_run", name=name)}
    code = f"""
        import dora_like.compat
        from demucs.train import main
        for sig in {stored}:
            xp = main.get_xp_from_sig(sig)
            assert xp.cfg.epochs > 0 and main.get_name(xp)
            print(main.get_xp(xp.argv).sig)
    """
    assert python(project, code).stdout.split() == stored and len(stored) == 23
