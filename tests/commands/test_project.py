"""Finding the project, and remembering where its registry is."""

import shutil
import sys

import pytest
from harness import TESTS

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


def test_reading_imports_nothing_until_the_code_or_the_environment_changes(project):
    package(project, folder="os.environ.get('TOKEN', 'out') + 'puts'").xp("run")
    new_shell = {"SHLVL": "7", "SSH_CLIENT": "10.0.0.1 1 22", "TMUX_PANE": "%3"}
    assert folder(project, cwd="proj", env=new_shell) == f"{project.outputs}/xps/{SIG}"
    assert imports(project) == 1

    def reads(name, **options):
        shutil.copytree(project.outputs, project.root / name)
        return folder(project, **options) == f"{project.root}/{name}/xps/{SIG}"

    assert reads("hunter2puts", env={"TOKEN": "hunter2"})
    project.write("proj/paths.py", "FOLDER = 'edited'")
    assert reads("edited", env={"TOKEN": "hunter2"})
    [memory] = project.scratch.glob("cache/projects/*")
    assert "hunter2" not in memory.read_text()
    project.write("pyproject.toml", "[tool.xp]\ndir = 'configured'")
    assert reads("configured")


def test_the_import_sees_the_interpreter_as_it_is(project):
    plain = "type(os.environ) is os._Environ and type(open) is type(len)"
    package(project, folder=f"'outputs' if {plain} else 1 / 0").xp("run")


@pytest.mark.parametrize(
    "command",
    [("rm", SIG, "-y"), ("gc", "--unlisted", "-y"), ("cancel", SIG), ("info", "-Cf", SIG)],
)
def test_commands_that_delete_or_cancel_find_the_registry_afresh_and_name_it(project, command):
    package(project, folder="os.popen('cat branch').read()").write("branch", "main")
    project.xp("run")
    shutil.copytree(project.root / "main", project.root / "feature")
    project.write("branch", "feature")
    assert f"Registry: {project.root}/feature\n" in project.xp(*command).stderr
    assert (project.root / "main/xps" / SIG).exists()


def test_with_broken_code_the_last_registry_is_read_and_not_changed(project):
    package(project).xp("run")
    project.write("proj/paths.py", "syntax error")
    for command in (["ls"], ["diff", SIG, SIG], ["report", SIG, "-o", "page.html"]):
        assert f"Reading {project.outputs}, as it was last seen" in project.xp(*command).stderr
    assert "set `dir`" in project.xp("rm", SIG, "-y", code=1).stderr
    project.write("pyproject.toml", "[tool.xp]\ndir = 'outputs'")
    project.xp("rm", SIG, "-y")
    assert project.json("ls") == []


def test_a_main_and_its_grids_may_both_be_at_the_top(project):
    project.write("train.py", (TESTS / "fixtures/toy.py").read_text())
    project.write("pyproject.toml", "[tool.xp]\nmain = 'train'")
    assert "Grid files go in grids/." in project.xp("grid", "g", code=1).stderr
    project.grid("launcher()")
    assert project.json("grid") == ["g"]
    project.finish("--check")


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


def test_a_variable_that_only_starts_like_a_shells_own_may_choose_the_registry(project):
    project.train("""
        import argparse, os
        from dora_like import argparse_main
        @argparse_main(argparse.ArgumentParser(), dir="out" + os.environ["WINDOW_SIZE"])
        def main(): ...
    """).xp("run", env={"WINDOW_SIZE": "1"})
    assert project.json("ls", env={"WINDOW_SIZE": "2"}) == []
