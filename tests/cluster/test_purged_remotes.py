"""A pulled copy may be the only one left, so no pull deletes from it."""

import json
import os
import shutil
from itertools import count
from types import SimpleNamespace

import pytest
from laptop import Laptop

from dora_like.history.reader import History
from dora_like.registry.states import State
from dora_like.remote.copies import Seen
from dora_like.remote.inventory import Inventory, Listed, stamp
from dora_like.remote.pull import _Pull

SIG = "11304c31"


class Remote:
    """One XP whose files are written here, and pulled with no cluster."""

    has_logs = True  # A job of the last release writes only history.jsonl.

    def __init__(self, root):
        self.top, self.laptop = root / "there", root / "here"
        self.folder, self.copy = self.top / "xps" / SIG, self.laptop / "xps" / SIG
        self.clock, self.attempt, self.state = count(10**9), 0, State.NEW

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (now := next(self.clock), now))

    def record(self, name, **fields):
        self.write(f".xp/attempts/{self.attempt}/{name}", json.dumps({"format": 1, **fields}))

    def start(self, token):
        self.attempt, self.state = self.attempt + 1, State.RUNNING
        self.started = {"token": token, "started": next(self.clock)}
        self.record("start.json", **self.started)

    def train(self, epochs, run="a"):
        """It keeps one checkpoint, and writes its model again at every epoch."""
        for epoch in epochs:
            history = self.folder / "history.jsonl"
            rows = history.read_text().splitlines(True)[: epoch - 1] if epoch > 1 else []
            row = f'{{"{run}": {epoch}, "xp.step": {epoch}}}\n'
            self.write("history.jsonl", "".join(rows) + row)
            if self.has_logs:
                log = self.folder / f".xp/history.{self.attempt}.{SIG}-{self.attempt}.jsonl"
                self.write(log, (log.read_text() if log.exists() else "") + row)
            shutil.rmtree(self.folder / "checkpoints", ignore_errors=True)
            self.write(f"checkpoints/{epoch}", run)
            self.write("model.txt", f"{run}{epoch}")

    def end(self, requeued=False):
        absorbed = {"start": self.started, "ended": next(self.clock)} if self.absorbs else {}
        self.record("outcome.json", requeued=requeued, **absorbed)
        if self.absorbs:
            (self.folder / f".xp/attempts/{self.attempt}/start.json").unlink()
        self.state = State.PENDING if requeued else State.COMPLETED

    def run(self, token, epochs, run="a"):
        self.start(token)
        self.train(epochs, run)
        self.end()

    def pull(self, checkpoints=True):
        def rsync(_enter, names, *flags):
            for name in names:
                os.makedirs(os.path.dirname(flags[-1] + name), exist_ok=True)
                shutil.copy2(self.top / name, flags[-1] + name)
            return 0, ""

        listed = Listed(Seen(self.state), {}, {})
        for path in filter(stamp, self.folder.rglob("*")):
            name = str(path.relative_to(self.top))
            if "/.xp/" in name or "/history" in name:
                listed.files[name] = stamp(path)
            elif checkpoints:
                listed.checkpoints[name] = stamp(path)
        inventory = Inventory(str(self.top), "xps", "history.json", {}, {}, {SIG: listed})
        connection = SimpleNamespace(rsync=rsync, remote=SimpleNamespace(name="big"))
        _Pull(self.laptop, inventory, checkpoints).run(connection)

    def copies(self):
        """Return the model, the number of rows and the checkpoints of each, the current first."""
        return [
            (
                (folder / "model.txt").read_text(),
                len((folder / "history.jsonl").read_text().splitlines()),
                sorted(os.listdir(folder / "checkpoints")),
            )
            for folder in (self.copy, *self.copy.glob("earlier-*"))
        ]


@pytest.fixture(params=[True, False], ids=["outcomes absorb starts", "starts stay"])
def remote(tmp_path, request):
    remote = Remote(tmp_path)
    remote.absorbs = request.param
    return remote


