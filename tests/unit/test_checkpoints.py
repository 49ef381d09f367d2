"""Checkpoints: what is kept, what is resumed, and what becomes of the history."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from harness import clean_environment

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.history.reader import History
from dora_like.registry import checkpoint_files
from dora_like.runtime.xp import XP


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts the next attempt of one XP, and gives that XP as its program sees it."""

    def start(sig="97d170e1"):
        xp = XP(DoraConfig(dir=tmp_path), sig, [], [])
        attempts = xp.folder / ".xp/attempts"
        attempt = attempts / str(len(list(attempts.glob("*"))) + 1)
        attempt.mkdir(parents=True)
        monkeypatch.setenv("XP_ATTEMPT", str(attempt))
        return xp

    return start


def train(xp, *losses):
    for loss in losses:
        xp.link.push_metrics({"valid": {"loss": loss}})
        xp.checkpoints.save({"loss": loss}, {"valid": {"loss": loss}})
    return xp


def kept(xp):
    return sorted(name.lstrip("0") for name in os.listdir(xp.checkpoints.folder))


def losses(xp):
    return [row["valid"]["loss"] for row in History(xp.history).rows()]


def state_file(xp, number):
    return next(xp.checkpoints.folder.glob(f"{number:06}/state.*"))


def python(xp, script, **env):
    """Run a script in a process of its own, as part of the current attempt."""
    head = (
        "import os, sys\nfrom dora_like import XP, DoraConfig, XPError\n"
        f"xp = XP(DoraConfig(dir={str(xp.dora.dir)!r}), {xp.sig!r}, [], [])\nif True:\n"
    )
    env = {**clean_environment(), "XP_ATTEMPT": os.environ["XP_ATTEMPT"], **env}
    command = [sys.executable, "-c", head + script]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def test_numbers_go_on_across_restarts_and_the_last_two_are_kept(start):
    assert start().checkpoints.load_latest() is None
    train(start(), 3, 2, 1)
    xp = start()
    assert xp.checkpoints.load_latest() == {"loss": 1}
    assert kept(train(xp, 0)) == ["3", "4"] and losses(xp) == [3, 2, 1, 0]


@pytest.mark.parametrize(("mode", "best", "numbers"), [("min", 1, "247"), ("max", 9, "357")])
def test_the_best_are_kept_across_restarts_and_nan_is_not_one(start, mode, best, numbers):
    for values in ([math.nan, 1, 9, 2], [8, 5, 4]):
        xp = start()
        xp.checkpoints.keep(last=1, best=2, metric="valid.loss", mode=mode)
        xp.checkpoints.load_latest()
        train(xp, *values)
    assert kept(xp) == list(numbers)
    assert xp.checkpoints.load_best() == {"loss": best}


def test_threads_that_push_and_save_at_once_lose_nothing(start):
    xp = start()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda loss: train(xp, loss), range(20)))
    assert kept(xp) == ["19", "20"] and sorted(losses(xp)) == list(range(20))


def test_a_misspelt_metric_is_reported_once(start, capsys):
    xp = start()
    xp.checkpoints.keep(best=1, metric="valid.los")
    train(xp, 2, 1)
    assert capsys.readouterr().err.count("Did you mean valid.loss?") == 1


@pytest.mark.parametrize("policy", [{"last": 0}, {"last": "2"}, {"best": 1}, {"mode": "low"}])
def test_a_senseless_policy_is_refused(start, policy):
    with pytest.raises(XPError):
        start().checkpoints.keep(**policy)


