"""Asking git about a checkout. A tree that a laptop has sent stands for that one's checkout.

Commands go through GitPython. Its import takes 40 ms and starts a process, so it is loaded on first
use, and the start of an attempt does without it.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dora_like.hooks import sent_code

_PATIENCE = 20  # Seconds. A note about the commit is not worth holding a run for longer.
# With optional locks, `git status` would rewrite the user's index.
_GIT = ("git", "--no-optional-locks")
JOB_LOGS = ("nohup.out", "slurm-[0-9]*.out")  # These appear wherever a command is typed.

Ask = Callable[..., bytes | None]  # `run` or `run_lightly`.


def run(folder: str | os.PathLike[str], *arguments: str) -> bytes | None:
    """Return what git prints in this folder, or None if git is not installed or fails."""
    if not (shutil.which("git") and os.path.isdir(folder)):
        return None
    try:
        from git import Git, GitError
    except ImportError:  # It raises this if git does not start.
        return None
    with suppress(GitError, OSError):
        return Git(folder).execute(
            [*_GIT, *arguments], stdout_as_string=False, strip_newline_in_stdout=False
        )
    return None


def run_lightly(folder: str, *arguments: str) -> bytes | None:
    """Do as `run` does, with no library and a time limit."""
    import subprocess

    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            [*_GIT, *arguments], cwd=folder, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
            timeout=_PATIENCE,
        )  # fmt: skip
    return None


def ls_files(folder: str, *flags: str, ask: Ask = run) -> list[str] | None:
    """Return the paths that git lists. Those of untracked folders end in a slash."""
    output = ask(folder, "ls-files", "-z", *flags)
    return None if output is None else os.fsdecode(output).split("\0")[:-1]


def checkout_of(folder: str | os.PathLike[str]) -> str | None:
    """The top of the git checkout that holds this folder."""
    top = os.path.realpath(folder)
    if sent := sent_code(top):
        return sent.top
    while not os.path.exists(os.path.join(top, ".git")):
        if top == os.path.dirname(top):
            return None
        top = os.path.dirname(top)
    return top


def top_of(root: str | os.PathLike[str], ask: Ask = run) -> str:
    """Return the folder that holds a project's code: its checkout, or else `root` itself.

    A repository that ignores the whole project is not its checkout. Nor is the user's home folder,
    unless it tracks some of the project.
    """
    root, top = os.path.realpath(root), checkout_of(root)
    if top is None or top == root or sent_code(root):
        return top or root
    if holds_home(top):
        return top if ask(root, "ls-files") else root
    untracked = ("--others", "--exclude-standard", "--directory", "--no-empty-directory")
    return root if ask(root, "ls-files", "--cached", *untracked) == b"" else top


def holds_home(folder: str) -> bool:
    return f"{os.path.realpath(os.path.expanduser('~'))}/".startswith(f"{folder.rstrip('/')}/")


def paths_inside(top: str, folder: str | os.PathLike[str] | None) -> set[str]:
    """How `folder` is reached from `top`, as a link or as itself. Empty if it is elsewhere."""
    if folder is None:
        return set()
    parent, name = os.path.split(os.path.abspath(folder))
    spellings = (os.path.join(os.path.realpath(parent), name), os.path.realpath(folder))
    relative = {os.path.relpath(path, top) for path in spellings}
    return {path for path in relative if path.split(os.sep)[0] != ".."}


def describe(
    root: str | os.PathLike[str],
    registry: str | os.PathLike[str] | None = None,
    ask: Ask = run_lightly,
) -> dict[str, Any]:
    """Return `commit` and `dirty`, or nothing where there is no commit.

    Untracked files make a tree dirty, apart from bytecode, job logs and the folder `registry`.
    Outside the start of an attempt, pass `run` as `ask`.
    """
    top = top_of(root, ask)
    if sent := sent_code(top):
        return sent.git()
    if top != checkout_of(root):
        return {}
    skipped = [f":(exclude,literal){path}" for path in paths_inside(top, registry) - {"."}]
    skipped += [f":(exclude,glob)**/{name}" for name in ("__pycache__/**", *JOB_LOGS)]
    flags = ["--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal"]
    lines = (ask(top, "status", *flags, "--", ".", *skipped) or b"").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith(b"# branch.oid ")), b"")
    if not commit.isalnum():  # "(initial)", or git refused the folder.
        return {}
    return {"commit": commit.decode(), "dirty": any(not line.startswith(b"#") for line in lines)}
