"""The arguments of a Hydra program."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from threading import RLock
from types import ModuleType
from typing import Any

from omegaconf import DictConfig

from dora_like import env
from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.errors import XPError
from dora_like.identity.schema import NO_SLURM_CHANGES, Description, Schema, SlurmChanges
from dora_like.programs.hydra import overrides, recorded, run
from dora_like.programs.hydra.compose import App, Composer
from dora_like.programs.hydra.describe import Reading
from dora_like.programs.hydra.settings import ALWAYS_EXCLUDED, Settings, section, with_variables
from dora_like.runtime.xp import XP
from dora_like.versions.recording import recorder

_VARIABLE = re.compile(r"""\$\{(?:oc\.)?env: *(\w+) *(?:, *['"]?([^${}'"]*)['"]?)?\}""")
_one_at_a_time = RLock()  # Composing borrows Hydra's globals, and the configs that we remember.


class HydraSchema(Schema):
    """Reads no config until it is asked something: a project may store its own after decorating."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._settings = Settings()
        self._current: Composer | None = None
        # What `describe` saw, so that a grid need not read each XP's arguments a second time.
        self._slurm_texts: dict[tuple[str, ...], str] = {}
        self._slurm_changes: dict[str, SlurmChanges] = {}

    @property
    def _composer(self) -> Composer:
        with _one_at_a_time:
            if self._current is None:
                composer = Composer(self._app)
                self._settings.load(composer.compose_job([], partial=True))
                self._current = composer
            return self._current

    @property
    def settings(self) -> Settings:
        assert self._composer
        return self._settings

    @property
    def dora(self) -> DoraConfig:
        return self.settings.dora

    @dora.setter
    def dora(self, dora: DoraConfig) -> None:
        self.settings.dora = dora

    @property
    def _is_excluded(self) -> Callable[[str], bool]:
        return _matcher((*self.dora.exclude, *ALWAYS_EXCLUDED))

    def refresh(self) -> None:
        self._slurm_texts, self._slurm_changes = {}, {}
        if self._current and self._current.repository.changed():
            self._current = None
        elif self._current and self._current.uses_resolvers:  # Their answers may have changed.
            self._current.composed.cache_clear()

    def describe(self, argv: Sequence[str]) -> Description:
        with _one_at_a_time:
            reading = Reading(self._composer, argv)
            self._slurm_texts[tuple(argv)] = reading.slurm_changes()
            return reading.description(self._is_excluded)

    def build(self, argv: Sequence[str], values: Mapping[str, Any]) -> DictConfig:
        return self._build(self._composer.compose_job, argv, values)

    def _build(
        self, compose: Callable[..., DictConfig], argv: Sequence[str], values: Mapping[str, Any]
    ) -> DictConfig:
        with _one_at_a_time:
            argv, values = recorded.adapt(self._composer, argv, values, self._is_excluded)
            cfg = compose(argv)
        recorded.restore(cfg, values)
        return cfg

    def to_argv(self, values: Mapping[str, Any]) -> list[str]:
        argv, composer = [], self._composer
        for key, value in values.items():
            try:
                if composer.is_group(key):
                    argv.append(overrides.choice(key, value))
                else:
                    argv.append(f"{key}={overrides.literal(value)}")
            except XPError as error:
                raise XPError(f"{key}: {error}") from None
        return argv

    def merge(self, argv: Sequence[str], later: Sequence[str]) -> list[str]:
        return overrides.merge(argv, later)

    def reproduce(self, argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
        with _one_at_a_time:
            argv, values = recorded.adapt(self._composer, argv, values, self._is_excluded)
        return overrides.last_wins([*argv, *recorded.as_overrides(values)])

    def without_excluded(self, argv: Sequence[str]) -> list[str]:
        return overrides.without(argv, self._is_excluded)

    def choose(self, options: Mapping[str, Any]) -> list[str]:
        return [overrides.choice(group, option) for group, option in options.items()]

    def still_accepted(self, argv: Sequence[str]) -> list[str]:
        with _one_at_a_time:
            return recorded.still_accepted(self._composer, argv, self._is_excluded)

    def slurm(self, argv: Sequence[str] = ()) -> SlurmConfig:
        values = _without_secrets(section(self.settings.cfg, "slurm"))
        changes = self.slurm_changes(argv) if argv else NO_SLURM_CHANGES
        return SlurmConfig().updated({**values, **changes.implied, **changes.named})

    def slurm_changes(self, argv: Sequence[str]) -> SlurmChanges:
        with _one_at_a_time:
            text = self._slurm_texts.pop(tuple(argv), None)
            if text is None:
                text = Reading(self._composer, argv).slurm_changes()
            if text and text not in self._slurm_changes:
                named, values = json.loads(text)
                if "${" in text or "???" in text:  # Only a whole composition reads variables.
                    own = section(self.build(argv, {}), "slurm")
                    values = {key: own.get(key) for key in values}
                values = _without_secrets(values)
                self._slurm_changes[text] = SlurmChanges({k: values.pop(k) for k in named}, values)
            return self._slurm_changes.get(text, NO_SLURM_CHANGES)

    def all_values(self, xp: XP) -> Iterable[tuple[str, Any]]:
        with _one_at_a_time:
            argv, values = recorded.adapt(self._composer, xp.argv, xp.values, self._is_excluded)
            resolved = {**Reading(self._composer, argv).tree.flat[1], **values}
        is_ours = _matcher(ALWAYS_EXCLUDED)  # `dora.dir` and `dora.harmless` name no input.
        return [(key, _as_a_path(value)) for key, value in resolved.items() if not is_ours(key)]

    def call(self, function: Callable[..., Any], xp: XP, values: Mapping[str, Any]) -> Any:
        with run.running(self._app):
            cfg = self._build(self._composer.compose, xp.argv, values)
            recorder.note_configs(self._composer.layers, self._composer.overriding)
            return run.run(function, cfg, xp.folder)

    def layers(self, xp: XP) -> list[tuple[str, str]]:
        with _one_at_a_time:
            self._build(self._composer.compose, xp.argv, xp.values)
            return self._composer.layers

    def files(self) -> list[str]:
        return self._composer.repository.files()

    def declares_defaults(self, module: ModuleType, source: str) -> bool:
        return "dataclass" in source or "ConfigStore" in source

    def bypasses(self, argv: Sequence[str]) -> bool:
        return run.is_hydra_command(argv)

    def bypass(self, function: Callable[..., Any], argv: Sequence[str]) -> Any:
        return run.run_hydra_command(self._app, function, argv)


def _without_secrets(slurm: dict[str, Any]) -> dict[str, Any]:
    return {**slurm, "setup": with_variables(slurm["setup"])} if slurm.get("setup") else slurm


def _as_a_path(value: Any) -> Any:
    """Fill in what a tree leaves unresolved, and a path often starts with."""
    if isinstance(value, list):
        return list(map(_as_a_path, value))
    if not isinstance(value, str) or "${" not in value:
        return value
    value = _VARIABLE.sub(lambda found: os.environ.get(found[1], found[2] or "\0"), value)
    return value.replace("${hydra:runtime.cwd}", env.ORIGINAL_DIR.get() or ".")


@lru_cache(maxsize=16)
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    return cache(lambda key: any(fnmatchcase(key, pattern) for pattern in patterns))
