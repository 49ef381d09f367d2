"""The packages that a program imports, apart from those that only dora_like imports."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from .installed import Site

_STANDARD = tuple({f"{f(os.path.dirname(os.__file__))}/" for f in (str, os.path.realpath)})
_OUR_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_ours = {f"{_OUR_PACKAGE}/", f"{os.path.realpath(_OUR_PACKAGE)}/"}


class Module(NamedTuple):
    """The top module of an installed package, such as `yaml` or `google/protobuf`."""

    site: str
    name: str


def is_standard(path: str) -> bool:
    return path.startswith("<frozen ") or (path.startswith(_STANDARD) and "-packages/" not in path)


def is_ours(path: str) -> bool:
    """The demo is a user's project that lies in our package."""
    if "-packages/" in path:
        return "-packages/dora_like/" in path
    folders = {*_ours, *(f"{f}/" for f in getattr(sys.modules.get("dora_like"), "__path__", ()))}
    return any(path.startswith(one) and not path.startswith(f"{one}demo/") for one in folders)


def callers(frame: FrameType | None) -> Iterator[str]:
    """Yield the file of each frame from this one outwards, except the standard library's."""
    while frame:
        if not is_standard(path := frame.f_code.co_filename):
            yield path
        frame = frame.f_back


def drop_outdated_bytecode(path: str) -> None:
    """Remove this .pyc if its source was edited within the second in which it was compiled.

    Python compares whole seconds and sizes, so it may run the old code while we record the new.
    """
    cache, name = os.path.split(path)
    source = f"{os.path.dirname(cache)}/{name.partition('.')[0]}.py"
    if 0 < os.stat(source).st_mtime_ns - os.stat(path).st_mtime_ns < 10**9:
        os.unlink(path)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


class Imports:
    """Calls `on_package` with the name, version and folder of each package that counts, and
    `on_file` with each file of a module that no package has installed.

    Python raises no event for a module that is loaded already. So one that we imported first counts
    from the moment that the program, or a package that counts, runs code that names it.
    """

    def __init__(
        self, on_package: Callable[[str, str, str], None], on_file: Callable[[str], None]
    ) -> None:
        self._on_package, self._on_file = on_package, on_file
        self._sites: dict[str, tuple[int, Site]] = {}
        self._tops: dict[str, str] = {}  # The regular package that each folder is in, if any.
        self._counted: dict[Module, bool] = {}  # Whether a package has installed it.
        self._waiting: dict[str, Module] = {}  # By the dotted names of those that do not count.
        self._loaded: dict[Module, tuple[set[str], list[str]]] = {}  # Their names and files.

    def module_of(self, path: str, site: str = "") -> Module | None:
        if not site:
            head, found, _ = path.rpartition("-packages/")
            if not (found and head.endswith(("/site", "/dist"))):
                return None
            site = f"{head}-packages"
        folder, name = os.path.split(path)
        if top := self._top(site, folder):
            return Module(site, top)
        return Module(site, f"{folder}/{name.partition('.')[0]}"[len(site) + 1 :])

    def _top(self, site: str, folder: str) -> str:
        if len(folder) <= len(site):
            return ""
        if folder not in self._tops:
            top = self._top(site, os.path.dirname(folder))
            is_top = not top and os.path.exists(f"{folder}/__init__.py")
            self._tops[folder] = folder[len(site) + 1 :] if is_top else top
        return self._tops[folder]

    def loaded(
        self, module: Module, path: str, names: Iterable[str], importer: FrameType | None
    ) -> None:
        """Take in one file of an installed module. With no `importer`, it does not count yet."""
        if module not in self._counted and importer:
            through: list[Module] = []
            for caller in callers(importer):
                other = self.module_of(caller)
                if is_ours(caller) or other == module:
                    break
                if not other or other in self._counted:
                    for one in (module, *through):
                        self.count(one)
                    break
                through.append(other)
            else:  # It is the main module, or a thread's.
                self.count(module)
        if module in self._counted:
            if not self._counted[module]:
                self._on_file(path)
            self.named(names)
            return
        dotted = path[len(module.site) + 1 :].partition(".")[0].replace("/__init__", "")
        self._waiting[dotted.replace("/", ".")] = module
        known_names, paths = self._loaded.setdefault(module, (set(), []))
        known_names.update(names)
        paths.append(path)

    def named(self, names: Iterable[str]) -> None:
        """Count the modules that we have imported, and that code which counts has named."""
        for name in self._waiting.keys() & names:
            self.count(self._waiting[name])

    def count(self, module: Module) -> None:
        if module in self._counted:
            return
        self._counted[module] = True
        site = self.site(module.site)
        names, paths = self._loaded.pop(module, ((), ()))
        if site and (package := site.owner(module.name)):
            self._on_package(package, site.version(package), module.site)
        else:
            self._counted[module] = False
            for path in paths:
                self._on_file(path)
        self.named(names)

    def site(self, folder: str) -> Site | None:
        """A package may be installed or upgraded while the program runs."""
        try:
            changed = os.stat(folder).st_mtime_ns
            if folder not in self._sites or self._sites[folder][0] != changed:
                self._sites[folder] = changed, Site(folder)
        except OSError:
            return None
        return self._sites[folder][1]

    def count_if_installed(self, path: str) -> bool:
        """Return True if a package has installed this file elsewhere, as `pip --target` does."""
        entries = [entry for entry in sys.path if isinstance(entry, str)]
        folder = max((e for e in entries if path.startswith(f"{e}/")), key=len, default="")
        site, module = self.site(folder), self.module_of(path, folder)
        if not (site and module and site.has_packages and site.owner(module.name)):
            return False
        self.count(module)
        return True
