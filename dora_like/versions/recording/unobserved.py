"""The project's modules that a script imports, for a Python that we could not observe.

That happens under `python -I`, when PYTHONPATH is left with no folder of ours, or when a container
hides our files. Reading the script's import statements is then the best that can be done.
"""

import ast
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from dora_like.registry import files
from dora_like.versions.startup import fingerprints
from dora_like.versions.startup.places import is_an_environment

_MOST_MODULES = 2000
_MAY_HIDE = re.compile(
    r"PYTHONPATH|python[\d.]* +-\w*[IES]|\benv +-|\b(singularity|apptainer|docker|podman|enroot)\b"
)
_ENTRY_POINT = re.compile(r"""([\w.-]+)["']? *= *["']?([\w.]+):\w""")


def code_lines(script: str, roots: Sequence[str], began: float) -> Iterator[list[str]]:
    """Yield a journal's line for each version of each file that the script may have run.

    `roots` has the snapshot and the checkout. Nothing kept that Python's imports from the checkout,
    as through an editable install. So a file that differs there counts with both of its versions.
    """
    for root in roots:
        for path in [f"{root}/{script}", *imported_by(f"{root}/{script}", root)]:
            with suppress(OSError):
                name, written = os.path.relpath(path, root), os.stat(path).st_mtime
                if root == roots[-1] and began < written <= time.time():  # It had another text.
                    lost = fingerprints.of_bytes(f"{name} {written}".encode())
                    yield ["code", name, f"lost-{lost}", "", ""]
                yield ["code", name, fingerprints.of("", path), path, ""]


def entry_modules(words: Sequence[str], text: str, folder: str, root: str) -> Iterator[str]:
    """Yield the project's modules that console scripts and `-m` start, if the command may hide a
    Python from us. `words` and `text` are those of the command and of its shell scripts."""
    if not _MAY_HIDE.search(text):
        return
    folders, bins = _import_roots(root), os.get_exec_path()
    bins += [f"{root}/{name}/bin" for name in files.list_folder(root)]
    bins += [os.path.join(folder, word[:-9]) for word in words if word.endswith("bin/activate")]
    tools: dict[str, str] = {}
    for place in bins:
        with suppress(OSError):
            if is_an_environment(os.path.dirname(place)):
                tools |= {name: f"{place}/{name}" for name in {*os.listdir(place)} & {*words}}
    paths = [os.path.join(folder, word) for word in words if "bin/" in word]
    for path in [one for one in (*tools.values(), *paths) if _is_a_console_script(one)]:
        yield from _imports_of(path, folders)
    modules = [word for flag, word in pairwise(words) if flag == "-m"]
    for name in ("pyproject.toml", "setup.cfg", "setup.py"):  # Its environment may be unknown.
        with suppress(OSError), open(f"{root}/{name}", errors="replace") as file:
            modules += [found for tool, found in _ENTRY_POINT.findall(file.read()) if tool in words]
    for module in modules:
        yield from _files_of(f"{module}.__main__", folders)


def _is_a_console_script(path: str) -> bool:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        start = file.read(1000)
        return start.startswith(b"#!") and b"python" in start
    return False


def _import_roots(root: str) -> list[str]:
    """PYTHONPATH or an editable install most often names one of these, such as `src`."""
    with suppress(OSError):
        inside = sorted(entry.path for entry in os.scandir(root) if entry.is_dir())
        plain = (one for one in inside if not os.path.exists(f"{one}/__init__.py"))
        return [root, *(one for one in plain if not is_an_environment(one))]
    return [root]


def imported_by(script: str, root: str) -> list[str]:
    """Return the files below `root` that the script's import statements lead to, at any depth."""
    folders = [os.path.dirname(script), *_import_roots(root)]
    found, waiting = {script: None}, [script]
    while waiting and len(found) < _MOST_MODULES:
        for path in _imports_of(waiting.pop(), folders):
            if path not in found:
                found[path] = None
                waiting.append(path)
    return list(found)[1:]


def _imports_of(path: str, folders: list[str]) -> Iterator[str]:
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            starts = [os.path.normpath(path + "/.." * node.level)] if node.level else folders
            for alias in node.names:
                yield from _files_of(f"{node.module or ''}.{alias.name}".lstrip("."), starts)


def _files_of(module: str, folders: list[str]) -> list[str]:
    parts = module.split(".")
    for folder in folders:
        stems = ["/".join([folder, *parts[: end + 1]]) for end in range(len(parts))]
        names = (stem + ending for stem in stems for ending in ("/__init__.py", ".py"))
        if found := list(filter(os.path.isfile, names)):
            return found
    return []
