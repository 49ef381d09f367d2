"""Finding a project's grid files."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

from dora_like.errors import XPError, did_you_mean
from dora_like.grid.explorer import Explorer
from dora_like.programs.project import Project
from dora_like.registry.grids import check_name


def grid_folders(project: Project, grid_package: str | None = None) -> dict[str, Path]:
    """By package name, in the order that they are searched. Imports nothing."""
    chosen = project.grids or grid_package
    usual = [f"{project.package}.grids", "grids"] if project.package else ["grids"]
    packages = [str(chosen).replace("/", ".")] if chosen else usual
    folders = {}
    for package in packages:
        top, *rest = package.split(".")
        spec = importlib.util.find_spec(top) if top.isidentifier() and top != "grids" else None
        installed = list(spec.submodule_search_locations or []) if spec else []
        candidates = [Path(base, *rest) for base in [str(project.root / top), *installed]]
        if folder := next((folder for folder in candidates if folder.is_dir()), None):
            folders[package] = folder
    return folders


def list_grids(project: Project, grid_package: str | None = None) -> dict[str, str]:
    """Each grid's module, by name. A file or folder whose name starts with `_` is no grid."""
    found: dict[str, str] = {}
    for package, folder in grid_folders(project, grid_package).items():
        for path in sorted(folder.rglob("*.py")):
            parts = path.relative_to(folder).with_suffix("").parts
            if not any(part.startswith("_") or "." in part for part in parts):
                found.setdefault(".".join(parts), ".".join([package, *parts]))
    return found


def load_explorer(project: Project, name: str) -> Explorer:
    """An exception in the grid file reaches the caller as it is."""
    check_name(name)
    known = list_grids(project, project.host.dora.grid_package)
    if name not in known:
        inside = f"{project.package.replace('.', os.sep)}/grids/ or " if project.package else ""
        advice = did_you_mean(name, known) or (
            " `xp grid` lists them." if known else f" Grid files go in {inside}grids/."
        )
        raise XPError(f"there is no grid named {name}.{advice}")
    # Bytecode is matched to its source by size and whole seconds, so a quick edit could be missed.
    spec = importlib.util.find_spec(known[name])
    if not (spec and spec.origin):
        raise XPError(f"{known[name]} cannot be imported: another package has its folder's name.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(
        compile(Path(spec.origin).read_bytes(), spec.origin, "exec", dont_inherit=True),
        vars(module),
    )
    explorer = getattr(module, "explorer", None)
    if not callable(explorer):
        raise XPError(f"{spec.origin} has no `explorer(launcher)` function.")
    return explorer if isinstance(explorer, Explorer) else Explorer(explorer)
