"""Checking that a command and its script exist, before any job is sent."""

import shutil
from pathlib import Path

from dora_like.errors import XPError
from dora_like.programs.command.line import CommandLine


def check_exists(line: CommandLine, root: Path) -> None:
    first, *rest = line.words
    folder = root / line.options.cwd
    if "{" not in first and not shutil.which(str(folder / first) if "/" in first else first):
        if (folder / first).is_file():
            advice = "Name its interpreter, or make it executable and start it with `./`."
        elif "=" in first:
            advice = f"To set a variable, write `env {first} ...`."
        else:
            advice = "If the nodes have it, load it with the Slurm setting `setup`."
        raise XPError(f"there is no command {first}. {advice}")
    for script in rest[:1]:
        if script.endswith((".py", ".sh")) and "{" not in script and not (folder / script).exists():
            raise XPError(f"there is no script {script} in {folder}.")
