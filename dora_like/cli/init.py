"""`xp init`: write a small working project."""

import argparse
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dora_like import console
from dora_like.errors import UsageError, XPError

if TYPE_CHECKING:
    from dora_like.programs.project import Project

_PACKAGE = "myproj"
_DEMO = Path(__file__).parent.parent / "demo"

_GRID = '''\
"""Run with `xp grid mygrid`. Edit and run it again: only what changed is started or cancelled."""

from dora_like import Explorer


@Explorer
def explorer(launcher):
    launcher.slurm_(gpus=1, time=10)
    for lr in (0.003, 0.03, 0.1):
        launcher(lr=lr)
    # Where there are two GPUs, `launcher.slurm(gpus=2)(...)` trains on both.
    launcher(lr=0.1, width=64)
'''

_PYPROJECT = f"""\
[project]
name = "{_PACKAGE}"
version = "0.1.0"

[tool.setuptools]
packages = ["{_PACKAGE}"]

[tool.xp]
main = "{_PACKAGE}.train"
grids = "grids"
dir = "outputs"
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="the project's folder, made if it is missing")


def run(args: argparse.Namespace, project: "Project") -> None:
    if not args.dir:
        raise UsageError("the folder's name is empty. For this folder, use `xp init .`.")
    folder = Path(args.dir)
    texts = {
        "pyproject.toml": _PYPROJECT,
        ".gitignore": "/outputs/\n__pycache__/\n",
        "grids/mygrid.py": _GRID,
        **{f"{_PACKAGE}/{path.name}": path.read_text("utf-8") for path in _DEMO.glob("*.py")},
    }
    if taken := sorted(name for name in texts if os.path.lexists(folder / name)):
        raise XPError(
            f"{folder} already has {', '.join(taken)}, so nothing was written. "
            "Give a new folder, and copy from it what you need."
        )
    _write_all({folder / name: text for name, text in texts.items()})
    # With `./`, so that `cd` does not take a name that starts with a dash for a flag.
    there = shlex.quote(os.path.join(".", folder) if str(folder)[0] == "-" else str(folder))
    move = "" if folder.samefile(".") else f"cd {there} && "
    console.say(f"Wrote a project in {folder}. To train its grid:\n  {move}xp grid mygrid")


def _write_all(texts: dict[Path, str]) -> None:
    """All or nothing, so that a second try does not find half a project in its way."""
    made: list[Path] = []
    try:
        for path, text in texts.items():
            for parent in reversed(path.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    made.append(parent)
            with open(path, "x", encoding="utf-8") as file:
                made.append(path)
                file.write(text)
    except OSError as error:
        for ours in reversed(made):
            with suppress(OSError):
                ours.rmdir() if ours.is_dir() else ours.unlink()
        why = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise XPError(
            f"cannot make {error.filename or path}: {why}. Nothing was written. "
            "Give another folder."
        ) from None
