"""Seeing the files that a program leaves to native code: a library's, or another program's."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from . import handovers, named_folders
from .fingerprints import is_pattern
from .ledger import Ledger
from .places import IGNORED, OUTSIDE, absolute
from .writes import announce_torch_saves, before_call

_MOST_FOLDERS_GIVEN = 50


class NativeUses:
    """It tells `note` what happens to each path. `is_ours` says if a frame works for us."""

    def __init__(
        self, note: Callable[[str, str], None], ledger: Callable[[], Ledger | None],
        is_ours: Callable[[FrameType | None], bool],
    ) -> None:  # fmt: skip
        self._note, self._ledger, self._is_ours = note, ledger, is_ours
        self._folders_given = 0

    @property
    def ledger(self) -> Ledger | None:
        return self._ledger()

    def watch_calls(self) -> None:
        """Watch the functions that raise no audit event."""
        announce_torch_saves()
        before_call("h5py._hl.files", "make_fid", self._before_h5py)
        before_call("safetensors", "serialize_file", self._before_safetensors)
        handovers.watch_system(self._hand_over)
        atexit.register(handovers.end_all)

    def on_database(self, arguments: tuple[Any, ...], _frame: FrameType | None) -> None:
        name, options = os.fsdecode(arguments[0]), ""
        if name.startswith("file:"):
            name, _, options = name[len("file:") :].partition("?")
        if name in ("", ":memory:") or "mode=memory" in options:
            return
        if "mode=ro" in options or "immutable=1" in options:
            self._note("read", absolute(name))
        else:
            self._opened_to_update(absolute(name))

    def _opened_to_update(self, path: str) -> None:
        self._note("opened" if os.path.exists(path) else "changed", path)

    def on_library(self, arguments: tuple[Any, ...], _frame: FrameType | None) -> None:
        path = absolute(arguments[0])
        self._note("read", path)
        place = self.ledger.places.of(path) if self.ledger and os.path.isfile(path) else OUTSIDE
        if self.ledger and place not in (IGNORED, OUTSIDE):
            self.ledger.reads_unseen([named_folders.ANY_KIND])

    def _before_h5py(self, name: Any = None, mode: Any = None, *_rest: Any) -> None:
        with suppress(Exception):
            if mode in ("a", "r+"):
                self._opened_to_update(absolute(name))
            else:
                for kind in ("read", "loaded") if mode == "r" else ("wrote",):
                    self._note(kind, absolute(name))

    def _before_safetensors(self, _tensors: Any = None, name: Any = None, *_rest: Any) -> None:
        with suppress(Exception):
            self._note("wrote", absolute(name))

    def on_command(self, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        self._hand_over(arguments, frame, frame and frame.f_locals.get("self"))

    def _hand_over(
        self, arguments: tuple[Any, ...], frame: FrameType | None, process: Any = None
    ) -> handovers.Handover | None:
        """We cannot see into a program that is not Python, so note the paths that it is given."""
        if self._is_ours(frame):
            return None
        words, folder = (arguments[1], arguments[2]) if len(arguments) > 1 else (arguments, None)
        parts, folder = handovers.parts_of(words), absolute(folder or ".")
        is_observed, patterns = handovers.runs_python(parts), []
        for part in parts:
            with suppress(OSError, ValueError):
                pattern = os.path.normpath(os.path.join(folder, handovers.as_a_pattern(part)))
                if not is_observed and self._may_be_written(pattern):
                    patterns.append(pattern)
                if not os.path.isdir(path := os.path.join(folder, part)):
                    self._note("given", path.rstrip("/"))
                elif not is_observed:
                    self._note("listed", f"{path}/")
        if not patterns:
            return None
        handover = handovers.Handover(patterns, lambda path: self._note("changed", path))
        handovers.follow(handover, process if len(arguments) > 1 else None)
        return handover

    def _may_be_written(self, path: str) -> bool:
        """A folder is listed twice for a command, so only the first few commands get that."""
        if not self.ledger or "\0" in path:
            return False
        if not os.path.isdir(path):
            places = self.ledger.places
            # A pattern in the working folder may match links to shared files.
            is_local = is_pattern(path) and places.in_source(path) != path
            is_shared = places.of(path) not in (IGNORED, OUTSIDE) or self.ledger.outside.of(path)
            return is_local or bool(is_shared)
        place = self.ledger.places.of(f"{path}/_")
        is_wanted = place not in (IGNORED, OUTSIDE) and "/" in place.name.lstrip("./")
        self._folders_given += is_wanted
        return is_wanted and self._folders_given <= _MOST_FOLDERS_GIVEN
