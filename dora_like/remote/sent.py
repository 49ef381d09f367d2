"""Code that a laptop has sent here. Each send is a tree of its own, which stands for a checkout.

DIR/.xp-sent/ID/NAME/        the tree: what was sent, and links to the rest of DIR
DIR/.xp-sent/ID/.sent.json   its record
DIR/.xp-sent/ID/.used        its time is that of the last command in it
DIR/.xp-sent/last[-SENDER]   links to the tree that was last sent, by anyone or by that sender
DIR/.xp-sent/registries/     the registries whose jobs may need a tree
"""

import os
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from dora_like.errors import XPError
from dora_like.hooks import SENT_FOLDER
from dora_like.registry import files

RECORD = ".sent.json"
SENT_TREE = re.compile(r"/\.xp-sent/[0-9a-f]{20}/[\w.-]+")


@dataclass
class SentRecord:
    files: list[str]
    links: dict[str, str]  # Their targets, as on the laptop.
    empty_folders: list[str]  # They held only a placeholder, such as .gitkeep.
    git: dict[str, str | bool]


def read_record(tree: str) -> SentRecord:
    path = os.path.join(os.path.dirname(tree), RECORD)
    if record := files.read_as(SentRecord, path):
        return record
    raise XPError(f"{path} is missing. Change or `touch` a file, so that the code is sent again.")


@dataclass
class SentTree:
    """This is what the core knows as `hooks.SentCode`."""

    top: str

    @property
    def home(self) -> str:
        """The remote's `dir`."""
        return os.path.abspath(self.outside(self.top))

    def names(self) -> list[str]:
        record = read_record(self.top)
        return sorted([*record.files, *record.links])

    def git(self) -> dict[str, Any]:
        return dict(read_record(self.top).git)

    def outside(self, path: str) -> str:
        return SENT_TREE.sub("", path)

    def inside(self, path: str) -> str:
        if not Path(path).is_relative_to(self.home):
            return path
        return str(self.top / Path(path).relative_to(self.home))

    def keep_for(self, registry: str | os.PathLike[str]) -> None:
        name = sha256(os.fsencode(registry)).hexdigest()[:20]
        note = f"{self.home}/{SENT_FOLDER}/registries/{name}"
        if not os.path.exists(note):
            files.write_whole(note, os.fsencode(registry))


def tree_of(path: str) -> SentTree | None:
    """Return the tree that holds this path, if it is in code that a laptop has sent."""
    match = SENT_TREE.search(path)
    return SentTree(path[: match.end()]) if match else None
