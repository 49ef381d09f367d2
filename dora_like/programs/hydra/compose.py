"""Hydra's own composition, with no global state, no repeated work, and our kind of errors."""

import copy
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import ResultDefault
from hydra.core.utils import setup_globals
from hydra.errors import MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dora_like.errors import XPError, did_you_mean
from dora_like.programs.hydra.fast import Composed
from dora_like.programs.hydra.overrides import Override
from dora_like.programs.hydra.sources import Sources, layers_of
from dora_like.programs.hydra.tree import Variables, content, name_of, plain

_REMEMBERED = 128  # Sets of group choices. Each takes about a megabyte.


@dataclass(frozen=True)
class App:
    """What `hydra.main` would be told. `config_path` is absolute, or starts with `pkg://`."""

    name: str
    config_name: str | None
    config_path: str | None
    version_base: str | None

    @contextmanager
    def versioned(self) -> Iterator[None]:
        """Hydra keeps `version_base` in a global, which a running program may have set too."""
        holder = version.VersionBase.instance()
        before = holder.version_base
        with warnings.catch_warnings():  # It warns on every call that 1.1 is old.
            warnings.simplefilter("ignore")
            version.setbase(self.version_base)
        try:
            yield
        finally:
            holder.version_base = before


class MissingGroup(XPError):
    """The defaults list leaves a group's option to the arguments, and they give none."""

    group: str


