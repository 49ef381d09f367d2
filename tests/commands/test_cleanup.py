import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from bench.results import add_job
from harness import XP, wait_until
from sweeps import add, add_dora_folder, small_sweep

from dora_like.registry import codes, files, grids, jobs
from dora_like.registry.attempts import Outcome, Start, create_attempt
from dora_like.shepherd import cleanup


@pytest.fixture
def sweep(project):
    project.registry, sigs = small_sweep(project)
    return sigs


def run_elsewhere(registry, sig, argv=()):
    create_attempt(registry, sig, 1, Start("far-away", 1, "", list(argv), {}))


def add_snapshot(registry, name):
    folder = f"{registry.dir}/codes/{name}"
    files.write_record(f"{folder}/{codes.RECORD}", {"place": "", "digest": name})
    return folder


def planned(project, *args):
    items = project.json(*args)["items"]
    return {os.path.relpath(item["path"], project.outputs) for item in items}


def saving_project(project):
    toy = (project.train().root / "proj/train.py").read_text()
    project.train(toy + "\nmain.dora.git_save = True\n").write(".gitignore", "outputs\n*.pyc\n")
    project.run("git", "init", "-q")
    return project


def test_rm_shows_the_size_and_asks_first(project, sweep):
    folder = project.outputs / "xps" / sweep["base"]
    (folder / "weights").write_bytes(bytes(2_000_000))
    (folder / "data").symlink_to(project.write("dataset/precious", "x").parent)
    refused = project.xp("rm", sweep["base"], code=1)
    assert f"2 MB  xp         {sweep['base']}  COMPLETED" in refused.stdout
    assert "--yes" in refused.stderr and "The grid g lists" in refused.stderr
    project.xp("rm", sweep["base"], "--dry_run", "--yes")
    assert folder.exists()
    project.xp("rm", sweep["base"], input="y\n")
    assert not folder.exists() and (project.root / "dataset/precious").exists()
    assert len(project.json("ls", "g")) == len(os.listdir(project.outputs / "xps")) == 4


def test_rm_passes_over_a_folder_that_is_no_grid(project, sweep):
    (project.outputs / "grids" / "a copy").mkdir()
    project.xp("rm", sweep["base"], "--yes")
    assert sweep["base"] not in grids.members(project.registry, "g")


def test_rm_of_a_grid_keeps_what_another_grid_uses(project, sweep):
    child = add(project.registry, init=f"outputs/xps/{sweep['overfit']}/best.th")
    grids.write_grid(project.registry, "other", grids.Grid([sweep["base"], child]))
    assert project.json("rm", "g", "--yes")["kept"] == {
        sweep["base"]: "the grid other uses it",
        sweep["overfit"]: f"XP {child} needs it",
    }
    project.xp("rm", "g", "other", "--yes")
    assert project.json("ls") == [] and grids.names(project.registry) == []


def test_nothing_that_an_unknown_xp_needs_is_deleted(project, sweep):
    registry = project.registry
    grandparent, parent, teacher, idle = (add(registry, seed=seed) for seed in range(5, 9))
    start = add(registry, init=grandparent)
    unknown = add(registry, init=start)
    ticket = add_job(registry, {unknown: []})
    code = add_snapshot(registry, "a" * 20)
    job = replace(jobs.job_of(ticket, 0), parents={parent: ""}, code=code, cluster="far-away")
    jobs.write_job(registry, unknown, replace(job, excluded={"teacher": teacher[:6]}))
    for sig in (unknown, start, grandparent, parent, teacher):
        assert "Nothing was deleted" in project.xp("rm", idle, sig, "--yes", code=1).stderr
    assert planned(project, "gc", "--unlisted", "--yes") == {f"xps/{idle}"}
    assert os.path.exists(code) and os.path.exists(ticket.path)


def test_gc_takes_only_what_is_ours_and_unused(project, sweep):
    registry, outputs = project.registry, project.outputs
    unlisted = add(registry, lr=9)
    token = add_job(registry, {unlisted: [Outcome("completed")]}).token
    os.symlink(add_snapshot(registry, "b" * 20), outputs / "xps" / unlisted / "code")
    add_snapshot(registry, "c" * 20)
    add_dora_folder(registry, "abcd1234", ["lr=3"], [1])
    theirs = [f"codes/{'d' * 40}/a.py", "arrays/p_array_12/1_0_log.out", "cache/mine", "xps/.a.tmp"]
    for name in (*theirs, "cache/twins.json"):
        os.utime(project.write(f"outputs/{name}", "x"), (0, 0))
    old, young = (files.temporary_name(outputs / "xps" / sweep["base"] / "a") for _ in "12")
    for path in (old, young):
        Path(path).touch()
    os.utime(old, (0, 0))
    first = {f"codes/{'c' * 20}", "cache/twins.json", os.path.relpath(old, outputs)}
    assert planned(project, "gc", "--yes") == first
    assert planned(project, "gc", "--unlisted", "--yes") == {
        f"xps/{unlisted}", f"codes/{'b' * 20}", f"tickets/{token}", f"arrays/{token}",
    }  # fmt: skip
    assert planned(project, "gc", "--unlisted", "--yes") == set()
    assert all((outputs / name).exists() for name in (*theirs, young, "xps/abcd1234"))
    assert planned(project, "rm", "abcd1234", "--yes") == {"xps/abcd1234"}


def test_gc_keeps_a_dora_folder_that_has_got_its_record(project):
    project.train().grid("launcher(lr=3)")
    [row] = project.submit("--dry_run")
    folder = project.outputs / "xps" / row["sig"]
    shutil.rmtree(folder / ".xp")
    (folder / "checkpoint.th").touch()
    project.info(row["sig"])
    assert (folder / ".xp/record.json").exists()
    assert list(project.json("gc", "--unlisted", "--yes")["kept"]) == [row["sig"]]


