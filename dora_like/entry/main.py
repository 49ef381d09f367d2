"""A program's `main`, once decorated."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakSet

from dora_like import console, env
from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.entry.lookup import Drift, Lookup
from dora_like.entry.recorded import Recorded, RunnableXP
from dora_like.entry.schema import Schema
from dora_like.entry.sources import Sources
from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.names import name_of, names_of
from dora_like.registry.signature import module_name
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.registry.xp import XP


class DecoratedMain:
    """Calling it runs the XP of `sys.argv`. Its methods find other XPs of the same program."""

    def __init__(self, function: Callable[..., Any], schema: Schema) -> None:
        functools.update_wrapper(self, function, updated=())
        self.main, self.schema = function, schema
        module = module_name(function.__module__)
        self.target = f"{module}:{function.__name__}"
        self.package, _, self.main_module = module.rpartition(".")
        self.package = self.package or self.main_module
        self.name = self.package.rpartition(".")[2]
        self._sources = Sources(function.__module__, schema.declares_defaults)
        self._recorded = Recorded(schema, self._sources.digest)
        self._lookups: WeakSet[Lookup] = WeakSet()
        self._is_placed = False

    @property
    def dora(self) -> DoraConfig:
        if not _is_being_defined(self.main.__module__):
            self._place_by_default()
        return self.schema.dora

    @dora.setter
    def dora(self, dora: DoraConfig) -> None:
        self._is_placed |= not _is_being_defined(self.main.__module__)
        self.schema.dora = dora

    def place(self, folder: Path | None) -> None:
        """Settle the registry: this folder, or else the one that the program gives."""
        self._is_placed = True
        if folder:
            self.schema.dora.dir = folder

    def _place_by_default(self) -> None:
        """Outside `xp`, use the registry that it would, or that of the program that started us."""
        if not self._is_placed:
            from dora_like.entry.project.search import configured_dir

            here = Path.cwd()
            folder = configured_dir(self.target.partition(":")[0], here)
            self.place(folder)
            if folder or self.schema.dora.dir.is_relative_to(here):
                self._use_parents_registry()

    @property
    def registry(self) -> Registry:
        return Registry(self.dora)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_main, (self.main.__module__, self.target)

    def __call__(self) -> Any:
        from dora_like.worker import claim, foreground

        argv = sys.argv[1:]
        if self.schema.bypasses(argv):
            return self.schema.bypass(self.main, argv)
        xp = None
        try:
            self._place_by_default()
            xp = self._inherited(argv) or self._register(argv)
            return foreground.run(self.registry, xp, functools.partial(self.run_xp, xp))
        except XPError as error:
            if xp and not isinstance(error, claim.Busy):
                raise
            console.say(str(error), "error: ")
            raise SystemExit(error.exit_code) from None

    def _inherited(self, argv: Sequence[str]) -> XP | None:
        """The running XP, if this is a copy of its program, such as Lightning starts for DDP."""
        attempt = env.ATTEMPT.get()
        started = (attempt and files.read_record(f"{attempt}/start.json")) or {}
        if started.get("argv") != list(argv):
            return None
        self._use_parents_registry()
        if not attempt.startswith(start := self.registry.xps + os.sep):
            return None
        return self._recorded.for_job(attempt[len(start) :].partition(os.sep)[0], argv)

    def _use_parents_registry(self) -> None:
        """In a snapshot or a subfolder, a child process would take a relative `dir` from there."""
        pid, _, rest = env.PARENT.get().partition(" ")
        target, _, folder = rest.partition(" ")
        if target == self.target and pid != str(os.getpid()):
            self.place(Path(folder))

    def lookup(
        self, on_drift: str | None = None, previous: Mapping[str, str] | None = None
    ) -> Lookup:
        self.schema.refresh()
        self._place_by_default()
        lookup = Lookup(self._recorded, on_drift, previous)
        self._lookups.add(lookup)
        return lookup

    def _find(self, argv: Sequence[str]) -> tuple[Lookup, XP]:
        self.schema.refresh()
        self._place_by_default()
        lookup = Lookup(self._recorded)
        xp = lookup.find(argv)
        lookup.check()
        if xp.sig in lookup.damaged:
            raise files.DamagedFile(lookup.damaged[xp.sig])
        return lookup, xp

    def _register(self, argv: Sequence[str]) -> XP:
        lookup, xp = self._find(argv)
        lookup.commit()
        return xp

    def get_xp(self, argv: Sequence[str]) -> XP:
        """The XP of these arguments. Writes nothing."""
        try:
            return self._find(argv)[1]
        except Drift:
            # In a grid file, the command's --on_drift applies here too.
            choice = next((each.on_drift for each in self._lookups if each.on_drift), None)
            if choice is None:
                raise
            return Lookup(self._recorded, choice).find(argv)

    def init_xp(self, xp: XP) -> XP:
        """Register it, so that its signature alone finds it."""
        if not os.path.isdir(self.registry.folder(xp.sig)):
            xp.sig = self._register(xp.argv).sig
        return xp

    def get_xp_from_sig(self, sig: str | os.PathLike[str]) -> XP:
        """The XP with its recorded config. `sig` may be a prefix, or the path of a grid's link."""
        self.schema.refresh()
        prefix = os.path.basename(os.path.normpath(sig))
        try:
            return self._recorded.from_sig(self.registry.find(prefix))
        except NoSuchXP:
            for lookup in self._lookups:  # A grid may ask for an XP that it has only just listed.
                if (argv := lookup.argv_of(prefix)) is not None:
                    return lookup.find(argv)
            if (argv := self._recorded.shared_argv(prefix)) is not None:
                return self.get_xp(argv)
            raise

    def get_argv_from_sig(self, sig: str | os.PathLike[str]) -> list[str]:
        return self.get_xp_from_sig(sig).argv

    def get_name(self, xp: XP) -> str:
        return name_of(xp.delta)

    def get_names(self, xps: Iterable[XP]) -> tuple[list[str], str]:
        """Each name without what they all share, and that shared part."""
        return names_of(xp.delta for xp in xps)

    def get_xp_history(self, xp: XP) -> list[dict[str, Any]]:
        xp.link.load()
        return xp.link.history

    def get_slurm_config(self) -> SlurmConfig:
        self.schema.refresh()
        return self.schema.slurm()

    def value_to_argv(self, value: Any) -> list[str]:
        """The arguments for what a launcher takes: a dict, a raw string, or a list of those."""
        if isinstance(value, str):
            return [value]
        if isinstance(value, Mapping):
            return self.schema.to_argv(value)
        if not isinstance(value, list | tuple):
            raise XPError(
                f"{value!r} is not an argument. Give keywords, a dict, a string or a list of those."
            )
        return [argument for item in value for argument in self.value_to_argv(item)]

    def run_xp(self, xp: XP) -> Any:
        """Run the program as this XP, in this process. The caller holds the claim."""
        if isinstance(xp, RunnableXP) and xp.damage:
            raise files.DamagedFile(xp.damage)
        folder, before = self.registry.folder(xp.sig), os.getcwd()
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise files.cannot_write(folder, error) from None
        values = xp.values if isinstance(xp, RunnableXP) else {}
        env.PARENT.set(f"{os.getpid()} {self.target} {self.dora.dir}")
        with xp.enter():
            if self.dora.work_in_folder:
                env.ORIGINAL_DIR.set(env.ORIGINAL_DIR.get() or before)
                _ = xp.cfg  # Built here, in case it reads files by relative paths.
                os.chdir(folder)
            try:
                return self.schema.call(self.main, xp, values)
            finally:
                if stop := sys.modules.get("dora_like.distrib.stop"):
                    stop.finish_callbacks()  # They may call `get_xp`, or write in its folder.
                if self.dora.work_in_folder:
                    os.chdir(before)

    def defaults_digest(self) -> str:
        """Stands for the code that gives the defaults. A ticket takes it to `run_job`."""
        return self._sources.digest()

    def run_job(self, dora: DoraConfig, sig: str, argv: Sequence[str], defaults: str = "") -> Any:
        """Run a ticket's XP with its recorded values, in the registry that it was submitted to."""
        self.place(dora.dir)
        self.dora.xps, self.dora.git_save = dora.xps, dora.git_save
        return self.run_xp(self._recorded.for_job(sig, argv, defaults))


def _is_being_defined(module: str) -> bool:
    """`[tool.xp] dir` beats what the module itself assigns, and not what its importer does."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return bool(spec) and (module == "__main__" or getattr(spec, "_initializing", False))


def _import_main(defined_in: str, target: str) -> Any:
    module, _, name = target.partition(":")
    # A spawned process has run its parent's `__main__` already, and must not import it twice.
    loaded = getattr(sys.modules.get(defined_in), name, None)
    if not (isinstance(loaded, DecoratedMain) and loaded.target == target):
        loaded = getattr(import_module(module), name)
    loaded._use_parents_registry()
    return loaded
