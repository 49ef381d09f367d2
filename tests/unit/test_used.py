"""Fingerprints, named paths, installed packages, and how a journal becomes a record."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sites import install

from dora_like.registry import used
from dora_like.versions import contents
from dora_like.versions.recording import named
from dora_like.versions.startup import fingerprints
from dora_like.versions.startup.installed import Site
from dora_like.versions.startup.journal import Journal
from dora_like.versions.startup.ledger import Ledger
from dora_like.versions.startup.own_files import Writer
from dora_like.versions.startup.places import Places
from dora_like.versions.startup.turns import turn_at


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.fixture
def opened(monkeypatch):
    """The paths that `os.open` gets from now on."""
    paths, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *rest: paths.append(path) or real(path, *rest))
    return paths


def test_a_fingerprint_follows_names_and_contents_and_not_times_or_places(tmp_path):
    write(tmp_path, {"a[1]/data/x.csv": "1", "a[1]/data/deep/y.csv": "2", "a[1]/data/z.txt": ""})
    root = shutil.copytree(tmp_path / "a[1]", tmp_path / "b[1]", copy_function=shutil.copy)
    names = ["data", "data/x.csv", "data/*.csv", "**/*.csv", "data/d*"]

    def changed():
        of = fingerprints.of
        return [name for name in names if of(f"{tmp_path}/a[1]", name) != of(str(root), name)]

    write(root, {"data/.DS_Store": "", "data/x.lock": "", "data/load.py": "", "data/a.env": ""})
    assert changed() == []
    write(root, {"data/deep/y.csv": "3"})
    assert changed() == ["data", "**/*.csv", "data/d*"]
    write(root, {"data/deep/y.csv": "2", "data/new.csv": ""})
    assert changed() == ["data", "data/*.csv", "**/*.csv"]
    os.mkfifo(root / "pipe")
    assert [fingerprints.of(str(root), name) for name in ("pipe", "no", "no/*")] == [
        "", contents.MISSING, contents.MISSING,
    ]  # fmt: skip


def test_a_large_file_is_sampled_and_remembered(tmp_path, monkeypatch, opened):
    def fingerprint():
        return fingerprints.of(str(tmp_path), "huge", str(tmp_path / "cache/fingerprints"))

    monkeypatch.setattr(fingerprints, "_SETTLED", -1)
    with open(tmp_path / "huge", "wb", buffering=0) as file:
        file.truncate(1 << 40)
        assert (first := fingerprint()) == fingerprint()
        assert opened.count(f"{tmp_path}/huge") == 1
        os.pwrite(file.fileno(), b"1", (1 << 40) - 1)
    os.utime(tmp_path / "huge", (1, 1))
    assert fingerprint() != first


def test_a_large_folder_has_a_bounded_listing_that_shows_new_data(tmp_path, monkeypatch, opened):
    monkeypatch.setattr(fingerprints, "_MOST_NAMES", 50)
    monkeypatch.setattr(fingerprints, "_MOST_FILES_READ", 10)
    names = [f"data/{n % 20}/{n}.jpg" for n in range(200)]
    write(tmp_path, dict.fromkeys(names, "old"))
    first = fingerprints.of(str(tmp_path), "data")
    assert len(opened) == 10 and len(fingerprints.names_in(f"{tmp_path}/data")[0]) < 60
    write(tmp_path, dict.fromkeys(names, "new"))
    assert fingerprints.of(str(tmp_path), "data") != first


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("{n}.jpg", "*.jpg"),
        ("data/{mixed}/{n}.jpg", "data/**/*.jpg"),
        ("data/{in_turn}/{n}.jpg", "data/**/*.jpg"),
        ("da[t]a/shard.{n}", "da[[]t]a/**/*"),
    ],
)
def test_files_that_are_read_one_by_one_become_one_pattern(tmp_path, name, pattern):
    root, attempt = tmp_path / "project", tmp_path / "attempt"
    names = [name.format(n=n, mixed=n % 50, in_turn=n // 120) for n in range(1500)]
    write(root, dict.fromkeys(names, "")), write(attempt, {"start.json": ""})
    counts = []
    for _worker in range(2):
        ledger = Ledger(Places({str(root): ["", str(root)]}, [], []), "")
        ledger.attach(Journal(str(attempt)), Writer("", 0, ""))
        for one in names:
            ledger.input(ledger.places.of(f"{root}/{one}"), f"{root}/{one}")
        counts.append(len(lines := used.lines_of(str(attempt))))
    assert counts[1] == counts[0] + 1 < 1100
    assert used.fold(lines).files == {pattern: fingerprints.of(str(root), pattern)}


NAMES = st.sampled_from(["a.py", "b.txt", "d/x.npy", "d/y.txt"])
LINES = st.lists(
    st.tuples(st.sampled_from(["code", "input"]), NAMES, st.sampled_from("12"), *[st.just("")] * 2)
    | st.tuples(st.just("wrote"), NAMES)
    | st.sampled_from(
        [("folder", "d", "3", "", []), ("crowd", "d/**/*.npy", "4", "d", ".npy", True)]
    )
)


@given(LINES)
def test_a_record_has_every_version_that_was_read_and_nothing_that_was_written(lines):
    record = used.fold(list(map(list, lines)))
    written = {name for kind, name, *_ in lines if kind == "wrote"}
    assert written.isdisjoint(record.files)
    assert "d" not in record.files or not any(name.startswith("d/") for name in written)
    for kind, name, *rest in lines:
        if kind in ("code", "input") and name not in written:
            is_covered = name == "d/x.npy" and name not in record.files
            assert (
                "d/**/*.npy" in record.files if is_covered else rest[0] in record.fingerprints(name)
            )


def test_a_line_that_was_cut_short_costs_no_other(tmp_path):
    write(tmp_path, {"start.json": ""})
    (journal := Journal(str(tmp_path))).append([["wrote", "a"]])
    with next(tmp_path.glob("used-*")).open("a") as file:
        file.write('7\n["input"]\n["wrote", "b')
    journal.append([["wrote", "c"]])
    assert used.lines_of(str(tmp_path)) == [["wrote", "a"], ["wrote", "c"]]


def test_the_processes_of_a_host_open_and_close_a_journal_in_turn(tmp_path):
    """An open that meets another process's close stalls Linux's NFS 4 client."""
    write(tmp_path, {"start.json": ""})
    code = """if True:
        import os, sys
        from dora_like.versions.startup.journal import Journal

        def call_alone(function):
            def call(*arguments):
                os.mkdir("inside")
                try:
                    return function(*arguments)
                finally:
                    os.rmdir("inside")
            return call

        journal = Journal(os.getcwd())
        os.write = call_alone(os.write)
        for number in range(300):
            journal.append([["wrote", f"{os.getpid()} {number}"]])
            assert journal.news() and not journal._unwritten
    """
    writers = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    with turn_at(f"{tmp_path}/any"):  # A signal's handler may write during its process's turn.
        Journal(str(tmp_path)).append([["begin"]])
    assert len(used.lines_of(str(tmp_path))) == 901


def test_a_module_leads_to_its_package_whatever_the_metadata_lacks(tmp_path):
    site = tmp_path / "site-packages"
    install(site, "bare", "1", ["bare.py"], listed_in=None)
    install(site, "PyYAML", "2", ["yaml/__init__.py"], "top_level.txt")
    install(site, "scikit-learn", "3", ["sklearn/__init__.py"])
    install(site, "protobuf", "4", ["google/protobuf/__init__.py"])
    install(site, "google-auth", "5", ["google/oauth2/__init__.py"])
    write(site, {"old.egg-info/PKG-INFO": "Name: old\nVersion: 6\n"})
    write(site, {"bare-1.dist-info/direct_url.json": '{"vcs_info": {"commit_id": "abcdef012"}}'})
    found = Site(str(site))
    modules = "bare", "yaml", "sklearn", "google/protobuf", "google/oauth2", "old", "stray"
    versions = [found.version(found.owner(module)) for module in modules]
    assert versions == ["1 (abcdef0)", "2", "3", "4", "5", "6", ""]
    today = contents.InstalledPackages(tmp_path)
    assert [today.version(place, "gone") for place in ("site-packages", "no")] == ["", None]


def test_only_keys_that_plainly_name_an_output_are_passed_over():
    outputs = "o out_dir outputDir trainer.save_dir log_file results_path checkpoint_dir cache_dir"
    inputs = "data_dir dset.path checkpoint init_ckpt resume root catalog output.vocab model_dir"
    assert [
        key for key in f"{outputs} {inputs}".split() if named.is_an_output(key)
    ] == outputs.split()


@pytest.mark.parametrize(
    ("text", "is_python", "holds"),
    [
        ("PASSWORD = 'correct horse'", True, True),
        ("url = 'postgres://me:hunter22@db'", True, True),
        ("login(password=args.password, token=self.hub_token)", True, False),
        ("db:\n  password: hunter\n", False, True),
        ("db:\n  password: ${oc.env:PW}\npad_token: <pad>\n", False, False),
    ],
    ids=range(5),  # pytest puts the test's name in the environment, where it would be a secret.
)
def test_a_text_that_holds_a_secret_is_recognised(text, is_python, holds):
    assert contents.holds_a_secret(text, is_python) == holds


def test_the_code_for_users_pythons_needs_nothing_that_came_after_3_8():
    """An error there is kept from the program, so its inputs would silently go unrecorded."""
    newer = {"removeprefix", "removesuffix", "is_relative_to", "pairwise", "cache", "graphlib"}
    paths = list(Path(fingerprints.__file__).parent.rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
            if isinstance(node, ast.Call):
                assert getattr(node.func, "attr", "") not in newer, f"{path}:{node.lineno}"
            elif isinstance(node, ast.alias):
                assert node.name not in newer, f"{path}:{node.lineno}"
