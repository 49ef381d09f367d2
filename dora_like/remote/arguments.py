"""Code that a laptop has sent is in a new tree after each edit, and no XP may depend on which.

A path in the tree is recorded as if the code were in the remote's `dir`. The program itself gets
the path in the tree that it runs in.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dora_like.errors import XPError
from dora_like.hooks import SENT_FOLDER
from dora_like.identity.schema import Description, Schema
from dora_like.remote.sent import SENT_TREE, tree_of


def describe_without_tree(schema: Schema, argv: Sequence[str]) -> Description:
    found = schema.describe(arguments_without_tree(list(argv)))
    if SENT_FOLDER not in repr((found.delta, found.resolved, found.config, found.excluded)):
        return found  # As most are, and a grid may have thousands.
    config = _without_tree(found.config)
    return replace(
        found,
        delta=[(key, _without_tree(value)) for key, value in found.delta],
        config=config,
        resolved=config if found.resolved is found.config else _without_tree(found.resolved),
        arguments=_without_tree(found.arguments),
        excluded=_without_tree(found.excluded),
        outside=_without_tree(found.outside),
    )


def arguments_without_tree(argv: list[str]) -> list[str]:
    if SENT_FOLDER not in " ".join(argv):
        return argv
    _refuse_sent_files(argv)
    return [SENT_TREE.sub("", word) for word in argv]


def _without_tree(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_tree(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_tree(item) for key, item in value.items()}
    return SENT_TREE.sub("", value) if isinstance(value, str) else value


def _refuse_sent_files(texts: Iterable[str]) -> None:
    """In `dir`, such a file is missing or is an old copy."""
    sent = tree_of(os.getcwd())
    if sent is None:
        return
    tree = sent.top
    for text in texts:
        for after_tree in text.split(f"{tree}/")[1:]:
            name = after_tree.partition(" ")[0].rstrip("\"',]}")
            path = os.path.realpath(f"{tree}/{name}")
            if path.startswith(f"{tree}/") and os.path.exists(path):
                raise XPError(
                    f"an argument holds the absolute path of {name}, which differs each time that "
                    "the code is sent.\nGive the relative path, and open it with "
                    "`to_absolute_path`."
                )
