"""The grid's side of `on_done_`: it records the command, and runs it if no job is left to."""

from collections.abc import Sequence

from dora_like import console
from dora_like.errors import XPError
from dora_like.grid.listing import GridListing
from dora_like.grid.roster import GridPart
from dora_like.on_done import command
from dora_like.on_done.command import EndCommand
from dora_like.shepherd.sheep import Sheep


def checked_call(listing: GridListing, text: object) -> EndCommand:
    if not isinstance(text, str) or not text.strip():
        raise XPError(f"on_done_() takes a shell command, such as 'mail -s done me': not {text!r}.")
    return EndCommand(text, str(listing.root))


def part_of(listing: GridListing) -> GridPart:
    return _GridEnd(listing)


class _GridEnd(GridPart):
    def __init__(self, listing: GridListing) -> None:
        self._registry, self._grid = listing.main.registry, listing.name
        calls = listing.calls.get("on_done")
        self._command: EndCommand | None = calls[-1] if calls else None

    def is_recorded(self) -> bool:
        return self._command == command.read(self._registry, self._grid)

    def record(self) -> None:
        command.write(self._registry, self._grid, self._command)

    def conclude(self, flock: Sequence[Sheep]) -> None:
        if not any(sheep.may_change for sheep in flock):
            command.tell_if_done(self._registry, self._grid)
        if self._command and (failure := command.failure(self._registry, self._grid)):
            console.warn(f"the command of on_done_ failed: {console.printable(failure)}")
