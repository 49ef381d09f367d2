"""Record Dora's signatures and names for seeded argument lists over three Hydra projects.

    python tests/differential/record_hydra.py /path/to/python-with-dora-search

Dora runs as a black box. The answers go to tests/fixtures/dora_hydra.jsonl.gz, one case a line:
the project, the arguments or a launcher's values, and the signature and name, unless Dora failed.
"""

import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
CASES_PER_PROJECT = 560

TEXTS = [
    "0", "1", "1.0", "4", "42", "64", "-3", "1e-3", "0.001", "3e-4", "0.9", "1_000", "inf", "true",
    "False", "null", "", "l1", "mse", "a-b", "/data", "x/y.z", "'42'", '"two words"', "'é'", "[]",
    "[1,1,2]", "[3, 5]", "[drums,bass]", "[[1],[2.5,a]]", "[{b:1,a:2}]", "int(3.7)",
]  # fmt: skip
VALUES = [
    0, 1, 42, -7, 1.0, 1e-8, 3e-4, -0.5, 1e22, True, False, None, "", "l1", "42", "null", "a b",
    "it's", 'say "hi"', "50%", "$HOME", "a,b=c", "[x]", [], [1, 2], [0.9, 0.95], ["a", None, True],
    [[1], ["b"]],
]  # fmt: skip
PROJECTS = {
    "plain": {
        "keys": "seed lr debug note tag weights dset.path dset.rate dset.sources optim.loss "
        "optim.momentum optim.schedule.warmup optim.schedule.cosine misc.workers misc.show",
        "groups": {"dset": ["small", "big"], "variant": ["default", "finetune"]},
        "others": "+new=1 +zeta.b=1 +zeta.a=[2] ++seed=1 ++optim.beta=0.5 +misc.more=1 +note=5 "
        "+extras.k=v +optim.ema={z:1,a:{b:2}} optim={loss:l2} optim.schedule={warmup:3} "
        "weights.0=5 slurm.time=5 +slurm.gpus=2 hydra.verbose=true dset.shards=8 +new.path=p "
        "+optim={gamma:1} note={a:1} tag={b:1,a:2} optim.schedule=3 +dora.git_save=false",
        "dicts": {"optim": {"loss": "l2", "schedule": {"warmup": 2}}, "+bag": {"b": [1], "a": "x"}},
    },
    "nested": {
        "keys": "epochs batch logging.level logging.every critic.steps critic.optim.lr optim.lr "
        "optim.decay model.depth model.encoder.width model.encoder.causal",
        "groups": {
            "model": ["conv", "transformer"],
            "model/encoder": ["small", "large"],
            "optim": ["adam", "sgd"],
            "solver": ["default", "gen/music"],
        },
        "others": "+callbacks=early +callbacks=ema +callbacks=[early,ema] optim@critic.optim=sgd "
        "+optim@actor=adam ++model.heads=2 ++model.kernels=[7] ++sample.top_k=1 ++optim.nesterov=1 "
        "++model.encoder.norm.eps=0.1 +logging.file=x hydra/job_logging=disabled +slurm.gpus=2 "
        "model='conv' optim@optim=sgd critic={steps:2} optim={lr:0.5} +model/encoder@second=small",
        "dicts": {"critic": {"steps": 3, "optim": {"lr": 1e-8}}, "+bag": {"k": None}},
    },
    "linked": {
        "keys": "dim name root workers model.hidden model.out model.label model.shape paths.train "
        "paths.cache loader.workers loader.batch db.port db.driver size.scale chosen",
        "groups": {"db": ["mysql", "sqlite"], "size": ["small", "large"]},
        "others": "model.hidden=${workers} name=${db.driver} model.out=${dim} +alias=${dim} "
        "+bag={a:${dim},b:1} model.shape=[${workers},3] +copy=${loader} root='/x/${name}' "
        "valid.batch=8 dim=64 dim=128 dim=128 root=/other model.shape=[64,3] +paths.test=${root}",
        "dicts": {"loader": {"batch": 16}, "+bag": {"a": 1}},
    },
}

TRAIN = """
from dora import hydra_main

@hydra_main(config_path="conf", config_name="config", version_base="1.1")
def main(cfg):
    pass
"""
# After a failure, Dora's later answers in that process are wrong: a new process takes over.
ASK = """
import importlib, json, os, sys, warnings

warnings.simplefilter("ignore")
cases = [json.loads(line) for line in sys.stdin]
mains = {c["project"]: importlib.import_module(c["project"] + ".train").main for c in cases}

def answer(cases):
    for count, case in enumerate(cases, 1):
        main = mains[case["project"]]
        try:
            xp = main.get_xp(case["argv"] if "argv" in case else main.value_to_argv(case["values"]))
            case.update(sig=xp.sig, name=main.get_name(xp))
        except Exception:
            break
        finally:
            print(json.dumps(case), flush=True)
    return count

while cases:
    if not os.fork():
        os._exit(answer(cases[:200]))
    del cases[: os.waitstatus_to_exitcode(os.wait()[1])]
"""


def generate(name, rng):
    project = PROJECTS[name]
    keys, groups = project["keys"].split(), project["groups"]
    options = [(group, option) for group in groups for option in groups[group]]
    count = rng.randint(1, 6)
    if rng.random() < 0.25:
        kinds = [
            lambda: (rng.choice(keys), rng.choice(VALUES)),
            lambda: rng.choice(options),
            lambda: rng.choice(list(project["dicts"].items())),
        ]
        return {"values": dict(kind() for kind in rng.choices(kinds, [8, 3, 1], k=count))}
    kinds = [
        lambda: f"{rng.choice(keys)}={rng.choice(TEXTS)}",
        lambda: "=".join(rng.choice(options)),
        lambda: rng.choice(project["others"].split()),
    ]
    return {"argv": [kind() for kind in rng.choices(kinds, [5, 3, 2], k=count)]}


def record(python):
    rng = random.Random(0)
    names = list(PROJECTS) * CASES_PER_PROJECT
    cases = "".join(json.dumps({"project": name, **generate(name, rng)}) + "\n" for name in names)
    with tempfile.TemporaryDirectory() as folder:
        for name in PROJECTS:
            package = shutil.copytree(FIXTURES / "hydra_projects" / name, Path(folder, name))
            (package / "train.py").write_text(TRAIN)
            (package / "__init__.py").touch()
            (package / "conf" / "__init__.py").touch()
        answers = subprocess.check_output([python, "-c", ASK], input=cases.encode(), cwd=folder)
    (FIXTURES / "dora_hydra.jsonl.gz").write_bytes(gzip.compress(answers, mtime=0))


if __name__ == "__main__":
    record(sys.argv[1])
