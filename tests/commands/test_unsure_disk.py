"""A shared disk can fail a read, or hide a file for a while."""

import errno
import os

import pytest
from harness import states, wait_until

from dora_like import DoraConfig, XPError, env
from dora_like.attempt import claim
from dora_like.backends.slurm import commands
from dora_like.registry import files
from dora_like.registry.attempts import Attempt, Outcome, Report
from dora_like.registry.store import Registry


@pytest.mark.parametrize("number, message", [(errno.EIO, "cannot read"), (errno.ESTALE, "is held")])
def test_a_read_error_does_not_release_a_claim(tmp_path, monkeypatch, number, message):
    monkeypatch.setenv(env.ATTEMPT.name, "")
    registry, real_open, errors = Registry(DoraConfig(dir=tmp_path)), os.open, [number]
    claim.take(registry, "97d170e1", claim.new_start([], {}))

    def failing_once(path, *args, **options):
        if str(path).endswith("outcome.json") and errors:
            raise OSError(errors.pop(), "injected")
        return real_open(path, *args, **options)

    monkeypatch.setattr(os, "open", failing_once)
    with pytest.raises(XPError, match=message):
        claim.take(registry, "97d170e1", claim.new_start([], {}))


@pytest.mark.parametrize("missed", ["start.json", "rank-0.json", "values.json"])
def test_a_record_that_the_outcome_absorbs_as_it_is_read_is_found(tmp_path, monkeypatch, missed):
    monkeypatch.setenv(env.ATTEMPT.name, "")
    registry, real_open, due = Registry(DoraConfig(dir=tmp_path)), os.open, [missed]
    ending = claim.take(registry, "97d170e1", claim.new_start(["lr=1"], {}))
    ending.report(Report(0, "host", "ok"))
    files.write_record(f"{ending.folder}/values.json", {"values": {"lr": 1}})

    def ending_first(path, *args, **options):
        if due and str(path).endswith(missed):
            due.clear()
            ending.end(Outcome("completed"))
        return real_open(path, *args, **options)

    monkeypatch.setattr(os, "open", ending_first)
    seen = Attempt.read(ending.folder)
    assert seen.start.argv == ["lr=1"] and seen.all_ranks_succeeded() and seen.values() == {"lr": 1}
    assert os.listdir(ending.folder) == ["outcome.json"]


def hide_outcome(project, sig):
    """Make an attempt's folder look as it did before the job's last step."""
    job = f"dora_like.worker .*{project.outputs}"
    wait_until(lambda: project.run("pgrep", "-f", job, code=None).returncode)
    folder = project.outputs / "xps" / sig / ".xp/attempts/1"
    outcome = files.read_record(folder / "outcome.json")
    files.write_record(folder / "start.json", outcome["start"])
    for report in outcome["reports"]:
        files.write_record(folder / f"rank-{report['rank']}.json", report)
    return (folder / "outcome.json").rename(folder / "hidden")


@pytest.mark.slow
def test_a_state_seen_while_the_outcome_was_hidden_is_not_kept(project):
    project.train().grid("""
launcher.slurm_(array_parallelism=1).early_stop_("train.loss").bind_(steps=3)
launcher(lr=1)
launcher(lr=2)
""")
    sig = project.finish()[1]["sig"]
    hidden = hide_outcome(project, sig)
    report = hidden.with_name("rank-0.json").rename(hidden.with_name("hidden report"))
    assert project.info(sig)["state"] == "FAILED"
    report.rename(hidden.with_name("rank-0.json"))  # That is all that a lost last step leaves.
    assert states(project.submit("--retry")) == ["COMPLETED", "STOPPED"]
    assert [one["end"] for one in project.info(sig)["attempt_list"]] == ["stopped"]

    # A run that was stopped does not replace an earlier one, and never will complete.
    assert states(project.finish("--rerun", "--yes")) == ["COMPLETED", "STOPPED"]
    assert f"Keeping {sig}: its new run was stopped early" in project.xp("gc", "--yes").stdout
    assert len(list(project.outputs.glob("xps/.*.earlier1"))) == 1


@pytest.mark.slow
def test_a_parent_whose_last_step_was_lost_lets_its_child_run(project):
    project.train().grid("launcher()")
    hide_outcome(project, project.finish()[0]["sig"])
    project.grid("launcher.after(launcher())(seed=1)")
    assert states(project.finish()) == ["COMPLETED"] * 2
    assert len(project.events("start")) == 2


def test_slurms_settings_are_read_from_included_files_too(tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text("ClusterName=c\nInclude more.conf\n")
    (tmp_path / "more.conf").write_text("PrivateData=jobs,usage\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    assert commands.settings() == {"clustername": "c", "privatedata": "jobs,usage"}
