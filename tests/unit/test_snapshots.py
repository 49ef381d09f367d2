import os
import shutil
import time
from pathlib import Path

import pytest
from checkouts import commit_all, git
from harness import wait_until

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.registry import codes, garbage
from dora_like.versions.snapshots import selection
from dora_like.versions.snapshots.create import snapshot
from dora_like.versions.snapshots.git import describe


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
    found = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def links(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink()}


def fill(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / f"{number}.jpg").touch()


def test_snapshot_copies_edits_and_untracked_files_and_links_what_is_ignored(repo):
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
    assert links(folder) == {"a.log", "data"} and (folder / "data/x").read_text() == "left out"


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
        ("proj/train.py", "load(f'proj.sweeps.{name}')"),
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
    (first / "proj/train.py").chmod(0o644)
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


def test_large_files_environments_and_declared_folders_are_linked(repo):
    for name in ("tracked.pt", "weights/untracked.pt"):
        repo.write(name, "x" * 1_100_000)
    git(repo.root, "add", "tracked.pt")
    for name in (
        "venv/pyvenv.cfg",
        "venv/a.py",
        "envs/a/conda-meta/history",
        "envs/list",
        "runs/a",
    ):
        repo.write(name, "")
    (repo.root / "empty").mkdir()
    folder = save(repo, max_untracked_mb=1, outputs=["runs"])
    assert links(folder) == {"tracked.pt", "weights/untracked.pt", "venv", "envs/a", "runs"}
    assert (folder / "empty").is_dir()


@pytest.mark.parametrize("in_git", [True, False])
def test_big_folders_are_linked_unlisted_and_the_code_beside_them_is_copied(
    repo, monkeypatch, in_git
):
    monkeypatch.setattr(selection, "MOST_FILES", 20)
    repo.write("kept/README", "")
    commit_all(repo.root)
    fill(repo.root / "kept", 25)
    fill(repo.root / "just/enough", 20)
    fill(repo.root / "src/package/samples", 21)
    repo.write("src/package/model.py", "")
    for label in range(150):
        fill(repo.root / f"images/train/{label}", 15)
    if not in_git:
        shutil.rmtree(repo.root / ".git")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    folder = save(repo)
    assert len([path for path in listed if "/images" in str(path)]) < 75
    assert links(folder) - {".gitignore"} == {"kept", "images", "src/package/samples"}
    assert {"src/package/model.py", "just/enough/19.jpg"} < contents(folder).keys()


def test_growing_logs_make_no_new_snapshot_and_no_dirt(repo):
    repo.write(".gitignore", "")
    commit_all(repo.root)
    repo.write("nohup.out", "one")
    assert not describe(repo.root)["dirty"]
    repo.write("logs/train.log", "one")
    first = save(repo)
    for name in ("nohup.out", "slurm-12.out", "logs/train.log"):
        repo.write(name, "one two")
    assert save(repo) == first and links(first) == {"logs/train.log"}


def test_data_in_and_beside_the_registry_is_found_but_no_link_leads_back_to_snapshots(
    repo, tmp_path
):
    (tmp_path / "disk").mkdir()
    (repo.root / "scratch").symlink_to(tmp_path / "disk")
    (repo.root / "up").symlink_to("..")
    for name in ("scratch/sets/a", "scratch/xp/vocabulary", "scratch/xp/xps/1/a"):
        repo.write(name, "")
    dora = DoraConfig(dir=repo.root / "scratch/xp")
    folder = Path(snapshot(dora, repo.root, []))
    assert {n for n in links(folder) if n.startswith("scratch")} == {
        "scratch/sets", "scratch/xp/vocabulary",
    }  # fmt: skip
    assert Path(snapshot(dora, repo.root, [])) == folder


def test_an_edit_stores_only_that_file_and_gc_counts_each_file_once(repo):
    repo.write("data/x", "")
    repo.write("proj/table.csv", "x" * 100_000)
    first = save(repo)
    repo.write("proj/train.py", "two")
    second = save(repo)
    leaves = [path for path in second.rglob("*") if path.is_symlink() or path.is_file()]
    own = {path.name for path in leaves if path.lstat().st_nlink == 1}
    assert own == {"train.py", ".xp-snapshot.json"}
    assert all(
        not (second / name).stat().st_mode & 0o222 for name in ("proj/train.py", ".gitignore")
    )
    assert all(path.stat().st_mode & 0o200 for path in (second, second / "proj"))
    assert {path.stat().st_nlink for path in repo.root.glob("proj/*.*")} == {1}
    both = [garbage.contents(str(folder)) for folder in (first, second)]
    assert garbage.freed(both[:1])[0] < 10_000 and 100_000 < sum(garbage.freed(both)) < 120_000


