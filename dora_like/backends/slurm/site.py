"""Which cluster we are on, and its settings. slurm.conf is read where possible: that costs no
query."""

import os
import re
from contextlib import suppress

from dora_like.backends.protocol import NotInstalled, Unreachable
from dora_like.backends.slurm import commands
from dora_like.conf import SlurmConfig

_USUAL_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*([^\s#]*)", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*include[ \t]+(\S+)", re.MULTILINE | re.IGNORECASE)


def is_configured() -> bool:
    """Slurm's commands can be installed on a machine that belongs to no cluster."""
    folders = os.environ.get("PATH", "").split(os.pathsep)
    if not any(os.access(os.path.join(folder, "sbatch"), os.X_OK) for folder in folders):
        return False
    if _config_file("") or "SLURM_CONF" in os.environ or "SLURM_CONF_SERVER" in os.environ:
        return True
    try:
        commands.ask("sinfo", "--noheader", "--format=%P")
    except Unreachable as error:
        return not isinstance(error, NotInstalled)
    return True


def settings() -> dict[str, str]:
    """Keyed in lower case."""
    found = settings_in(os.environ.get("SLURM_CONF", ""))
    return found if "clustername" in found else _parse(commands.ask("scontrol", "show", "config"))


def settings_in(slurm_conf: str) -> dict[str, str]:
    """Those that this value of SLURM_CONF leads to, as far as files tell."""
    with suppress(OSError, RecursionError):
        if path := _config_file(slurm_conf):
            return _parse(_with_includes(path))
    return {}


def remote_for(slurm: SlurmConfig) -> str:
    """The cluster, or the comma list, that the settings or the environment send a job to."""
    default = os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS")
    return str(slurm.additional_parameters.get("clusters", default) or "").lower()


def _parse(text: str) -> dict[str, str]:
    return {key.lower(): value for key, value in _SETTING.findall(text)}


def _with_includes(path: str) -> str:
    with open(path, errors="replace") as file:
        folder, text = os.path.dirname(path), file.read()
    return _INCLUDE.sub(lambda line: _with_includes(os.path.join(folder, line[1])), text)


def _config_file(slurm_conf: str) -> str | None:
    paths = [slurm_conf] if slurm_conf else _USUAL_FILES
    return next((path for path in paths if os.access(path, os.R_OK)), None)
