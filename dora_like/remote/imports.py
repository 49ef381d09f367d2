"""Making a process import the code of one sent tree, and no other copy of the project."""

import os
import sys

from dora_like.hooks import lasting_path
from dora_like.process.import_path import put_first
from dora_like.remote.sent import SENT_TREE
from dora_like.versions.snapshots.git import checkout_of
from dora_like.versions.working.enter import editable_modules, folder_that_offers


def enter_tree(tree: str) -> None:
    """Set the import path of a job that was submitted from this tree."""
    _forget_other_trees(tree)
    prefer_sent_tree(tree)


def _forget_other_trees(tree: str) -> None:
    """A job that `xp top` has sent again inherits the variables of a command in a later tree."""
    own = tree.removeprefix(lasting_path(tree))
    sys.path[:] = [SENT_TREE.sub(own, entry) for entry in sys.path]
    os.environ.update({name: SENT_TREE.sub(own, value) for name, value in os.environ.items()})


def prefer_sent_tree(tree: str) -> None:
    """An editable install may point at another tree, at a copy in the remote's `dir`, or at another
    checkout. Put each of its folders that this tree has too in front of it, for children too."""
    home = lasting_path(tree)

    def twin(path: str) -> str:
        """Empty if that was not sent."""
        path = lasting_path(os.path.realpath(path))
        top = home if f"{path}/".startswith(f"{home}/") else checkout_of(path)
        if top is None:
            return ""
        found = os.path.normpath(f"{tree}/{os.path.relpath(path, top)}")
        return found if os.path.exists(found) and os.path.realpath(found) == found else ""

    own = [entry for entry in sys.path if entry and not entry.startswith(sys.base_prefix)]
    folders = list(filter(None, map(twin, own)))
    for name, path in editable_modules():
        if twin(path):
            folders.append(folder_that_offers(name, twin(path), tree))
    put_first(*folders)
