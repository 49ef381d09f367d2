"""The `xp run` line that reproduces an XP, found with no user code.

It spells out the arguments only if they must still give that signature. In any doubt it is
`xp run -f SIG`, which takes the config from the XP's record.
"""

import os
import re
import shlex
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.secrets import Secrets, named_words, texts_in
from dora_like.identity.signature import signature
from dora_like.programs.command.line import CommandLine
from dora_like.programs.location import Location, NoProject, locate, locate_commands
from dora_like.registry import files, records
from dora_like.registry.records import Record
from dora_like.registry.runs import number_of, sig_of
from dora_like.registry.store import Registry
from dora_like.report.entries import Entry
from dora_like.runtime.xp import CODE, COMMAND

_MAY_HOLD_DEFAULTS = (".py", ".yaml", ".yml", ".toml", ".json")
_NOT_SOURCES = ("__pycache__", "grids", "node_modules", "site-packages", "wandb", "lightning_logs")
_MOST_FILES = 3000  # A larger project is not searched, and counts as edited.
_TRUSTED_FOR = 2  # Seconds. A long list looks at the project once, and a live view again.


class NoCommand(XPError):
    """No line is sure to give the XP's signature."""


def command_of(entry: Entry, for_others: bool = False) -> str:
    """Where there is none, a shell comment that says why."""
    try:
        return reproducing_line(entry.registry, entry.sig, for_others)
    except NoCommand as error:
        return f"# No command reproduces this XP: {error}."


def reproducing_line(registry: Registry, sig: str, for_others: bool = False) -> str:
    """For a shell in the working directory. A line `for_others` shows no excluded argument and no
    secret."""
    if registry.remote:  # Its record and its program are another host's.
        raise NoCommand(f"it was pulled from {registry.remote}, and `xp info` there has its line")
    if number_of(sig) is not None:
        raise NoCommand(f"it is an earlier run, and `xp info -f {sig_of(sig)}` has its XP's line")
    by_record = ["run", "-f", sig]
    try:
        record = records.read_record(registry, sig)
        if record:
            config = records.read_config(registry, sig)  # `xp run -f` needs it whole.
        elif records.read_dora_argv(registry, sig) is None:
            raise NoCommand("its arguments are not on record")
    except files.DamagedFile:
        raise NoCommand("its record is damaged") from None
    if record is None:
        return shlex.join(["xp", *by_record])
    here, now = os.getcwd(), int(time.monotonic() / _TRUSTED_FOR)
    delta, flags = dict(record.delta), tuple[str, ...]()
    if COMMAND in delta:
        words = _command_words(record, here, now)
    elif record.argv and delta.get("script") == record.argv[0]:
        words = _script_words(record, here, now)
    else:
        file = os.path.normpath(f"{os.path.realpath(registry.dir)}/{record.program_file}")
        flags, root = _program_flags(record.program, file, here, now)
        words = None
        if root and _last_edit(root, str(registry.dir), now) < record.created:
            words = ["--"] * any(word.startswith("-") for word in record.argv) + record.argv
    is_plain = sig == signature(record.delta) and not (
        record.extends or record.choices or CODE in delta
    )
    if for_others and words is not None and not _is_public(record, config):
        words = None
    if words is None or not is_plain or not all(map(str.isprintable, words)):
        return shlex.join(["xp", *flags, *by_record])
    return shlex.join(["xp", *flags, "run", *words])


def _is_public(record: Record, config: records.Config) -> bool:
    """Return True if the arguments surely hold no excluded value and no secret. One that is
    excluded and at its default is on no list, so each must give a value of the config."""
    typed, secrets = list(named_words(record.argv)), Secrets.of_the_environment()
    if record.excluded or any(secrets.value(*pair) != pair[1] for pair in (*typed, *record.delta)):
        return False
    if COMMAND in config.values or record.argv[:1] == [config.values.get("script")]:
        return True
    values = {**config.groups, **config.values}
    return all(_is_in(values, name, value) for name, value in typed)


