"""What users see and do once code, data, a package or a parent has changed under a result."""

import csv
import io
import json
import re

import pytest
from browser import chromium
from faults import SMALL
from harness import XP, wait_until

import dora_like
from dora_like.conf import DoraConfig
from dora_like.dashboard import rounds
from dora_like.dashboard.overview import Wish, arrange
from dora_like.registry import ended_cache
from dora_like.registry.store import Registry
from dora_like.report import entries

pytestmark = pytest.mark.slow

TRAIN = """
import argparse, os, pathlib, time
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--of", default="")
parser.add_argument("--gate", default="")
parser.add_argument("--version", default="v1")

@argparse_main(parser)
def main():
    xp = get_xp()
    if xp.cfg.of:
        score = float((xp.folder.parent / xp.cfg.of / "model").read_text())
        return xp.link.push_metrics({"acc": score})
    from .model import Net
    (xp.folder / "model").write_text(str(Net().score()))
    xp.link.push_metrics({"acc": Net().score()})
    while xp.cfg.gate and not pathlib.Path(os.environ["SCRATCH"], xp.cfg.gate).exists():
        time.sleep(0.05)
"""
WHY = "proj/model.py (Net.score) changed"


def set_score(project, score):
    project.write("proj/model.py", f"class Net:\n    def score(self):\n        return {score}\n")


@pytest.fixture
def trained(project):
    set_score(project.train(TRAIN), 0.5)
    return project


def marks(rows):
    return [row["stale"] for row in rows]


def means(project, *words):
    rows = project.json("ls", *words)
    return sorted((row["metrics"]["acc"]["mean"], row["count"], row["stale"]) for row in rows)


def test_every_format_marks_stale_numbers_and_no_mean_mixes_versions(trained, monkeypatch):
    project = trained
    project.grid("for seed in (1, 2): launcher(seed=seed)")
    assert marks(project.finish("--check")) == [False, False]
    set_score(project, 0.9)
    project.grid("for seed in (1, 2, 3): launcher(seed=seed)")
    table = project.xp("grid", "g", "--check", "-i", "0.02", code=1).stdout
    assert f"\n2 XPs are stale: {WHY}\n" in table and "COMPLETED (stale)" in table
    assert "`xp accept g`" in table and "`xp grid g --where stale=true --rerun`" in table
    old, _, new = rows = project.json("ls", "g")
    assert marks(rows) == [True, True, False] and old["version"] != new["version"]
    assert (old["changed"], new["changed"]) == (["proj/model.py"], [])
    project.finish("--check", "--where", "stale=false")

    def ls(*words):
        return project.xp("ls", "g", *words)

    best = ls("--sort", "acc", "--best").stdout
    assert re.findall(r"0\.[59]†?", best)[:6:2] == ["0.9", "0.5†", "0.5†"]
    assert "† from a stale XP" in best and f"2 XPs are stale: {WHY}" in best
    assert ls("--markdown", "-c", "acc").stdout.count("0.5 (stale)") == 2
    latex = ls("--latex", "--mean_over", "seed")
    assert latex.stdout.count(r"\rlap{$^{\dagger}$}") == 1 and "$ Stale: " in latex.stdout
    assert WHY in latex.stderr
    cells = list(csv.DictReader(io.StringIO(ls("--csv").stdout)))
    assert [(row["acc"], row["stale"]) for row in cells][1:] == [("0.5", "True"), ("0.9", "False")]

    # The program has a `version` of its own, so ours is `xp.version`.
    averaged = project.json("ls", "g", "--mean_over", "seed", "--where", "version=v1")
    assert [(r["arguments"], r["count"], r["stale"]) for r in averaged] == [
        ({"xp.version": old["version"]}, 2, True),
        ({"xp.version": new["version"]}, 1, False),
    ]
    [row] = project.json("ls", "--where", f"xp.version={new['version']}")
    assert row["sig"] == new["sig"]
    legend = project.xp("plot", "g", "--mean_over", "seed").stdout
    assert f"version={old['version']} (stale, n=2)" in legend and "(n=1)" in legend

    with chromium() as opened:
        report = opened(project.json("report", "g", "-o", project.scratch / "g.html")["path"])
        assert [row["acc"] for row in report.table("#xps")] == ["0.5†", "0.5†", "0.9"]
        assert [(row["acc"], row["xp.version"]) for row in report.table("#means")] == [
            ("0.9", new["version"]),
            ("0.5 ± 0†", old["version"]),
        ]
        assert f"2 XPs are stale: {WHY}" in report.page.inner_text("#total")

    monkeypatch.chdir(project.root)
    assert list(dora_like.results("g", dir=project.outputs)["stale"]) == [True, True, False]
    steps = dora_like.histories("g", dir=project.outputs)
    assert list(steps["stale"]) == [True, True, False] and steps["xp.version"].nunique() == 2
    info = project.xp("info", old["sig"]).stdout
    assert f"Version    {old['version']}\nStale      {WHY}\n" in info

    project.write(
        "grids/bare.py",
        """
        import treetable as tt
        from dora_like import Explorer

        class Bare(Explorer):
            def get_grid_meta(self): return [tt.leaf("sig")]
            def get_grid_metrics(self): return [tt.leaf("acc", ".2f")]

        explorer = Bare(lambda launcher: launcher(seed=1))
        """,
    )
    assert re.search(r"\(stale\).*0\.50", project.xp("grid", "bare").stdout)

    for command in (["grid", "g"], ["launch", "-f", old["sig"]], ["run", "-f", old["sig"]]):
        refusal = project.xp(*command, "--replace_done", code=1).stderr
        assert WHY in refusal and "--rerun" in refusal
    project.xp("launch", "-f", old["sig"], "--check", code=1)
    assert [row["attempts"] for row in project.json("ls", "g")] == [1, 1, 1]

    redone = project.finish("--where", "stale=true", "--rerun", "--check")
    assert [row["sig"] for row in redone] == [row["sig"] for row in rows[:2]]
    [row] = project.json("ls", "g", "--mean_over", "seed")
    assert (row["arguments"], row["count"], row["stale"]) == ({}, 3, False)
    assert means(project, "g@1", "g", "--mean_over", "seed,run") == [
        (0.5, 2, True),
        (0.9, 3, False),
    ]


