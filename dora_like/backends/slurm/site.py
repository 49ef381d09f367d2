"""The cluster's settings. They are read from slurm.conf where possible, which costs no query."""

import os
import re

from dora_like.backends.protocol import Unreachable
from dora_like.backends.slurm import commands

_USUAL_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*([^\s#]*)", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*include[ \t]+(\S+)", re.MULTILINE | re.IGNORECASE)
_UNCONFIGURED = ("cannot run", "configuration source", "unable to process configuration file")


def is_configured() -> bool:
    """Slurm's commands can be installed on a machine that belongs to no cluster."""
    folders = os.environ.get("PATH", "").split(os.pathsep)
    if not any(os.access(os.path.join(folder, "sbatch"), os.X_OK) for folder in folders):
        return False
    if _config_file() or "SLURM_CONF" in os.environ or "SLURM_CONF_SERVER" in os.environ:
        return True
    try:
        commands.ask("sinfo", "--noheader", "--format=%P")
    except Unreachable as error:
        return not any(words in str(error).lower() for words in _UNCONFIGURED)
    return True


def settings() -> dict[str, str]:
    """Keyed in lower case."""
    try:
        text = _with_includes(path) if (path := _config_file()) else ""
    except (OSError, RecursionError):
        text = ""
    if not re.search(r"(?im)^\s*ClusterName\s*=", text):
        text = commands.ask("scontrol", "show", "config")
    return {key.lower(): value for key, value in _SETTING.findall(text)}


def _with_includes(path: str) -> str:
    with open(path, errors="replace") as file:
        folder, text = os.path.dirname(path), file.read()
    return _INCLUDE.sub(lambda line: _with_includes(os.path.join(folder, line[1])), text)


def _config_file() -> str | None:
    paths = [os.environ["SLURM_CONF"]] if "SLURM_CONF" in os.environ else _USUAL_FILES
    return next((path for path in paths if os.access(path, os.R_OK)), None)
