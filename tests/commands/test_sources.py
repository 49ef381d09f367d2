"""An XP follows every XP whose work it has read, and means keep the children of other XPs apart."""

import json
import shutil

import pytest
from browser import chromium
from harness import XP, wait_until

from dora_like.conf import DoraConfig
from dora_like.registry import ended_cache
from dora_like.registry.store import Registry
from dora_like.report import entries

pytestmark = pytest.mark.slow

TRAIN = """
import argparse, os, pathlib, time
import dora_like
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--lr", type=float, default=1.0)
parser.add_argument("--of", default="")
parser.add_argument("--how", default="checkpoint")
parser.add_argument("--gate", default="")

def evaluate(cfg):
    if cfg.how == "path":
        return float(open(cfg.of).read())
    if cfg.how == "unnamed":
        return float(open(os.environ["SCRATCH"] + "/" + cfg.of + "/model").read())
    other = main.get_xp_from_sig(cfg.of)
    if cfg.how == "query":
        os.listdir(other.folder), (other.folder / ".argv.json").read_text()
        return other.cfg.lr + len(dora_like.results(dir=other.dora.dir))
    if cfg.how == "history":
        return main.get_xp_history(other)[-1]["loss"]
    if cfg.how == "checkpoint":
        return other.checkpoints.load_latest() or 0.0
    return float(max(other.folder.glob(cfg.how)).read_text())

@argparse_main(parser)
def main():
    xp = get_xp()
    if xp.cfg.of:
        return xp.link.push_metrics({"acc": evaluate(xp.cfg)})
    from .model import SCORE
    score = SCORE * xp.cfg.lr
    for name in ("model", "vocabulary", "epoch_1"):
        (xp.folder / name).write_text(str(score))
    xp.checkpoints.save(score)
    xp.link.push_metrics({"loss": score})
    if xp.cfg.gate:
        while not pathlib.Path(os.environ["SCRATCH"], xp.cfg.gate).exists():
            time.sleep(0.05)
        for name in ("model", "epoch_2"):
            (xp.folder / name).write_text(str(score + 1))
        xp.checkpoints.save(score + 1)
"""


@pytest.fixture
def trained(project):
    project.train(TRAIN).write("proj/model.py", "SCORE = 0.5\n")
    return project


def marks(project, *targets):
    return [row["stale"] for row in project.json("ls", *targets)]


def sigs(rows):
    return [row["sig"] for row in rows]


def test_an_xp_follows_what_it_read_or_was_given_but_not_what_it_queried(trained, monkeypatch):
    project = trained
    project.grid("launcher(seed=1)")
    [model] = sigs(project.finish("--check"))
    weights = f"{project.outputs.relative_to(project.root)}/xps/{model}/model"
    project.grid(
        f"""
        for how in ("checkpoint", "history", "query"):
            launcher(of="{model}", how=how)
        launcher(of="{weights}", how="path")
        launcher.program("sh -c 'cat $1' --")(["{weights}"])
        """,
        name="ev",
    )
    readers = sigs(project.finish("--check", name="ev"))
    project.xp("run", "--", "--of", model[:5], "--how", "model")
    [by_hand] = sigs(project.json("ls", "--where", "how=model"))
    follow = [True, True, False, True, True, True]
    assert marks(project, "ev", by_hand) == [False] * 6

    project.write("proj/model.py", "SCORE = 0.9\n")
    assert marks(project, "ev", by_hand) == follow
    project.finish("--where", "stale=true", "--rerun", "--check")
    assert marks(project, "ev", by_hand) == follow
    table = project.xp("grid", "ev", "--check", code=1).stdout
    assert f"4 XPs are stale: parent {model} was run again" in table

    # A row from the cache of ended XPs would not know of its sources.
    monkeypatch.setattr(entries, "_WORTH_A_CACHE", 1)
    monkeypatch.setattr(ended_cache, "_CLOCK_TICK", 0)
    monkeypatch.chdir(project.root)
    for _ in range(2):
        found = entries.load(Registry(DoraConfig(dir=project.outputs)), [*readers, by_hand])
        assert [entry.sheep.is_stale for entry in found] == follow

    project.xp("run", "-f", readers[0], "--rerun")
    project.xp("accept", readers[1])
    assert marks(project, *readers[:2], f"{readers[0]}@1") == [False, False, True]
    moved = shutil.copytree(project.root, project.scratch / "moved", symlinks=True)
    assert [row["stale"] for row in project.json("ls", readers[0], by_hand, cwd=moved)] == [0, 1]
    shutil.rmtree(project.outputs / "xps" / model)
    assert marks(project, readers[0], by_hand) == [False, False]


def test_a_source_that_trains_on_marks_only_once_it_has_ended_with_other_work(trained):
    project = trained
    project.grid("launcher(gate='gate')")
    [model] = sigs(project.submit())
    folder = project.outputs / "xps" / model
    wait_until(lambda: (folder / "checkpoints/000001").exists())
    project.grid(
        f"""
        for how in ("checkpoint", "model", "epoch_*", "vocabulary"):
            launcher(of="{model}", how=how)
        launcher(of="{folder}/epoch_1", how="path")
        """,
        name="ev",
    )
    readers = sigs(project.finish("--check", name="ev"))
    project.open_gate()
    project.wait_for(model, "COMPLETED")
    assert marks(project, "ev") == [True, True, True, False, False]
    assert f"parent {model} trained on after being read" in project.xp("ls", "ev").stdout
    project.xp("accept", readers[1])
    project.xp("run", "-f", readers[0], "--rerun")
    assert marks(project, "ev") == [False, False, True, False, False]


