"""Keeping a default such as `os.environ.get("HF_TOKEN")` out of the records."""

import os
import re
from dataclasses import replace

from dora_like.identity.schema import Description

_SECRET = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|(?:API|ACCESS|SECRET)_?KEY)$", re.I)
_SHORTEST = 8  # A shorter value could be an ordinary default by chance.


def secrets() -> frozenset[str]:
    """The values of the variables whose names say that they are secret."""
    values = (os.environ[name] for name in os.environ if _SECRET.search(name))
    return frozenset(value for value in values if len(value) >= _SHORTEST)


def without(secret: frozenset[str], description: Description) -> Description:
    """Such a default is recorded as None, as if its variable were unset."""
    hidden = {
        key: None
        for key in (description.computed - description.named if secret else ())
        if isinstance(value := description.config[key], str) and value in secret
    }
    if not hidden:
        return description
    return replace(
        description,
        config={**description.config, **hidden},
        resolved={**description.resolved, **hidden},
    )
