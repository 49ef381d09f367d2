"""`xp export`, `xp import`, and the `shared` folder."""

import base64
import contextlib
import json
import os
import shutil
import stat
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from real_dora import dora

from dora_like.cli.export import encode
from dora_like.cli.import_ import decode
from dora_like.errors import XPError

TRAIN = """
import argparse, os

from dora import argparse_main

parser = argparse.ArgumentParser()
parser.add_argument("--text", default="")
parser.add_argument("--login")
WHOSE, SHARED = os.environ.get("WHOSE", "outputs"), os.environ.get("SHARED")


@argparse_main(parser, dir=WHOSE, shared=SHARED, exclude=["login"])
def main():
    pass
"""
COLLEAGUE = {"WHOSE": "theirs"}
ARGVS = st.lists(st.lists(st.text().filter(lambda text: "\0" not in text)))


def packed(content):
    return base64.b64encode(zlib.compress(content)).decode()


def sigs(project, registry="outputs"):
    return sorted(path.name for path in project.root.glob(f"{registry}/xps/*"))


@pytest.mark.slow
def test_strings_go_to_dora_and_come_back(project):
    project.train(TRAIN).grid("""launcher(); launcher(text='é "$x" ' * 20)""")
    project.submit("--dry_run")
    ours = project.xp("export", *sigs(project)).stdout
    dora(project, "import", input=ours, env={"WHOSE": "doras"})
    theirs = dora(project, "export", *sigs(project), env={"WHOSE": "doras"}).stdout
    imported = project.xp("import", input=theirs, env={"WHOSE": "back"}).stdout
    assert sigs(project) == sigs(project, "doras") == sigs(project, "back")
    assert [line.split()[2].rstrip(":") for line in imported.splitlines()] == sigs(project)


@given(ARGVS)
def test_any_arguments_survive_a_paste_with_other_line_ends(argvs):
    assert decode(encode(argvs).replace("\n", "\r\n  ").encode()) == argvs


@given(ARGVS, st.integers(0), st.integers(0, 255))
def test_changed_string_is_refused_or_still_means_the_same(argvs, where, byte):
    text = bytearray(encode(argvs).encode())
    with pytest.raises(XPError):
        decode(bytes(text[: where % len(text.rstrip(b"=\n"))]))
    text[where % len(text)] = byte
    with contextlib.suppress(XPError):
        assert decode(bytes(text)) == argvs


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "", "empty"),
        (lambda: "A" * 3_000_000, "too large"),
        (lambda: packed(b" " * 20_000_000), "too large"),
        (lambda: packed(b"[" * 100_000), "damaged"),
        (lambda: packed(b"[[1]]"), "damaged"),
        (lambda: encode([[]] * 100_001), "over the limit"),
        (lambda: encode([["--text=a"], ["--txet=b"]]), "nothing was imported"),
    ],
)
def test_bad_string_is_refused_and_registers_nothing(project, make, message):
    assert message in project.train(TRAIN).xp("import", input=make(), code=1).stderr
    assert sigs(project) == []


@pytest.fixture
def entry(project):
    shared = project.scratch / "shared"
    shared.mkdir()
    shared.chmod(0o2775)
    project.train(TRAIN).env["SHARED"] = str(shared)
    project.run("sh", "-c", "umask 000; xp run -- --text=mine")
    [path] = shared.glob("xps/*/.argv.json")
    return path


def test_colleague_opens_a_shared_signature(project, entry):
    sig = entry.parent.name
    assert project.json("info", "--sig", sig[:5], env=COLLEAGUE)["name"] == "text=mine"
    project.xp("run", "-f", sig, env=COLLEAGUE)
    assert sigs(project, "theirs") == [sig]


def test_the_group_can_add_entries_and_nobody_can_change_anothers(project, entry):
    shutil.rmtree(entry.parent)
    project.run("sh", "-c", "umask 007; xp run -- --text=mine")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:2])]
    assert modes == [0o640, 0o750, 0o3775]


def test_an_entry_has_no_excluded_argument_and_no_secret(project, entry):
    shutil.rmtree(entry.parent)
    project.grid("launcher(text='mine', login='me'); launcher(text='http://me:word@host')")
    said = project.run("sh", "-c", "umask 077; xp grid g --dry_run").stderr
    assert "its argument text holds a secret" in said and "your umask, 077" in said
    assert list(entry.parents[1].iterdir()) == [entry.parent]
    assert json.loads(entry.read_text()) == ["--text=mine"] and not entry.stat().st_mode & 0o077


def test_entry_that_does_not_match_its_signature_is_refused(project, entry):
    def refusal():
        return project.xp("run", "-f", entry.parent.name, env=COLLEAGUE, code=1).stderr

    entry.write_text(json.dumps(["--text=altered"]))
    assert "does not match its signature" in refusal()
    entry.write_text('["--text')
    assert "damaged" in refusal()
    entry.unlink()
    os.mkfifo(entry)
    assert "damaged" in refusal()
    assert sigs(project, "theirs") == []


def test_shared_folder_that_cannot_be_written_is_only_a_warning(project):
    done = project.train(TRAIN).xp("run", env={"SHARED": "proj/train.py/shared"})
    assert "warning: cannot publish" in done.stderr
