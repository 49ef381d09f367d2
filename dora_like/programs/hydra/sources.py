"""A project's config files: each is parsed once, and we can tell when any of them has changed."""

import copy
import os
import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource

from dora_like.registry.files import read_bytes

_VARIABLE = re.compile(rb"""\$\{\s*(?:oc\.)?env\s*:[\s'"]*(\w+)""")


class Sources(ConfigRepository):
    """Hydra's repository, with a memory that its copies share. Copy a config before changing it."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        self._answers: dict[tuple[Any, ...], Any] = {}
        # What each place that Hydra looked at held, since a new file can hide or add a config.
        self._files: dict[str, bytes | None] = {}
        self._groups: dict[str, bool] = {}
        self._variables: dict[str, str | None] = {}  # A defaults list may read these.
        self._stored = list(_stored(ConfigStore.instance().repo))
        # Where the present composition found no file: for a config that it does without, with the
        # config's group, and for one that it found further along the search path, with None.
        self.absent: dict[str, str | None] = {}
        super().__init__(search_path)

    def __deepcopy__(self, memo: Any) -> "Sources":
        return copy.copy(self)

    def files(self) -> list[str]:
        return [path for path, held in self._files.items() if held is not None]

    def changed(self) -> bool:
        """Compares contents, because an edit may keep a file's size and time."""
        return (
            any(read_bytes(path) != held for path, held in self._files.items())
            or any(os.path.isdir(path) != was for path, was in self._groups.items())
            or any(os.environ.get(name) != was for name, was in self._variables.items())
            or list(map(id, _stored(ConfigStore.instance().repo))) != list(map(id, self._stored))
        )

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self._paths = tuple(source.full_path() for source in self.sources)
        if self._paths not in self._answers:
            ours = [source for source in self.sources if source.provider != "hydra"]
            self._answers[self._paths] = [folder for source in ours for folder in _folders(source)]

    def load_config(self, config_path: str) -> ConfigResult | None:
        question = (self._paths, config_path, "load")
        if question not in self._answers:
            loaded = super().load_config(config_path)
            self._answers[question] = loaded, dict(self._passed_over(config_path, loaded))
        loaded, absent = self._answers[question]
        self.absent.update(absent)
        return loaded

    def _passed_over(
        self, config_path: str, loaded: ConfigResult | None
    ) -> Iterator[tuple[str, str | None]]:
        name = ConfigSource._normalize_file_name(config_path)
        for source in () if name.startswith("hydra/") else self.sources:  # Those change no result.
            if loaded and source.full_path() == loaded.path:
                return
            for folder in _folders(source) if source.provider != "hydra" else ():
                group = None if loaded else os.path.dirname(name).strip("/")
                yield os.path.normpath(f"{folder}/{name}"), group

    def _find_object_source(
        self, config_path: str, object_type: ObjectType | None
    ) -> ConfigSource | None:
        question = (self._paths, config_path, object_type is ObjectType.GROUP)
        if question not in self._answers:
            for folder in self._answers[self._paths]:
                self._watch(os.path.join(folder, config_path), object_type is ObjectType.GROUP)
            self._answers[question] = super()._find_object_source(config_path, object_type)
        return self._answers[question]

    def _watch(self, path: str, is_group: bool) -> None:
        if is_group:
            self._groups.setdefault(path, os.path.isdir(path))
            return
        path = ConfigSource._normalize_file_name(path)
        held = self._files.setdefault(path, read_bytes(path))
        for name in map(bytes.decode, _VARIABLE.findall(held or b"")):
            self._variables.setdefault(name, os.environ.get(name))


def layers_of(defaults: Iterable[ResultDefault], repo: Any) -> Iterator[tuple[str, str]]:
    """Yield the project's files in a defaults list, each with the package that it goes under."""
    ours = {s.full_path(): _folders(s) for s in repo.get_sources() if s.provider != "hydra"}
    for default in defaults:
        name = ConfigSource._normalize_file_name(default.config_path or "")
        folders = ours.get(repo.load_config(default.config_path).path, ())
        paths = (os.path.normpath(f"{folder}/{name}") for folder in folders)
        if path := next(filter(os.path.isfile, paths), ""):
            yield path, default.package or ""


def _folders(source: ConfigSource) -> list[str]:
    if source.scheme() == "file":
        return [os.path.abspath(source.path)]
    if source.scheme() != "pkg":
        return []
    try:
        spec = find_spec(source.path.replace("/", ".").rstrip("."))
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or []) if spec else []


def _stored(group: dict[str, Any]) -> Iterator[object]:
    for entry in group.values():
        yield from _stored(entry) if isinstance(entry, dict) else [entry]
