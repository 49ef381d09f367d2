"""What an XP's texts must not show to other people: its secrets and its excluded arguments.

It reads only the registry, so it also serves a query that imports no user code, and a pulled copy.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.secret_digests import Digests
from dora_like.identity.secrets import Secrets, long_texts_in, named_words, texts_in
from dora_like.identity.unrecorded import read_hydra_config
from dora_like.programs.command.line import CommandLine
from dora_like.registry import disk, jobs, records
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.store import Registry
from dora_like.runtime.xp import COMMAND, XP
from dora_like.shepherd.sheep import Sheep

_LOG_BYTES = 1 << 15  # This is more than a reason or a report takes from a log.
_DIGESTED = 1 << 13  # A search by digest costs about a millisecond for each 1,000 characters.


def exclusion_of(xp: XP, is_excluded: Callable[[str], bool]) -> Callable[[str], bool]:
    """A command has an `exclude` of its own, in place of the project's."""
    if COMMAND not in dict(xp.delta):
        return is_excluded
    with suppress(XPError, ValueError):
        options = CommandLine.parse(xp.argv).options
        return lambda key: not key.startswith("xp.") and options.excludes(key)
    return lambda _: False


class Withheld:
    """A record that is damaged or missing is passed over, since the others repeat most of it.
    `is_excluded` is today's setting, which may name a key that was recorded before."""

    def __init__(
        self, registry: Registry, sheep: Sheep, secrets: Secrets, is_excluded: Callable[[str], bool]
    ) -> None:
        self._registry, self._sheep = registry, sheep
        self._secrets, self._is_excluded = secrets, exclusion_of(sheep.xp, is_excluded)

    def text(self, text: str) -> str:
        """Return a reason, a note or a part of the log as others may see it."""
        if not text:
            return text
        secrets = self._with_those_of_the_log.including(self.recognised_in(text))
        return secrets.text(text, self._found[1])

    def values(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return what each of these becomes if it quotes a secret or an excluded text. They were
        never cut, so only a whole one counts."""
        if not (texts := long_texts_in(values)):
            return {}
        secrets, excluded = self._found
        secrets = secrets.including([*excluded, *self.recognised_in("\n".join(texts))])
        shown = {key: secrets.value("", v) for key, v in values.items() if long_texts_in(v)}
        return {key: new for key, new in shown.items() if new != values[key]}

    def recognised_in(self, text: str) -> set[str]:
        """Return the secrets in this text that the environment of an attempt had."""
        return self._digests.found_in(text)

    @cached_property
    def _digests(self) -> Digests:
        return Digests(one.start.secrets for one in self._attempts)

    @cached_property
    def _attempts(self) -> list[Attempt]:
        with suppress(XPError):
            return read_attempts(self._registry, self._sheep.xp.sig)
        return []

    @cached_property
    def _with_those_of_the_log(self) -> Secrets:
        """The log may have the name or the whole of a secret that is cut where it is shown."""
        log = (disk.tail(self._sheep.log or "", _LOG_BYTES) or b"").decode(errors="replace")
        named = self._found[0].with_those_in([("", log)])
        return named.including(self.recognised_in(log[-_DIGESTED:]))

    @cached_property
    def _found(self) -> tuple[Secrets, set[str]]:
        typed, excluded = self._arguments()
        (config, interpolated), xp = self._config(), self._sheep.xp
        saved = read_hydra_config(self._registry, xp.sig)
        named = [*excluded, *typed, *config.items(), *saved.items()]
        if COMMAND not in config and ("", config.get("script")) not in typed[:1]:
            # An excluded argument at its default value is on record only as it was typed.
            excluded += [(name, v) for name, v in typed if not self._is_recorded(name, config)]
        excluded += [pair for pair in config.items() if self._is_excluded(pair[0])]
        config = {key: value for key, value in config.items() if not self._is_excluded(key)}
        texts = {text for _, value in excluded for text in texts_in(value)}
        # A text is public if a key that is not excluded has it, unless that key only took it over.
        public = [value for key, value in config.items() if key not in interpolated]
        return self._secrets.with_those_in(named), texts.difference(texts_in(public))

    def _is_recorded(self, name: str, config: dict[str, Any]) -> bool:
        """An argument that is not excluded may leave no trace of its text, as a preset's path."""
        key = name.lstrip("-+").replace("-", "_")
        return key in config and not self._is_excluded(key)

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
        for attempt in self._attempts:
            argvs.append(attempt.start.argv)
            excluded += attempt.start.excluded.items()
        return [pair for argv in argvs for pair in named_words(argv)], excluded

    def _config(self) -> tuple[dict[str, Any], set[str]]:
        """Return the resolved values, and the keys that interpolate."""
        config, interpolated = dict(self._sheep.xp.delta), set[str]()
        with suppress(XPError):
            recorded = records.read_config(self._registry, self._sheep.xp.sig)
            config |= {**recorded.groups, **recorded.all_resolved()}
            interpolated.update(recorded.resolved)
        return config, interpolated