DAMAGES = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "flipped": lambda path: path.write_bytes(path.read_bytes().replace(b"loss", b"lost")),
    "missing": lambda path: path.unlink(),
    "record emptied": lambda path: path.with_name("checkpoint.json").write_text(""),
    "record missing": lambda path: path.with_name("checkpoint.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(start, damage, capsys):
    DAMAGES[damage](state_file(train(start(), 3, 2, 1), 3))
    xp = start()
    assert xp.checkpoints.load_latest() == {"loss": 2}
    assert "Falling back to" in capsys.readouterr().err
    assert kept(train(xp, 0)) == ["2", "3.damaged", "4"] and losses(xp) == [3, 2, 0]


def test_when_all_are_damaged_every_start_fails_and_changes_nothing(start):
    xp = train(start(), 2, 1)
    for number in (1, 2):
        state_file(xp, number).write_bytes(b"")
    for _ in range(2):
        with pytest.raises(XPError, match="every checkpoint is damaged"):
            start().checkpoints.load_latest()
    assert kept(xp) == ["1", "2"] and losses(xp) == [2, 1]


def test_a_checkpoint_from_a_later_release_is_refused(start):
    state_file(train(start(), 2, 1), 2).with_name("checkpoint.json").write_text('{"format": 99}')
    with pytest.raises(XPError, match="Upgrade"):
        start().checkpoints.load_latest()


def test_with_no_checkpoint_yet_the_history_starts_again(start):
    start().link.push_metrics({"valid": {"loss": 3}})
    xp = start()
    assert xp.checkpoints.load_latest() is None
    assert (xp.link.history, losses(xp)) == ([], [3])
    assert losses(train(xp, 5)) == [5]


def test_another_xp_or_a_notebook_loads_without_changing_anything(start, monkeypatch):
    parent = train(start(), 3, 2)
    parent.link.push_metrics({"valid": {"loss": 1}})
    start("0123abcd")
    for _ in ("in another XP", "in none"):
        assert XP(parent.dora, parent.sig, [], []).checkpoints.load_latest() == {"loss": 2}
        assert losses(parent) == [3, 2, 1]
        monkeypatch.delenv("XP_ATTEMPT", raising=False)


class Killed(Exception):
    pass


METRICS = {
    "the row": lambda row: row,
    "a part of the row": lambda row: {"score": row["valid"]["loss"]},
    "none": lambda row: None,
}
LOOPS = [
    *[("push save", 1, metrics, False) for metrics in METRICS],
    *[("push save", 3, metrics, False) for metrics in METRICS],
    ("push save save", 1, "the row", False),
    ("push save save", 1, "none", False),
    ("push save", 1, "the row", True),
    ("save push", 1, "the row", False),
    ("save push", 1, "the row", True),
    ("save push", 1, "a part of the row", False),
    ("save push", 1, "none", False),
    ("save push", 3, "the row", False),
]


@pytest.mark.parametrize(("order", "save_every", "metrics", "constant"), LOOPS)
def test_after_kills_at_any_point_each_step_shows_once(start, order, save_every, metrics, constant):
    rows = [{"valid": {"loss": 0.5 if constant else 1 / n, "unit": "dB"}} for n in range(1, 8)]

    def program(xp, calls_left):
        for step in range(xp.checkpoints.load_latest() or 0, len(rows)):
            for call in order.split():
                # A row that was neither pushed nor given to `save` cannot be brought back.
                if calls_left <= 0 and (call == "save" or order != "save push" or whole):
                    raise Killed
                calls_left -= 1
                if call == "push":
                    xp.link.push_metrics(rows[step])
                elif step % save_every == 0:
                    xp.checkpoints.save(step + 1, METRICS[metrics](rows[step]))

    whole = metrics == "the row"
    for first in range(10):
        sig = f"{first:08}"
        for calls in (first, first % 4 + 1):
            with suppress(Killed):
                program(start(sig), calls)
        program(xp := start(sig), math.inf)
        assert History(xp.history).rows() == rows, f"killed after {first} calls"


def test_a_later_row_that_shares_a_value_with_the_checkpoint_is_still_dropped(start):
    xp = start()
    xp.link.push_metrics({"epoch": 0, "loss": 0.5})
    xp.checkpoints.save("state", {"epochs_done": 1})
    xp.link.push_metrics({"epoch": 1, "loss": 0.4})
    (xp := start()).checkpoints.load_latest()
    assert xp.link.history == [{"epoch": 0, "loss": 0.5}]


def test_a_kill_in_mid_save_leaves_the_checkpoint_before_and_needs_no_torch(start):
    xp = start()
    script = """
        class Fatal:
            def __reduce__(self):
                print("torch" in sys.modules, flush=True)
                os.kill(os.getpid(), 9)
        xp.checkpoints.save("first")
        xp.checkpoints.save([b"x" * 200_000, Fatal()])
    """
    with python(xp, script) as process:
        assert process.communicate()[0] == "False\n" and process.returncode == -9
    assert len(kept(xp)) == 2
    xp = start()
    assert xp.checkpoints.load_latest() == "first"
    assert kept(train(xp, 1)) == ["1", "2"]


@pytest.mark.parametrize("imports", ["pass", pytest.param("import torch", marks=pytest.mark.slow)])
def test_a_save_that_the_disk_cuts_short_says_so_and_deletes_nothing(start, imports):
    xp = train(start(), 2, 1)
    script = f"""
        {imports}
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        try:
            xp.checkpoints.save(b"x" * 200_000)
        except XPError as error:
            print(error)
    """
    with python(xp, script) as process:
        assert process.communicate()[0].startswith("cannot write")
    assert kept(xp) == ["1", "2"]


def test_a_late_rank_loads_what_rank_0_loaded_and_writes_nothing(start):
    train(start(), 3)
    xp = start()
    assert xp.checkpoints.load_latest() == {"loss": 3}
    train(xp, 2)
    script = """
        print(xp.checkpoints.load_latest(), len(xp.link.history), xp.checkpoints.save("rank 1"))
    """
    with python(xp, script, RANK="1", WORLD_SIZE="2") as process:
        assert process.communicate()[0] == "{'loss': 3} 1 None\n"
    assert kept(xp) == ["1", "2"] and losses(xp) == [3, 2]


def test_a_waiting_rank_learns_that_rank_0_found_nothing_intact(start):
    state_file(train(start(), 3), 1).unlink()
    xp = start()
    script = """
        try:
            xp.checkpoints.load_latest()
        except XPError as error:
            print(error)
    """
    with python(xp, script, RANK="1", WORLD_SIZE="2") as process:
        with pytest.raises(XPError):
            xp.checkpoints.load_latest()
        assert process.communicate()[0].startswith("every checkpoint is damaged")


def save_all(xp, metric, values):
    for value in values:
        xp.checkpoints.save(value, {metric: value})
    return sorted(state_in(folder) for folder in xp.checkpoints.folder.glob("0*"))


def state_in(folder):
    return checkpoint_files.load(folder, checkpoint_files.read_record(folder))


@pytest.mark.parametrize(
    "metric, mode, kept",
    [("acc", None, [5, 9]), ("loss", None, [1, 5]), ("acc", "min", [1, 5]), ("q", "max", [5, 9])],
)
def test_the_best_goes_by_mode_or_else_by_the_name(start, metric, mode, kept):
    xp = start()
    xp.checkpoints.keep(last=1, best=1, metric=metric, mode=mode)
    assert save_all(xp, metric, [3, 9, 1, 4, 5]) == kept
    assert {xp.checkpoints.load_best(), 5} == set(kept)


def test_with_no_direction_both_ends_are_kept_and_none_is_called_best(start):
    xp = start()
    xp.checkpoints.keep(last=1, best=1, metric="score")
    assert save_all(xp, "score", [3, 9, 1, 4, 5]) == [1, 5, 9]
    with pytest.raises(XPError, match="mode='max' to `keep`"):
        xp.checkpoints.load_best()


def test_a_misspelt_metric_deletes_no_checkpoint(start):
    xp = start()
    xp.checkpoints.keep(last=1, best=1, metric="val_acc")
    assert save_all(xp, "valid_acc", [3, 9, 1]) == [1, 3, 9]


def test_an_attempt_that_saves_before_it_calls_keep_leaves_the_best(start):
    xp = start()
    xp.checkpoints.keep(last=1, best=1, metric="acc")
    save_all(xp, "acc", [9, 1])
    assert save_all(start(), "acc", [2, 3]) == [3, 9]
