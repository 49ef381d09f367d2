"""What a list of arguments means, in plain data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Meaning:
    """Every value is JSON data. Keys are dotted, and a list is one value. None of it is changed
    after it is built, so meanings may share parts."""

    argv: list[str]
    # What the signature hashes, in the order of the XP's name.
    delta: list[tuple[str, Any]]
    # Every non-excluded leaf, in the config's order, with interpolations unresolved.
    config: dict[str, Any]
    # The same keys, resolved, but for what comes from the environment, the clock or the run.
    resolved: dict[str, Any]
    # The keys of `config` whose value the arguments give.
    named: frozenset[str]
    # The non-excluded arguments, in a form that ignores their order and spelling.
    arguments: list[Any]
    # Excluded keys whose value the arguments change.
    excluded: dict[str, Any]
    # The keys of `config` whose default comes from code, and so may differ between machines.
    computed: frozenset[str] = field(default_factory=frozenset)
    # If set, it stands for the hash of `delta`, which leaves out values from the environment.
    sig: str = ""