class Composer(ConfigLoaderImpl):
    """Answers from the files as they were when first read: see `repository.changed()`."""

    repository: Sources

    def __init__(self, app: App) -> None:
        if not OmegaConf.has_resolver("hydra"):
            setup_globals()
        self.app = app
        self.config_search_path = create_config_search_path(app.config_path)
        self.repository = Sources(self.config_search_path)
        self.composed = lru_cache(_REMEMBERED)(self._composed)
        self.uses_resolvers = False
        # The last config's files, each with its package. Optional ones that are absent come last.
        self.layers: list[tuple[str, str]] = []
        self.overriding: list[str] = []  # Absent files that would take the place of its configs.
        self._layers: dict[tuple[Any, ...], list[tuple[str, str]]] = {}
        self._repositories: dict[tuple[str, ...], Any] = {}
        self._merged: dict[tuple[Any, ...], tuple[DictConfig, frozenset[str]]] = {}
        self._last: tuple[DictConfig | None, frozenset[str]] = (None, frozenset())

    def is_group(self, key: str, searchpath: tuple[str, ...] = ()) -> bool:
        """`searchpath` holds the argument that sets `hydra.searchpath`, if there is one."""
        if searchpath not in self._repositories:
            with self._explaining():
                made = self._parse_overrides_and_create_caching_repo(
                    self.app.config_name, list(searchpath)
                )
            self._repositories[searchpath] = made[1]
        return bool(self._repositories[searchpath].group_exists(key))

    def compose(self, argv: Sequence[str], partial: bool = False) -> DictConfig:
        """A fresh config, with its `hydra` node. `partial` passes over a group left as `???`."""
        mode = RunMode.MULTIRUN if partial else RunMode.RUN
        (absent := self.repository.absent).clear()
        with self._explaining():
            cfg = self.load_configuration(self.app.config_name, list(argv), mode)
        optional = [
            (path, one.replace("/", ".")) for path, one in absent.items() if one is not None
        ]
        self.layers = [*self.layers, *optional]
        self.overriding = [path for path, group in absent.items() if group is None]
        return cfg

    def compose_job(self, argv: Sequence[str], partial: bool = False) -> DictConfig:
        """A fresh config, as the program gets it."""
        cfg = self.compose(argv, partial)
        del content(cfg)["hydra"]
        return cfg

    def _composed(self, argv: tuple[str, ...], partial: bool, variables: Variables) -> Composed:
        composed = self.compose_anew(argv, partial, variables)
        self.uses_resolvers |= composed.reads_anything or variables is not Variables.NONE
        return composed

    def compose_anew(self, argv: Sequence[str], partial: bool, variables: Variables) -> Composed:
        cfg = self.compose(argv, partial)
        choices = plain(content(cfg).pop("hydra").runtime.choices)
        groups = {group: one for group, one in choices.items() if not group.startswith("hydra/")}
        return Composed(cfg, groups, self._last[1], variables)

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: Any
    ) -> DictConfig:
        paths = tuple(source.full_path() for source in repo.get_sources())
        key = (paths, *((default.config_path, default.package) for default in defaults))
        if key not in self._merged:
            if len(self._merged) >= _REMEMBERED:
                oldest = next(iter(self._merged))
                del self._merged[oldest], self._layers[oldest]
            self._from_code: set[str] = set()
            cfg = super()._compose_config_from_defaults_list(defaults, _Copies(repo))  # type: ignore[arg-type]
            self._merged[key] = (cfg, frozenset(self._from_code))
            self._layers[key] = list(layers_of(defaults, repo))
        self._last, self.layers = self._merged[key], self._layers[key]
        return copy.deepcopy(self._merged[key][0])

    def _load_single_config(self, default: ResultDefault, repo: Any) -> ConfigResult:
        loaded = super()._load_single_config(default, repo)
        if loaded.is_schema_source and loaded.provider != "hydra":
            self._from_code.update(_keys(loaded.config))
        elif self._from_code:
            self._from_code.difference_update(_keys(loaded.config))
        return loaded

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with self.app.versioned():
                yield
        except Exception as error:  # Bad input gets many kinds from Hydra, OmegaConf and YAML.
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> XPError:
        text = str(error).partition("\nConfig search path:")[0].strip()
        if isinstance(error, MissingConfigException) and error.options:
            missing = error.missing_cfg_file or ""
            group = text.partition("Available options in '")[2].partition("'")[0]
            option = missing.removeprefix(group + "/")
            return XPError(
                f"the config group {group} has no option {option!r}."
                + (did_you_mean(option, error.options) or f" It has: {', '.join(error.options)}.")
            )
        if unknown := re.match(r"Could not override '(.*)'.\nTo append to your config", text):
            known = [key for key in _keys(self._last[0]) if not key.startswith("hydra.")]
            if unknown[1] in known:
                return XPError(f"Hydra cannot override {unknown[1]} alone. Give its whole dict.")
            groups = [group for group in self.list_groups("") if group != "hydra"]
            return XPError(
                f"the config has no key {unknown[1]!r}.{did_you_mean(unknown[1], known + groups)}"
                f"\nTo add a key, write +{unknown[1]}=..."
            )
        cause = str(error.__cause__ or "").partition("\n")[0]
        if isinstance(error.__cause__, OmegaConfBaseException) and cause not in text:
            text = f"{text}\n{cause}".strip()
        if required := re.match(r"You must specify '(.*?)'", text):
            options = ", ".join(text.partition("Available options:")[2].split())
            refusal = MissingGroup(f"the config needs {required[1]}=OPTION, one of: {options}.")
            refusal.group = required[1]
            return refusal
        where = f"{self.app.config_name!r} in {self.app.config_path or 'the ConfigStore'}"
        return XPError(f"Hydra cannot compose the config {where}:\n" + text.replace("\t", "  "))


class _Copies:
    """A repository for merging, which takes apart the configs that it is given."""

    def __init__(self, repo: Any) -> None:
        self._repo, self.get_schema_source = repo, repo.get_schema_source

    def load_config(self, config_path: str) -> ConfigResult:
        loaded: ConfigResult = self._repo.load_config(config_path)
        return replace(loaded, config=copy.deepcopy(loaded.config))


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    children = content(node)
    for key, child in children.items() if isinstance(children, dict) else ():
        yield prefix + name_of(key)
        yield from _keys(child, f"{prefix}{name_of(key)}.")


def searchpath_of(overrides: Sequence[Override]) -> tuple[str, ...]:
    return tuple(override.line for override in overrides if override.key == "hydra.searchpath")
