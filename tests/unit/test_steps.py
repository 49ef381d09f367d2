"""Rows with steps, long histories, and metrics of one element."""

import json
import os
import tracemalloc
from operator import attrgetter
from pathlib import Path

import numpy
import pytest
from harness import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.history import link as link_module
from dora_like.history import reader, writer, zones
from dora_like.history.reader import History
from dora_like.history.summary import Summary
from dora_like.registry.records import flatten
from dora_like.runtime.xp import XP
from dora_like.versions.recording.recorder import watch_for_a_resume


def attempt_of(folder, monkeypatch):
    xp = XP(DoraConfig(dir=folder), "97d170e1", [], [])
    attempts = xp.folder / ".xp/attempts"
    (attempt := attempts / str(len(list(attempts.glob("*"))) + 1)).mkdir(parents=True)
    monkeypatch.setenv("XP_ATTEMPT", str(attempt))
    return xp


@pytest.fixture
def start(tmp_path, monkeypatch):
    return lambda: attempt_of(tmp_path, monkeypatch)


def series(xp, name):
    history = History(xp.history)
    rows = map(flatten, history.rows())
    return [(at, row[name]) for row, at in zip(rows, history.steps, strict=True) if name in row]


def test_each_metric_is_replaced_from_the_step_at_which_it_is_reported_again(start):
    xp = start()
    for step in (10, 20, 30, 40):
        xp.link.push_metrics({"train": {"loss": 1}}, step=step)
        if step % 20 == 0:
            xp.link.push_metrics({"valid": {"loss": 1}}, step=step // 20)
    xp = start()
    xp.link.push_metrics({"train": {"loss": 2}}, step=30)
    assert series(xp, "valid.loss") == [(1, 1), (2, 1)]
    xp.link.push_metrics({"valid": {"loss": 2}}, step=2)
    assert series(xp, "train.loss") == [(10, 1), (20, 1), (30, 2)]
    assert series(xp, "valid.loss") == [(1, 1), (2, 2)]
    assert xp.link.history == History(xp.history).rows()
    assert History(xp.history).summary().writers == [("97d170e1-1", 0), ("97d170e1-2", 3)]
    writer.finish(History(xp.history), "")
    assert json.loads(xp.history.read_text())[0] == {"train": {"loss": 1}}


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), min_size=1, max_size=5))
def test_whatever_the_restarts_each_step_shows_once_with_its_newest_value(tmp_path_factory, runs):
    folder, expected = tmp_path_factory.mktemp("steps"), {"a": {}, "b": {}}
    with pytest.MonkeyPatch.context() as monkeypatch:
        for number, (first, count) in enumerate(runs):
            xp, reports = attempt_of(folder, monkeypatch), {"a": [], "b": []}
            for step in range(first, first + count):
                row = {"a": number} | ({"b": number} if step % 3 == 0 else {})
                xp.link.push_metrics(row, step=step)
                for name in row:
                    reports[name].append(step)
            for name, steps in reports.items():
                is_baseline = steps and steps[0] <= min(expected[name], default=0)
                cutoff = [*steps[bool(is_baseline) :], float("inf")][0]
                kept = {at: v for at, v in expected[name].items() if at < cutoff}
                expected[name] = dict(sorted((kept | dict.fromkeys(steps, number)).items()))
    assert {name: series(xp, name) for name in "ab"} == {
        name: list(values.items()) for name, values in expected.items()
    }


def test_with_steps_a_checkpoint_cuts_no_row(start):
    xp = start()
    xp.checkpoints.save(0)
    xp.link.push_metrics({"a": 1}, step=1)
    xp.link.push_metrics({"b": 1}, step=2)
    xp = start()
    xp.checkpoints.load_latest()
    xp.link.push_metrics({"a": 2}, step=1)
    assert (series(xp, "a"), series(xp, "b")) == ([(1, 2)], [(2, 1)])


@pytest.mark.parametrize("step", ["3", float("nan"), True, [1]])
def test_a_step_that_is_no_number_is_refused(start, step):
    with pytest.raises(XPError, match="a step must be"):
        start().link.push_metrics({"a": 1}, step=step)


@pytest.mark.parametrize("own_list", [True, False])
def test_update_history_at_every_step_is_linear_and_loses_no_edit(start, monkeypatch, own_list):
    xp, counted, real = start(), [], link_module.plain_row
    monkeypatch.setattr(link_module, "plain_row", lambda row: counted.append(1) or real(row))
    rows = [] if own_list else xp.link.history
    for number in range(3000):
        rows.append({"n": number})
        if number == 2990:
            rows[5]["n"] = -1
        xp.link.update_history(rows)
    assert len(counted) < 50 * 3000
    xp.link._settle()
    assert [row["n"] for row in History(xp.history).rows()] == [*range(5), -1, *range(6, 3000)]


