"""The files that a command names: whether they exist, and whether they have changed.

We cannot see a command's defaults, so these files are all that shows that they may have changed.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

from dora_like import console
from dora_like.errors import XPError
from dora_like.programs.command.line import CommandLine
from dora_like.registry import files
from dora_like.registry.store import Registry

_LARGEST_SCRIPT = 20_000_000  # Bytes. A larger file is data.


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


def digests(line: CommandLine, root: Path) -> dict[str, str]:
    names = [word.partition("=")[2] if word.startswith("-") else word for word in line.words]
    for flag, module in pairwise(line.words):
        path = module.replace(".", "/")
        names += [f"{path}.py", f"{path}/__main__.py", f"src/{path}.py"] if flag == "-m" else []
    found = {}
    for name in filter(None, names):
        path = os.path.join(root, line.options.cwd, name)
        with suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SCRIPT:
                found[name] = sha256(Path(path).read_bytes()).hexdigest()[:12]
    return found


def warn_of_changes(registry: Registry, line: CommandLine, root: Path, sigs: Iterable[str]) -> None:
    now, sigs = digests(line, root), list(sigs)
    seen = files.overlapped(lambda sig: read_versions(registry, sig), sigs) if now else []
    for name, digest in now.items():
        if count := sum(versions.get(name, [digest]) != [digest] for versions in seen):
            console.warn(
                f"{name} has changed since {console.plural(count, 'XP')} ran it. If that matters, "
                "as a new default does, --rerun starts them again."
            )


@dataclass
class _Scripts:
    digests: dict[str, list[str]]


def read_versions(registry: Registry, sig: str) -> dict[str, list[str]]:
    """Return the digests that the XP's attempts found for each file, in turn."""
    found = files.read_if_sound(_Scripts, registry.own_file(sig, "scripts.json"))
    return found.digests if found else {}


def note_versions(registry: Registry, sig: str, now: Mapping[str, str]) -> list[str]:
    """Returns the files that have changed since the last attempt."""
    seen = read_versions(registry, sig)
    new = [name for name, digest in now.items() if seen.get(name, [])[-1:] != [digest]]
    if new:
        digests = seen | {name: [*seen.get(name, []), now[name]] for name in new}
        files.write_record(registry.own_file(sig, "scripts.json"), {"digests": digests})
    return [name for name in new if name in seen]
