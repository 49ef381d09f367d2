"""Records what a release stores, as tests/fixtures/release-NAME.tar.gz.

As root: `python tests/record_release.py NAME FOLDER`, where FOLDER holds that release's
`dora_like`. Never record a release twice: its fixture stands for what users have stored.

The archive has two projects. `ended` has a registry whose work is over, a pulled copy, pickles, and
what the release said of them all. `queued` has jobs that Slurm holds, with their batch scripts.
"""

import json
import sys
import tarfile
import tempfile
import textwrap
from pathlib import Path

from harness import TESTS, Cluster, Project
from laptop import Laptop
from record_queued_job import make_portable

PROGRAM = """
import argparse, os, pickle
from dora_like import XP, argparse_main, get_xp

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--with_steps", action="store_true")
parser.add_argument("--crash_at", type=int, help="the first attempt fails after this epoch's push")
parser.add_argument("--pickles", action="store_true")

@argparse_main(parser, exclude=["crash_at", "pickles"])
def main():
    xp = get_xp()
    cfg, is_first = xp.cfg, os.environ["XP_ATTEMPT"].endswith("/1")
    xp.checkpoints.keep(last=1, best=1, metric="valid.loss")
    for epoch in range((xp.checkpoints.load_latest() or 0) + 1, cfg.epochs + 1):
        row = {"epoch": epoch, "valid": {"loss": cfg.lr + cfg.seed / 100 + 1 / epoch}}
        xp.link.push_metrics(row, step=100 * epoch if cfg.with_steps else None)
        if is_first and epoch == cfg.crash_at:
            raise ValueError("bad batch")
        xp.checkpoints.save(epoch, row)
    if cfg.pickles:
        things = {"xp": xp, "cfg": cfg, "main": main, "link": xp.link}
        things["plain"] = XP(xp.dora, xp.sig, xp.argv, xp.delta)
        with open("things.pkl", "wb") as file:
            pickle.dump(things, file)
"""
SCRIPT = """
printf 'step,acc\\n10,0.5\\n20,0.75\\n' > "$XP_FOLDER/log.csv"
echo "step 1 loss 0.5"; echo "step 2 loss 0.25"
"""
GRIDS = {
    "resumed": """
        launcher.slurm_(max_failures=1)
        launcher(lr=1, crash_at=3)
        launcher(lr=2, crash_at=3, with_steps=True)
    """,
    "rerun": "launcher.extend(launcher(lr=3))(epochs=6)",
    "stopping": """
        launcher.slurm_(array_parallelism=1).early_stop_("valid.loss", grace=2, factor=2)
        for lr in (4, 5):
            launcher(lr=lr)
    """,
    "read": """
        launcher.program("bash script.sh", metrics="log.csv")(seed=0)
        launcher.program("bash script.sh", metrics=r"step (?P<step>.+) loss (?P<loss>.+)")(seed=1)
    """,
    "pack": """
        launcher.pack_(slots=2)
        for seed in (1, 2, 3):
            launcher(lr=6, seed=seed)
    """,
    "search": 'launcher.search({"lr": range(10, 20)}, metric="valid.loss", trials=3)',
}
QUEUED = {"job": "launcher(lr=7)", "pack": GRIDS["pack"], "search": GRIDS["search"]}
HELD = 'launcher.slurm_(time=5, additional_parameters={"hold": True})\n'


def record_ended(project):
    project.train(PROGRAM).write("script.sh", SCRIPT)
    for name, body in GRIDS.items():
        project.grid(body, name)
        project.finish("--check", name=name)
    rerun = project.finish("--rerun", "--check", name="rerun")
    project.xp("tag", rerun[0]["sig"], "paper")
    project.xp("note", rerun[0]["sig"], "Table 1")
    project.xp("run", "--", "--lr=0.5", "--pickles")


def record_pulled(laptop, into):
    laptop.train(PROGRAM).grid("launcher(lr=8, with_steps=True)", "there")
    laptop.commit()
    laptop.on("grid", "there", "--check", "-i", "0.02")
    laptop.xp("pull", "big", "--checkpoints")
    (laptop.outputs / "remotes").rename(into.outputs / "remotes")


def record_answers(project):
    listed = project.json("ls")
    own = [row["sig"] for row in project.json("ls", "--where", "remote=local")]
    shown = [project.json("info", "--sig", sig, "--metrics") for sig in own]
    project.write("expected.json", json.dumps({"ls": listed, "info": shown}, indent=1))


def record_queued(project):
    project.train(PROGRAM)
    for name, body in QUEUED.items():
        project.grid(HELD + textwrap.dedent(body), name)
        project.submit(name=name)
    for receipt in project.outputs.glob("tickets/*/receipt.json"):
        [job_id] = json.loads(receipt.read_text())["ids"]
        project.run("scontrol", "write", "batch_script", job_id, f"{receipt.parent.name}.sh")
    make_portable(project)


def main(name, release):
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder, "slurm")).up()
        try:
            ended, queued = (Project(Path(folder, kind), cluster) for kind in ("ended", "queued"))
            laptop = Laptop(Path(folder, "laptop/project"), cluster)
            laptop.setup.append(f"export PYTHONPATH={release}")
            laptop.configure()
            for project in (ended, queued, laptop):
                project.env["PYTHONPATH"] = release
            record_ended(ended)
            record_pulled(laptop, ended)
            record_answers(ended)
            record_queued(queued)
        finally:
            cluster.down()
        with tarfile.open(TESTS / f"fixtures/release-{name}.tar.gz", "x:gz") as archive:
            for root in (ended.root, queued.root):
                archive.add(root, root.name, filter=lambda f: None if "__pyc" in f.name else f)


if __name__ == "__main__":
    main(*sys.argv[1:])
