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
        return file and os.path.relpath(self._moved(path), registry)

    def as_in_checkout(self, found: Description) -> Description:
        """A default may hold a path that the program has computed from its own file."""
        if self.snapshot_name not in repr((found.delta, found.config, found.resolved)):
            return found
        return replace(
            found,
            delta=[(key, self._moved(value)) for key, value in found.delta],
            config=self._moved(found.config),
            resolved=self._moved(found.resolved),
            outside=self._moved(found.outside),
        )

    def _moved(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._moved(item) for item in value]
        if isinstance(value, dict):
            return {key: self._moved(item) for key, item in value.items()}
        return value.replace(self.snapshot, self.checkout) if isinstance(value, str) else value
