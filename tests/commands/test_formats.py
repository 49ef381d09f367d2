"""What users stored with any release opens whole, in another folder and with no Slurm."""

import importlib
import io
import json
import os
import pickle
import shutil
import sys

import pytest
from editable import KINDS, Editable
from harness import TESTS, states

import dora_like
from dora_like import DoraConfig, env
from dora_like.attempt import claim
from dora_like.registry import format1, records
from dora_like.registry.attempts import Outcome
from dora_like.registry.store import Registry
from dora_like.runtime.xp import read_xp

REGISTRIES = sorted(TESTS.glob("fixtures/format-*.tar.gz"))
QUEUED = sorted(TESTS.glob("fixtures/queued-*.tar.gz"))
RELEASES = sorted(TESTS.glob("fixtures/release-*.tar.gz"))
# These depend on where and when the fixture is unpacked.
OF_THE_PLACE = ("folder", "log", "code", "earlier", "command")


def assert_shown_as(project, recorded):
    for then in recorded:
        now = project.json("info", "--sig", then["sig"], "--metrics")
        attempts = zip(now["attempt_list"], then.pop("attempt_list"), strict=True)
        assert all(ours.items() >= theirs.items() for ours, theirs in attempts)
        kept = {key: value for key, value in then.items() if key not in OF_THE_PLACE}
        assert {key: now[key] for key in kept} == kept
        project.xp("info", "--sig", then["sig"], "--log")


@pytest.mark.slow
@pytest.mark.parametrize("path", REGISTRIES, ids=lambda path: path.name)
def test_a_stored_registry_opens_whole_and_its_xps_resume(project, path):
    project.run("tar", "-xzf", path, "--no-same-owner")
    recorded = json.loads((project.root / "expected.json").read_text())
    assert {row["sig"] for row in project.json("ls")} == {row["sig"] for row in recorded}
    assert_shown_as(project, recorded)

    rows = project.finish()
    assert states(rows) == ["COMPLETED", "STOPPED", "FAILED", "COMPLETED"]
    assert [row["attempts"] for row in rows] == [1, 1, 1, 1]
    # From step 0 it would fail again, so this passes only by resuming from the stored checkpoint.
    project.xp("run", "--sig", rows[2]["sig"], "--", "--fail_at=0")
    assert project.info(rows[2]["sig"])["steps"] == 3


def unpack_queued(project, path):
    project.run("tar", "-xzf", path, "--no-same-owner")
    fill_in_paths(project)


def fill_in_paths(project):
    for file in [*project.root.glob("*.sh"), *project.outputs.rglob("*.json")]:
        text = file.read_text().replace("@PYTHON@", sys.executable)
        file.write_text(text.replace("@ROOT@", str(project.root)))


@pytest.mark.parametrize("path", QUEUED, ids=lambda path: path.name)
def test_a_job_that_an_earlier_release_queued_runs_and_requeues(slurm_project, path):
    project = slurm_project
    unpack_queued(project, path)
    job_id = project.run("sbatch", "--parsable", "queued.sh").stdout.strip()
    [receipt] = project.outputs.glob("tickets/*/receipt.json")
    receipt.write_text(json.dumps({**json.loads(receipt.read_text()), "ids": [job_id]}))
    assert states(queued := project.submit()) == ["PENDING"] * 2
    assert "an earlier release sent" in project.xp("run", "-f", queued[0]["sig"], code=1).stderr
    project.run("scontrol", "release", job_id)
    rows = project.finish("--check")
    assert [(r["job_id"], r["attempts"]) for r in rows] == [(f"{job_id}_0", 1), (f"{job_id}_1", 2)]
    assert len(project.events("end", rows[0]["sig"])) == 4


@pytest.mark.parametrize("path", QUEUED, ids=lambda path: path.name)
def test_pickles_that_an_earlier_release_wrote_load(project, path):
    unpack_queued(project, path)
    script = """if True:
        import pickle
        things = pickle.load(open("things.pkl", "rb"))
        import dora_like, proj.train
        xp = things["xp"]
        assert things["main"] is proj.train.main and type(things["plain"]) is dora_like.XP
        assert isinstance(xp, dora_like.XP) and xp.cfg.lr == things["cfg"].lr == 0.5
        assert xp.link.history == [{"loss": 0.5}] and xp.checkpoints.save
        assert xp.sig == proj.train.main.get_xp(xp.argv).sig
    """
    project.run(sys.executable, "-c", script)


