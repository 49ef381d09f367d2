"""Things fetched from PyPI once, and kept beside the environment: Dora itself, and Demucs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import TESTS, clean_environment


def kept(name, make):
    """`make(folder)` runs at most once, and the folder appears whole."""
    folder = Path(sys.prefix, name)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=sys.prefix) as drafts:
            done = subprocess.run(
                make(f"{drafts}/{name}"), env=clean_environment(), capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            try:
                os.rename(f"{drafts}/{name}", folder)
            except OSError:
                assert folder.exists()  # Another pytest process was first.
    return folder


def dora_folder():
    """For PYTHONPATH. Only Dora's own processes, and tests of living beside it, get it."""
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target"]
    return kept("dora-search", lambda to: [*install, to, "dora-search==0.1.13", "retrying"])


def dora(project, *args, env=(), **options):
    env = dict(env, PYTHONPATH=str(dora_folder()))
    return project.run(sys.executable, "-m", "dora", *args, env=env, **options)


def copy_demucs(project):
    source = kept("demucs-project", lambda to: [TESTS / "demucs-project", to])
    shutil.copytree(source, project.root, dirs_exist_ok=True)
    return project