@pytest.mark.parametrize("of_an_earlier_release", [False, True])
def test_gc_keeps_exactly_what_jobs_wrote_in_a_snapshot(repo, of_an_earlier_release):
    repo.write("data/x", "")
    code = save(repo)
    if of_an_earlier_release:
        (code / codes.RECORD).write_text('{"format": 1, "place": "", "digest": "a"}')
    else:
        os.utime(code / ".gitignore")  # As `cp -r` of the registry does.
    assert garbage.keep_what_jobs_wrote(str(code)) is None
    (code / "proj/train.py").chmod(0o644)
    for name in ("proj/train.py", "proj/weights"):
        (code / name).write_text("job")
        os.utime(code / name, (time.time() + 5,) * 2)
    left = Path(garbage.keep_what_jobs_wrote(str(code)))
    assert contents(left) == {"proj/train.py": b"job", "proj/weights": b"job"}
    assert not links(left) and not code.exists() and (repo.root / "data/x").exists()


def test_a_shared_file_that_was_changed_does_not_spread(repo):
    changed = save(repo) / "proj/train.py"
    changed.chmod(0o644)
    changed.write_text("bad")
    changed.chmod(0o444)
    repo.write("proj/other.py", "")
    assert (save(repo) / "proj/train.py").read_text() == "one"


def test_files_are_copied_on_a_disk_without_hard_links(repo, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    repo.write("data/x", "")
    save(repo)
    repo.write("proj/other.py", "")
    folder = save(repo)
    assert contents(folder)["proj/train.py"] == b"one" and links(folder) == {"data"}


def test_only_changed_files_are_read_again_even_if_they_keep_their_size_and_time(repo, monkeypatch):
    later = time.time_ns() + 60 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    save(repo)
    before = (edited := repo.root / "proj/train.py").stat()

    def edit():
        edited.write_text("two")
        os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
        return edited.stat().st_ctime_ns != before.st_ctime_ns

    wait_until(edit)
    read, hash_file = set(), codes.hash_file
    monkeypatch.setattr(codes, "hash_file", lambda p: read.add(Path(p).name) or hash_file(p))
    assert (save(repo) / "proj/train.py").read_text() == "two" and read == {"train.py"}


def test_an_edit_within_one_tick_of_the_disks_clock_is_seen(repo, monkeypatch):
    edited = repo.root / "proj/train.py"
    same, fresh = edited.stat(), selection.fresh_status
    monkeypatch.setattr(time, "time_ns", lambda: same.st_ctime_ns)
    monkeypatch.setattr(selection, "fresh_status", lambda p: same if p == str(edited) else fresh(p))
    save(repo)
    edited.write_text("two")
    assert (save(repo) / "proj/train.py").read_text() == "two"


def test_commands_change_neither_shared_files_nor_the_checkout(repo):
    repo.write(".gitignore", "build/\n*.so\ndata/")
    for name in ("build/a.o", "proj/fast.so", "data/x"):
        repo.write(name, "mine")
    for name in ("read.bin", "changed.bin"):
        repo.write(name, "x" * 2000)
    commit_all(repo.root)
    plain = save(repo, max_untracked_mb=0.001)
    line = "mkdir build; wc -c < read.bin | tee build/a.o proj/fast.so proj/train.py changed.bin"
    built = save(repo, max_untracked_mb=0.001, post_git_save_commands=[line])
    for name in ("build/a.o", "proj/fast.so", "proj/train.py", "changed.bin"):
        assert (built / name).read_text() == "2000\n" != (plain / name).read_text()
    assert links(built) == {"data", "read.bin"}
    assert (built / ".gitignore").samefile(plain / ".gitignore")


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


@pytest.mark.parametrize("above", ["nothing", "no git program", "ignores it", "home"])
def test_project_without_a_repository_of_its_own_is_saved(project, tmp_path, monkeypatch, above):
    top = tmp_path / "top"
    for name in ("work/train.py", "work/data/x", "work/.cache/a.py", "work/sub/a.so", "other.py"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    (top / "work/sub/keep.so").touch()
    (top / "work/.gitignore").write_text("/data/\n*.so\n!keep.so\n\\")
    if above == "no git program":
        commit_all(top / "work")
        monkeypatch.setenv("PATH", "")
    elif above != "nothing":
        (top / ".gitignore").write_text("work" if above == "ignores it" else "")
        git(top, "init", "-q")
        git(top, "add", "other.py")
        git(top, "commit", "-qm", "other")
    if above == "home":
        monkeypatch.setenv("HOME", str(top))
    folder = Path(snapshot(DoraConfig(dir=project.outputs), top / "work", []))
    assert contents(folder).keys() == {"train.py", "sub/keep.so", ".xp-snapshot.json"}
    assert links(folder) == {"data", ".cache", ".gitignore", "sub/a.so"}
    assert describe(top / "work") == {}


def test_describe_gives_the_commit_and_counts_only_code_as_dirt(repo):
    commit = git(repo.root, "rev-parse", "HEAD")
    repo.write("outputs/xps/x/log", "")
    repo.write("proj/__pycache__/a.pyc", "")
    assert describe(repo.root / "proj", repo.outputs) == {"commit": commit, "dirty": False}
    repo.write("proj/new.py", "")
    assert describe(repo.root, repo.outputs) == {"commit": commit, "dirty": True}
