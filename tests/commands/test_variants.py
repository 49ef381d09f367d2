"""`xp launch --variant`: the code is part of the XP's name."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import in_full, wait_until
from sites import install
from trouble import preempt

from dora_like.conf import DoraConfig
from dora_like.registry.store import Registry
from dora_like.runtime.xp import read_xp
from dora_like.shepherd import retry
from dora_like.versions import variants

BODY = """
def work(cfg):
    if os.path.exists(os.environ["SCRATCH"] + "/fail"):
        raise ValueError("asked to")
    get_xp().link.push_metrics({"score": SCALE * cfg.width + cfg.seed})
"""
HEAD = "import os\nfrom dora_like import *\nfrom .model import SCALE\n" + BODY
MAINS = {
    "argparse": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--width", type=int, default=WIDTH)
parser.add_argument("--home", default=os.path.dirname(__file__))
@argparse_main(parser)
def main():
    work(get_xp().cfg)
""",
    "typed": """
from dataclasses import dataclass
@dataclass
class Config:
    seed: int = 0
    width: int = WIDTH
@typed_main(Config)
def main(cfg):
    work(cfg)
""",
    "hydra": """
@hydra_main(config_name="config", config_path="conf")
def main(cfg):
    work(cfg)
""",
}


def write(project, kind="argparse", scale=1, width=10):
    project.train(HEAD + MAINS[kind].replace("WIDTH", str(width)))
    project.write("proj/model.py", f"SCALE = {scale}\n")
    if kind == "hydra":
        project.write("proj/conf/config.yaml", f"seed: 0\nwidth: {width}\n")


def launch(project, *args, **options):
    return json.loads(project.xp("launch", "--json", "-g", "0", *args, **options).stdout)


def finish(project, *args, **options):
    return launch(project, "--attach", "--no_tail", *args, **options)


def code(row):
    return re.search(r"xp\.code=([a-f][0-9a-f]{9})\b", row["name"])[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["argparse", in_full("typed"), in_full("hydra")])
def test_edits_run_side_by_side_and_each_keeps_its_code(project, kind):
    seed = ["seed=1"] if kind == "hydra" else ["--", "--seed=1"]
    rows = []
    for scale, width in (1, 10), (2, 10), (1, 30):
        write(project, kind, scale, width)
        rows.append(launch(project, "--variant"))
    assert len(set(map(code, rows))) == 3
    first, second, third = (project.wait_for(row["sig"], "COMPLETED") for row in rows)
    assert [row["metrics"]["score"] for row in (first, second, third)] == [10, 20, 30]
    assert third["command"] == f"xp run -f {third['sig']}"

    write(project, kind, "1  # As it was.")
    project.grid("launcher()")
    project.write("results.json", '{"score": 10}')
    assert launch(project, "--variant")["job_id"] == first["job_id"]
    again = finish(project, "--variant", *seed)
    assert (code(again), again["metrics"]["score"]) == (code(first), 11)

    project.write("proj/train.py", "from dora_like import argparse_main\nmain = 1 / 0")
    project.write("pyproject.toml", '[tool.xp]\ndir = "outputs"')
    project.xp("gc", "--yes")
    assert finish(project, "-f", second["sig"], *seed)["metrics"]["score"] == 21
    project.xp("run", "-f", third["sig"], *seed)
    means = project.xp("ls", "--mean_over", "seed", "--sort", "score", "--csv").stdout.splitlines()
    assert means[0].startswith("xp.code,width,") and "version" not in means[0]
    for line, row, width, mean in zip(
        means[1:], rows, (10, 10, 30), (10.5, 20.5, 30.5), strict=True
    ):
        assert line.startswith(f"{code(row)},{width},") and f",{mean}," in line
    listed = project.json("ls", "--where", f"xp.code={code(second)}")
    assert [row["stale"] for row in listed] == [False, False]
    assert "-SCALE = 1\n+SCALE = 2" in project.xp("diff", first["sig"], second["sig"]).stdout
    shown = project.xp("diff", second["sig"]).stdout
    assert "is a variant, so it is never stale" in shown and "-SCALE = 2\n+SCALE = 1" in shown


