"""Finding a grid's function, and how its table shows the metrics."""

import importlib
import importlib.util
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dora_like.errors import XPError, did_you_mean
from dora_like.history.summary import Summary
from dora_like.programs.project import Project
from dora_like.registry.grids import check_name
from dora_like.report import table

if TYPE_CHECKING:
    from dora_like.grid.launcher import Launcher
    from dora_like.shepherd.sheep import Sheep


class Explorer:
    """Decorates `explorer(launcher)`. By default, the table shows each metric's last value."""

    def __init__(self, explore: Callable[["Launcher"], Any]) -> None:
        self.explore = explore

    def __call__(self, launcher: "Launcher") -> None:
        result = self.explore(launcher)
        if isinstance(result, Iterator | AsyncIterator | Coroutine):
            if isinstance(result, Coroutine):
                result.close()  # Or Python would warn of it too.
            raise XPError(
                "the grid's `explorer` returned before it had listed its XPs. Write it as a plain "
                "function that calls `launcher(...)`: with no `yield`, `async` or lazy `map`."
            )

    def get_grid_meta(self) -> list[Any]:
        """treetable nodes, out of `index`, `name`, `state`, `sig` and `sid`."""
        return table.meta_columns()

    def get_grid_metrics(self) -> list[Any]:
        """treetable nodes over what `process_sheep` returns. With none, every metric is shown."""
        return []

    def get_colors(self) -> list[str]:
        """ANSI codes that the rows take in turn. With none, a row's colour shows its state."""
        return []

    def process_history(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        return {"epoch": len(history), **Summary.of(history).merged}

    def process_sheep(self, sheep: "Sheep", history: list[dict[str, Any]]) -> dict[str, Any]:
        return self.process_history(history)

    def reads_histories(self) -> bool:
        """Whether a subclass needs every row. If not, a summary is read, which is far quicker."""
        names = ("process_history", "process_sheep")
        return any(getattr(type(self), name) is not getattr(Explorer, name) for name in names)


def grid_folders(project: Project, grid_package: str | None = None) -> dict[str, Path]:
    """Return the folders by package name, in the order of searching, and import nothing."""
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
    """Return each grid's module by name. A file or folder that starts with `_` is no grid."""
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
