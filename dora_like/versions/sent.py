"""Code that a laptop has sent here. Each send is a tree of its own, which stands for a checkout.

DIR/.xp-sent/ID/NAME/        the tree: what was sent, and links to the rest of DIR
DIR/.xp-sent/ID/.sent.json   its record
DIR/.xp-sent/ID/.used        its time is that of the last command in it
DIR/.xp-sent/last[-SENDER]   links to the tree that was last sent, by anyone or by that sender
DIR/.xp-sent/registries/     the registries whose jobs may need a tree
"""

import os
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from dora_like.conf import SENT_FOLDER, outside_sent_tree, sent_tree_of
from dora_like.errors import XPError
from dora_like.registry import files

RECORD = ".sent.json"


@dataclass
class Record:
    files: list[str]
    links: dict[str, str]  # Their targets, as on the laptop.
    empty_folders: list[str]  # They held only a placeholder, such as .gitkeep.
    git: dict[str, str | bool]


def read_record(tree: str) -> Record:
    path = os.path.join(os.path.dirname(tree), RECORD)
    if record := files.read_as(Record, path):
        return record
    raise XPError(f"{path} is missing. Change or `touch` a file, so that the code is sent again.")


def note_registry(root: Path, registry: Path) -> None:
    """Before a job is submitted from `root`, so that the tree is kept for it."""
    if tree := sent_tree_of(root):
        name = sha256(os.fsencode(registry)).hexdigest()[:20]
        note = f"{outside_sent_tree(tree)}/{SENT_FOLDER}/registries/{name}"
        if not os.path.exists(note):
            files.write_whole(note, os.fsencode(registry))
