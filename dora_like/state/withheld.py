"""What an XP's texts must not show to other people: its secrets and its excluded arguments.

It reads only the registry, so it also serves a query that imports no user code, and a pulled copy.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.hydra_snapshot import read_hydra_config
from dora_like.identity.secrets import Secrets, named_words, texts_in
from dora_like.registry import disk, jobs, records
from dora_like.registry.attempts import read_attempts
from dora_like.registry.store import Registry
from dora_like.runtime.xp import COMMAND
from dora_like.state.sheep import Sheep

_LOG_BYTES = 1 << 15  # This is more than a reason or a report takes from a log.


class Withheld:
    """A record that is damaged or missing is passed over, since the others repeat most of it.
    `is_excluded` is today's setting, which may name a key that was recorded before."""

    def __init__(
        self, registry: Registry, sheep: Sheep, secrets: Secrets, is_excluded: Callable[[str], bool]
    ) -> None:
        self._registry, self._sheep = registry, sheep
        self._secrets, self._is_excluded = secrets, is_excluded

    def text(self, text: str) -> str:
        """Return a reason, a note or a part of the log as others may see it."""
        if not text:
            return text
        secrets, excluded = self._found
        return secrets.text(text, excluded)

    @cached_property
    def _found(self) -> tuple[Secrets, set[str]]:
        typed, excluded = self._arguments()
        config, xp = self._config(), self._sheep.xp
        # The log may name a secret before the place at which it will be cut.
        log = (disk.tail(self._sheep.log or "", _LOG_BYTES) or b"").decode(errors="replace")
        saved = read_hydra_config(self._registry, xp.sig)
        named = [*excluded, *typed, *config.items(), *saved.items(), ("", log)]
        if COMMAND not in config and ("", config.get("script")) not in typed[:1]:
            # An excluded argument at its default value is on record only as it was typed.
            excluded += [*typed, *(pair for pair in config.items() if self._is_excluded(pair[0]))]
            config = {key: value for key, value in config.items() if not self._is_excluded(key)}
        texts = {text for _, value in excluded for text in texts_in(value)}
        return self._secrets.with_those_in(named), texts.difference(texts_in(config))

    def _arguments(self) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
        """Return all that were typed, and the excluded ones, for the record, job and attempts."""
        registry, sig = self._registry, self._sheep.xp.sig
        argvs, excluded = [self._sheep.xp.argv], list[tuple[str, Any]]()
        with suppress(XPError):
            if record := records.read_record(registry, sig):
                argvs.append(record.argv)
                excluded += record.excluded.items()
        with suppress(XPError):
            if job := jobs.read_job(registry, sig):
                excluded += job.excluded.items()
        with suppress(XPError):
            for attempt in read_attempts(registry, sig):
                argvs.append(attempt.start.argv)
                excluded += attempt.start.excluded.items()
        return [pair for argv in argvs for pair in named_words(argv)], excluded

    def _config(self) -> dict[str, Any]:
        config = dict(self._sheep.xp.delta)
        with suppress(XPError):
            recorded = records.read_config(self._registry, self._sheep.xp.sig)
            config |= {**recorded.groups, **recorded.all_resolved()}
        return config
