"""The user's project: its folder, its `main`, and its registry."""

import importlib
import os
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dora_like import __version__, console, env
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.hooks import lasting_path, sent_code
from dora_like.process.import_path import editable_modules, expose_dora, import_folders, put_first
from dora_like.process.tracebacks import one_line
from dora_like.programs.first_import import watched
from dora_like.programs.location import Location, NoProject, locate, locate_commands
from dora_like.registry import disk, files
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.runtime.xp import read_xp

if TYPE_CHECKING:
    from dora_like.identity.variants import Variant
    from dora_like.programs.main import DecoratedMain
    from dora_like.runtime.xp import XP

# Each new shell, login or window changes these.
_VOLATILE = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|TERM(_PROGRAM|_PROGRAM_VERSION|_SESSION_ID|CAP)?|COLORTERM"
    r"|DISPLAY|WINDOW(ID)?|STY|TMUX(_PANE)?|KRB5CCNAME|GPG_TTY"
    rf"|(SSH|XDG_SESSION|DBUS|MOTD|VSCODE|ITERM)_\w+|{env.ORIGINAL_DIR.name}"
)


@dataclass
class _Remembered:
    dora: dict[str, Any]
    environment: str  # A digest, since values may be secrets.
    stamps: dict[str, str]  # By path.


class Memory:
    """Remembers a project's settings, so that a command that only reads need not import it.

    A memory holds while the files that the import loaded, and the environment, are as they were.
    It can be lost, damaged or unwritable at any time: a miss costs one import. Make it before the
    import, which may change the environment.
    """

    def __init__(self, root: str, target: str) -> None:
        # Code may choose its folder by host name, and hosts share a home.
        key = _digest([root, target, sys.prefix, os.uname().nodename, __version__])
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.abspath(env.CACHE_DIR.get() or os.path.join(home, "dora_like"))
        self._path, self._made = f"{folder}/projects/{key}.json", time.time()
        lasting = (pair for pair in os.environ.items() if not _VOLATILE.fullmatch(pair[0]))
        self._environment = _digest(sorted(lasting))
        self._changed: list[str] = []
        self._declared = False

    def recall(self) -> tuple[DoraConfig | None, bool]:
        """The settings of the last import, and whether they still hold."""
        with suppress(XPError):
            if record := files.read_as(_Remembered, self._path):
                stamps = record.stamps.items()
                self._changed = [path for path, stamp in stamps if self._stamp(path) != stamp]
                self._declared = bool(record.dora.get("added") or record.dora.get("renamed"))
                holds = record.environment == self._environment and not self._changed
                return DoraConfig().update(record.dora), holds
        return None, False

    def may_declare(self) -> bool:
        """After `recall`: whether an edit may have changed `added` or `renamed`."""
        texts = (files.read_bytes(path) or b"" for path in self._changed)
        return any(self._declared or re.search(rb"\b(added|renamed)\b\W?\s*[:=]", t) for t in texts)

    def keep(self, dora: DoraConfig, config_files: Iterable[str]) -> None:
        stamps = {path: self._stamp(path) for path in [*config_files, *editable_modules()]}
        with suppress(XPError, TypeError, ValueError):
            record = _Remembered(dora.to_json(), self._environment, stamps)
            files.write_record(self._path, vars(record))

    def _stamp(self, path: str) -> str:
        try:
            status = disk.status(path)
        except OSError:
            return ""
        if self._made < status.st_ctime < time.time():
            return f"changed during the import at {self._made}"
        return f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}"


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:32]


