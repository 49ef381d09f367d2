"""Git checkouts for the tests of snapshots, and a program that says which code it ran."""

import json
import subprocess

TRAIN = """
import argparse, json, os, subprocess, sys, time
from pathlib import Path

from dora_like import argparse_main, get_xp, to_absolute_path

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--imports", default="proj.model")
parser.add_argument("--gate", default="")


@argparse_main(parser, **json.loads(os.environ.get("SETTINGS", "{}")))
def main():
    xp = get_xp()
    read = f"[__import__('importlib').import_module(m).VALUE for m in {xp.cfg.imports.split()}]"
    in_child = [sys.executable, "-c", f"import json; print(json.dumps({read}))"]
    event = {
        "kind": "ran", "sig": xp.sig, "values": eval(read), "cwd": os.getcwd(),
        "child": json.loads(subprocess.check_output(in_child, cwd="/")),
        "data": to_absolute_path("data"), "folder": str(xp.folder),
    }
    with open(Path(os.environ["SCRATCH"], "events.jsonl"), "a") as file:
        file.write(json.dumps(event) + "\\n")
    while xp.cfg.gate and not Path(os.environ["SCRATCH"], xp.cfg.gate).exists():
        time.sleep(0.1)
"""


def git(folder, *args):
    settings = ["user.name=Test", "user.email=test@example.com", "protocol.file.allow=always"]
    flags = [word for setting in settings for word in ("-c", setting)]
    return subprocess.check_output(["git", *flags, *map(str, args)], cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "work")
    return git(folder, "rev-parse", "HEAD")


def saving_project(project, **settings):
    project.train(TRAIN).write("proj/model.py", "VALUE = 'committed'")
    project.env["SETTINGS"] = json.dumps(settings)
    commit_all(project.root)
    return project