def unpack_release(project, path, part):
    project.run("tar", "-xzf", path, "--no-same-owner", "--strip-components=1", part)
    fill_in_paths(project)


@pytest.mark.slow
@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.name)
def test_all_that_a_release_stored_reads_the_same_and_runs_nothing_again(project, path):
    unpack_release(project, path, "ended")
    recorded = json.loads((project.root / "expected.json").read_text())
    listed = project.json("ls")
    for now, then in zip(listed, recorded["ls"], strict=True):
        assert now.items() >= then.items()
    earlier = {then["sig"]: len(then["earlier"]) for then in recorded["info"] if then["earlier"]}
    assert earlier and earlier == {sig: len(project.info(sig)["earlier"]) for sig in earlier}
    for sig in earlier:
        run = project.info(f"{sig}@1")
        assert (run["state"], run["problems"]) == ("COMPLETED", []) and os.path.exists(run["log"])
        assert len(project.json("info", f"{sig}@1", "-m")["history"]) == run["steps"] > 0
    assert_shown_as(project, recorded["info"])

    attempts = {row["sig"]: row["attempts"] for row in listed}
    for grid in project.root.glob("grids/*.py"):
        rows = project.finish("--check", name=grid.stem)
        assert rows and all(row["attempts"] == attempts[row["sig"]] for row in rows)
    script = """if True:
        import pickle
        things = pickle.load(open("things.pkl", "rb"))
        import dora_like, proj.train
        xp = things["xp"]
        assert things["main"] is proj.train.main and type(things["plain"]) is dora_like.XP
        assert isinstance(xp, dora_like.XP) and xp.cfg.lr == things["cfg"].lr == 0.5
        assert [row["epoch"] for row in things["link"].history] == [1, 2, 3, 4]
        assert proj.train.main.get_xp_from_sig(xp.sig).checkpoints.load_latest() == 4
    """
    project.run(sys.executable, "-c", script)


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.name)
def test_a_job_a_pack_and_a_search_that_a_release_queued_all_finish(slurm_project, path):
    project = slurm_project
    unpack_release(project, path, "queued")
    job_ids = []
    for receipt in project.outputs.glob("tickets/*/receipt.json"):
        sent = project.run("sbatch", "--parsable", f"{receipt.parent.name}.sh")
        job_ids.append(sent.stdout.strip())
        receipt.write_text(json.dumps({**json.loads(receipt.read_text()), "ids": job_ids[-1:]}))
    project.run("scontrol", "release", ",".join(job_ids))
    for name, count in {"job": 1, "pack": 3, "search": 3}.items():
        rows = project.finish("--check", name=name)
        assert [(row["attempts"], row["steps"]) for row in rows] == [(1, 4)] * count
        assert {row["job_id"] for row in rows} <= set(job_ids)


WAITING_PROGRAM = """
import argparse, os, pathlib, time
import dora_like

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=int, default=0)

@dora_like.argparse_main(parser)
def main():
    xp = dora_like.get_xp()
    (xp.folder / "ran_on").write_text(dora_like.__file__)
    while xp.cfg.lr and not pathlib.Path(os.environ["SCRATCH"], "gate").exists():
        time.sleep(0.02)
    for epoch in range(4):
        xp.link.push_metrics({"loss": xp.cfg.lr + 1})
        xp.checkpoints.save(epoch)
"""


