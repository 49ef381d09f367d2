"""Telling what people have written in a project from what its runs have left there."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

SCRIPTS = (".py", ".sh", ".bash", ".R", ".jl", ".lua", ".pl")
CONFIGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
ANY_NAME = "xp0"  # Only a rule of git that is for all names matches it.
_PATIENCE = 20  # Seconds.
_OF_SETTINGS = re.compile(r"(?i)(?<![a-z])(conf|cfg|config|setting|h?param|hyperparam)s?(?![a-z])")


def is_data(name: str) -> bool:
    """Return False for a script, and for a file whose kind, name or folder says it is a config."""
    end = "/".join(name.split("/")[-2:])
    return not (name.endswith((*SCRIPTS, *CONFIGS)) or _OF_SETTINGS.search(end))


def tracked(checkout: str, commit: str, name: str) -> set[str] | None:
    """Return the files at or below `name` that git tracks now, or did at `commit`.

    There are none outside git. Return None if the project has a commit and git cannot be asked, as
    for code that was sent to a remote.
    """
    import subprocess

    found: set[str] = set()
    for flag in ("--recurse-submodules", *[f"--with-tree={commit}"] * bool(commit)):
        command = ["git", "--literal-pathspecs", "ls-files", "-z", flag, "--", name]
        try:
            output = subprocess.check_output(
                command, cwd=checkout, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                timeout=_PATIENCE,
            )  # fmt: skip
        except (OSError, subprocess.SubprocessError):
            return None if commit else found
        found.update(os.fsdecode(output).split("\0")[:-1])
    return found


def is_code_in(folder: str, is_a_cache: bool, name: str, known: Collection[str]) -> bool:
    """Return True if this file of a cache or an output is code. Git tracks those that are `known`.

    A run often leaves its config, and a copy of its code, in a subfolder of its output.
    """
    if name in known:
        return name.endswith((*SCRIPTS, *CONFIGS))
    return name.endswith(SCRIPTS) and (is_a_cache or os.path.dirname(name) == folder)
