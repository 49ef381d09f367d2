"""A metric's name: its tag, and its folder too where two folders have the same tag.

A new attempt often logs in a new folder, such as version_1, PPO_2 or one named for the time. That
one goes on from the old one. Two folders that one attempt writes are different things.
"""

import re
from dataclasses import dataclass, field

_OF_ONE_START = re.compile(r"^version_\d+$|(\d\D*){5}")  # Five digits are a time or a job's id.
_OF_HPARAMS = re.compile(r"\d{10}\.\d+$")  # The folder that `add_hparams` makes.
_NUMBERED = re.compile(r"(.*?[^\W\d_])[-_]?(\d*)")
# Folders with these names are numbered by what they hold, and not by the start that wrote them.
_KINDS_OF_WORK = re.compile(
    r"(fold|cv|seed|split|task|rank|worker|stage|phase|round|trial|member|model|client|agent|layer"
    r"|level|part|shard|dataset|env|rep|repeat|replica|gpu|node)$",
    re.IGNORECASE,
)


@dataclass
class Metric:
    tag: str
    folder: str  # If a pattern matches several tables, the file's name counts as a folder too.
    kind: str
    attempt: str  # The last that reported it.
    source: str = ""  # The file that did.
    key: str = ""  # Its name in the logs, which stays the same when `name` changes.
    label: list[str] = field(default_factory=list)  # The parts of `folder` that are in its name.
    stream: int = 0  # The newest that reported it: see `Cursor`.
    is_trainings: bool = True

    @property
    def name(self) -> str:
        return ".".join([*self.label, self.tag])


def metric_for(new: Metric, known: list[Metric]) -> Metric | None:
    """Return one of `known`, the metrics with this tag, which it may add to and relabel.

    Return None if another kind of file has the tag already, as when a program has two loggers.
    """
    if any(one.kind != new.kind for one in known):
        return None
    parts = new.folder.split("/")
    same = [one for one in known if one.folder == new.folder or one.source == new.source] or [
        one
        for one in known
        if one.attempt != new.attempt and {*one.label} <= {*parts} and _goes_on(one, new)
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


def _goes_on(old: Metric, new: Metric) -> bool:
    """Return True if the two folders differ only in what a new start changes."""
    before, now = _lasting(old), _lasting(new)
    if not old.source and old.folder == new.source.rpartition("/")[0]:
        return True  # Its file is not on record.
    return len(before) == len(now) and all(map(_is_same_or_next, before, now))


def _is_same_or_next(old: str, new: str) -> bool:
    """Stable-Baselines3 starts again in PPO_2 after PPO_1, and YOLO in exp2 after exp."""
    before, now = _NUMBERED.fullmatch(old), _NUMBERED.fullmatch(new)
    if old == new or not (before and now) or before[1] != now[1] or _KINDS_OF_WORK.search(now[1]):
        return old == new
    return int(now[2] or 0) > int(before[2] or 0)
