"""Keeping secret defaults out of an XP's records, without calling a rotated one drift.

A record holds a default with HIDDEN in place of its secrets. That value is only ever compared,
as a pattern. The program always gets its own, from the code or the environment.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from operator import is_not
from typing import Any, NamedTuple

from dora_like.identity.schema import Description
from dora_like.identity.secrets import HIDDEN, Secrets, names_a_secret
from dora_like.identity.signature import signature
from dora_like.registry.records import Config

_NUMBERS = (float, bool)  # An int may be a password of digits.
_NONE_KNOWN = Secrets()


class _Found(NamedTuple):
    """Holds what each value with a secret becomes, as it is written and once it is resolved."""

    secrets: Secrets
    raw: dict[str, Any]
    final: dict[str, Any]


class SecretDefaults:
    """Hides the secrets in many descriptions. They mostly share their values, which are judged
    once, so that a large grid does not pay for each key of each XP."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self._plain: dict[str, Any] = {}  # The last value of each key that held no secret.
        self._wider: dict[frozenset[str], SecretDefaults] = {}
        self._last: tuple[list[Any], _Found | None] = [], None

    def without(self, description: Description) -> Description:
        """Return the description as it is recorded. What the arguments changed stays as typed."""
        config, resolved, named = description.config, description.resolved, description.named
        # The XPs of a grid mostly differ in their arguments alone, and comparing is quick.
        gaps = dict.fromkeys(named)
        defaults = [config | gaps, None if resolved is config else resolved | gaps]
        typed = self.changes({key: resolved[key] for key in named} | description.excluded)
        typed_secrets = [(key, resolved.get(key), description.excluded.get(key)) for key in typed]
        last, found = self._last
        if found is None or last != [defaults, typed_secrets]:
            found = self._find(description)
            self._last = [defaults, typed_secrets], found
        return _rewritten(description, found) if found.raw or found.final else description

    def _find(self, today: Description) -> _Found:
        raw = self.changes(today.config)
        final = raw if today.resolved is today.config else self.changes(today.resolved)
        # Another default may hold one of these secrets, under a name that says nothing.
        held = {key: today.resolved[key] for key in final} | {k: today.config[k] for k in raw}
        wider = self.knowing(today.excluded).knowing(held)
        return _Found(self.secrets, raw, final) if wider is self else wider._find(today)

    def knowing(self, values: Mapping[str, Any]) -> "SecretDefaults":
        """Return one that also knows the secrets in these values."""
        secrets = self.secrets.with_those_in((key, values[key]) for key in self.changes(values))
        if secrets is self.secrets:
            return self
        if secrets.known not in self._wider:
            self._wider[secrets.known] = SecretDefaults(secrets)
        return self._wider[secrets.known]

    def as_recorded(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a record holds in place of each of these defaults that has a secret."""
        changes = self.knowing(values).changes(values)
        return {key: _as_recorded(key, new) for key, new in changes.items()}

    def blanked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return recorded values for a table. A whole secret is None, as an unset one is, so that
        XPs do not differ by the release or the machine that recorded them."""
        changes = self.knowing(values).changes(values)
        return {key: None if v == HIDDEN else v for key, v in {**values, **changes}.items()}

    def changes(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return what each value that holds a secret becomes. Threads may call it together."""
        plain, found = self._plain, {}
        for key in list(compress(values, map(is_not, values.values(), map(plain.get, values)))):
            value = values[key]
            is_plain = type(value) in _NUMBERS or value == plain.get(key)
            if is_plain or (new := self.secrets.value(key, value)) == value:
                plain[key] = value
            else:
                found[key] = new
        return found


def _rewritten(today: Description, found: _Found) -> Description:
    secrets, raw, final = found

    def hidden(key: str, value: Any) -> Any:
        is_typed = key in today.groups or any(name.startswith(f"{key}.") for name in today.named)
        new = value if is_typed else secrets.value(key, value)
        return value if new == value else _as_recorded(key, new)

    def with_changes(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        defaults = changes.keys() - today.named
        return {**values, **{key: _as_recorded(key, changes[key]) for key in defaults}}

    # A delta can hold a default: a subcommand's does, as in Dora.
    delta = [
        (key, value if key in today.named else hidden(key, value)) for key, value in today.delta
    ]
    config, keys = with_changes(today.config, raw), frozenset({*raw, *final})
    return replace(
        today,
        config=config,
        resolved=config if final is raw else with_changes(today.resolved, final),
        delta=delta,
        sig=today.sig or (signature(today.delta) if delta != today.delta else ""),
        objects={k: v for k, v in today.objects.items() if k in today.named or k not in keys},
        secret=keys,
    )


def of_the_environment() -> SecretDefaults:
    """A grid may look up thousands of XPs one by one, so it is kept while the variables stay."""
    return _for_secrets(Secrets.of_the_environment())


_for_secrets = lru_cache(maxsize=1)(SecretDefaults)


def _as_recorded(key: str, hidden: Any) -> Any:
    """Where the name shows that None may stand for a secret, an unset variable is recorded as a
    set one is. So a laptop and a cluster give one config."""
    return None if hidden == HIDDEN and names_a_secret(key) else hidden


def holds_hidden(value: Any) -> bool:
    return HIDDEN in repr(value)


def as_today(config: Config, today: Description, new_name: Callable[[str], str]) -> Config:
    """Return the recorded config with today's value wherever the two differ only in a secret."""

    def is_same(key: str, old: Any, new: Any) -> bool:
        is_default = key not in today.named
        if key in today.secret and (old is None or (is_default and _fits(new or HIDDEN, old))):
            return True
        if not is_default and key in dict(today.delta):
            return False
        # An earlier release may have recorded it in clear, and it may be unset or elsewhere now.
        pattern = HIDDEN if old is None and names_a_secret(key) else old
        pattern = _NONE_KNOWN.value(key, pattern) if is_default else pattern
        return holds_hidden(pattern) and (new in (None, "") or _fits(pattern, new))

    return _with_todays(config, today, new_name, is_same)


def cleaned(config: Config, today: Description, new_name: Callable[[str], str]) -> Config:
    """Return an XP's config without the secret defaults that an earlier release recorded."""

    def is_same(key: str, old: Any, new: Any) -> bool:
        is_hidden = key in today.secret and key not in today.named
        return is_hidden and (old is None or _fits(new or HIDDEN, old))

    return _with_todays(config, today, new_name, is_same)


def _with_todays(
    config: Config,
    today: Description,
    new_name: Callable[[str], str],
    is_same: Callable[[str, Any, Any], bool],
) -> Config:
    def updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        differing = ((key, new_name(key)) for key in old if new.get(key, ...) != old[key])
        changes = {
            key: new[name]
            for key, name in differing
            if name in new and is_same(name, old[key], new[name])
        }
        return {**old, **changes} if changes else old

    return replace(
        config,
        values=updated(config.values, today.config),
        resolved=updated(config.resolved, today.resolved),
        later=updated(config.later, today.config),
        local=updated(config.local, today.config),
        removed=updated(config.removed, today.config),
    )


def _fits(pattern: Any, value: Any) -> bool:
    """Return True if some secrets in place of each HIDDEN would give this value."""
    if pattern == HIDDEN:
        return True
    if isinstance(pattern, list) and isinstance(value, list):
        return len(pattern) == len(value) and all(map(_fits, pattern, value))
    if isinstance(pattern, dict) and isinstance(value, dict):
        return pattern.keys() == value.keys() and all(_fits(pattern[k], value[k]) for k in value)
    if isinstance(pattern, str) and isinstance(value, str):
        return bool(re.fullmatch(".*".join(map(re.escape, pattern.split(HIDDEN))), value, re.S))
    return bool(pattern == value)
