"""Where an XP's metrics are: its logs under `.xp/`, and the views that are written from them."""

import os
import re
from typing import NamedTuple

from dora_like.registry import disk, files

OUTSIDE = "outside"  # The writer of a log that no attempt wrote.
CONVERTED = "converted"  # The writer of log 0, which holds what the XP had before it had logs.


class LogName(NamedTuple):
    """The logs are folded in the order of their names. An attempt's `writer` is `SIG-NUMBER`."""

    number: int
    writer: str
    is_read: bool = False  # Its rows were read from the program's own files, and not pushed.


def writer_of(attempt_folder: str) -> str:
    parts = attempt_folder.split("/")
    return f"{parts[-4]}-{parts[-1]}"


class HistoryFiles:
    """The paths of one history. `path` is that of history.json."""

    def __init__(self, history_path: files.PathLike) -> None:
        self.path = os.fspath(history_path)
        self.xp_folder, name = os.path.split(self.path)
        self._stem = os.path.splitext(name)[0]
        start = os.path.join(self.xp_folder, self._stem)
        self.pushed_view = f"{self.path if name.endswith('.jsonl') else start}.jsonl"
        self.read_view = f"{start}.read.jsonl"
        self.log_folder = os.path.join(self.xp_folder, ".xp")

    def log_path(self, name: LogName) -> str:
        kind = ".read" if name.is_read else ""
        return f"{self.log_folder}/{self._stem}.{name.number}.{name.writer}{kind}.jsonl"

    def log_named(self, file_name: str) -> LogName | None:
        pattern = rf"{re.escape(self._stem)}\.(\d+)\.([\w-]+)(\.read)?\.jsonl"
        found = re.fullmatch(pattern, file_name)
        return LogName(int(found[1]), found[2], bool(found[3])) if found else None

    def logs(self) -> list[LogName]:
        names = (name for name in files.list_folder(self.log_folder) if name.endswith(".jsonl"))
        return sorted(filter(None, map(self.log_named, names)))

    def modified(self) -> float | None:
        """Return when the metrics last changed, or None if there are none."""
        if logs := self.logs():
            return max(disk.modified(self.log_path(name)) for name in logs[-2:])
        views = self.pushed_view, self.read_view, self.path
        return next(filter(None, map(disk.modified, views)), None)
