"""A value from a variable, a file or an excluded key belongs to the experiment."""

import importlib.util
import json
import os
import re
import sys
from functools import partial
from unittest import mock

import pytest
from hydra_apps import Conf

from dora_like import XPError, get_xp
from dora_like.attempt import foreground
from dora_like.identity.lookup import Drift
from dora_like.identity.outside import Supplier
from dora_like.programs.main import DecoratedMain
from dora_like.registry import records
from dora_like.report import entries
from dora_like.report.listing import list_means
from dora_like.report.query import Query

pytestmark = pytest.mark.slow
EMPTY = "97d170e1"
PROGRAM = """
import argparse, json, os, pathlib, socket, time
from dora_like import argparse_main, get_xp
HERE = pathlib.Path(__file__).parent
def env(name): return os.environ.get(name)
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", default={default})
{more}
@argparse_main(parser, dir=HERE / "out")
def main():
    get_xp().link.push_metrics(dict(loss=1))
    return get_xp().cfg.data
"""
HYDRA = "seed: 0\ndata: ${oc.env:DATA}\nout: ${data}/${seed}\njob: ${oc.env:SLURM_JOB_ID,none}"


def flags(folder, default='os.environ.get("DATA")', more=""):
    path, source = folder / "edited.py", PROGRAM.format(default=default, more=more)
    path.write_text(source)
    if not (folder / "usual.json").exists():
        (folder / "usual.json").write_text('{"data": "cifar"}')
    spec = importlib.util.spec_from_file_location("edited", path)
    module = sys.modules["edited"] = importlib.util.module_from_spec(spec)
    exec(source, vars(module))
    return module.main


def train(cfg):
    get_xp().link.push_metrics({"loss": 1})
    return cfg.data


def hydra(folder, config=HYDRA):
    main = DecoratedMain(train, Conf(folder).write(config=config))
    main.dora.dir = folder / "out"
    return main


def one(main, *argv, on_drift=None):
    """Do what a grid does. It remembers which XP its arguments led to."""
    path = main.dora.dir.with_name("found.json")
    found = json.loads(path.read_text()) if path.exists() else {}
    lookup = main.lookup(on_drift, found)
    xp = lookup.find(argv)
    lookup.commit()
    path.write_text(json.dumps(found | lookup.found))
    return xp


@pytest.fixture(params=["argparse", "hydra"])
def shell(request, tmp_path, monkeypatch):
    """Return a function that imports the program anew, as a command or a job with this DATA."""

    def with_data(value):
        monkeypatch.setenv("DATA", value) if value else monkeypatch.delenv("DATA", raising=False)
        return flags(tmp_path) if request.param == "argparse" else hydra(tmp_path)

    return with_data


def seeded(main, seed=0, **options):
    return one(main, *main.value_to_argv({"seed": seed}), **options)


def job(main, xp):
    """Return the `data` that a job of this XP gets."""
    start = partial(main.run_job, main.dora, xp.sig, xp.argv)
    with mock.patch.dict(os.environ):
        return foreground.run(main.registry, xp, start, commit={})


def means(main, key="data"):
    rows = list_means(Query().run(entries.load(main.registry)), ["seed"], []).json()
    return sorted((row["count"], row["arguments"].get(key)) for row in rows)


def test_another_value_from_the_environment_is_drift_with_all_its_ways_out(shell):
    xp = seeded(shell("cifar"))
    assert job(shell("cifar"), xp) == "cifar"
    with pytest.raises(Drift, match='data: "cifar" -> "imagenet", from the environment'):
        seeded(shell("imagenet"))
    assert job(shell("imagenet"), seeded(shell("imagenet"), on_drift="keep")) == "cifar"
    forks = {seeded(shell(f"set{n}"), on_drift="fork").sig for n in range(12)}
    assert len(forks | {xp.sig}) == 13 and seeded(shell("cifar")).sig == xp.sig
    other = seeded(shell("cifar"), 1)
    job(shell("cifar"), other)
    assert seeded(shell("moved"), 1, on_drift="accept").sig == other.sig
    assert job(shell("moved"), other) == "moved"


def test_an_xp_with_no_work_takes_the_new_value_unasked(shell):
    assert seeded(shell("tpyo")).sig == seeded(main := shell("cifar")).sig
    assert entries.load(main.registry)[0].config()["data"] == "cifar"


def test_a_job_goes_on_with_its_own_value_and_means_keep_the_values_apart(shell):
    xps = [seeded(shell(None), seed) for seed in range(4)]  # The job's set-up gives the variable.
    for xp, value in zip(xps, ["cifar", "cifar", "imagenet", "cifar"], strict=True):
        assert job(main := shell(value), xp) == value
    assert means(main) == [(1, "imagenet"), (3, "cifar")]
    assert seeded(shell(None)).sig == seeded(shell("cifar")).sig == xps[0].sig
    assert job(main := shell("imagenet"), xps[3]) == "imagenet"  # It is requeued.
    assert means(main) == [(1, "cifar -> imagenet"), (1, "imagenet"), (2, "cifar")]


def test_seeds_share_a_mean_although_a_path_holds_both_a_variable_and_the_seed(shell):
    for seed in range(3):
        job(main := shell("cifar"), seeded(main, seed))
    assert means(main) == [(3, None)]


