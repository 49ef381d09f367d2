"""What users stored with any release opens whole, in another folder and with no Slurm."""

import json
import sys

import pytest
from harness import TESTS, states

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
    assert states(project.submit()) == ["PENDING"] * 2
    project.run("scontrol", "release", job_id)
    rows = project.finish("--check")
    assert [(r["job_id"], r["attempts"]) for r in rows] == [(f"{job_id}_0", 1), (f"{job_id}_1", 2)]
    assert len(project.events("end", rows[0]["sig"])) == 4


@pytest.mark.parametrize("path", QUEUED, ids=lambda path: path.name)
def test_pickles_that_an_earlier_release_wrote_load(project, path):
    unpack_queued(project, path)
    script = """if True:
        import pickle, dora_like, proj.train
        things = pickle.load(open("things.pkl", "rb"))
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
    assert_shown_as(project, recorded["info"])

    attempts = {row["sig"]: row["attempts"] for row in listed}
    for grid in project.root.glob("grids/*.py"):
        rows = project.finish("--check", name=grid.stem)
        assert rows and all(row["attempts"] == attempts[row["sig"]] for row in rows)
    script = """if True:
        import pickle, dora_like, proj.train
        things = pickle.load(open("things.pkl", "rb"))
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