@pytest.mark.slow
def test_a_variant_never_runs_todays_code(project):
    write(project)
    project.open_gate("fail")
    failed = finish(project, "--variant")
    sig, registry = failed["sig"], Registry(DoraConfig(dir=project.outputs))
    assert failed["state"] == "FAILED"
    write(project, scale=5, width=7)
    (project.scratch / "fail").unlink()
    [ticket] = retry.prepare(registry, {sig: read_xp(registry, sig)}).tickets.values()
    assert ticket.code == failed["code"]  # What `xp top` would send.
    assert finish(project, "-f", sig, "--retry")["metrics"]["score"] == 10
    project.xp("launch", "-f", sig, "--clear", "--cancel", "--yes")
    project.xp("gc", "--yes")
    assert finish(project, "-f", sig)["metrics"]["score"] == 10
    todays = finish(project, "-f", sig, "--variant")
    assert todays["metrics"]["score"] == 35 and code(todays) != code(failed)

    assert "always runs from" in project.xp("launch", "-f", sig, "--no_git_save", code=2).stderr
    assert "is a variant" in project.xp("export", sig, code=1).stderr
    saved = Path(failed["code"], "proj/model.py")
    saved.unlink()
    saved.write_text("SCALE = 6")
    assert "proj/model.py changed in its snapshot" in project.xp("run", "-f", sig, code=1).stderr
    shutil.rmtree(failed["code"])
    assert "snapshot is gone" in project.xp("run", "-f", sig, "--rerun", code=1).stderr
    assert project.info(sig)["metrics"]["score"] == 10


@pytest.mark.slow
def test_an_edit_to_a_shell_script_is_a_variant(project):
    project.write("pyproject.toml", "[tool.xp]\nmetrics = 'score (?P<score>\\S+)'")
    project.write("start", "exec sh inner.sh")
    project.write("inner.sh", "echo score 1")
    first = launch(project, "--variant", "--", "sh", "start")
    project.write("inner.sh", "echo score 2")
    second = finish(project, "--variant", "--", "sh", "start")
    project.write("start", "echo score 3")
    assert finish(project, "--variant", "--", "sh", "start")["metrics"] == {"score": 3}
    (project.root / "start").unlink()
    assert finish(project, "-f", second["sig"], "--", "again")["metrics"] == {"score": 2}
    assert project.wait_for(first["sig"], "COMPLETED")["metrics"] == {"score": 1}


@pytest.mark.slow
def test_data_is_no_part_of_the_name_and_still_keeps_seeds_apart(project):
    write(project, scale='int(open("scale.txt").read())')
    project.write("scale.txt", "1")
    first = finish(project, "--variant")
    project.write("scale.txt", "2")
    done = project.xp("launch", "--variant")
    assert f"scale.txt changed since XP {first['sig']}" in done.stderr
    second = finish(project, "--variant", "--", "--seed=1")
    assert (code(second), second["metrics"]["score"]) == (code(first), 21)
    assert finish(project, "-f", first["sig"], "--", "--seed=2")["metrics"]["score"] == 12
    means = project.json("ls", "--mean_over", "seed")
    assert sorted(row["metrics"]["score"]["mean"] for row in means) == [11, 21]


@pytest.mark.full
def test_a_requeue_runs_the_snapshot(slurm_project):
    project = slurm_project.train()
    words = "--variant", "-p", "scavenge", "--", "--gate=gate", "--polite"
    row = launch(project, *words)
    wait_until(lambda: project.events("looping"), what=project.logs)
    project.write("proj/train.py", "raise SystemExit('the checkout')")
    project.write("pyproject.toml", '[tool.xp]\nmain = "proj.train"\ndir = "outputs"')
    preempt(project.cluster)
    wait_until(lambda: project.events("stop"), what=project.logs)
    project.open_gate()
    assert project.wait_for(row["sig"], "COMPLETED")["attempts"] == 2


FILES = {
    "pyproject.toml": '[project]\nname = "p"\n',
    "p/model.py": "def f(x):\n    return f'{x!r:>4} a' + 'b'\n",
    "p/conf/results/top.json": '{"k": 1}',
    "p/conf/config.yaml": "lr: 0.1\n",
    "grids/g.py": "def explorer(launcher): pass",
    "kernel.cu": "int a;",
    "bin/start": "#!/bin/sh\ntrue",
    "model.json": '{"depth": 2}',
}


