"""Which commit a project is at. A tree that a laptop has sent stands for that one's checkout."""

import os
from typing import Any

from dora_like.hooks import sent_code

_PATIENCE = 20  # Seconds. A note about the commit is not worth holding a run for longer.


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


def paths_inside(top: str, folder: str | os.PathLike[str] | None) -> set[str]:
    """How `folder` is reached from `top`, as a link or as itself. Empty if it is elsewhere."""
    if folder is None:
        return set()
    parent, name = os.path.split(os.path.abspath(folder))
    spellings = (os.path.join(os.path.realpath(parent), name), os.path.realpath(folder))
    relative = {os.path.relpath(path, top) for path in spellings}
    return {path for path in relative if path.split(os.sep)[0] != ".."}


def describe(
    root: str | os.PathLike[str], registry: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """`commit` and `dirty`, or nothing where there is no commit.

    Untracked files make a tree dirty, apart from bytecode and the folder `registry`.
    """
    top = checkout_of(root)
    if top is None:
        return {}
    if sent := sent_code(top):
        return sent.git()
    import subprocess

    passed_over = [f":(exclude,literal){path}" for path in paths_inside(top, registry) - {"."}]
    passed_over.append(":(exclude,glob)**/__pycache__/**")
    # With optional locks, `git status` would rewrite the user's index.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    command += ["--no-ahead-behind", "--untracked-files=normal", "--", ".", *passed_over]
    try:
        lines = subprocess.run(
            command, cwd=top, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
        ).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return {}
    commit = next((line.split()[2] for line in lines if line.startswith(b"# branch.oid ")), b"")
    if not commit.isalnum():  # "(initial)", or git refused the folder.
        return {}
    return {"commit": commit.decode(), "dirty": any(not line.startswith(b"#") for line in lines)}
