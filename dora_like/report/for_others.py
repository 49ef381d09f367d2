"""XPs as other people may see them: in a report, in a plot's file, or in a table to paste.

The query has already chosen and ordered them. What is shown is then built from these entries,
which hold no secret, so that a new column or label cannot leak one.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from dora_like import conf
from dora_like.errors import XPError
from dora_like.identity.secrets import (
    HIDDEN,
    SHORTEST,
    SecretDefaults,
    Secrets,
    long_texts_in,
    named_words,
)
from dora_like.registry.records import Config
from dora_like.report.entries import Entry
from dora_like.report.query import Found
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.withheld import Withheld, exclusion_of


def for_others(found: Found, is_excluded: Callable[[str], bool] = lambda _: False) -> Found:
    """Keys that `is_excluded` names are left out even if they were recorded, as they are by Dora,
    or before the key was added to `exclude`. So are those that the XP's program last excluded."""
    defaults, masks = SecretDefaults(_known_secrets(found.matching)), _Masks()
    return found._replace(
        matching=[ShownEntry(entry, defaults, masks, is_excluded) for entry in found.matching]
    )


def _known_secrets(entries: Iterable[Entry]) -> Secrets:
    """Return those of this shell, and those of a job's environment that an argument holds.
    Many XPs share an argument, so only the first that ran with it is read."""
    secrets, checked = Secrets.of_the_environment(), set[str]()
    for entry in entries:
        if entry.sheep.attempts and (texts := set(long_texts_in(entry.delta)) - checked):
            withheld = Withheld(entry.registry, entry.sheep, secrets, lambda _: False)
            secrets = secrets.including(withheld.recognised_in("\n".join(texts)))
            checked |= texts
    return secrets


class _Masks:
    """XPs that differ in a hidden argument must stay apart, as in means, so each gets a number."""

    def __init__(self) -> None:
        self._given: dict[str, dict[str, Any]] = {}

    def of(self, key: str, value: Any, hidden: Any) -> Any:
        given, text = self._given.setdefault(json.dumps([key, hidden]), {}), json.dumps(value)
        if text not in given:
            numbered = json.dumps(hidden).replace(HIDDEN, f"<hidden {len(given) + 1}>")
            given[text] = json.loads(numbered) if given else hidden
        return given[text]


class ShownEntry(Entry):
    """An excluded text is hidden wherever the program or an interpolation has copied it. Only a
    value that was written out under a key that is not excluded may hold it."""

    def __init__(
        self,
        entry: Entry,
        defaults: SecretDefaults,
        masks: _Masks,
        is_excluded: Callable[[str], bool],
    ) -> None:
        for one in fields(Entry):
            setattr(self, one.name, getattr(entry, one.name))
        self._entry, self._masks, sheep = entry, masks, entry.sheep
        self._given = defaults, is_excluded
        patterns = entry.declared.of(entry.program).excluded
        typed = dict(named_words(sheep.xp.argv))
        self._is_excluded = exclusion_of(
            sheep.xp, lambda key: is_excluded(key) or conf.is_excluded(key, patterns)
        )
        self._defaults = defaults.knowing(typed)
        self.secrets = self._defaults.secrets
        self.withheld = Withheld(self.registry, sheep, self.secrets, self._is_excluded)
        self._followers = self._find_followers(typed)
        self.delta, self.read_config = self._typed(entry.delta), self._read_config
        self.last = {**entry.last, **self._defaults.changes(entry.last)}
        self.last |= self.withheld.values(self.last)
        self.problem, xp = self.withheld.text(entry.problem), sheep.xp
        reason, hint = map(self.withheld.text, (sheep.reason, sheep.hint))
        if (delta := self._typed(own := dict(sheep.xp.delta))) != own:
            xp = object.__new__(type(sheep.xp))  # `copy` would read its config.
            vars(xp).update(vars(sheep.xp), delta=list(delta.items()))
        freshness = sheep.freshness
        if freshness.changed:  # An argument may have named the file.
            edits = (replace(one, name=self.withheld.text(one.name)) for one in freshness.changed)
            freshness = replace(freshness, changed=tuple(edits))
        self.sheep = replace(sheep, xp=xp, reason=reason, hint=hint, freshness=freshness)

    def relative(self, sheep: Sheep) -> Entry:
        """A mean shows the arguments of parents that the query did not select."""
        entry, (defaults, is_excluded) = self._entry.relative(sheep), self._given
        secrets = defaults.secrets.including(_known_secrets([entry]).known)
        wider = defaults if secrets is defaults.secrets else SecretDefaults(secrets)
        return ShownEntry(entry, wider, self._masks, is_excluded)

    def _find_followers(self, typed: Mapping[str, Any]) -> set[str]:
        """Return the keys that interpolate, if an argument may have given them an excluded text.
        A typed dict may have an excluded key inside."""
        if any(self._is_excluded(key) or str(v).startswith("{") for key, v in typed.items()):
            with suppress(XPError):
                resolved = self._entry.read_config(self.sig).resolved
                return {*resolved, *self.declared.of(self.program).translated(resolved)}
        return set()

    def _in_followers(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return what each value that took over an excluded text becomes. In a delta, a dict or
        an added key may stand for some of the config's keys."""
        if not self._followers:
            return {}
        return self.withheld.values(
            {
                key: value
                for key, value in values.items()
                if (name := key.lstrip("+")) in self._followers
                or (type(value) is dict and any(k.startswith(f"{name}.") for k in self._followers))
            }
        )

    def _typed(self, delta: Mapping[str, Any]) -> dict[str, Any]:
        hidden = self._defaults.knowing(delta).changes(delta)
        hidden |= self._in_followers({**delta, **hidden})
        for key, value in delta.items():
            if isinstance(value, str) and len(value) >= SHORTEST and self._is_excluded(key):
                hidden[key] = HIDDEN
        return {**delta, **{k: self._masks.of(k, delta[k], new) for k, new in hidden.items()}}

    def _values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        shown = self._defaults.blanked(values)
        followed = self._in_followers(shown)
        shown |= {key: self._masks.of(key, values[key], new) for key, new in followed.items()}
        typed = {key: new for key, new in self.delta.items() if new != self._entry.delta[key]}
        # An interpolation stays as it is written, so that a mean sees that the key only follows.
        is_written = {k for k in self._followers if k in shown and shown[k] == values[k]}
        shown |= {key: new for key, new in typed.items() if key in shown and key not in is_written}
        return {key: value for key, value in shown.items() if not self._is_excluded(key)}

    def _read_config(self, sig: str) -> Config:
        config = self._entry.read_config(sig)
        parts = ("values", "resolved", "later", "local")
        changes: dict[str, Any] = {part: self._values(getattr(config, part)) for part in parts}
        changes["values"] |= self._masked_arguments(config)
        return replace(config, **changes)

    def _masked_arguments(self, config: Config) -> dict[str, Any]:
        keys = sorted(filter(self._is_excluded, config.followed_arguments()))
        return {key: self._masks.of(key, config.values[key], HIDDEN) for key in keys}

    def config(self) -> dict[str, Any]:
        """It may come from Hydra's own file, if only Dora has written the folder."""
        whole = self._entry.config()
        config = self._values(whole)
        if len(config) < len(whole):
            with suppress(XPError):
                config |= self._masked_arguments(self._entry.read_config(self.sig))
        self.problem = self.problem or self.withheld.text(self._entry.problem)
        return config

    def excluded(self) -> dict[str, Any]:
        return self.secrets.values(self._entry.excluded())

    @property
    def note(self) -> str:
        return self.withheld.text(self._entry.note)
