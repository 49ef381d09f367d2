"""Which files of a checkout go into a snapshot. Git only lists them, and changes nothing."""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.hooks import sent_code
from dora_like.versions.git import paths_inside
from dora_like.versions.private import is_private_file

_IMPORT = re.compile(rb"^[^\n#]*import[^\n(]*(?:\([^)]*\))?", re.MULTILINE)
_ENTRY_POINT = re.compile(rb"\b(?:argparse|hydra|typed)_main\b")


def list_files(top: str, dora: DoraConfig, who: str = "git_save") -> tuple[list[str], list[str]]:
    """Return the tracked files, and the untracked ones that git does not ignore, submodules
    included. An untracked `.env` or private key is in a second list, and is never copied."""
    if sent := sent_code(top):
        return sent.names(), []
    passed_over = paths_inside(top, dora.dir) | paths_inside(top, dora.shared)
    if "." in passed_over:
        raise XPError(f"{who} cannot tell code from results in {top}. Set `dir` to a subfolder.")
    names, private, large = [], [], []
    for name, is_tracked in _walk(top, "", passed_over):
        if not is_tracked and is_private_file(f"{top}/{name}"):
            private.append(name)
            continue
        names.append(name)
        megabytes = 0 if is_tracked else os.lstat(f"{top}/{name}").st_size / 1e6
        if megabytes > dora.max_untracked_mb:
            large.append(f"{name} ({megabytes:,.1f} MB)")
    if large:
        some = ", ".join(large[:5]) + (f" and {len(large) - 5} more" if len(large) > 5 else "")
        raise XPError(
            f"{who} copies untracked files of up to {dora.max_untracked_mb:g} MB, and {top} "
            f"has {some}.\nAdd it to .gitignore, or raise the dora setting max_untracked_mb."
        )
    return sorted(set(names)), sorted(private)


def _walk(top: str, prefix: str, passed_over: set[str]) -> Iterator[tuple[str, bool]]:
    # An ignore pattern spares git a walk through the whole registry.
    ignored = [path.removeprefix(prefix) for path in passed_over if path.startswith(prefix)]
    patterns = ["--exclude=/" + re.sub(r"([^\w/])", r"\\\1", path) for path in ignored]
    flags = ["--cached", "--others", "--exclude-standard", "--exclude=__pycache__", *patterns]
    below = tuple(f"{path}/" for path in passed_over)
    for entry in ls_files(f"{top}/{prefix}", flags):
        name = prefix + entry[2:].rstrip("/")
        path = f"{top}/{name}"
        if f"{name}/".startswith(below):
            continue
        if os.path.isfile(path) or os.path.islink(path):
            yield name, not entry.startswith("?")
        elif os.path.exists(f"{path}/.git"):
            yield from _walk(top, f"{name}/", passed_over)


def ls_files(checkout: str, flags: list[str]) -> list[str]:
    """Each entry is a status letter, a space and a path."""
    command = ["git", "ls-files", "-z", "-t", *flags]
    try:
        done = subprocess.run(command, cwd=checkout, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise XPError("git_save and --on need the git command. Install it.") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise XPError(f"git cannot list the files of {checkout}: {reason}")
    return os.fsdecode(done.stdout).split("\0")[:-1]


def grid_files(top: str, names: list[str], grid_dirs: list[Path]) -> set[str]:
    """The grid files, which no job runs. None, if other code imports one of them."""
    given = {f"{path}/" for each in grid_dirs for path in paths_inside(top, each)}
    usual = {found[0] for name in names if (found := re.match(r"(.*/)?grids/", name))}
    folders = tuple(given | usual)
    sources = [n for n in names if n.endswith((".py", ".yaml")) and os.path.isfile(f"{top}/{n}")]
    grids = {
        name
        for name in sources
        if name.startswith(folders)
        and name.endswith(".py")
        and not os.path.basename(name).startswith("_")
        and b"explorer" in (source := Path(top, name).read_bytes())
        and not _ENTRY_POINT.search(source)
    }
    packages = {os.fsencode(Path(folder).name) for folder in folders}
    stems = {os.fsencode(Path(name).stem) for name in grids}
    dotted = [os.fsencode(".".join(Path(name).with_suffix("").parts[-2:])) for name in grids]
    # As in `import_module("proj.grids.big")`, or Hydra's `_target_: proj.grids.big.Model`.
    by_name = re.compile(
        rb"""(?:["']|_target_: *)(?:\w*\.)*(?:%s)\b(?!\.py)""" % b"|".join(map(re.escape, dotted))
    )
    for name in sources if grids else []:
        source, is_beside = Path(top, name).read_bytes(), name.startswith(folders)
        if name not in grids and by_name.search(source):
            return set()
        if name in grids or not (is_beside or any(package in source for package in packages)):
            continue
        for statement in _IMPORT.findall(source):
            words = set(re.findall(rb"\w+", statement))
            if words & stems and (is_beside or words & packages):
                return set()
    return grids