def _is_in(config: dict[str, Any], name: str, typed: Any) -> bool:
    key = name if name in config else name.replace("-", "_")
    if key not in config:  # A short or abbreviated flag cannot be told from an excluded one.
        return False
    known = {text.lower() for text in texts_in(config[key])}
    with suppress(ValueError, TypeError):
        known |= {str(typed).lower()} if str(float(typed)) in known else set()
    return typed is True or all(text.lower() in known for text in texts_in(typed))


def _command_words(record: Record, here: str, now: int) -> list[str] | None:
    """A grid's keywords and options cannot be typed, and a `main` may take the words as its own."""
    project, line = _project(here, now), CommandLine.parse(record.argv)
    if project is None or project.module or line.keywords or line.raw:
        return None
    typed = CommandLine(line.words)
    typed.options.cwd = os.path.relpath(here, project.root)
    is_command = not line.words[0].startswith(("-", "+", "~")) and "=" not in line.words[0]
    return ["--", *line.words] if is_command and typed == line else None


def _script_words(record: Record, here: str, now: int) -> list[str] | None:
    project, (path, *arguments) = _project(here, now), record.argv
    if project is None:
        return None
    flag = f"--script={os.path.relpath(project.root / path, here)}"
    return [flag, *["--"] * bool(arguments), *arguments]


@lru_cache(maxsize=1)
def _project(here: str, now: int) -> Location | None:
    with suppress(XPError):
        try:
            return locate("", "", Path(here))
        except NoProject:
            return locate_commands(Path(here))
    return None


@lru_cache(maxsize=32)
def _program_flags(program: str, file: str, here: str, now: int) -> tuple[tuple[str, ...], str]:
    """The flags that make `xp` load that program, and its project's root if that is sure."""
    module, _, function = program.partition(":")
    if not program:  # Dora, a notebook or the first release made it.
        return (), ""
    package, _, leaf = module.rpartition(".")
    places = [file, *(f"{top}/{module.replace('.', '/')}.py" for top in _tops(here, now))]
    source = next(filter(None, map(_text, places)), "")
    if not source:  # It has been renamed, and its XPs then belong to the project's `main`.
        return (), ""
    is_decorated = function and re.search(rf"(?m)^@(?:.|\n[ )])*\ndef {function}\b", source)
    name = f":{function}" if is_decorated and function != "main" else ""
    for asked in ("", ""), ("", module + name), (package, leaf + name):
        with suppress(XPError):
            found = locate(*asked, Path(here))
            if found.module == module and (found.function == function or not is_decorated):
                root = str(found.root) if is_decorated else ""  # Or another may share its XPs.
                pairs = zip(("-P", "--main_module"), asked, strict=True)
                return tuple(w for pair in pairs if pair[1] for w in pair), root
    raise NoCommand(f"its program, {module}, cannot be loaded from this folder")


def _tops(here: str, now: int) -> list[str]:
    project = _project(here, now)
    return [str(project.root), f"{project.root}/src"] if project else []


def _text(path: str) -> str:
    with suppress(XPError):
        return (files.read_bytes(path) or b"").decode(errors="replace")
    return ""


@lru_cache(maxsize=8)
def _last_edit(root: str, registry: str, now: int) -> float:
    """Of any file of the project from which a default could come."""
    latest, seen = 0.0, 0
    try:
        for folder, inner, names in os.walk(root, followlinks=True):
            seen += len(inner) + len(names)
            if seen > _MOST_FILES:
                return float("inf")
            is_ours = os.path.samefile(folder, registry) and folder != root
            if is_ours or "pyvenv.cfg" in names:
                inner.clear()
                continue
            inner[:] = [name for name in inner if name[0] != "." and name not in _NOT_SOURCES]
            for name in names:
                if name.endswith(_MAY_HOLD_DEFAULTS):
                    latest = max(latest, os.stat(f"{folder}/{name}").st_ctime)
    except OSError:
        return float("inf")
    return latest
