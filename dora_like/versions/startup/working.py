"""An attempt's working folder, as the processes that work in it see it."""

from __future__ import annotations

import json
import os
import stat
from typing import NamedTuple

VARIABLE = "XP_WORK"  # versions/working_folder.py sets it.


class Working(NamedTuple):
    top: str  # The real path of the folder that stands for the checkout's top.
    source: str  # The top of the snapshot, or of the checkout if there is none.
    checkout: str

    def original(self, path: str) -> str:
        """Return the project's file that this one still is a link to, or a copy of. Return any
        other path as it is."""
        if not path.startswith(f"{self.top}/"):
            return path
        twin = self.source + path[len(self.top) :]
        try:
            here, there = os.lstat(path), os.stat(twin)
        except (OSError, ValueError):
            return path
        is_same = (here.st_size, here.st_mtime_ns) == (there.st_size, there.st_mtime_ns)
        return twin if is_same and stat.S_ISREG(here.st_mode) else path

    def is_borrowed(self, path: str) -> bool:
        """Return True if this path is in the working folder, and leads to nothing of the XP's."""
        above = os.path.dirname(self.top)
        leaves = not os.path.realpath(path).startswith(os.path.dirname(above) + "/")
        return path.startswith(f"{above}/") and (leaves or self.original(path) != path)


def current() -> Working | None:
    found = json.loads(os.environ.get(VARIABLE) or "{}")
    return Working(*(found[name] for name in Working._fields)) if found else None