def test_a_folder_of_the_job_does_not_count(shell, monkeypatch):
    xps = [seeded(shell("/data"), seed) for seed in range(2)]
    for number, xp in enumerate([*xps, xps[0]], 81230):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        staged = f"/scratch/job_{number}/data"
        assert job(main := shell(staged), xp) == staged
    monkeypatch.delenv("SLURM_JOB_ID")
    assert [size for size, _ in means(main)] == [2] and seeded(shell("/data")).sig == xps[0].sig


def test_secret_and_excluded_variables_are_not_recorded_and_a_key_gets_a_digest(
    tmp_path, monkeypatch
):
    config = (
        "data: ${oc.env:HOOK}\npassword: ${oc.env:A}\nb: ${oc.env:HF_TOKEN}\nc: ${oc.env:C}\n"
        "url: x/${password}\ndora: {exclude: [c]}"
    )

    def find(text, **options):
        monkeypatch.setenv("HOOK", f"https://host/{options.pop('key', 'k3J9x0Qm2Zb7Lp4W')}")
        for name in ("A", "HF_TOKEN", "C"):
            monkeypatch.setenv(name, f"hunter2-{text}-{name}")
        return job(main := hydra(tmp_path, config), one(main, **options))

    assert find("first") == find("second")
    assert not re.search(
        rb"hunter2|k3J9x0",
        b"".join(p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()),
    )
    with pytest.raises(Drift, match=r"data: .https://host/<digest"):
        find("first", key="Z8h2Kq0Pw7Ym3Xc5")
    with pytest.raises(XPError, match="cannot keep its data"):
        find("first", key="Z8h2Kq0Pw7Ym3Xc5", on_drift="keep")


@pytest.mark.parametrize("link", ["${misc.base}", "${.misc.base}", "['${..misc.base}']"])
def test_an_excluded_key_that_a_kept_one_interpolates_can_drift(tmp_path, link):
    def edited(base, log=0):
        text = f"seed: 0\ndata: {link}\nmisc: {{base: {base}, log: {log}}}"
        return hydra(tmp_path, text + "\ndora: {exclude: ['misc.*']}")

    xp = seeded(edited(1))
    assert seeded(edited(1, log=1)).sig == xp.sig
    with pytest.raises(Drift, match=r"data: \[?1]? -> \[?7"):
        seeded(edited(7))
    assert job(edited(7), xp) in (1, [1])
    for seed in (1, 2):
        job(main := edited(7), seeded(main, seed))
    assert means(main) in ([(1, 1), (2, 7)], [(1, [1]), (2, [7])])


def test_a_default_from_a_file_is_drift_and_a_queued_job_gets_the_recorded_one(tmp_path):
    default = 'json.loads((HERE / "usual.json").read_text())["data"]'
    xp = one(flags(tmp_path, default))
    (tmp_path / "usual.json").write_text('{"data": "imagenet"}')
    with pytest.raises(Drift, match='data: "cifar" -> "imagenet"'):
        one(main := flags(tmp_path, default))
    assert job(main, xp) == "cifar"


FROM_A_FILE = 'parser.set_defaults(**json.load(open(HERE / "usual.json")))'


@pytest.mark.parametrize(
    ("default", "more", "supplier"),
    [
        ('env("DATA")', "", Supplier.ENVIRONMENT),
        ('env("LOCAL_RANK")', "", Supplier.JOB),
        ('os.getenv("TMPDIR", "/tmp")', "", Supplier.JOB),
        ("f\"{env('OUT')}/{time.time()}\"", "", Supplier.JOB),
        ("socket.gethostname()", "", Supplier.MACHINE),
        ('str(HERE / "usual.json")', "", Supplier.MACHINE),
        ('"a"', FROM_A_FILE, Supplier.FILE),
        ("os.cpu_count()", FROM_A_FILE, Supplier.ENVIRONMENT),
        ('"a"', 'parser._actions[-1].default = env("DATA")', Supplier.ENVIRONMENT),
    ],
)
def test_a_default_is_judged_by_the_code_that_computes_it(tmp_path, default, more, supplier):
    assert flags(tmp_path, default, more)._sources.supplier_of("data") is supplier


def test_todays_default_is_no_fact_about_an_xp_that_dora_ran(tmp_path):
    main, folder = flags(tmp_path, '"today"'), tmp_path / "out/xps" / EMPTY
    folder.mkdir(parents=True)
    (folder / records.ARGV_FILE).write_text("[]")
    (folder / "history.json").write_text(json.dumps([{"loss": 1}]))
    assert main.get_xp_from_sig(EMPTY).sig == one(main).sig
    assert entries.load(main.registry)[0].arguments(["data"]) == [None]
    with pytest.raises(Drift, match='"today" -> "tomorrow"'):
        one(flags(tmp_path, '"tomorrow"'))


def test_todays_variable_is_no_fact_about_an_xp_that_dora_ran(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "today")
    main, folder = hydra(tmp_path), tmp_path / "out/xps" / EMPTY
    (folder / ".hydra").mkdir(parents=True)
    (folder / records.ARGV_FILE).write_text("[]")
    (folder / ".hydra/config.yaml").write_text(HYDRA)
    assert main.get_xp_from_sig(EMPTY).sig == one(main).sig
    assert "today" not in str(entries.load(main.registry)[0].config())
