"""Reading metrics: only what is new, and never a stale answer."""

import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from harness import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dora_like.history import writer
from dora_like.history.link import Link
from dora_like.history.reader import History
from dora_like.registry.records import flatten


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.json"


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, pread = [], os.pread

    def counted(*args):
        sizes.append(len(content := pread(*args)))
        return content

    monkeypatch.setattr(os, "pread", counted)
    return sizes


def export(path):
    writer.finish(History(path), "outside")


def log_of(path):
    return max(path.parent.glob(".xp/history.*.jsonl"), key=lambda log: int(log.name.split(".")[1]))


def losses(values):
    return [{"train": {"loss": value}} for value in values]


def pushed(path, rows):
    link = Link(path)
    for row in rows:
        link.push_metrics(row)
    return link


def test_a_missing_history_is_empty_and_exports_nothing(path):
    reader = History(path)
    export(path)
    assert (reader.rows(), reader.summary().rows, reader.modified()) == ([], 0, None)
    assert reader.problem == "" and not os.listdir(path.parent)


def test_a_summary_has_each_metrics_last_least_and_greatest_value(path):
    first = {"test": {"sdr": 7}, "note": "a", "done": True, "a.b": 1}
    pushed(path, [first, *losses([math.nan, 2, 1, 3, math.nan])])
    summary = History(path).summary()
    assert summary.rows == 6 and math.isnan(summary.last.pop("train.loss"))
    assert summary.min == {"test.sdr": 7, "a.b": 1, "train.loss": 1}
    assert summary.max == {"test.sdr": 7, "a.b": 1, "train.loss": 3}
    assert flatten(first).items() <= summary.last.items()
    assert first.items() <= summary.nested_last().items()


def test_a_reader_reads_only_what_was_added(path, bytes_read):
    link, reader = pushed(path, losses(range(3000))), History(path)
    reader.rows(), reader.summary()
    link.push_metrics({"train": {"loss": -1}})
    bytes_read.clear()
    assert reader.rows() == losses([*range(3000), -1])
    assert reader.summary().min == {"train.loss": -1}
    assert 0 < sum(bytes_read) < 10_000 < log_of(path).stat().st_size / 5


@pytest.mark.slow
def test_a_new_reader_sums_up_a_long_history_from_its_tail(path, bytes_read):
    pushed(path, losses(range(40_000)))
    bytes_read.clear()
    summary = History(path).summary()
    assert (summary.rows, summary.min, summary.max) == (40_000, {"train.loss": 0}, summary.last)
    assert 0 < sum(bytes_read) < log_of(path).stat().st_size / 5


@pytest.mark.parametrize("damage", [(b'"summary"', b'"lost"   '), (b'"ends": [', b'"ends": {')])
def test_a_damaged_snapshot_changes_no_answer(path, damage):
    pushed(path, losses(range(3000)))
    export(path)
    expected = History(path).summary()
    content = log_of(path).read_bytes()
    assert damage[0] in content
    log_of(path).write_bytes(content.replace(*damage))
    assert History(path).summary() == expected and expected.rows == 3000


def test_a_new_log_is_noticed_even_with_the_same_name_inode_and_size(path, tmp_path):
    pushed(path, losses([5] * 200))
    pushed(other := tmp_path / "other/history.json", losses([5] * 100 + [1] + [5] * 99))
    reader = History(path)
    assert reader.summary().min == {"train.loss": 5} and reader.rows()
    shutil.copyfile(log_of(other), log_of(path))
    assert reader.rows() == History(other).rows() and reader.summary().min == {"train.loss": 1}


def test_bytes_written_grow_linearly_with_the_number_of_names(tmp_path):
    def written(names):
        link = Link(tmp_path / f"{names}/history.json")
        for step in range(4):
            for n in range(names):
                link.push_metrics({f"grad.layer{n}": 1 / (step + n + 1)}, step=step)
        return log_of(link.history_file).stat().st_size

    assert written(2000) < 15 * written(200)


@pytest.mark.parametrize(
    "line", [b"\0\0\0", b'{"train": ', b"\xff\xfe", b"3", b"{}, {}", b"[" * 9999]
)
def test_a_damaged_line_leaves_a_gap_and_later_rows_keep_their_step(path, line):
    path.with_suffix(".jsonl").write_bytes(b'{"a": 1}\n' + line + b'\n\n{"a": 3}\n')
    reader = History(path)
    assert reader.rows() == [{"a": 1}, {}, {"a": 3}]
    assert (reader.summary().rows, reader.summary().damaged) == (3, 1)
    assert reader.problem.endswith(" has 1 damaged row.")


def test_doras_history_is_read_in_place(path):
    path.write_text(json.dumps(losses([2, 1]), indent=2))
    reader = History(path)
    assert reader.rows() == losses([2, 1]) and reader.summary().last == {"train.loss": 1}
    assert reader.modified() == path.stat().st_mtime
    export(path)
    assert os.listdir(path.parent) == ["history.json"]


def test_doras_history_cut_short_is_reported_and_kept(path, capsys):
    path.write_text('[\n  {"a"')
    reader = History(path)
    assert reader.rows() == [] and reader.summary().rows == 0
    assert "history.json is damaged" in reader.problem
    pushed(path, losses([1]))
    export(path)
    assert "history.json is damaged" in capsys.readouterr().err
    assert (path.parent / ".xp/history.json.damaged").read_text() == '[\n  {"a"'


def test_doras_rows_stay_in_a_log_when_its_file_is_replaced(path):
    path.write_text(json.dumps(losses([2, 1]), indent=2))
    link = Link(path)
    link.load()
    for values in ([2, 1, 0], [7], [], [5]):
        link.update_history(losses(values))
        export(path)
        assert json.loads(path.read_text()) == losses(values)
    kept = (path.parent / ".xp/history.0.converted.jsonl").read_text().splitlines()
    assert list(map(json.loads, kept[:2])) == losses([2, 1])


VALUES = st.integers(0, 9)
ACTIONS = st.one_of(
    st.tuples(st.just("push"), st.lists(VALUES, max_size=30)),
    st.tuples(st.sampled_from(["cut", "edit"]), VALUES),
    st.tuples(st.sampled_from(["kill", "export", "read", "clear"]), st.none()),
)


@settings(max_examples=examples(150))
@given(st.lists(ACTIONS, max_size=20))
def test_readers_old_and_new_always_see_what_the_program_wrote(actions):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "xp", "history.json")
        link, follower, values = Link(path), History(path), []

        def rows(values):
            return [{"v": value, "text": "x" * 400} for value in values]

        for action, argument in [*actions, ("read", None)]:
            if action == "push":
                values += argument
                for row in rows(argument):
                    link.push_metrics(row)
            elif action in ("cut", "edit"):
                middle = len(values) // 2
                values[middle : middle + 1 if action == "edit" else None] = [argument]
                link.update_history(rows(values))
            elif action == "kill" and values:
                with open(log_of(path), "a") as file:
                    file.write('{"v": -1')
                link = Link(path)
                link.load()
            elif action == "clear":
                shutil.rmtree(path.parent, ignore_errors=True)
                link, values = Link(path), []
            elif action == "export":
                export(path)
            for reader in [History(path), follower] if action == "read" else [History(path)]:
                summary = reader.summary()
                assert reader.rows() == rows(values) and summary.rows == len(values)
                assert summary.min.get("v") == min(values, default=None)
                assert summary.max.get("v") == max(values, default=None)
                assert summary.last.get("v") == (values[-1] if values else None)