def test_children_are_stale_with_their_parents_and_keep_their_parents_versions_apart(trained):
    project = trained
    project.grid("""
        for seed in (1, 2):
            run = launcher(seed=seed)
            launcher.after(run)(of=run.sig)
    """)
    first, child, second, other = (row["sig"] for row in project.finish("--check"))
    set_score(project, 0.9)
    alone = project.xp("ls", child).stdout
    assert f"1 XP is stale: {WHY}; parent {first} is stale" in alone

    # The filters leave only a parent, and its child follows.
    redone = project.finish("--where", "stale=true", "--where", "seed=1", "--rerun", "--check")
    assert [(row["sig"], row["metrics"]["acc"]) for row in redone] == [(first, 0.9), (child, 0.9)]
    children = (child, other, "--mean_over", "seed")
    assert means(project, *children) == [(0.5, 1, True), (0.9, 1, False)]

    # Its parent is current again, but the child still holds the old model's score.
    project.xp("run", "-f", second, "--rerun")
    assert marks(project.finish("--check", code=1)) == [False, False, False, True]
    assert f"stale: parent {second} was run again" in project.xp("ls", other).stdout
    assert means(project, *children) == [(0.5, 1, True), (0.9, 1, False)]
    assert [row["sig"] for row in project.finish("-w", "stale=true", "--rerun")] == [other]
    assert means(project, *children) == [(0.9, 2, False)]

    project.xp("run", "-f", second)  # One run by hand follows another.
    project.xp("run", "-f", first, "--clear", "--yes")
    assert marks(project.json("ls", "g")) == [False, True, False, True]
    project.xp("accept", child)
    assert marks(project.json("ls", "g")) == [False, False, False, True]


def test_a_stale_parent_that_is_running_starts_again_with_its_queued_child(slurm_project):
    project = slurm_project.train(TRAIN)
    set_score(project, 0.5)
    project.grid(f"""
        launcher.slurm_({SMALL})
        run = launcher(gate="gate")
        launcher.after(run)(of=run.sig)
    """)
    project.submit()
    wait_until(lambda: list(project.outputs.glob("xps/*/history.jsonl")), what=project.logs)
    set_score(project, 0.9)
    assert marks(project.json("ls", "g")) == [True, False]
    assert len(project.submit("--where", "stale=true", "--rerun", "--yes")) == 2
    project.open_gate()
    assert [row["metrics"]["acc"] for row in project.finish("--check")] == [0.9, 0.9]