@pytest.mark.slow
def test_jobs_that_run_a_releases_code_go_on_beside_todays_commands(slurm_project):
    """The fixture is `git archive` of that release, without its dashboard and its HTML page."""
    project = slurm_project.train(WAITING_PROGRAM)
    shutil.unpack_archive(
        TESTS / "fixtures/code-e033826.tar.xz", release := project.scratch / "old"
    )
    stopping = 'launcher.early_stop_("loss", grace=2, factor=2)(lr=1)'
    grids = {
        "job": stopping,
        "pack": "launcher.pack_(slots=1, jobs=1)\nfor lr in (2, 3, 4): launcher(lr=lr)",
        "search": 'launcher.search({"lr": range(10, 20)}, metric="loss", trials=2, parallel=1)',
    }
    sigs = {}
    for name, body in grids.items():
        project.grid(body, name)
        rows = project.submit(name=name, env={"PYTHONPATH": str(release)})
        sigs[name] = [row["sig"] for row in rows]
    for first, *_ in sigs.values():
        project.wait_for(first, "RUNNING")

    # Today's code rewrites the rules of early stopping, adds a rival, and cancels a pack's member.
    project.grid(f"{stopping}\nlauncher(lr=0)", "job")
    rival = project.submit(name="job")[1]["sig"]
    assert [states(project.submit(name=name))[0] for name in grids] == ["RUNNING"] * 3
    project.xp("cancel", cancelled := sigs["pack"][1])
    project.wait_for(rival, "COMPLETED")
    project.json("ls")
    project.open_gate()

    ended = {name: project.finish(name=name, code=None) for name in grids}
    assert {name: states(rows) for name, rows in ended.items()} == {
        "job": ["STOPPED", "COMPLETED"],
        "pack": ["COMPLETED", "CANCELLED", "COMPLETED"],
        "search": ["COMPLETED", "COMPLETED"],
    }, project.logs()
    for row in (row for rows in ended.values() for row in rows):
        assert row["attempts"] == (row["sig"] != cancelled)
        if row["sig"] not in (cancelled, rival):
            ran_on = project.outputs / "xps" / row["sig"] / "ran_on"
            assert ran_on.read_text().startswith(str(release))


def test_todays_last_step_exports_the_rows_that_a_releases_code_wrote(tmp_path, monkeypatch):
    monkeypatch.setenv(env.ATTEMPT.name, "")
    registry, folder = Registry(DoraConfig(dir=tmp_path)), tmp_path / "xps/97d170e1"
    attempt = claim.take(registry, folder.name, claim.new_start([], {}))
    (folder / "history.jsonl").write_text('{"loss": 2}\n{"loss": 1}\n')
    claim.release(registry, attempt, Outcome("completed"))
    assert json.loads((folder / "history.json").read_text()) == [{"loss": 2}, {"loss": 1}]


def test_every_moved_name_leads_to_one_that_exists():
    for old, new in format1.MOVED.items():
        module, _, name = f"dora_like.{old}".partition(":")
        home, _, new_name = f"dora_like.{new}".partition(":")
        stand_in, today = importlib.import_module(module), importlib.import_module(home)
        assert not getattr(stand_in, "__file__", None), f"{module} exists, so its row is unused"
        assert not name or getattr(stand_in, name) is getattr(today, new_name)


def load_noting_our_names(thing):
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("dora_like"):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickle.dumps(thing))).load(), names


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_pickle_holds_only_public_names(tmp_path, kind):
    program = Editable(tmp_path, kind).edit({"width": 1}, aug="flip")
    [found] = program.grid({"width": 2})
    for xp in (found, read_xp(program.main.registry, found.sig)):
        loaded, names = load_noting_our_names(xp)
        assert names <= {f"dora_like.{name}" for name in dora_like.__all__}
        assert (loaded.sig, loaded.folder, loaded.origin) == (xp.sig, xp.folder, xp.origin)
        assert loaded.cfg == xp.cfg and loaded.cfg.width == 2
        assert kind != "hydra" or loaded.cfg.aug.flip == 1
    assert load_noting_our_names(program.main) == (program.main, {"dora_like._import_main"})


def test_a_config_of_the_first_release_reads_as_what_its_xp_ran_with(tmp_path):
    program = Editable(tmp_path, "argparse").edit({"width": 1})
    registry, sig = program.main.registry, program.sig()
    values, resolved = {"a": "${b}", "gained": "${b}"}, {"a": 1, "gained": 1}
    old = {"format": 1, "argv": [], "delta": [], "values": values, "resolved": resolved}
    with open(registry.own_file(sig, "config.json"), "w") as file:
        json.dump({**old, "added": ["gained"], "removed": {"lost": 2}}, file)
    config = records.read_config(registry, sig)
    assert config.values == {"a": "${b}", "lost": 2}
    assert config.all_resolved() == {"a": 1, "lost": 2}
