"""A variant is an XP whose code is part of its name, as `xp.code`.

Its program is imported from its snapshot, so its defaults are those of that code. Its records
still name the checkout, since one variant can have several snapshots.
"""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from dora_like.conf import DoraConfig
from dora_like.identity.names import Delta
from dora_like.identity.schema import Description
from dora_like.runtime.xp import CODE


def code_of(delta: Delta) -> str:
    """Return the `xp.code` of a variant, or nothing for any other XP."""
    return next((str(value) for key, value in delta if key == CODE), "")


@dataclass(frozen=True)
class Variant:
    """The code that the XPs of one command are named by, and run from."""

    code: str
    snapshot: str  # Its real path.
    checkout: str  # The folder that the snapshot stands for.
    git: dict[str, Any] = field(default_factory=dict)  # `commit` and `dirty`, when it was saved.

    @property
    def snapshot_name(self) -> str:
        return os.path.basename(self.snapshot)

    def file_in_checkout(self, dora: DoraConfig, file: str) -> str:
        """Take and return a path that is relative to the registry."""
        registry = os.path.realpath(dora.dir)
        path = os.path.normpath(f"{registry}/{file}")
        return file and os.path.relpath(_moved(path, self.snapshot, self.checkout), registry)

    def as_in_checkout(self, found: Description) -> Description:
        return as_if_in(self.checkout, self.snapshot, found)


def as_if_in(checkout: str, copy: str, found: Description) -> Description:
    """A default may hold a path that the program has computed from its own file, in `copy`."""
    if copy not in repr((found.delta, found.config, found.resolved, found.outside)):
        return found
    return replace(
        found,
        delta=[(key, _moved(value, copy, checkout)) for key, value in found.delta],
        config=_moved(found.config, copy, checkout),
        resolved=_moved(found.resolved, copy, checkout),
        outside=_moved(found.outside, copy, checkout),
    )


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, list):
        return [_moved(item, old, new) for item in value]
    if isinstance(value, dict):
        return {key: _moved(item, old, new) for key, item in value.items()}
    return value.replace(old, new) if isinstance(value, str) else value
