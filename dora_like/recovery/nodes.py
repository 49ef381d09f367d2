"""The nodes that XPs have failed on for the node's own fault. One that fails two is avoided."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dora_like.registry import disk, files
from dora_like.registry.store import Registry

MOST_NODES = 3  # The same failure on so many is the program's.
_AVOIDED_FOR = 24 * 3600
_ENOUGH_XPS = 2


@dataclass
class _Mark:
    reason: str
    time: float

    @property
    def kind(self) -> str:
        return re.sub(r"^rank \d+ on \S+|\d+", "", self.reason)


def mark(registry: Registry, node: str, sig: str, reason: str) -> None:
    files.write_record(
        f"{registry.blamed_nodes}/{node}/{sig}.json", vars(_Mark(reason, time.time()))
    )


def acquit(registry: Registry, node: str, sig: str) -> None:
    """The XP fails so on other nodes too."""
    with suppress(OSError):
        Path(f"{registry.blamed_nodes}/{node}/{sig}.json").unlink()


def avoided(registry: Registry) -> dict[str, str]:
    """Each with its latest failure."""
    recent, top = dict[str, list[_Mark]](), registry.blamed_nodes
    seen_on: dict[str, set[str]] = {}
    for node in sorted(files.list_folder(top)):
        for name in files.list_folder(f"{top}/{node}"):
            one = files.read_if_sound(_Mark, f"{top}/{node}/{name}")
            if one and time.time() - one.time < _AVOIDED_FOR:
                recent.setdefault(node, []).append(one)
                seen_on.setdefault(one.kind, set()).add(node)
    own = {
        n: [m for m in marks if len(seen_on[m.kind]) < MOST_NODES] for n, marks in recent.items()
    }
    return {
        node: max(marks, key=lambda one: one.time).reason
        for node, marks in own.items()
        if len(marks) >= _ENOUGH_XPS
    }


def blamed_by(registry: Registry, sigs: Iterable[str]) -> list[str]:
    names, top = {f"{sig}.json" for sig in sigs}, registry.blamed_nodes
    return [
        node for node in files.list_folder(top) if names & {*files.list_folder(f"{top}/{node}")}
    ]


def forget(registry: Registry) -> None:
    disk.remove_tree(registry.blamed_nodes)
