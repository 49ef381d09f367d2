"""Staying in a Python whose shell script replaces PYTHONPATH, as `export PYTHONPATH=$PWD` does.

That drops the folder of our `sitecustomize`. But the new value nearly always names a folder of the
project, so those folders get a link to it. They are in the working folder, which is ours to fill.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from dora_like.registry.working import PROJECT, Borrowed
from dora_like.versions.recording.shell import ShellScripts
from dora_like.versions.startup import python_path
from dora_like.versions.working.working_plan import MirroredProject

_REPLACES = re.compile(r"(?m)\bPYTHONPATH *:?=(?!\S*\$[{(]?PYTHONPATH\b)")
# A line that may say which folder PYTHONPATH gets.
_CHOOSES = re.compile(r"(?m)^.*(?:PYTHONPATH|\bcd\b|\bpushd\b).*|^\s*(?:export )?\w+ *:?=.*")


def links_for(
    words: Sequence[str], cwd: str, origin: MirroredProject, borrowed: Borrowed
) -> dict[str, str]:
    """Return the links that this command needs. Most need none."""
    root = os.path.normpath(f"{origin.source}/{origin.place}")
    scripts = ShellScripts(words, f"{root}/{cwd}", root)
    text = "\n".join(scripts.texts)
    if "make" in words:
        with suppress(OSError), open(f"{root}/{cwd}/Makefile", errors="replace") as file:
            text += f"\n{file.read()}"
    if not _REPLACES.search(text):
        return {}
    named = set(re.findall(r"[\w.-]+", "\n".join(_CHOOSES.findall(text))))
    code = [name for name in (*borrowed.hard_links, *borrowed.copies) if name.endswith(".py")]
    with_code = {name.rsplit("/", up)[0] for name in code for up in range(1, name.count("/") + 1)}
    folders = {name for name in with_code if os.path.basename(name) in named}
    folders |= {PROJECT, origin.name_of("."), origin.name_of(cwd)}
    for path in scripts.paths if re.search(r"\bdirname\b|BASH_SOURCE", text) else ():
        folders.add(origin.name_of(os.path.relpath(os.path.dirname(path), root)))
    target = f"{python_path.FOLDER}/sitecustomize.py"
    return {f"{name}/sitecustomize.py": target for name in sorted(folders & {*borrowed.folders})}
