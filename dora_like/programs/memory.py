"""Remembering a project's settings, so that a command that only reads need not import it.

A memory holds while the files that the import loaded, and the environment, are as they were. It
can be lost, damaged or unwritable at any time: a miss costs one import.
"""

import os
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from dora_like import __version__, env
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.process.import_path import editable_modules
from dora_like.registry import disk, files

# Each new shell, login or window changes these.
_VOLATILE = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|TERM(_PROGRAM|_PROGRAM_VERSION|_SESSION_ID|CAP)?|COLORTERM"
    r"|DISPLAY|WINDOW(ID)?|STY|TMUX(_PANE)?|KRB5CCNAME|GPG_TTY"
    rf"|(SSH|XDG_SESSION|DBUS|MOTD|VSCODE|ITERM)_\w+|{env.ORIGINAL_DIR.name}"
)


@dataclass
class _Record:
    dora: dict[str, Any]
    environment: str  # A digest, since values may be secrets.
    stamps: dict[str, str]  # By path.


class Memory:
    """Make it before the import, which may change the environment."""

    def __init__(self, root: str, target: str) -> None:
        # Code may choose its folder by host name, and hosts share a home.
        key = _digest([root, target, sys.prefix, os.uname().nodename, __version__])
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.abspath(env.CACHE_DIR.get() or os.path.join(home, "dora_like"))
        self._path, self._made = f"{folder}/projects/{key}.json", time.time()
        lasting = (pair for pair in os.environ.items() if not _VOLATILE.fullmatch(pair[0]))
        self._environment = _digest(sorted(lasting))
        self._changed: list[str] = []
        self._declared = False

    def recall(self) -> tuple[DoraConfig | None, bool]:
        """The settings of the last import, and whether they still hold."""
        with suppress(XPError):
            if record := files.read_as(_Record, self._path):
                stamps = record.stamps.items()
                self._changed = [path for path, stamp in stamps if self._stamp(path) != stamp]
                self._declared = bool(record.dora.get("added") or record.dora.get("renamed"))
                holds = record.environment == self._environment and not self._changed
                return DoraConfig().update(record.dora), holds
        return None, False

    def may_declare(self) -> bool:
        """After `recall`: whether an edit may have changed `added` or `renamed`."""
        texts = (files.read_bytes(path) or b"" for path in self._changed)
        return any(self._declared or re.search(rb"\b(added|renamed)\b\W?\s*[:=]", t) for t in texts)

    def keep(self, dora: DoraConfig, config_files: Iterable[str]) -> None:
        stamps = {path: self._stamp(path) for path in [*config_files, *editable_modules()]}
        with suppress(XPError, TypeError, ValueError):
            record = _Record(dora.to_json(), self._environment, stamps)
            files.write_record(self._path, vars(record))

    def _stamp(self, path: str) -> str:
        try:
            status = disk.status(path)
        except OSError:
            return ""
        if self._made < status.st_ctime < time.time():
            return f"changed during the import at {self._made}"
        return f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}"


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:32]
