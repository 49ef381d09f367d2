"""Tags and notes."""

import os
import time

import pytest
from bench.results import add_job
from harness import XP
from sweeps import HOSTILE, add, matching, small_sweep

import dora_like
from dora_like.errors import XPError
from dora_like.registry import ended_cache, labels, work
from dora_like.registry.attempts import Outcome
from dora_like.report import entries

pytestmark = pytest.mark.slow


def test_tags_and_notes_show_everywhere_and_filter(project):
    registry, sigs = small_sweep(project)
    base, everyone = sigs["base"], set(sigs.values())
    assert "Tagged 5 XPs." in project.xp("tag", "g", "sweep").stderr
    assert project.json("tag", base[:5], "paper", "table 2", "sweep") == [
        {"sig": base, "tags": ["paper", "sweep", "table 2"]}
    ]
    project.xp("note", base, "first", "try")
    assert "was: first try" in project.xp("note", base, HOSTILE + "two").stderr

    info = project.info(base)
    assert (info["tags"], info["note"]) == (["paper", "sweep", "table 2"], HOSTILE + "two")
    text, table = project.xp("info", "-f", base).stdout, project.xp("ls").stdout
    assert "Tags       paper, sweep, table 2\nNote       =1+1|" in text
    assert "paper,sweep,table 2" in table and "=1+1|" in table and "\x1b" not in text + table
    assert ",'=1+1|" in project.xp("ls", "--csv").stdout.replace('"', "")
    [row] = project.json("ls", "--where", "tags=paper")
    assert (row["sig"], row["tags"], row["note"]) == (base, info["tags"], info["note"])
    frame = dora_like.results(where="tags=table 2", dir=project.outputs)
    assert (frame.tags[base], frame.note[base]) == (info["tags"], info["note"])

    assert matching(registry, "tags=pap") == set() == matching(registry, "tags=")
    assert matching(registry, "tags=other,paper") == {base} == matching(registry, "tags~PAP")
    assert matching(registry, "tags!=paper") == everyone - {base} == matching(registry, "note=")

    for reverse in ([], ["--reverse"]):  # The XPs that have none come last either way.
        assert project.json("ls", "--sort", "note", *reverse)[0]["sig"] == base

    assert "Did you mean sweep?" in project.xp("tag", "g", "swep", "--remove", code=1).stderr
    project.xp("tag", "g", "sweep", "--remove")
    project.xp("note", base, "")
    assert matching(registry, "tags=") == everyone - {base}
    assert matching(registry, "note=") == everyone


def test_bad_labels_and_a_damaged_record_change_nothing(project):
    registry, sigs = small_sweep(project)
    base, path = sigs["base"], project.outputs / "labels.json"
    labels.tag(registry, [base], ["kept"])
    before = path.read_text()
    for name in ("", "a,b", " a", "a'", "=a", "a\nb", "\x1b[2J", "x" * 65):
        with pytest.raises(XPError, match="cannot be a tag"):
            labels.tag(registry, [base], ["fine", name])
    with pytest.raises(XPError, match="up to 2,000"):
        labels.note(registry, [base], "x" * 2001)
    with pytest.raises(XPError, match="0123abcd"):
        labels.tag(registry, [base, "0123abcd"], ["fine"])
    for second in (sigs["base1"][:4], "g"):
        assert "one target at a time" in project.xp("tag", base, second, "paper", code=2).stderr
    assert path.read_text() == before

    path.write_text(before[:-9])
    for args in (["tag", base, "a"], ["gc", "--unlisted", "-y"], ["ls", "--where", "tags=kept"]):
        assert "labels.json is damaged" in project.xp(*args, code=1).stderr
    listed = project.xp("ls")
    assert base in listed.stdout and listed.stderr.count("labels.json is damaged") == 1
    assert path.read_text() == before[:-9]


def test_gc_spares_a_tagged_xp_with_what_it_needs_and_rm_forgets_its_labels(project):
    registry, _ = small_sweep(project)
    parent, plain = add(registry, [1], lr=7), add(registry, [1], lr=8)
    tagged = add(registry, [1], init=parent)
    add_job(registry, {sig: [Outcome("completed")] for sig in (parent, plain, tagged)})
    labels.tag(registry, [tagged], ["paper"])
    labels.note(registry, [plain, tagged], "a note")
    work.clear(registry, tagged, keep_as=f"{tagged}@1")
    assert f"Keeping {tagged}: it is tagged paper." in project.xp("gc", "--unlisted", "-y").stdout
    assert {parent, plain, tagged} - set(registry.sigs()) == {plain}
    assert os.path.isdir(registry.folder(f"{tagged}@1"))
    assert labels.read(registry).notes == {tagged: "a note"}
    assert f"{tagged} is tagged paper." in project.xp("rm", tagged, "-y").stdout
    assert labels.read(registry) == labels.Labels()


def test_labels_outlast_clear_and_writers_at_once_lose_none(project):
    project.train().xp("run")
    [sig] = os.listdir(project.outputs / "xps")
    writers = [project.start(XP, "tag", sig, f"t{number}") for number in range(6)]
    writers.append(project.start(XP, "note", sig, "kept"))
    assert [writer.wait() for writer in writers] == [0] * 7
    project.xp("run", "--clear", "--yes")
    info = project.info(sig)
    assert (info["tags"], info["note"]) == ([f"t{number}" for number in range(6)], "kept")


def test_a_tag_shows_at_once_on_a_cached_row(project, monkeypatch):
    registry, sigs = small_sweep(project)
    monkeypatch.setattr(entries, "_WORTH_A_CACHE", 1)
    monkeypatch.setattr(ended_cache, "_CLOCK_TICK", -time.time())
    entries.load(registry)
    project.xp("tag", sigs["base"], "paper")
    [entry] = entries.load(registry, [sigs["base"]])
    assert entry.sheep.job is None and entry.tags == ["paper"]  # A cached row has no job.
