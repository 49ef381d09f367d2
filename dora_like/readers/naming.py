"""A metric's name: its tag, and its folder too where two folders have the same tag.

A new attempt often logs in a new folder, such as version_1 or one named for the time. That one
goes on from the old one. Two folders that one attempt writes are different things.
"""

import re
from dataclasses import dataclass, field

_OF_ONE_START = re.compile(r"^version_\d+$|(\d\D*){5}")  # Five digits are a time or a job's id.
_OF_HPARAMS = re.compile(r"\d{10}\.\d+$")  # The folder that `add_hparams` makes.


@dataclass
class Metric:
    tag: str
    folder: str
    kind: str
    attempt: str  # The last that reported it.
    label: list[str] = field(default_factory=list)  # The parts of `folder` that are in its name.
    stream: int = 0  # The newest that reported it: see `Cursor`.
    reached: float | None = None  # Its last step.
    goes_back: bool = False  # Its step counts within an epoch, say, so cannot tell what is old.

    def note(self, step: float | None) -> None:
        if step is not None:
            self.goes_back |= self.reached is not None and step < self.reached
            self.reached = step

    def has_passed(self, step: float) -> bool:
        return self.reached is not None and self.reached >= step and not self.goes_back

    @property
    def name(self) -> str:
        return ".".join([*self.label, self.tag])


def metric_for(new: Metric, known: list[Metric]) -> Metric | None:
    """One of `known`, the metrics with this tag, which it may add to and relabel. None if another
    kind of file has the tag already, as when a program has two loggers."""
    if any(one.kind != new.kind for one in known):
        return None
    parts = new.folder.split("/")
    same = [one for one in known if one.folder == new.folder] or [
        one
        for one in known
        if one.attempt != new.attempt
        and _lasting(one) == _lasting(new)
        and {*one.label} <= {*parts}
    ]
    if same:
        return same[0]
    known.append(new)
    lasting = [_lasting(one) for one in known]
    tells_apart = len(set(map(tuple, lasting))) == len(known)
    paths = lasting if tells_apart else [one.folder.split("/") for one in known]
    for one, path in zip(known, paths, strict=True):
        own = [part for part in path if part and not all(part in other for other in paths)]
        one.label = one.label or [_OF_HPARAMS.sub("hparams", part) for part in own]
    if sum(one.name == new.name for one in known) > 1:
        new.label = parts
    return new


def _lasting(metric: Metric) -> list[str]:
    return [part for part in metric.folder.split("/") if not _OF_ONE_START.search(part)]