def test_gc_keeps_the_ticket_that_a_damaged_job_is_recovered_from(project, sweep):
    sig = add(project.registry, lr=9)
    ticket = add_job(project.registry, {sig: []})
    Path(project.registry.own_file(sig, "job.json")).write_text("")
    assert planned(project, "gc", "--yes") == set()
    Path(ticket.path).write_text("")
    assert planned(project, "gc", "--yes") == set()


def test_an_xp_that_starts_while_the_question_waits_is_spared(project, sweep):
    registry, sig = project.registry, add(project.registry, lr=9)

    def plan(survey):
        return cleanup.plan_rm(survey, [sig], [])

    agreed = plan(cleanup.Survey(registry))
    run_elsewhere(registry, sig)
    assert agreed.items and cleanup.delete(registry, agreed, plan) == []
    assert os.path.isdir(registry.folder(sig))


@pytest.mark.parametrize("holder", ["run", "job", "waiting job", "damaged"])
def test_force_gives_up_what_cannot_be_checked_from_here(project, sweep, holder):
    registry, sig = project.registry, add(project.registry, lr=9)
    if holder == "run":
        run_elsewhere(registry, sig)
    else:
        ticket = add_job(registry, {sig: []})
        job = jobs.job_of(ticket, 0)
        jobs.write_job(registry, sig, job if holder == "damaged" else replace(job, cluster="far"))
        if holder != "waiting job":
            start = Start("far", 1, "", [], {}, token=ticket.token, backend="local")
            attempt = create_attempt(registry, sig, 1, start)
        if holder == "damaged":
            Path(attempt.folder, "start.json").write_text("")
    assert "use `xp cancel --force`" in project.xp("cancel", sig, code=1).stderr
    assert project.info(sig)["state"] == "UNKNOWN"
    [row] = project.json("cancel", sig, "--force")
    assert (row["state"], row["cancelled"]) == ("CANCELLED", True)
    project.xp("rm", sig, "--yes")


@pytest.mark.slow
def test_cancel_ends_jobs_and_rm_waits_for_that(either_project):
    project = either_project
    project.grid("for seed in range(3): launcher(gate='gate', seed=seed)")
    first, *others = (row["sig"] for row in project.submit())
    wait_until(lambda: project.events("start", first))
    assert "is RUNNING" in project.xp("rm", first, "--yes", code=1).stderr
    assert planned(project, "gc", "--unlisted", "--yes") <= {"cache/twins.json"}
    assert "Cancelled 1 XP." in project.xp("cancel", first[:6], "--force").stderr
    project.wait_for(first, "CANCELLED")
    assert [row["cancelled"] for row in project.json("cancel", "g")] == [False, True, True]
    for sig in others:
        project.wait_for(sig, "CANCELLED")
    project.xp("rm", "g", "--yes")
    assert project.json("ls") == []


@pytest.mark.slow
def test_cancel_ends_an_xp_run_only_by_its_signature(project):
    project.train().grid("launcher(gate='gate')")
    [row] = project.submit("--dry_run", "--init")
    run = project.start(XP, "run", "--", "--gate=gate")
    wait_until(lambda: project.events("start"))
    assert "goes on" in project.xp("cancel", "g", "--force").stderr
    assert project.info(row["sig"])["state"] == "RUNNING"
    project.xp("cancel", row["sig"])
    assert run.wait(120) != 0 and project.info(row["sig"])["state"] == "CANCELLED"


@pytest.mark.slow
def test_gc_between_a_snapshot_and_its_ticket_loses_no_job(project):
    saving_project(project).grid(f"""
        import subprocess
        from dora_like.versions.snapshots import create

        def then_gc(*args, real=create.snapshot):
            create.snapshot, folder = real, real(*args)
            assert "snapshot" in subprocess.check_output([{XP!r}, "gc", "--yes"], text=True)
            return folder

        create.snapshot = then_gc
        launcher()
    """)
    assert [row["state"] for row in project.finish()] == ["COMPLETED"]


@pytest.mark.slow
def test_gc_keeps_the_snapshot_of_an_xp_run_after_a_second_one_was_refused(project):
    command = ("run", "--git_save", "--", "--gate=gate")
    run = saving_project(project).start(XP, *command)
    wait_until(lambda: project.events("start"))
    [in_use] = (project.outputs / "codes").iterdir()
    project.write("proj/model.py", "DEPTH = 2\n")
    assert "is held by" in project.xp(*command, code=1).stderr
    assert [link.resolve() for link in project.outputs.glob("xps/*/code")] == [in_use]
    assert len([path for path in planned(project, "gc", "--yes") if "codes/" in path]) == 1
    assert in_use.exists()
    (project.scratch / "gate").touch()
    assert run.wait(120) == 0


@pytest.mark.slow
def test_diff_shows_the_code_of_two_snapshots(project):
    saving_project(project).grid("launcher()")
    project.write("proj/model.py", "DEPTH = 1\n")
    [old] = project.finish()
    project.write("proj/model.py", "DEPTH = 2  # \x1b[2J\n")
    project.grid("launcher(lr=1)")
    [new] = project.finish()
    project.xp("gc", "--yes")
    lines = project.xp("diff", old["sig"], new["sig"]).stdout.splitlines()
    assert lines[-4:] == [
        "+++ b/proj/model.py",
        "@@ -1 +1 @@",
        "-DEPTH = 1",
        r"+DEPTH = 2  # \x1b[2J",
    ]
