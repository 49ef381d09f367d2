"""One callback for each training framework. Each works under a decorated `main`, and in a script
that a grid runs as a command. Outside an XP it does nothing."""

from pathlib import Path

from dora_like import distrib
from dora_like.errors import XPError

_claimed: set[Path] = set()


def _check_world_size(seen: int, advice: str) -> None:
    if seen < (started := distrib.get_distrib_spec().world_size):
        raise XPError(f"{started} ranks were started, and the trainer sees {seen}. {advice}")


def _claim(folder: Path, advice: str) -> None:
    """Counting the trainings would not do: a program that starts again may skip some."""
    if folder in _claimed:
        raise XPError(f"a second training would resume from the first one's {folder}. {advice}")
    _claimed.add(folder)
