"""Noting where in the project's code a shared file is written, and after which reads.

made_files.py says why.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from types import FrameType
from typing import Any

from .imports import is_ours, is_standard
from .ledger import Ledger
from .places import IGNORED, OUTSIDE

_MAKES = os.O_TRUNC | os.O_EXCL
# What a library downloads or unpacks does not depend on the project's code.
_FETCHES = re.compile(r"download|urlretrieve|fetch_|extractall|extract_(member|archive)|unpack")
_MOST_FROM_A_SITE = 20
_MOST_FILES = 200
_DEEPEST = 8


class WriteSites:
    def __init__(self, ledger: Callable[[], Ledger | None]) -> None:
        self._ledger, self._attempt = ledger, ""
        self._sites: dict[str, list[list[Any]]] = {}  # By the path that was written.
        self._counts: dict[str, int] = {}
        self._noted: set[str] = set()

    def on_open(self, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if arguments[2] & _MAKES and not isinstance(arguments[0], int):
            self._written(os.path.abspath(os.fsdecode(arguments[0])), frame)

    def on_rename(self, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        """A file that is renamed into place was made where its temporary file was."""
        source, target = (os.path.abspath(os.fsdecode(one)) for one in arguments[:2])
        self._written(target, frame, self._sites.pop(source, None))

    def _written(
        self, path: str, frame: FrameType | None, site: list[list[Any]] | None = None
    ) -> None:
        ledger = self._ledger()
        if not (ledger and ledger.journal) or "/__pycache__/" in path:
            return
        if self._attempt != ledger.journal.attempt:
            self._attempt, self._sites, self._counts = ledger.journal.attempt, {}, {}
            self._noted = set()
        if path in self._noted or len(self._noted) >= _MOST_FILES:
            return
        place = ledger.places.of(path)
        if place is IGNORED or place is OUTSIDE or ledger.places.is_no_input(place.name):
            return
        site = _site_of(frame, ledger) if site is None else site
        if len(self._sites) < _MOST_FILES:
            self._sites[path] = site
        count = self._counts[repr(site)] = self._counts.get(repr(site), 0) + 1
        if site and count <= _MOST_FROM_A_SITE:
            self._noted.add(path)
            path = os.path.join(place.root, place.name)
            ledger.write(["made", place.name, path, site, list(ledger.data_read)])


def _site_of(frame: FrameType | None, ledger: Ledger) -> list[list[Any]]:
    """Return the file and the line of each of the project's frames, from the innermost."""
    site: list[list[Any]] = []
    while frame and len(site) < _DEEPEST:
        code, place = frame.f_code, OUTSIDE
        if is_ours(code.co_filename):
            if "/versions/startup/" not in code.co_filename:  # One of those wraps torch.save.
                break
        elif not (code.co_filename.startswith("<") or is_standard(code.co_filename)):
            place = ledger.places.of(os.path.abspath(code.co_filename))
        if place is not OUTSIDE and place is not IGNORED:
            site.append([place.name, frame.f_lineno])
        elif not site and _FETCHES.search(code.co_name):
            break
        frame = frame.f_back
    return site