def test_an_array_of_one_element_is_a_number(start):
    row = {"a": numpy.array([[2.0]]), "b": numpy.array([1, 2]), "c": [3]}
    (xp := start()).link.push_metrics(row, step=numpy.array([7]))
    assert xp.link.history == [{"a": 2.0, "b": [1, 2], "c": [3]}] and series(xp, "a") == [(7, 2)]


def test_a_name_may_be_a_metric_and_a_group():
    for rows in ([{"loss": 1}, {"loss": {"aux": 2}}], [{"loss": {"aux": 2}}, {"loss": 1}]):
        assert Summary.of(rows).last == {"loss": 1, "loss.aux": 2}


@pytest.mark.parametrize("every", [3, 7, 12])
@pytest.mark.parametrize("with_metrics", [False, True])
def test_checkpoints_by_iteration_and_rows_by_epoch_double_nothing(
    tmp_path, monkeypatch, every, with_metrics
):
    def program(xp, last):
        for it in range((xp.checkpoints.load_latest() or 0) + 1, last + 1):
            if it % 10 == 0:
                xp.link.push_metrics({"epoch": it // 10, "loss": 1 / it})
            if it % every == 0:
                xp.checkpoints.save(it, {"it": it} if with_metrics else None)

    for killed in range(1, 40):
        program(attempt_of(tmp_path / str(killed), monkeypatch), killed)
        program(xp := attempt_of(tmp_path / str(killed), monkeypatch), 40)
        assert [row.get("epoch") for row in History(xp.history).rows()] == [1, 2, 3, 4], killed


def test_an_evaluation_of_a_completed_xp_adds_its_score_and_moves_no_row(start):
    xp = start()
    for number in range(5):
        xp.link.push_metrics({"n": number})
        xp.checkpoints.save(number) if number <= 2 else None
    (xp.folder / ".xp/attempts/1/outcome.json").write_text('{"format": 1, "end": "completed"}')
    xp = start()
    xp.checkpoints.load_latest()
    xp.link.push_metrics({"test": 9})
    assert History(xp.history).rows() == [*({"n": n} for n in range(5)), {"test": 9}]


def test_a_baseline_before_a_resume_replaces_one_value_and_is_not_the_last(start):
    for values in ({100: 0.9, 200: 0.2}, {0: 5}, {0: 4, 300: 0.5}, {0: 3}):
        xp = start()
        for step, value in values.items():
            xp.link.push_metrics({"loss": value}, step=step)
    assert series(xp, "loss") == [(0, 3), (100, 0.9), (200, 0.2), (300, 0.5)]
    assert History(xp.history).summary().last == {"loss": 0.5}


@pytest.mark.parametrize(("first_value", "rows"), [(9, 12), (0, 3)])
def test_a_step_within_the_epoch_replaces_nothing_unless_all_starts_again(start, first_value, rows):
    for first, count in (0, 9), (first_value, 3):
        xp = start()
        for number in range(first, first + count):
            xp.link.push_metrics({"loss": number}, step=number % 3)
    assert [value for _, value in series(xp, "loss")] == list(range(rows))


def test_steps_show_where_a_program_with_its_own_checkpoint_resumed(start):
    for epochs in ([1, 2, 3], [3, 4]):
        xp = start()
        for epoch in epochs:
            xp.link.push_metrics({"loss": 1}, step=epoch * 10)
            xp.link.push_metrics({"epoch": epoch})
    assert [value for _, value in series(xp, "epoch")] == [1, 2, 3, 4]


@pytest.mark.parametrize(("reads", "epochs"), [("model.txt", [1, 2]), ("train.log", [2])])
@pytest.mark.parametrize("first_rows", [[], [{"loss": 9}]])
def test_a_program_that_reads_its_earlier_work_continues_without_load(
    start, capsys, reads, epochs, first_rows
):
    (xp := start()).link.push_metrics({"epoch": 1, "loss": 1})
    (xp.folder / reads).write_text("1")
    xp = start()
    Path(os.environ["XP_ATTEMPT"], "start.json").touch()
    watch_for_a_resume(xp, os.environ["XP_ATTEMPT"])
    for row in first_rows:
        xp.link.push_metrics(row)
    (xp.folder / reads).read_text()
    xp.link.push_metrics({"epoch": 2, "loss": 1})
    xp.link._settle()
    assert [value for _, value in series(xp, "epoch")] == epochs
    assert xp.link.history == [*first_rows, {"epoch": 2, "loss": 1}]
    assert ("starts again" in capsys.readouterr().err) == (epochs == [2])


def test_a_program_that_starts_from_the_best_checkpoint_only_adds_until_it_saves(start):
    (xp := start()).checkpoints.keep(best=1, metric="loss")
    xp.link.push_metrics({"loss": 1}), xp.checkpoints.save(1, {"loss": 1})
    (xp := start()).checkpoints.load_best()
    xp.link.push_metrics({"loss": 2, "test": 3})
    assert History(xp.history).rows() == [{"loss": 1}, {"evaluation": {"loss": 2}, "test": 3}]
    xp.link.load(), xp.checkpoints.save(2)
    assert History(xp.history).rows()[-1] == {"loss": 2, "test": 3}


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("loads", ["", "link.load", "checkpoints.load_latest"])
def test_a_notebook_only_adds_to_an_xp_that_runs(start, monkeypatch, capsys, loads, step):
    xp = start()
    for number in 1, 2, 3:
        xp.link.push_metrics({"loss": number}, step and number)
        xp.checkpoints.save(number) if number == 1 else None
    with monkeypatch.context() as outside:
        outside.delenv("XP_ATTEMPT")
        notebook = XP(xp.dora, xp.sig, [], [])
        attrgetter(loads)(notebook)() if loads else None
        notebook.link.push_metrics({"loss": 9}, step)
    xp.link.push_metrics({"loss": 4}, step and 4)
    assert [value for _, value in series(xp, "loss")] == [1, 2, 3, 4]
    assert series(xp, "evaluation.loss") == [(step, 9)] and capsys.readouterr().err == ""


def test_a_notebook_edits_the_history_with_update_history(start, monkeypatch):
    (xp := start()).link.update_history([{"loss": 1}, {"loss": 2}])
    monkeypatch.delenv("XP_ATTEMPT")
    (notebook := XP(xp.dora, xp.sig, [], [])).link.load()
    notebook.link.update_history(notebook.link.history[:1])
    assert History(xp.history).rows() == [{"loss": 1}]


def test_a_notebook_cannot_push_while_an_old_release_may(start, monkeypatch):
    xp = start()
    attempt = Path(os.environ["XP_ATTEMPT"])
    (attempt / "start.json").write_text('{"format": 1}')
    (xp.folder / "history.jsonl").write_text('{"loss": 1}\n')
    monkeypatch.delenv("XP_ATTEMPT")
    with pytest.raises(XPError, match="an earlier release has begun"):
        xp.link.push_metrics({"test": 2})
    (attempt / "outcome.json").write_text('{"format": 1, "end": "completed"}')
    xp.link.push_metrics({"test": 2})
    assert History(xp.history).rows() == [{"loss": 1}, {"test": 2}]


def test_a_last_score_at_an_earlier_step_leaves_the_curve_its_steps(start):
    for steps in ([1, 2, 3], [3, 4, 2]):
        xp = start()
        for step in steps:
            xp.link.push_metrics({"loss": 1}, step=step)
    assert [step for step, _ in series(xp, "loss")] == [1, 2, 3, 4, 2]


@pytest.mark.parametrize("pushed", [lambda loss: round(loss, 4), lambda loss: loss * 2])
def test_a_checkpoint_with_other_values_than_the_row_before_invents_none(start, pushed):
    for last in 1, 3:
        xp = start()
        for epoch in range((xp.checkpoints.load_latest() or 0) + 1, last + 1):
            xp.link.push_metrics({"loss": pushed(1 / (epoch + 6))}, step=epoch * 100)
            xp.checkpoints.save(epoch, {"loss": 1 / (epoch + 6)})
    assert [step for step, _ in series(xp, "loss")] == [100, 200, 300]


@pytest.mark.slow
def test_a_resume_holds_no_row_that_the_program_does_not_ask_for(start):
    (xp := start()).checkpoints.save(0)
    xp.link._recorder.write([f'{{"loss": 0.5, "xp.step": {step}}}' for step in range(100_000)])
    tracemalloc.start()
    (xp := start()).checkpoints.load_latest()
    xp.link.push_metrics({"loss": 1}, step=99_990)
    writer.finish(History(xp.history), "")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert History(xp.history).summary().rows == 99_991
    assert peak < 100 * 100_000  # One dict alone takes more than 100 bytes.


@settings(max_examples=examples(100))
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9), st.booleans()), max_size=4))
def test_digests_of_long_logs_give_what_the_rows_do(tmp_path_factory, runs):
    folder = tmp_path_factory.mktemp("zones")
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module, name in (zones, "_FIRST_OFFSET"), (zones, "_SMALLEST"), (reader, "_SHORT"):
            monkeypatch.setattr(module, name, 100)
        monkeypatch.setattr(writer, "_SNAPSHOT_EVERY", 100)
        monkeypatch.setattr(writer, "_SNAPSHOT_SHARE", 20)
        for number, (first, count, has_epochs) in enumerate(runs):
            xp = attempt_of(folder, monkeypatch)
            for step in range(first * 5, (first + count) * 5):
                xp.link.push_metrics({"a": {"b": step * 7 % 11, "run": number}}, step=step)
                if has_epochs and step % 4 == 0:
                    xp.link.push_metrics({"epoch": step // 4})
            plain = Summary()
            for run in History(xp.history).runs():
                plain.add(run)
            assert History(xp.history).summary() == plain
            writer.finish(history := History(xp.history), "")
            assert history.summary() == plain
            assert json.loads(xp.history.read_text()) == history.rows()
