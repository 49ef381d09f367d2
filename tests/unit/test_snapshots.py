import os
import shutil
from pathlib import Path

import pytest
from checkouts import commit_all, git

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.versions.create import snapshot
from dora_like.versions.git import describe


@pytest.fixture
def repo(project):
    project.write("proj/train.py", "one")
    project.write("proj/sweeps/g.py", "def explorer(launcher): ...")
    project.write("proj/sweeps/_helpers.py", "")
    project.write(".gitignore", "*.log\ndata/\n")
    commit_all(project.root)
    return project


def save(repo, **settings):
    dora = DoraConfig(dir=repo.outputs, **settings)
    return Path(snapshot(dora, repo.root, [repo.root / "proj/sweeps"]))


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def test_snapshot_holds_edits_and_untracked_files_but_nothing_ignored_or_deleted(repo):
    repo.write("proj/train.py", "edited")
    repo.write("new é\nline.py", "untracked")
    repo.write("run.sh", "").chmod(0o755)
    for name in ("a.log", "data/x", "outputs/xps/x/weights", "proj/__pycache__/a.pyc"):
        repo.write(name, "left out")
    (repo.root / "proj/sweeps/_helpers.py").unlink()
    saved = contents(folder := save(repo))
    del saved[".xp-snapshot.json"]
    assert set(saved) == {
        ".gitignore", "proj/train.py", "proj/sweeps/g.py", "new é\nline.py", "run.sh",
    }  # fmt: skip
    assert saved["proj/train.py"] == b"edited"
    assert os.access(folder / "run.sh", os.X_OK)


def test_registry_is_left_out_when_tracked_or_reached_through_a_link(repo, tmp_path):
    repo.write("outputs/.gitkeep", "")
    commit_all(repo.root)
    assert not (save(repo) / "outputs").exists()
    shutil.move(repo.outputs, tmp_path / "disk")
    repo.outputs.symlink_to(tmp_path / "disk")
    assert not os.path.lexists(save(repo) / "outputs")


def test_submodule_is_saved_with_its_own_changes(repo, tmp_path):
    (library := tmp_path / "library").mkdir()
    (library / "lib.py").write_text("one")
    (library / ".gitignore").write_text("*.bin")
    commit_all(library)
    git(repo.root, "submodule", "add", "-q", library, "vendor/lib")
    first = save(repo)
    for name in ("lib.py", "new.py", "big.bin"):
        repo.write(f"vendor/lib/{name}", "two")
    assert (first / "vendor/lib/lib.py").read_text() == "one"
    expected = {".gitignore": b"*.bin", "lib.py": b"two", "new.py": b"two"}
    assert contents(save(repo) / "vendor/lib") == expected


def test_checkout_and_its_git_folder_are_untouched(repo, tmp_path):
    repo.write("proj/train.py", "stashed")
    git(repo.root, "stash", "-q")
    repo.write("staged.py", "")
    git(repo.root, "add", "staged.py")
    repo.write("proj/train.py", "edited")
    os.utime(repo.root / ".gitignore", (1, 1))  # A plain `git status` would refresh the index.
    before = contents(repo.root)
    save(repo, post_git_save_commands=["git add -A"])
    describe(repo.root)
    assert {k: v for k, v in contents(repo.root).items() if not k.startswith("outputs/")} == before


def test_same_content_shares_a_snapshot_whatever_the_commit_or_the_grids(repo):
    first = save(repo)
    repo.write("proj/sweeps/g.py", "def explorer(launcher): launcher()")
    repo.write("proj/sweeps/new.py", "def explorer(launcher): ...")
    commit_all(repo.root)
    assert save(repo) == first
    repo.write("proj/train.py", "two")
    second = save(repo)
    repo.write("proj/sweeps/_helpers.py", "WIDTH = 3")
    assert len({first, second, save(repo)}) == 3


