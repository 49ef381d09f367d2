"""A program whose defaults depend on `sys.argv` at its import gets them, however it is started."""

import sys

import pytest

pytestmark = pytest.mark.slow
OPTIONS = """
import argparse, json
pre = argparse.ArgumentParser(add_help=False)
pre.add_argument("--config")
known, _ = pre.parse_known_args()
FILE = json.load(open(known.config)) if known.config else {}
"""
TRAIN = """
import argparse
from dora_like import argparse_main, get_xp
from proj import options
# MORE
parser = argparse.ArgumentParser(parents=[options.pre])
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--amp", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--note", default="")
parser.set_defaults(**options.FILE)

@argparse_main(parser, exclude=["note"])
def main():
    cfg = get_xp().cfg
    get_xp().link.push_metrics({"got": f"{cfg.lr} {cfg.amp} {options.known.config}"})

if __name__ == "__main__":
    main()
"""
NOTEBOOK = """
from proj.train import main
print(main.get_xp(["--config=big.json", "--seed=9"]).cfg.lr, main.get_xp([]).cfg.lr)
"""


def prepared(project, more=""):
    project.train(TRAIN.replace("# MORE", more))
    project.write("proj/options.py", OPTIONS)
    project.write("big.json", '{"lr": 0.7, "amp": true}')
    return project


def by_seed(project):
    rows = (row["columns"] for row in project.json("ls", "-c", "seed,lr,amp,got"))
    return {row["seed"]: (row["lr"], row["amp"], row["got"]) for row in rows}


def test_every_way_to_start_trains_with_the_files_defaults_and_shows_them(project):
    prepared(project).grid(
        "launcher()\n"
        "big = launcher.bind(config='big.json')\n"
        "big(seed=1)\n"
        "big(seed=2, lr=0.1, amp=False)\n"
        "pack = launcher.pack(1)\n"
        "pack(seed=3)\n"
        "pack(seed=4, config='big.json')"
    )
    sig = project.finish("--check")[1]["sig"]
    project.xp("run", "--", "--config", "big.json", "--seed=5")
    project.xp("launch", "--check", "--", "--config", "big.json", "--seed=6")
    project.run(sys.executable, "-m", "proj.train", "--config", "big.json", "--seed=7")
    plain, big = (0.1, False, "0.1 False None"), (0.7, True, "0.7 True big.json")
    overruled = (0.1, False, "0.1 False big.json")
    assert by_seed(project) == {0: plain, 1: big, 2: overruled, 3: plain} | dict.fromkeys(
        (4, 5, 6, 7), big
    )
    assert project.run(sys.executable, "-c", NOTEBOOK).stdout == "0.7 0.1\n"
    project.xp("run", "-f", sig, "--", "--note=evaluation")
    assert "evaluation.got" in project.info(sig)["metrics"]

    project.write("big.json", '{"lr": 0.9, "amp": true}')
    assert "lr: 0.7 -> 0.9" in project.xp("grid", "g", code=1).stderr
    project.finish("seed=1", "--rerun", "--on_drift", "keep")
    assert by_seed(project)[1] == big


def test_a_module_that_keeps_argv_finds_the_xps_arguments_there(project):
    project.train(
        "import argparse\nfrom sys import argv\nfrom dora_like import argparse_main\n"
        "parser = argparse.ArgumentParser()\nparser.add_argument('--n')\n"
        "@argparse_main(parser)\ndef main():\n    print(argv[1:])"
    )
    assert "['--n=1']" in project.xp("run", "--", "--n=1").stdout


def test_an_import_that_cannot_be_repeated_works_and_one_that_fails_is_refused(project):
    once = "import sys\nassert not hasattr(sys, 'registered')\nsys.registered = True"
    prepared(project, once).grid("launcher(config='big.json')")
    assert project.finish()[0]["metrics"]["got"] == "0.7 True big.json"
    project.grid("launcher(config='gone.json')")
    error = project.xp("grid", "g", code=1).stderr
    assert "reads its arguments on import" in error and "gone.json" in error
    project.write(
        "proj/options.py", OPTIONS.replace("pre.parse_known_args()", "pre.parse_args(), 0")
    )
    assert "unrecognized arguments: --seed=1" in project.xp("run", "--", "--seed=1", code=1).stderr
    assert len(project.json("ls")) == 1