def test_what_counts_as_code(project, tmp_path):
    def digest(root=project.root):
        dora = DoraConfig(dir=tmp_path / "outputs", outputs=["sweeps"], harmless=["plot_*.py"])
        return variants.save(dora, root, []).code

    for name, text in FILES.items():
        project.write(name, text)
    first = digest()
    assert first == "c79647a75a"  # Users keep this name, in every Python and every release.
    assert digest(shutil.copytree(project.root, tmp_path / "elsewhere")) == first
    others = {
        "pyproject.toml": '[project]\nname = "p"\n[tool.xp]\ndir = "out"\n',
        "p/model.py": 'def f(x):\n  "Doc."\n  return (f"{x!r:>4} a" + "b")  # So.\n',
        "p/conf/config.yaml": "lr: 0.1  # So.\nslurm: {gpus: 2}\n",
        "grids/g.py": "def explorer(launcher): launcher()",
        "grids/_helpers.py": "SEEDS = 3",
        "p/__init__.py": "# Nothing.",
        "table.json": '[{"sig": "a"}]',
        "plot_all.py": "x = 1",
        **dict.fromkeys(["README.md", "slurm-1.out", "scores.tsv", "nohup", "data/a.csv"], "1"),
        **dict.fromkeys(["eval_results.json", "metrics.json", "runs/1/args.json"], '{"a": 1}'),
        **dict.fromkeys(["wandb/run/code/t.py", "sweeps/1/t.py", ".vscode/t.py"], "x = 1"),
    }
    for name, text in others.items():
        project.write(name, text)
        assert digest() == first, name
    seen = {first}
    edits = {name: re.sub("1|2|'b'|true|int|\"p\"", '"9"', text) for name, text in FILES.items()}
    del edits["grids/g.py"]
    for name, text in {**edits, "p/uses.py": "from grids._helpers import SEEDS"}.items():
        project.write(name, text)
        new = digest()
        assert new not in seen, name
        seen.add(new)
    project.write("grids/_helpers.py", "SEEDS = 4")
    assert digest() not in seen


@pytest.mark.slow
def test_a_list_says_what_else_than_their_code_differs_between_variants(project):
    def variant(scale):
        project.write(
            "proj/model.py", f"import fastlib\nSCALE = {scale}\nopen('a.yaml'), open('a.csv')"
        )
        project.write("a.yaml", f"scale: {scale}")
        finish(project, "--variant")

    site = project.scratch / "site-packages"
    project.env["PYTHONPATH"] = str(site)
    install(site, "fastlib", "1.0", ["fastlib.py"])
    write(project), project.write("a.csv", "1")
    variant(1), variant(2)
    listed = project.xp("ls", "--mean_over", "seed")
    assert "version" not in listed.stdout + listed.stderr

    install(site, "fastlib", "2.0", ["fastlib.py"]), project.write("a.csv", "2")
    variant(3)
    for flags in [], ["--mean_over=seed", "--sort=score", "--top=1", "--latex"]:
        listed = project.xp("ls", *flags)
        assert (
            "These variants used different versions of a.csv, fastlib (1.0, 2.0)." in listed.stderr
        )
        assert "version" in listed.stdout


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["argparse", "command", in_full("hydra")])
def test_a_variant_reads_the_submitted_file_at_an_absolute_path_or_refuses(project, kind):
    work = """
import argparse, os, sys
from dora_like import *
def work(cfg):
    if cfg.seed == 3:
        open(f"{cfg.root}/configs/big.yaml")
    with open(cfg.log_file, "a") as log:
        log.write("ran ")
    texts = [open(path).read() for path in (cfg.config, f"{cfg.folder}/big.yaml")]
    get_xp().link.push_metrics({"score": sum(int(text[3:]) for text in texts)})
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
for key in ("config", "folder", "root", "log_file"):
    parser.add_argument(f"--{key}")
"""
    mains = {
        "argparse": "@argparse_main(parser)\ndef main():\n"
        "    assert parser.parse_args() == get_xp().cfg\n    work(get_xp().cfg)",
        "hydra": MAINS["hydra"],
        "command": "work(parser.parse_args())",
    }
    root, dashes = project.root, "" if kind == "hydra" else "--"
    paths = {"config": "/configs/big.yaml", "folder": "/configs", "root": "", "log_file": "/a.txt"}
    words = [f"{dashes}{key}={root}{path}" for key, path in paths.items()]
    if kind == "command":
        project.write("pyproject.toml", '[tool.xp]\ndir = "outputs"')
        project.write("go.py", work + mains[kind])
        words = [sys.executable, "go.py", *words]
    else:
        project.train(work + mains[kind])
        project.write("proj/conf/config.yaml", "".join(f"{k}: 0\n" for k in (*paths, "seed")))
    project.write("configs/big.yaml", "k: 1"), project.write("a.txt", "")
    first = finish(project, "--variant", "--", *words)
    project.write("configs/big.yaml", "k: 20")
    second = finish(project, "-f", first["sig"], "--", f"{dashes}seed=2")
    assert first["metrics"]["score"] == second["metrics"]["score"] == 2
    assert f"{root}/configs/big.yaml" in Path(second["folder"], ".xp/config.json").read_text()
    project.xp("run", "-f", first["sig"], "--", f"{dashes}seed=4")
    assert [row["metrics"]["score"] for row in project.json("ls")] == [2, 2, 2]
    assert (root / "a.txt").read_text() == "ran " * 3
    third = launch(project, "-f", first["sig"], "--", f"{dashes}seed=3")
    project.wait_for(third["sig"], "FAILED")
    assert (
        "uses configs/big.yaml from the checkout"
        in Path(project.info(third["sig"])["log"]).read_text()
    )