def test_a_reader_that_found_no_checkpoint_is_stale_once_there_is_one(trained):
    project = trained
    project.grid("launcher()")
    project.xp("grid", "g", "--dry_run")
    [model] = sigs(project.json("ls"))
    project.xp("run", "--", "--of", model)
    project.xp("run", "-f", model)
    assert [row["name"] for row in project.json("ls", "--where", "stale=true")] == [f"of={model}"]


def test_xps_that_read_each_other_pass_marks_on_and_clear_them(project):
    project.train("""
        import argparse, time
        from dora_like import argparse_main, get_xp

        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=int, default=0)

        @argparse_main(parser)
        def main():
            xp = get_xp()
            if xp.cfg.seed == 1:
                from . import model
            (xp.folder / "model").write_text("1")
            while len(found := list(xp.folder.parent.glob("*/model"))) < 2:
                time.sleep(0.05)
            xp.link.push_metrics({"acc": len([path.read_text() for path in found])})
    """).write("proj/model.py", "SCORE = 0.5\n")
    runs = [project.start(XP, "run", "--", "--seed", seed) for seed in "12"]
    assert [run.wait() for run in runs] == [0, 0]
    assert marks(project) == [False, False]
    project.write("proj/model.py", "SCORE = 0.9\n")
    assert marks(project) == [True, True]
    assert sum(row["count"] for row in project.json("ls", "--mean_over", "seed")) == 2
    project.xp("accept", *sigs(project.json("ls", "--where", "seed=1")))
    assert marks(project) == [False, False]


def test_a_pointer_to_a_parent_stands_for_its_config_in_a_mean(trained):
    project = trained
    project.grid("""
        for lr in (1.0, 10.0):
            for seed in (1, 2):
                run = launcher(lr=lr, seed=seed)
                launcher.after(run)(of=run.sig, seed=seed)
    """)
    models = sigs(project.finish("--check"))[::2]

    def means(over, *targets):
        rows = project.json("ls", *targets, "--where", "acc>0", "--mean_over", over)
        return [(row["arguments"], row["count"], row["metrics"]["acc"]["mean"]) for row in rows]

    assert means("seed", "g") == [({"of": "(lr=1.0)"}, 2, 0.5), ({"of": "(lr=10.0)"}, 2, 5)]
    assert means("seed,of", "g") == [({"after": "lr=1.0"}, 2, 0.5), ({"after": "lr=10.0"}, 2, 5)]
    assert means("seed,lr", "g") == [({"of": "(any seed, lr)"}, 4, 2.75)]

    with chromium() as opened:
        words = ("report", "g", "--where", "acc>0", "-o", project.scratch / "g.html")
        report = opened(project.json(*words)["path"])
        report.page.check("#over input[value=seed]")
        rows = sorted((row["of"], row["count"]) for row in report.table("#means"))
        assert rows == [("(lr=1.0)", "2"), ("(lr=10.0)", "2")]
        report.page.check("#over input[value=of]")
        rows = sorted((row["after"], row["count"]) for row in report.table("#means"))
        assert rows == [("lr=1.0", "2"), ("lr=10.0", "2")]

    # These have no `after` and no seed of their own. Two name their parents only by a link.
    for name, sig in zip("ab", models[1:3], strict=True):
        (project.scratch / name).symlink_to(project.outputs / "xps" / sig)
    paths = [f"{project.outputs}/xps/{sig}/model" for sig in models[:3]]
    project.grid(f"for path in {json.dumps(paths)}: launcher(of=path, how='path')", name="paths")
    project.grid("for name in 'ab': launcher(of=name, how='unnamed')", name="links")
    for name in ("paths", "links"):
        project.finish("--check", name=name)
    assert means("seed", "paths") == [
        ({"of": f"{project.outputs}/xps/(lr=1.0)/model"}, 2, 0.5),
        ({"of": f"{project.outputs}/xps/(lr=10.0)/model"}, 1, 5),
    ]
    assert means("seed,of", "links") == [
        ({"after": "lr=1.0"}, 1, 0.5),
        ({"after": "lr=10.0"}, 1, 5),
    ]


def test_a_table_to_paste_hides_the_secrets_of_parents_and_still_keeps_them_apart(trained):
    project = trained
    project.grid("""
        for text in ("first-private-text", "second-private-text"):
            run = launcher(how=text)
            launcher.after(run)(of=run.sig)
    """)
    project.finish("--check")
    words = ("ls", "g", "--where", "acc>0", "--mean_over", "of", "--markdown")
    table = project.xp(*words, env={"A_TOKEN": "first-private-text"}).stdout
    assert "first-private" not in table and "hidden" in table and "how=second-private" in table


@pytest.mark.full
def test_a_row_of_means_has_a_version_of_its_own_xps(trained):
    project, pipeline = trained, "run = launcher(seed=seed); launcher.after(run)(of=run.sig)"
    project.grid(f"for seed in (1,): {pipeline}")
    project.finish("--check")
    project.write("proj/model.py", "SCORE = 0.9\n")
    project.grid(f"for seed in (1, 2): {pipeline}")
    old, child, new, _ = (row["version"] for row in project.finish())
    wanted = [old, f"{child} after {old}", new, f"{child} after {new}"]
    rows = project.json("ls", "g", "--mean_over", "seed,of")
    assert [row["arguments"]["version"] for row in rows] == wanted
    with chromium() as opened:
        report = opened(project.json("report", "g", "-o", project.scratch / "g.html")["path"])
        for key in ("seed", "of"):
            report.page.check(f"#over input[value={key}]")
        assert sorted(row["version"] for row in report.table("#means")) == sorted(wanted)
