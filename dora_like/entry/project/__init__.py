"""The user's project: its folder, its `main`, and its registry."""

import importlib
import os
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dora_like import console, env
from dora_like.conf import DoraConfig
from dora_like.entry.project.memory import Memory, watching
from dora_like.entry.project.search import Location, NoProject, locate, locate_registry
from dora_like.errors import XPError
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.worker.pythonpath import expose_dora, import_folders, put_first

if TYPE_CHECKING:
    from dora_like.entry.main import DecoratedMain
    from dora_like.registry.xp import XP


class Project:
    """Nothing is searched for or imported until it is asked for."""

    def __init__(self, package: str = "", main_module: str = "") -> None:
        self._asked = (package or "", main_module or "")

    @cached_property
    def _typed_in(self) -> Path:
        try:
            return Path.cwd()
        except FileNotFoundError:
            raise XPError("the working directory was deleted. Go to your project.") from None

    @cached_property
    def _location(self) -> Location:
        """Its `module` is empty where there is a registry and no project."""
        try:
            return locate(*self._asked, self._typed_in)
        except NoProject:
            if found := locate_registry(self._typed_in):
                return found
            raise

    @property
    def root(self) -> Path:
        return self._location.root

    @property
    def package(self) -> str:
        """The package that holds the main module. Empty for a top-level module."""
        return self._location.module.rpartition(".")[0]

    @property
    def grids(self) -> str | None:
        return self._location.settings.get("grids")

    @cached_property
    def main(self) -> "DecoratedMain":
        """Imports the user's code. What that raises goes to the caller as it is."""
        if not self._location.module:
            locate(*self._asked, self._typed_in)  # Raises NoProject.
        memory = self._memory
        # From the root, so that a relative `dir` is the same registry in every subfolder.
        os.chdir(self.root)
        try:
            with watching() as inputs:
                main = self._import()
                main.place(self._location.dir)
                dora = main.dora
                inputs.paths.update(map(os.path.abspath, main.schema.files()))
        finally:
            os.chdir(self._typed_in)
        inputs.paths.add(str(self.root / "pyproject.toml"))
        inputs.paths.add(sys.modules[self._location.module].__file__ or "")
        memory.keep(dora, inputs)
        return main

    @property
    def dora(self) -> DoraConfig:
        """Enough to read the registry. To register or submit, use `main.dora`."""
        return self.main.dora if "main" in vars(self) else self._dora_for_reading

    @property
    def registry(self) -> Registry:
        return Registry(self.dora)

    def xp(self, prefix: str) -> "XP":
        """The XP with this signature. Imports the user's code only if it has no record yet."""
        from dora_like.registry import records, shared

        try:
            return records.read_xp(self.registry, self.registry.find(prefix))
        except records.NoRecord:
            pass
        except NoSuchXP:
            if not shared.find(self.dora, prefix):
                raise
        return self.main.get_xp_from_sig(prefix)

    @cached_property
    def _memory(self) -> Memory:
        # A memory is checked in the same environment as the import sees.
        env.ORIGINAL_DIR.set(self._typed_in)
        put_first(*import_folders(str(self.root), self._location.module))
        expose_dora()
        return Memory(str(self.root), f"{self._location.module}:{self._location.function}")

    @cached_property
    def _dora_for_reading(self) -> DoraConfig:
        if self._location.dir and not self._location.module:
            return DoraConfig(dir=self._location.dir)
        last, still_holds = self._memory.recall()
        if last and still_holds:
            return last
        if not self._location.dir:
            return self.main.dora
        dora = last or DoraConfig()
        dora.dir = self._location.dir
        if _reads_as_usual(dora):
            return DoraConfig(dir=self._location.dir)
        try:
            return self.main.dora
        except Exception as error:
            console.warn(
                f"{self._location.module} cannot be imported ({type(error).__name__}: {error}). "
                f"Reading {dora.dir} with the settings last seen."
            )
            return dora

    def _import(self) -> "DecoratedMain":
        from dora_like.entry.main import DecoratedMain

        name, function = self._location.module, self._location.function
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise XPError(
                f"there is no module {name} in {self.root} or among the installed packages. "
                "Check -P, --main_module, XP_PACKAGE, XP_MAIN_MODULE and [tool.xp] main."
            ) from None
        main = getattr(module, function, None)
        if not isinstance(main, DecoratedMain):
            raise XPError(
                f"{name} ({module.__file__}) has no `{function}` that is decorated with "
                "argparse_main, hydra_main or typed_main."
            )
        return main


def _reads_as_usual(dora: DoraConfig) -> bool:
    """Whether the default settings read this registry rightly, so that no import is needed."""
    usual = DoraConfig()
    names = ("xps", "history", "shep", "shared", "silent_minutes")
    return all(getattr(dora, name) == getattr(usual, name) for name in names) and (
        os.path.isdir(dora.dir / dora.xps) or not os.path.isdir(dora.dir / "cache")
    )
