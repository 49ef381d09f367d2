"""What a program's calls to its Link leave on disk."""

import json
import math
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import wait_until

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.history import link as link_module
from dora_like.history import writer
from dora_like.history.link import Link
from dora_like.history.reader import History
from dora_like.registry.attempts import Outcome, Start, create_attempt
from dora_like.registry.store import Registry


@pytest.fixture
def path(tmp_path):
    return tmp_path / "xp" / "history.json"


def stored(path, suffix=".jsonl"):
    """The rows as any other program would read them."""
    return [json.loads(line) for line in path.with_suffix(suffix).read_text().splitlines()]


def steps(count):
    return [{"step": step} for step in range(count)]


def loaded(path, *rows, **options):
    link = Link(path, **options)
    link.load()
    for row in rows:
        link.push_metrics(row)
    return link


def test_a_loaded_history_is_continued(path):
    loaded(path, *steps(2))
    link = Link(path)
    assert link.history == []
    link.load()
    link.push_metrics({"step": 2})
    assert link.history == stored(path) == steps(3)


def logs(path):
    return sorted(path.parent.glob(".xp/history.*.jsonl"))


def test_a_push_adds_its_line_to_the_same_file(path):
    link = loaded(path, *steps(1))
    with open(path.with_suffix(".jsonl")) as follower:
        follower.read()
        link.push_metrics({"step": 1})
        assert follower.read() == '{"step": 1}\n'


def test_a_push_without_load_starts_again_and_changes_no_log(path, capsys):
    loaded(path, *steps(3))
    [first] = logs(path)
    before = first.read_bytes()
    Link(path).push_metrics({"run": 2})
    Link(path).push_metrics({"run": 3})
    assert stored(path) == History(path).rows() == [{"run": 3}]
    assert first.read_bytes() == before and len(logs(path)) == 3
    assert "no longer shows its 3 rows" in capsys.readouterr().err


@pytest.mark.parametrize("torn", ['{"step": 9', '{"step": 9}'])
def test_a_torn_last_line_is_neither_read_nor_glued_to_the_next(path, torn):
    link = loaded(path, *steps(2))
    with open(logs(path)[0], "a") as file:
        file.write(torn)
    reader = History(path)
    assert (reader.rows(), reader.problem) == (steps(2), "")
    link.push_metrics({"step": 2})
    assert stored(path) == reader.rows() == steps(3) and reader.problem == ""


def test_a_push_that_the_disk_cuts_short_says_so_and_the_next_repairs_it(path):
    script = """if True:
        import resource, sys
        from dora_like import Link, XPError
        link = Link(sys.argv[1])
        link.push_metrics({"step": 0})
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            link.push_metrics({"text": "x" * 200})
        except XPError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        link.push_metrics({"step": 1})
    """
    assert "cannot write" in subprocess.check_output(
        [sys.executable, "-c", script, path], text=True
    )
    assert stored(path) == steps(2)


def test_a_writer_that_is_killed_again_and_again_leaves_every_step_once(path):
    script = """if True:
        import sys
        from dora_like import Link
        link = Link(sys.argv[1])
        link.load()
        while True:
            link.push_metrics({"step": len(link.history), "text": "x" * 5000})
    """
    reader = History(path)
    for _ in range(3):
        wanted = reader.summary().rows + 5
        with subprocess.Popen([sys.executable, "-c", script, path]) as writer:
            try:
                wait_until(lambda: reader.summary().rows > wanted)  # noqa: B023
            finally:
                writer.kill()
    found = [row["step"] for row in History(path).rows()]
    assert found == list(range(reader.summary().rows))


@pytest.mark.slow
def test_tensors_numpy_values_and_nan_are_stored_as_numbers(path):
    import numpy
    import torch

    row = {
        "loss": torch.tensor(1.5, requires_grad=True) * 1,
        "half": torch.ones(2, dtype=torch.bfloat16),
        "numpy": {"f": numpy.float32(0.5), "i": numpy.int8(3), "b": numpy.True_},
        "array": numpy.eye(2),
        "other": (Path("a"), None, "line\nbreak \udc80", numpy.longdouble(2)),
    }
    link = loaded(path, row, {"nan": math.nan, "inf": -math.inf})
    assert link.history[0] == stored(path)[0]
    assert stored(path)[0] == {
        "loss": 1.5,
        "half": [1.0, 1.0],
        "numpy": {"f": 0.5, "i": 3, "b": True},
        "array": [[1.0, 0.0], [0.0, 1.0]],
        "other": ["a", None, "line\nbreak \udc80", 2.0],
    }
    assert math.isnan(stored(path)[1]["nan"]) and stored(path)[1]["inf"] == -math.inf


def test_a_value_that_cannot_be_stored_is_named_and_changes_nothing(path):
    link = loaded(path, *steps(1))
    with pytest.raises(XPError, match=r"metric train\.model is of type object"):
        link.push_metrics({"train": {"model": object()}})
    with pytest.raises(XPError, match="must be a dict"):
        link.push_metrics(0.3)
    with pytest.raises(XPError, match="must be a list"):
        link.update_history({"loss": 1})
    assert link.history == stored(path) == steps(1)