@pytest.mark.parametrize("pulls_between", [True, False])
@pytest.mark.parametrize("run", ["a", "b"])  # With "a", the new history is the old one's beginning.
@pytest.mark.parametrize("purge", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_run_after_a_purge_neither_replaces_nor_joins_the_copy(remote, purge, run, pulls_between):
    remote.run("first", range(1, 10))
    remote.pull()
    for name in (f".xp/history.1.{SIG}-1.jsonl", "history.jsonl", "model.txt", "checkpoints/9"):
        purge(remote.folder / name)
    if pulls_between:
        remote.pull()
        assert remote.copies() == [("a9", 9, ["9"])]
    remote.run("second", [1, 2], run)
    for checkpoints in (False, True, True):
        remote.pull(checkpoints)
    assert remote.copies() == [(f"{run}2", 2, ["2"]), ("a9", 9, ["9"])]


def test_a_copy_outlasts_files_that_were_all_emptied_and_then_touched(remote):
    remote.run("first", [1, 2])
    remote.pull()
    for _ in range(2):
        for path in list(filter(stamp, remote.folder.rglob("*"))):
            remote.write(path, "")
        remote.pull()
        assert remote.copies() == [("a2", 2, ["2"])]


def test_a_finished_model_is_kept_once_when_its_xp_trains_on(remote):
    remote.run("first", [1, 2])
    remote.pull()
    remote.start("second")
    for epoch in (3, 4):
        remote.train([epoch])
        remote.pull(checkpoints=False)
        remote.pull()
    assert remote.copies() == [("a4", 4, ["3", "4"]), ("a2", 3, ["2"])]


def test_pulls_of_a_running_xp_set_nothing_aside_even_across_a_requeue(remote):
    remote.start("job")
    for epoch in (1, 2, 3):
        remote.train([epoch])
        remote.pull()
    remote.end(requeued=True)
    remote.start("job")
    remote.train([3, 4], "b")
    remote.end()
    remote.pull()
    assert remote.copies() == [("b4", 4, ["1", "2", "3", "4"])]


def test_a_view_that_a_resume_has_shortened_is_replaced_and_the_logs_keep_its_rows(remote, capsys):
    remote.start("job")
    remote.train([1, 2, 3])
    remote.pull()
    remote.end(requeued=True)
    remote.start("job")
    remote.train([2])
    remote.pull()
    assert [rows for _, rows, _ in remote.copies()] == [2] and not capsys.readouterr().err
    history = History(remote.copy / "history.json")
    assert history.rows() == [{"a": 1}, {"a": 2}] and len(history.logs()) == 2


@pytest.mark.parametrize("is_converted", [True, False])
def test_rows_from_before_logs_are_replaced_only_once_a_log_has_them(remote, is_converted):
    remote.has_logs = False
    remote.start("job")
    remote.train([1, 2, 3])
    remote.pull()
    remote.end(requeued=True)
    remote.start("job")
    remote.has_logs = is_converted
    if is_converted:
        remote.write(".xp/history.0.converted.jsonl", (remote.folder / "history.jsonl").read_text())
    remote.train([2], "b")
    remote.pull()
    assert [rows for _, rows, _ in remote.copies()] == ([2] if is_converted else [2, 3])


def test_a_pull_without_checkpoints_warns_if_those_of_the_copy_are_behind(remote, capsys):
    remote.start("job")
    remote.train([1])
    remote.pull()
    remote.pull(checkpoints=False)
    assert "brings the new ones" not in capsys.readouterr().err
    remote.train([2])
    remote.pull(checkpoints=False)
    assert "--checkpoints brings the new ones" in capsys.readouterr().err


def test_a_pull_keeps_what_a_purge_deleted_and_what_a_new_run_replaced(tmp_path, cluster):
    laptop = Laptop(tmp_path / "project", cluster)
    laptop.train().grid("launcher(seed=1)\nlauncher(seed=2)")
    whole, part = (row["sig"] for row in laptop.on_json("grid", "g", "-i", "0.02"))
    laptop.on("tag", whole, "paper")
    laptop.xp("pull", "big", "--checkpoints")
    before, copy = laptop.json("ls", "g"), laptop.outputs / "remotes/big"
    assert [row["steps"] for row in before] == [2, 2]

    registry = laptop.there / "outputs"
    kept = registry / f"xps/{part}/.xp"
    for path in list(registry.rglob("*")):
        if (path.is_symlink() or path.is_file()) and (
            kept not in path.parents or path.suffix == ".jsonl"
        ):
            path.unlink()
    assert "The work of 2 XPs" in laptop.xp("pull", "big").stderr
    assert laptop.json("ls", "g") == before

    laptop.write("proj/train.py", (laptop.root / "proj/train.py").read_text().replace("1 /", "2 /"))
    laptop.on("run", "--", "--seed=1")
    laptop.xp("pull", "big")
    [earlier] = copy.glob(f"xps/{whole}/earlier-*")
    assert '"loss": 0.6' in (earlier / "history.jsonl").read_text() and (earlier / "step").exists()
    [row] = laptop.json("ls", whole)
    assert (row["metrics"], row["tags"]) == ({"train.loss": 1.1}, ["paper"])
    assert not (copy / f"xps/{whole}/step").exists()


def test_a_pull_brings_earlier_runs(tmp_path, cluster):
    laptop = Laptop(tmp_path / "project", cluster)
    laptop.train().on("run", "--", "--seed=1")
    laptop.write("proj/train.py", (laptop.root / "proj/train.py").read_text().replace("1 /", "2 /"))
    laptop.on("run", "--rerun", "--", "--seed=1")
    laptop.xp("pull", "big")
    [new] = laptop.json("ls")
    rows = laptop.json("ls", f"{new['sig'][:4]}@1", new["sig"])
    assert [row["metrics"]["train.loss"] for row in rows] == [0.6, 1.1]
    assert [row["arguments"] for row in rows] == [
        {"remote": "big", "run": run} for run in (1, "current")
    ]
    assert f"are {new['sig']}@1." in laptop.xp("ls", f"{new['sig']}@2", code=1).stderr
