"""Digests of long stretches of a log, so that a resume need not decode the rows that it keeps.

Neighbours of a like size are joined. So a log has few zones, and those near its end are small,
which is where a resume cuts.
"""

import msgspec

from dora_like.history.log import Run
from dora_like.history.rows import Number
from dora_like.history.summary import Summary

_FIRST_OFFSET = 1 << 15  # Bytes. A short log needs none, and a baseline changes a log's first rows.
_SMALLEST = 1 << 15
_MOST_NAMES = 256  # With more, the zones would take more room than they save time.


class Zone(msgspec.Struct):
    """Sound rows, with no line between them that the fold heeds."""

    start: int
    end: int
    steps: dict[str, tuple[Number, Number]]  # The lowest and highest step of each metric.
    stepless: set[str]
    summary: Summary

    @property
    def size(self) -> int:
        return self.end - self.start

    def join(self, later: "Zone") -> None:
        self.end, self.stepless = later.end, self.stepless | later.stepless
        for name, (low, high) in later.steps.items():
            self._widen(name, low, high)
        self.summary.join(later.summary)

    def _widen(self, name: str, low: Number, high: Number) -> None:
        known = self.steps.get(name, (low, high))
        self.steps[name] = min(known[0], low), max(known[1], high)


def add(zones: list[Zone], run: Run, offset: int, follows: bool) -> bool:
    """Add a run that ends at this offset. Return True if the last zone now ends with it."""
    names = sum(len(block.columns) for block in run.blocks) if offset > _FIRST_OFFSET else 0
    if not (0 < names <= _MOST_NAMES and run.text and all(one.columns for one in run.blocks)):
        return False
    new = Zone(run.bounds[0], run.bounds[-1], {}, set(), Summary())
    new.summary.add(run)
    for block in run.blocks:
        span = (min(block.steps), max(block.steps)) if block.steps else None
        for name in block.columns:
            new._widen(name, *span) if span else new.stepless.add(name)
    if follows:
        new.start = zones[-1].end
    elif zones and zones[-1].size < _SMALLEST:
        zones.pop()
    zones.append(new)
    while len(zones) > 1 and zones[-2].end == zones[-1].start and _belong_together(*zones[-2:]):
        later = zones.pop()
        zones[-1].join(later)
    return True


def _belong_together(earlier: Zone, later: Zone) -> bool:
    names = len({*earlier.summary.counts, *later.summary.counts})
    return earlier.size < max(2 * later.size, _SMALLEST) and names <= _MOST_NAMES