def test_a_dict_that_the_program_reuses_does_not_change_earlier_rows(path):
    link, row = Link(path), {"train": {}}
    for step in range(2):
        row["train"]["step"] = step
        link.push_metrics(row)
    assert link.history == stored(path) == [{"train": step} for step in steps(2)]


def test_flashys_list_is_appended_while_it_grows_and_rewritten_when_it_changes(path, capsys):
    loaded(path, *steps(2))
    link = Link(path)
    history = link.history
    history[:] = steps(2)  # From its checkpoint, with no `load`.
    history.append({"step": 2})
    link.update_history(history)
    assert stored(path) == steps(3) and logs(path)[-1].read_text().count('"step"') == 1
    history[0]["late"] = 1
    del history[-1]
    link.update_history(history)
    assert link.history is history
    assert stored(path) == [{"step": 0, "late": 1}, {"step": 1}]
    assert capsys.readouterr().err == ""


def test_a_push_stores_a_history_that_was_cut_or_whose_last_row_was_edited(path):
    link = loaded(path, *steps(4))
    del link.history[1:]
    link.push_metrics({"step": 1})
    link.history[-1]["test"] = 5
    link.push_metrics({"step": 2})
    assert stored(path) == [{"step": 0}, {"step": 1, "test": 5}, {"step": 2}]


def test_a_view_that_was_deleted_or_edited_changes_no_row(path):
    link = loaded(path, *steps(2))
    path.with_suffix(".jsonl").write_text("{}\n")
    link.push_metrics({"step": 2})
    assert History(path).rows() == steps(3)
    writer.finish(History(path), "")
    assert stored(path) == json.loads(path.read_text()) == steps(3)


def test_a_purged_log_is_reported_and_the_views_keep_its_rows(path):
    loaded(path, *steps(2)), loaded(path, {"step": 2})
    logs(path)[0].unlink()
    writer.finish(reader := History(path), "")
    assert reader.rows() == [{"step": 2}] and "has lost 1 log" in reader.problem
    assert stored(path) == steps(3)


def test_a_pickled_link_names_no_private_class_and_goes_on(path):
    content = pickle.dumps(loaded(path, *steps(2)))
    assert b"dora_like." not in content
    (link := pickle.loads(content)).push_metrics({"step": 2})
    assert link.history == stored(path) == steps(3)


def test_other_ranks_keep_their_rows_in_memory_only(path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    link = loaded(path, *steps(2))
    link.update_history(steps(3))
    assert link.history == steps(3)
    assert not path.parent.exists()


def test_a_link_without_a_file_works_in_memory():
    assert loaded(None, *steps(2)).history == steps(2)


def test_doras_history_is_continued_and_left_as_it_is(path):
    path.parent.mkdir()
    path.write_text(theirs := json.dumps(steps(2), indent=2))
    assert loaded(path, {"step": 2}).history == stored(path) == steps(3)
    assert path.read_text() == theirs


def test_hooks_see_each_growth_of_the_history(path, monkeypatch):
    calls = []
    monkeypatch.setattr(link_module, "before_push", [lambda: calls.append("before")])
    monkeypatch.setattr(link_module, "after_push", [lambda *a: calls.append((a[0], stored(path)))])
    link = loaded(path, {"step": 0})
    link.update_history(steps(3))
    link.update_history(steps(2))
    assert calls == [one for n in range(3) for one in ("before", ({"step": n}, steps(n + 1)))]


def test_annotations_count_the_time_of_earlier_attempts_and_not_the_wait(tmp_path, monkeypatch):
    registry, now = Registry(DoraConfig(dir=tmp_path)), time.time()
    path = Path(registry.folder("97d170e1"), "history.json")

    def attempt(number, started):
        made = create_attempt(registry, "97d170e1", number, Start("h", 1, "", [], {}, started))
        monkeypatch.setenv("XP_ATTEMPT", made.folder)
        return made

    attempt(1, now - 900_000).end(Outcome("timeout", ended=now - 890_000))
    attempt(2, now - 20_000)  # It is killed, and so never ends.
    loaded(path, {"step": 0}, annotate=True)
    attempt(3, now - 5000)
    first, second = (row["xp"] for row in loaded(path, {"step": 1}, annotate=True).history)
    assert first["total_time"] == pytest.approx(30_000, abs=1000)
    assert second["total_time"] == pytest.approx(35_000, abs=1000)
    assert (second["pid"], second["host"]) == (os.getpid(), os.uname().nodename)
    assert set(second) == {"host", "address", "pid", "total_time"}


def test_old_rows_keep_their_annotation_when_they_are_passed_again(path):
    note = {"host": "elsewhere", "total_time": 7}
    link = loaded(path, {"step": 0, "xp": note}, annotate=True)
    link.update_history(steps(2))
    assert stored(path)[0]["xp"] == note
    assert stored(path)[1]["xp"]["pid"] == os.getpid()
