"""The project's modules that a script imports, for a Python that we could not observe.

That happens when a shell script replaces PYTHONPATH, or when a container hides our files. Reading
the script's import statements is then the best that can be done.
"""

import ast
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress

from dora_like.versions.startup.places import is_an_environment

_MOST_MODULES = 2000


def imported_by(script: str, root: str) -> list[str]:
    """Return the files below `root` that the script's import statements lead to, at any depth."""
    folders = [os.path.dirname(script), root]
    with suppress(OSError):
        inside = (entry.path for entry in os.scandir(root) if entry.is_dir())
        # PYTHONPATH most often names one of these, such as `src`.
        folders += sorted(
            folder
            for folder in inside
            if not (os.path.exists(f"{folder}/__init__.py") or is_an_environment(folder))
        )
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
