"""An answer to drift reaches only the selected XPs, and tables state what each one ran with."""

import pytest

pytestmark = pytest.mark.slow
ONE, TWO = "6c3a68e5", "2d733177"
TYPED = """
import json
from dataclasses import dataclass
from dora_like import get_xp, typed_main

@dataclass
class Config:
    seed: int = 0
    bias: float = 0
    def __post_init__(self):
        vars(self).update(json.load(open("base.json")))

@typed_main(Config)
def main(cfg):
    get_xp().link.push_metrics({"got": cfg.bias})
"""
FLAGS = """
import argparse, json, os
from dora_like import argparse_main, get_xp

class Load(argparse.Action):
    def __call__(self, parser, namespace, path, flag=None):
        for key, value in json.load(open(path)).items():
            setattr(namespace, key, value)

parser = argparse.ArgumentParser()
parser.add_argument("--preset", action=Load)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", default=os.environ.get("DATA", "a"))

@argparse_main(parser)
def main():
    get_xp().link.push_metrics({"got": get_xp().cfg.data})
"""


def stated_and_got(project, key, *sigs):
    rows = project.json("ls", *sigs, "-c", f"{key},got")
    return {row["sig"]: tuple(row["columns"].values()) for row in rows}


def test_a_value_that_post_init_overwrites_is_shown_as_kept_or_accepted(project):
    project.train(TYPED).grid("for seed in (1, 2): launcher(seed=seed)")
    project.write("base.json", '{"bias": 0}')
    project.finish()
    project.write("base.json", '{"bias": 20}')
    rerun = "--where", "stale=true", "--rerun"
    error = project.xp("grid", "g", *rerun, code=1).stderr
    assert "accept  start the same XPs again with the new values" in error
    project.submit(*rerun, "--on_drift", "accept", "--dry_run")
    project.finish("seed=1", *rerun, "--on_drift", "keep")
    project.finish(*rerun, "--on_drift", "accept")
    assert stated_and_got(project, "bias") == {ONE: (0, 0), TWO: (20, 20)}
    project.write("base.json", '{"bias": 30}')
    project.xp("run", "--rerun", "--on_drift", "accept", "--", "--seed=2")
    shown = stated_and_got(project, "bias", TWO, f"{TWO}@1", f"{TWO}@2")
    assert shown == {TWO: (30, 30), f"{TWO}@1": (0, 0), f"{TWO}@2": (20, 20)}


def test_an_answer_reaches_only_the_selected_xps_and_never_relabels_a_variable(project):
    project.train(FLAGS).grid("for seed in (1, 2): launcher(seed=seed)")
    project.finish()
    project.env["DATA"] = "b"
    project.submit("--where", "seed=7", "--on_drift", "accept")
    error = project.xp("grid", "g", "--where", "seed=1", code=1).stderr
    assert ONE in error and TWO not in error
    project.finish("--where", "data=a", "seed=1", "--rerun", "--on_drift", "accept")
    assert stated_and_got(project, "data") == {ONE: ("b", "b"), TWO: ("a", "a")}
    assert f"environment  ({TWO})" in project.xp("grid", "g", code=1).stderr
    project.submit("--on_drift", "accept")
    assert stated_and_got(project, "data") == {ONE: ("b", "b"), TWO: ("a", "a")}
    assert len(project.json("ls", "--mean_over", "seed")) == 2
    project.finish("seed=2", "--rerun")
    assert len(project.json("ls", "--mean_over", "seed")) == 1
    project.env["DATA"] = "c"
    [fork] = project.finish("--where", f"sig={TWO}", "--on_drift", "fork")
    assert stated_and_got(project, "data") == {
        ONE: ("b", "b"), TWO: ("b", "b"), fork["sig"]: ("c", "c"),
    }  # fmt: skip
    assert f"environment  ({ONE})" in project.xp("grid", "g", code=1).stderr


def test_a_preset_that_an_action_loads_is_a_file_and_no_secret(project):
    project.train(FLAGS).grid("launcher(preset='presets/large.json')")
    project.write("presets/large.json", '{"lr": 0.3}')
    project.finish()
    project.write("presets/large.json", '{"lr": 0.6}')
    assert "presets/large.json (lr) changed" in project.xp("ls", "--csv").stderr
    assert "lr: 0.3 -> 0.6  (" in project.xp("grid", "g", code=1).stderr