class Project:
    """Nothing is searched for or imported until it is asked for."""

    def __init__(self, package: str = "", main_module: str = "") -> None:
        self._asked = (package or "", main_module or "")
        self.variant: Variant | None = None

    def flags(self) -> list[str]:
        """Those that name this project to another `xp`."""
        pairs = zip(("--package", "--main_module"), self._asked, strict=True)
        return [f"{flag}={value}" for flag, value in pairs if value]

    @cached_property
    def typed_in(self) -> Path:
        try:
            return Path(env.in_the_checkout(os.getcwd()))  # A job may call `xp`.
        except FileNotFoundError:
            raise XPError("the working directory was deleted. Go to your project.") from None

    @cached_property
    def _location(self) -> Location:
        """Its `module` is empty in a project that only runs commands."""
        try:
            return locate(*self._asked, self.typed_in)
        except NoProject:
            if found := locate_commands(self.typed_in):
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
            locate(*self._asked, self.typed_in)  # Raises NoProject.
        memory = self._memory
        if self.variant:
            return self._main_in_snapshot(self.variant)
        # From the root, so that a relative `dir` is the same registry in every subfolder.
        os.chdir(self.root)
        try:
            with console.Progress(f"Importing {self._location.module}"):
                main = self._import()
                main.place(self._location.dir)
                dora = main.dora
                read = [os.path.abspath(path) for path in main.schema.files()]
        finally:
            os.chdir(self.typed_in)
        module_file = sys.modules[self._location.module].__file__ or ""
        memory.keep(dora, [*read, module_file, str(self.root / "pyproject.toml")])
        main.store_declarations()
        if sent := sent_code(self.root):
            sent.keep_for(dora.dir)
        return main

    def enter_variant(self, variant: "Variant", dora: DoraConfig) -> None:
        """Take `main` from the variant's snapshot, for the registry of `dora`. Call it before
        anything has imported the checkout."""
        self.start_here_if_none()
        self.variant, self._dora_for_reading = variant, dora

    def _main_in_snapshot(self, variant: "Variant") -> "DecoratedMain":
        from dora_like.versions.working.enter import enter_snapshot

        inherited = os.environ["PYTHONPATH"]
        os.chdir(enter_snapshot(str(self.root), variant.snapshot))
        os.environ["PYTHONPATH"] = inherited  # A job enters its snapshot by itself.
        try:
            with console.Progress(f"Importing {self._location.module}"):
                main = self._import()
        finally:
            os.chdir(self.typed_in)
        todays = self._dora_for_reading
        main.place(todays.dir)
        main.dora.xps, main.dora.history = todays.xps, todays.history
        main.name_xps_by(variant)
        return main

    @property
    def has_main(self) -> bool:
        return bool(self._location.module)

    def start_here_if_none(self) -> None:
        """A command needs no project."""
        try:
            _ = self._location
        except NoProject:
            self._location = Location(self.typed_in, "", settings={"dir": "outputs"})

    @cached_property
    def host(self) -> "DecoratedMain":
        """What a grid starts from: `main`, or else a program that runs commands."""
        if self.has_main:
            return self.main
        from dora_like.programs.command import schema

        _ = self._memory  # For the import of grid files.
        if sent := sent_code(self.root):
            sent.keep_for(self.dora.dir)
        schema.refuse_unusable_settings(self.dora)
        host = schema.main_for(self.dora, self.root)
        host.command_options = schema.default_options(self.dora)
        return host

    @property
    def dora(self) -> DoraConfig:
        """Enough to read the registry. To register or submit, use `main.dora`."""
        return self.main.dora if "main" in vars(self) else self._dora_for_reading

    def dora_as_last_seen(self) -> DoraConfig:
        """With no import: a laptop may lack what the program needs."""
        self.start_here_if_none()
        if not self.has_main:
            return self.dora
        dora = self._memory.recall()[0] or DoraConfig(dir=self.root / "outputs")
        dora.dir = self._location.dir or dora.dir
        return dora

    @property
    def registry(self) -> Registry:
        return Registry(self.dora)

    def registry_to_change(self) -> Registry:
        """For commands that delete or cancel. It is not taken from memory, and it is named."""
        if not self._location.dir:
            try:
                _ = self.main
            except (Exception, SystemExit) as error:
                if not (last := self._memory.recall()[0]):
                    raise
                raise XPError(
                    f"{self._cannot_import(error)}, so its registry is in doubt.\nMend it, or set "
                    f"`dir` under [tool.xp] in pyproject.toml. It was last {last.dir}."
                ) from error
        console.say(f"Registry: {self.registry.dir}")
        return self.registry

    def xp(self, prefix: str) -> "XP":
        """The XP with this signature. Imports the user's code only if it has no record yet."""
        from dora_like.registry import records, shared

        try:
            return read_xp(self.registry, self.registry.find(prefix))
        except records.NoRecord:
            pass
        except NoSuchXP:
            if not shared.find(self.dora, prefix):
                raise
        return self.main.get_xp_from_sig(prefix)

    @cached_property
    def _memory(self) -> Memory:
        # The import needs these, and a memory is checked in the environment that it would see.
        env.ORIGINAL_DIR.set(self.typed_in)
        put_first(*import_folders(str(self.root), self._location.module))
        expose_dora()
        target = f"{self._location.module}:{self._location.function}"
        return Memory(lasting_path(self.root), target)

    @cached_property
    def _dora_for_reading(self) -> DoraConfig:
        if self._location.dir and not self._location.module:
            settings = {**self._location.settings, "dir": self._location.dir}
            settings.pop("grids", None)
            return DoraConfig().update(settings)
        last, still_holds = self._memory.recall()
        if last and still_holds:
            return last
        if self._location.dir:
            last = last or DoraConfig()
            last.dir = self._location.dir
            if _reads_as_usual(last) and not self._memory.may_declare():
                return DoraConfig(dir=self._location.dir)
        try:
            return self.main.dora
        except (Exception, SystemExit) as error:
            if last is None:
                raise
            console.warn(f"{self._cannot_import(error)}.\nReading {last.dir}, as it was last seen.")
            return last

    def _cannot_import(self, error: BaseException) -> str:
        return f"{self._location.module} cannot be imported ({one_line(error).rstrip('.')})"

    def _import(self) -> "DecoratedMain":
        from dora_like.programs.main import DecoratedMain

        name, function = self._location.module, self._location.function
        try:
            with watched(name, []):  # This command's own are not the program's.
                module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            place = f"{self.variant.snapshot}, the variant's code," if self.variant else self.root
            raise XPError(
                f"there is no module {name} in {place} or among the installed packages. "
                "Check -P, --main_module, XP_PACKAGE, XP_MAIN_MODULE and [tool.xp] main."
            ) from None
        main = getattr(module, function, None)
        if not isinstance(main, DecoratedMain):
            raise XPError(
                f"{name} ({module.__file__}) has no `{function}` that is decorated with "
                "argparse_main, hydra_main or typed_main."
            )
        home, _, own_name = main.target.partition(":")
        if id(getattr(sys.modules.get(home), own_name, None)) != id(main):  # A factory made it.
            main.target = f"{name}:{function}"
        return main


def _reads_as_usual(dora: DoraConfig) -> bool:
    """Whether the default settings read this registry rightly, so that no import is needed."""
    usual = DoraConfig()
    names = ("xps", "history", "shep", "shared", "silent_minutes")
    return all(getattr(dora, name) == getattr(usual, name) for name in names) and (
        os.path.isdir(dora.dir / dora.xps) or not os.path.isdir(dora.dir / "cache")
    )