def test_a_retry_after_a_fix_is_stale_only_if_it_builds_on_the_old_work(project):
    program = """
        import argparse
        from dora_like import argparse_main, get_xp
        parser = argparse.ArgumentParser()
        parser.add_argument("--crash_at", type=int)
        @argparse_main(parser)
        def main():
            xp = get_xp()
            for epoch in range(xp.checkpoints.load_latest() or 0, 2):
                assert epoch != xp.cfg.crash_at
                xp.link.push_metrics({"acc": epoch})
                xp.checkpoints.save(epoch + 1, {"acc": epoch})
    """
    project.train(program).grid("for epoch in (0, 1): launcher(crash_at=epoch)")
    project.finish()
    project.train(program.replace("epoch != xp.cfg.crash_at", "True"))
    [clean] = project.finish("crash_at=0", "--retry", "--check")
    [mixed] = project.finish("crash_at=1", "--retry", "--check", code=1)
    assert (mixed["state"], mixed["steps"], marks([clean, mixed])) == (
        "COMPLETED",
        2,
        [False, True],
    )
    assert re.fullmatch(rf"\w+ -> {clean['version']}", mixed["version"])
    assert f"Version    {mixed['version']}\n" in project.xp("info", mixed["sig"]).stdout


def test_a_monitor_shows_an_edit_that_does_not_fail_its_check(trained):
    project = trained
    project.grid("launcher(gate='gate')")
    output = project.scratch / "output"
    monitor = project.start("sh", "-c", f"exec {XP} grid g --check -i 0.005 > {output}")
    wait_until(lambda: list(project.outputs.glob("xps/*/history.jsonl")), what=project.logs)
    set_score(project, 0.9)
    wait_until(lambda: f"1 XP is stale: {WHY}" in output.read_text(), what=output.read_text)
    project.open_gate()
    assert monitor.wait(120) == 0
    project.finish("--check", code=1)


def test_a_job_that_was_queued_before_an_edit_fails_the_check(trained):
    project = trained
    project.grid("launcher.after(launcher(gate='gate'))(seed=1)")
    project.submit()
    set_score(project, 0.9)
    output = project.scratch / "output"
    monitor = project.start("sh", "-c", f"exec {XP} grid g seed=1 --check -i 0.005 > {output}")
    wait_until(lambda: output.exists() and "PENDING" in output.read_text())
    project.open_gate()
    assert monitor.wait(120) == 1 and "COMPLETED (stale)" in output.read_text()


def test_cached_rows_and_the_dashboard_notice_an_edit_and_its_revert(trained, monkeypatch):
    project = trained
    project.grid("launcher(seed=1)")
    [sig] = (row["sig"] for row in project.finish())
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(entries, "_WORTH_A_CACHE", 1)
    monkeypatch.setattr(ended_cache, "_CLOCK_TICK", 0)
    monkeypatch.setattr(rounds, "_FEW", 0)
    monkeypatch.setattr(rounds, "_WHOLE_SHARE", 1e-9)
    registry = Registry(DoraConfig(dir=project.outputs))
    board = rounds.Rounds(registry)
    assert not board.read([sig]).entries[sig].sheep.is_stale
    for score, why in ((0.75, f"1 XP is stale: {WHY}"), (0.5, "")):
        set_score(project, score)
        overview = arrange(board.read([sig]), Wish())
        assert overview.entries[0].sheep.job is None  # So it came from the cache.
        assert overview.why_stale == why
        assert ("0.5†" in [cell.plain for cell in overview.row(0, {})]) == bool(why)


def test_a_changed_config_file_or_package_splits_a_mean(project):
    def install(version, score):
        site = "../project-scratch/site-packages"
        for old in (project.root / site).glob("bleu-*"):
            old.rename(old.with_name(f"bleu-{version}.dist-info"))
        project.write(f"{site}/bleu.py", f"SCORE = {score}\n")
        project.write(f"{site}/bleu-{version}.dist-info/RECORD", "bleu.py,,\n")
        metadata = f"Metadata-Version: 2.1\nName: bleu\nVersion: {version}\n"
        project.write(f"{site}/bleu-{version}.dist-info/METADATA", metadata)

    project.env["PYTHONPATH"] += f":{project.scratch}/site-packages"
    project.train("""
        import argparse, json, bleu
        from dora_like import argparse_main, get_xp
        parser = argparse.ArgumentParser()
        parser.add_argument("--config")
        parser.add_argument("--seed", type=int, default=0)
        @argparse_main(parser)
        def main():
            with open(get_xp().cfg.config) as file:
                get_xp().link.push_metrics({"acc": bleu.SCORE + json.load(file)["bonus"]})
    """)
    for seed, (version, score, bonus) in enumerate(
        [("1.5", 20, 1), ("2.0", 300, 1), ("2.0", 300, 2)]
    ):
        install(version, score)
        project.write("exp.json", json.dumps({"bonus": bonus}))
        project.xp("run", "--", "--config", "exp.json", "--seed", seed)
    assert means(project, "--mean_over", "seed") == [(21, 1, True), (301, 1, True), (302, 1, False)]
    line = r"2 XPs are stale: exp.json.*, bleu \(1.5 -> 2.0\) changed"
    assert re.search(line, project.xp("ls").stdout)
