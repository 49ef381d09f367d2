"""Finding the project, and remembering where its registry is."""

import shutil
import sys

import pytest

SIG = "97d170e1"
TRAIN = """
import argparse, os
from pathlib import Path

from dora_like import argparse_main
from .paths import FOLDER

with open(Path(os.environ["SCRATCH"], "imports"), "a") as file:
    file.write("x")


@argparse_main(argparse.ArgumentParser(), dir=FOLDER)
def main():
    print("ran", __name__)
"""


def package(project, name="proj", folder="'outputs'", module="train"):
    project.write(f"{name}/__init__.py", "")
    project.write(f"{name}/{module}.py", TRAIN)
    project.write(f"{name}/paths.py", f"import os, pathlib\nFOLDER = {folder}")
    return project


def imports(project):
    return len((project.scratch / "imports").read_text())


def folder(project, **options):
    return project.json("info", "--sig", SIG, **options)["folder"]


def test_flags_beat_the_environment_which_beats_pyproject(project):
    for name in ("a", "b", "c"):
        package(project, name, folder=repr(f"out_{name}"))
    package(project, "c", "'out_c'", module="evaluate")
    assert "several packages" in project.xp("run", code=1).stderr
    project.write("pyproject.toml", "[tool.xp]\nmain = 'a.train'")
    assert "ran a.train" in project.xp("run").stdout
    assert "ran b.train" in project.xp("run", env={"DORA_PACKAGE": "b"}).stdout
    flags = ["-P", "c/", "--main_module", "evaluate"]
    assert "ran c.evaluate" in project.xp(*flags, "run", env={"XP_PACKAGE": "b"}).stdout


@pytest.mark.parametrize("name", ["proj", "src/proj"])
def test_subfolders_use_the_same_registry(project, name):
    package(project, name).write(f"{name}/deep/train.py", "raise SystemExit('not this one')")
    project.xp("run", cwd=name)
    assert folder(project, cwd=f"outputs/xps/{SIG}") == str(project.outputs / "xps" / SIG)


def test_neighbouring_folder_with_a_train_script_is_not_the_project(project):
    project.write("neighbour/train.py", "")
    project.write("empty/notes.txt", "")
    assert "no project found" in project.xp("run", cwd="empty", code=1).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("[tool.xp", "cannot read"),
        ("[tool.xp]\ngrid = 'g'", "Did you mean grids?"),
        ("[tool.xp]\ndir = 3", "must be a string"),
        ("[tool.xp]\nmain = 'proj/train.py'", "not the name of a module"),
        ("[tool.xp]\nmain = 'proj.trian'", "no module proj.trian"),
        ("[tool.xp]\nmain = 'proj.paths'", "no `main` that is decorated"),
    ],
)
def test_bad_settings_get_one_message(project, settings, message):
    package(project).write("pyproject.toml", settings)
    said = project.xp("run", code=1).stderr
    assert message in said and "Traceback" not in said


def test_error_in_the_users_import_keeps_its_traceback(project):
    package(project).write("proj/paths.py", "import missing_library")
    said = project.xp("run", code=1).stderr
    assert 'paths.py", line 1' in said and "No module named 'missing_library'" in said


def test_reading_imports_nothing_until_something_that_the_import_read_changes(project):
    read = "os.environ.get('TOKEN', 'out') + pathlib.Path('suffix.txt').read_text()"
    package(project, folder=read).write("suffix.txt", "puts")
    project.xp("run")
    assert folder(project, cwd="proj", env={"UNREAD": "1"}) == f"{project.outputs}/xps/{SIG}"
    assert imports(project) == 1

    def reads(name, **options):
        shutil.copytree(project.outputs, project.root / name)
        return folder(project, **options) == f"{project.root}/{name}/xps/{SIG}"

    project.write("suffix.txt", "come")
    assert reads("outcome")
    assert reads("income", env={"TOKEN": "in"})
    project.write("proj/paths.py", "import os\nos.environ.get('TOKEN')\nFOLDER = 'edited'")
    assert reads("edited", env={"TOKEN": "hunter2"})
    [memory] = project.scratch.glob("cache/projects/*")
    assert "TOKEN" in memory.read_text() and "hunter2" not in memory.read_text()
    project.write("pyproject.toml", "[tool.xp]\ndir = 'configured'")
    assert reads("configured")


@pytest.mark.slow
def test_torch_reading_the_whole_environment_voids_no_memory_but_the_project_doing_so_does(project):
    package(project, folder="__import__('torch') and 'outputs'").xp("run")
    folder(project, env={"NEW_SHELL": "1"})
    assert imports(project) == 1
    package(project, folder="dict(os.environ).get('WHERE', 'outputs')").xp("run")
    project.outputs.rename(project.root / "moved")
    assert folder(project, env={"WHERE": "moved"}) == f"{project.root}/moved/xps/{SIG}"


@pytest.mark.slow
def test_hydra_config_that_moves_the_registry_is_noticed(project):
    project.train("""
        from dora_like import hydra_main

        @hydra_main(config_path="conf", config_name="config")
        def main(cfg): ...
    """)
    project.write("proj/conf/config.yaml", "dora: {dir: one}")
    project.xp("run", cwd="proj")
    (project.root / "one").rename(project.root / "two")
    project.write("proj/conf/config.yaml", "dora: {dir: two}")
    assert folder(project) == f"{project.root}/two/xps/{SIG}"


def test_damaged_or_unwritable_memory_is_harmless(project):
    package(project).xp("run")
    [memory] = project.scratch.glob("cache/projects/*")
    memory.write_text('{"format": 1, "dora": {"dir": 3}}')
    assert folder(project) == folder(project, env={"XP_CACHE_DIR": f"{memory}/below_a_file"})
    assert imports(project) == 3


def test_configured_dir_is_read_though_the_code_is_broken_or_was_never_imported(project):
    package(project).write("pyproject.toml", "[tool.xp]\ndir = 'results'")
    project.xp("run")
    project.write("proj/paths.py", "syntax error")
    elsewhere = {"XP_CACHE_DIR": str(project.scratch / "another")}
    assert folder(project) == folder(project, env=elsewhere) == f"{project.root}/results/xps/{SIG}"


def test_configured_dir_is_also_the_registry_of_python_and_of_scripts(project):
    ending = "main.dora.dir = 'assigned'\nif __name__ == '__main__':\n    main()\n"
    package(project).write("proj/train.py", TRAIN + ending)
    project.write("pyproject.toml", "[tool.xp]\ndir = 'results'")
    project.run(sys.executable, "-m", "proj.train")
    assert folder(project) == f"{project.root}/results/xps/{SIG}"
    script = """if True:
        import argparse, sys
        sys.path.insert(0, "..")
        from proj.train import main, argparse_main
        print(main.get_xp([]).folder.parents[1])
        main.dora.dir = "../chosen"
        print(main.get_xp([]).folder.parents[1])
        print(argparse_main(argparse.ArgumentParser(), dir="../own")(lambda: 0).dora.dir)
    """
    printed = project.run(sys.executable, "-c", script, cwd="proj").stdout.split()
    assert printed == [str(project.root / name) for name in ("results", "chosen", "own")]
