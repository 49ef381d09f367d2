"""An XP's recorded values, put in place of what today's YAML files say."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, flag_override
from omegaconf.errors import OmegaConfBaseException

from dora_like.errors import XPError
from dora_like.programs.hydra.compose import Composer, MissingGroup, searchpath_of
from dora_like.programs.hydra.describe import Reading
from dora_like.programs.hydra.overrides import last_wins, literal, parse
from dora_like.programs.hydra.tree import content, name_of


def adapt(
    composer: Composer,
    argv: Sequence[str],
    values: Mapping[str, Any],
    is_excluded: Callable[[str], bool],
) -> tuple[list[str], dict[str, Any]]:
    """The arguments that Hydra accepts today, and the values that they do not give."""
    if not values:
        return last_wins(argv), {}
    try:
        reading = Reading(composer, argv)
    except XPError:
        reading = Reading(composer, still_accepted(composer, argv, is_excluded))
    today = reading.tree.flat[0]
    parents = {key[:end] for key in today for end, letter in enumerate(key) if letter == "."}
    return reading.argv, {
        key: value
        for key, value in values.items()
        if (json.dumps(today[key]) != json.dumps(value) if key in today else True)
        and not (value == {} and key in parents)
    }


def still_accepted(
    composer: Composer, argv: Sequence[str], is_excluded: Callable[[str], bool]
) -> list[str]:
    """Without the keys and options that are gone. The recorded values stand in for them."""
    overrides = [parse(line) for line in last_wins(argv)]
    searchpath = searchpath_of(overrides)
    # Choices first, and a group before those inside it, since each brings keys for the next.
    overrides.sort(key=lambda o: (not composer.is_group(o.key, searchpath), o.key.count("/")))
    kept = list(searchpath)
    for override in overrides:
        tries = [override.line]
        if composer.is_group(override.key, searchpath):
            if not override.prefix:  # The default option's keys were no part of this XP.
                tries.append("~" + override.target)
        elif is_excluded(override.key) and override.prefix != "~":
            tries.append("++" + override.line.lstrip("+"))
        for line in tries:
            try:
                composer.compose([*kept, line], partial=True)
            except XPError:
                continue
            kept.append(line)
            break
    while True:
        try:
            composer.compose(kept)
            return kept
        except MissingGroup as error:  # A group has become required since.
            if f"~{error.group}" in kept:
                raise
            kept.append(f"~{error.group}")


def restore(cfg: DictConfig, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        try:
            _set(cfg, key, value)
        except OmegaConfBaseException as error:
            raise XPError(
                f"this XP has {key}={value!r}, which today's config refuses: "
                f"{str(error).splitlines()[0]}.\nRun it with the code that it was made with."
            ) from None


def _set(parent: DictConfig, key: str, value: Any) -> None:
    children = content(parent)
    names = {name_of(name): name for name in children}  # YAML's keys may be numbers, or have dots.
    head = max((name for name in names if f"{key}.".startswith(f"{name}.")), key=len, default="")
    head = head or key.partition(".")[0]
    name = names.get(head, head)
    with flag_override(parent, ["struct", "readonly"], False):
        if head == key:
            parent[name] = value
        elif not isinstance(content(children.get(name)), dict):
            parent[name] = {}
    if head != key:
        _set(children[name], key[len(head) + 1 :], value)


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    return [f"++{key}={literal(value)}" for key, value in values.items()]