@pytest.mark.parametrize(
    "line", ["from proj.sweeps.g import WIDTH", "from .sweeps import (\n    g,\n)"]
)
def test_grid_file_that_the_program_imports_is_code(repo, line):
    repo.write("proj/train.py", line)
    save(repo)
    repo.write("proj/sweeps/g.py", "WIDTH = 2  # explorer")
    assert "WIDTH = 2" in (save(repo) / "proj/sweeps/g.py").read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("proj/conf/model.yaml", "_target_: proj.sweeps.g.Model"),
        ("proj/train.py", "load('proj.sweeps.g')"),
    ],
)
def test_grid_file_that_the_program_names_in_text_is_code(repo, name, text):
    repo.write(name, text)
    save(repo)
    repo.write("proj/sweeps/g.py", "WIDTH = 2  # explorer")
    assert "WIDTH = 2" in (save(repo) / "proj/sweeps/g.py").read_text()


def test_entry_point_among_the_grids_is_code(repo):
    for width in "12":
        repo.write("proj/sweeps/g.py", f"@argparse_main(parser)  # explorer {width}")
        assert (save(repo) / "proj/sweeps/g.py").read_text().endswith(width)


@pytest.mark.parametrize("commands", [[], ["echo built >> proj/train.py"]])
def test_snapshot_that_was_edited_is_left_to_its_jobs_and_given_to_no_other(repo, commands):
    first = save(repo, post_git_save_commands=commands)
    saved = (first / "proj/train.py").read_text()
    assert save(repo, post_git_save_commands=commands) == first
    (first / "proj/train.py").write_text("a quick fix")
    second = save(repo, post_git_save_commands=commands)
    assert (second / "proj/train.py").read_text() == saved
    assert (first / "proj/train.py").read_text() == "a quick fix"
    assert save(repo, post_git_save_commands=commands) == second


def test_links_follow_saved_code_and_still_reach_what_is_not_saved(repo):
    repo.write("data/set", "samples")
    (repo.root / "proj/alias.py").symlink_to(repo.root / "proj/train.py")
    (repo.root / "proj/set").symlink_to("../data/set")
    folder = save(repo)
    repo.write("proj/train.py", "two")
    assert (folder / "proj/alias.py").read_text() == "one"
    assert (folder / "proj/set").read_text() == "samples"


def test_large_untracked_file_is_refused_by_name_and_a_tracked_one_is_not(repo):
    repo.write("weights.pt", "x" * 1_100_000)
    with pytest.raises(XPError, match=r"(?s)up to 1 MB.*weights.pt \(1.1 MB\).*max_untracked_mb"):
        save(repo, max_untracked_mb=1)
    assert not repo.outputs.exists()
    git(repo.root, "add", "weights.pt")
    assert (save(repo, max_untracked_mb=1) / "weights.pt").exists()


def test_commands_run_once_in_the_snapshot(repo):
    commands = ["cat proj/train.py >> built", f"echo >> {repo.scratch}/runs"]
    folder = save(repo, post_git_save_commands=commands)
    assert save(repo, post_git_save_commands=commands) == folder != save(repo)
    assert (folder / "built").read_text() == "one"
    assert (repo.scratch / "runs").read_text() == "\n"
    assert not (folder / ".git").exists()


def test_failing_command_shows_its_output_and_leaves_no_snapshot(repo):
    with pytest.raises(XPError, match=r"(?s)exited with 3.*no compiler"):
        save(repo, post_git_save_commands=["echo no compiler >&2; exit 3"])
    assert os.listdir(repo.outputs / "codes") == []


def test_folder_outside_git_is_refused(project):
    with pytest.raises(XPError, match="needs a git repository"):
        save(project)
    assert describe(project.root) == {}


def test_describe_gives_the_commit_and_counts_only_code_as_dirt(repo):
    commit = git(repo.root, "rev-parse", "HEAD")
    repo.write("outputs/xps/x/log", "")
    repo.write("proj/__pycache__/a.pyc", "")
    assert describe(repo.root / "proj", repo.outputs) == {"commit": commit, "dirty": False}
    repo.write("proj/new.py", "")
    assert describe(repo.root, repo.outputs) == {"commit": commit, "dirty": True}
