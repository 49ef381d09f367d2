"""A remote's settings: the project's, and over them the user's own."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dora_like.conf import SlurmConfig
from dora_like.errors import XPError, did_you_mean
from dora_like.programs.location import read_toml, settings_home
from dora_like.remote.copies import LOCAL

_KINDS = {
    "host": (str, "a string"),
    "dir": (str, "a string"),
    "setup": (list, "a list of shell lines"),
    "slurm": (dict, "a table of Slurm settings"),
}


@dataclass
class Remote:
    name: str
    host: str
    dir: str
    setup: list[str] = field(default_factory=list)
    slurm: dict[str, Any] = field(default_factory=dict)


def personal_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "dora_like/config.toml")


def names(here: Path) -> list[str]:
    return sorted({name for _, remotes in _sources(here) for name in remotes})


def find(name: str, here: Path) -> Remote:
    if name not in (known := names(here)):
        advice = did_you_mean(name, known) or f" Add [tool.xp.remotes.{name}] to pyproject.toml."
        raise XPError(f"there is no remote named {name!r}.{advice}")
    if name == LOCAL or not re.fullmatch(r"\w[\w-]*", name):
        raise XPError(f"a remote cannot be named {name!r}. Use letters, digits, _ and -.")
    if name.isdecimal():
        raise XPError(f"a remote's name needs a letter, since SIG@{name} is an earlier run.")
    remote = Remote(name, host=name, dir="")
    for path, remotes in _sources(here):
        values = _checked(remotes.get(name, {}), f"the remote {name} in {path}")
        vars(remote).update(values, slurm={**remote.slurm, **values.get("slurm", {})})
    if not remote.dir:
        raise XPError(f'the remote {name} needs a folder there, such as dir = "~/scratch/myproj".')
    if not re.fullmatch(r"[^\s-]\S*", remote.host):
        raise XPError(f"host={remote.host!r} of the remote {name} must be what follows `ssh`.")
    return remote


def _sources(here: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each beats those before it."""
    home = settings_home(here)
    remotes = read_toml(home / "pyproject.toml")["tool"]["xp"].get("remotes", {}) if home else {}
    if home:
        yield home / "pyproject.toml", _table(remotes, "[tool.xp.remotes]")
    path = personal_file()
    personal = read_toml(path) if path.exists() else {}
    if unknown := personal.keys() - {"remotes", "projects"}:
        raise XPError(f"{path} has no setting {min(unknown)!r}. Write [remotes.NAME].")
    yield path, _table(personal.get("remotes", {}), f"[remotes] in {path}")
    projects = _table(personal.get("projects", {}), f"[projects] in {path}")
    for folder in sorted(projects, key=_real):  # The innermost comes last.
        what = f"the project {folder} in {path}"
        own = _table(projects[folder], what)
        if not os.path.isabs(os.path.expanduser(folder)) or own.keys() - {"remotes"}:
            raise XPError(f'cannot read {what}. Write [projects."~/FOLDER".remotes.NAME].')
        if here.is_relative_to(_real(folder)):
            yield path, _table(own.get("remotes", {}), what)


def _real(folder: str) -> str:
    return os.path.realpath(os.path.expanduser(folder))


def _table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise XPError(f"{what} must be a table.")
    return value


def _checked(values: Any, what: str) -> dict[str, Any]:
    for key, value in _table(values, what).items():
        if key not in _KINDS:
            advice = did_you_mean(key, _KINDS) or f" It takes {', '.join(_KINDS)}."
            raise XPError(f"{what} has no setting {key!r}.{advice}")
        kind, wanted = _KINDS[key]
        if not isinstance(value, kind) or (kind is not dict and not _is_text(value)):
            raise XPError(f"`{key}` of {what} must be {wanted}.")
    try:
        SlurmConfig().updated(values.get("slurm", {}))
    except XPError as error:
        raise XPError(f"{what}: {error}") from None
    return dict(values)


def _is_text(value: str | list[Any]) -> bool:
    lines = value if isinstance(value, list) else [value]
    return all(isinstance(line, str) and "\0" not in line for line in lines)
