"""What the fold needs to know of one log. It stays small, however many rows the log has."""

from collections.abc import Sequence
from itertools import pairwise
from operator import le
from typing import Any

import msgspec

from dora_like.history import log, zones
from dora_like.history.log import Begin, Control, Run
from dora_like.history.rows import Block, Number, by_name
from dora_like.history.zones import Zone
from dora_like.registry.history_files import LogName


class Course(msgspec.Struct, array_like=True):
    """The steps at which one part of a log reports one metric."""

    first: Number
    first_at: int  # The position of that row.
    first_value: Any  # The newest value at that step.
    repeats: int = 0  # How many values that step has.
    second: Number | None = None  # The next higher step.
    second_at: int = 0
    highest: Number = 0
    latest: list[Number] = []  # The last two steps.
    has_fallen: bool = False  # By itself, that may be a last score of the best model at its step.
    goes_back: bool = False  # It has fallen and risen again, so it counts anew.


class Part(msgspec.Struct):
    """The lines from one `Begin` to the next."""

    start: int
    begin: Begin
    continues: bool = False
    courses: dict[str, Course] = {}
    stepless: set[str] = set()
    restored: dict[int, list[str]] = {}  # The metrics of each such row, by its position.
    guessed: list[int] = []  # The positions of those that were restored on a guess.
    pushes_first: bool = False

    @property
    def names(self) -> set[str]:
        return {*self.courses, *self.stepless, *(n for one in self.restored.values() for n in one)}


class Outline(msgspec.Struct):
    log: LogName
    end: int = 0  # The offset up to which the log was outlined.
    parts: list[Part] = []
    drops: list[tuple[int, int, int]] = []  # The position of each `Drop`, its start and its end.
    evaluates: bool = False
    has_rows: bool = False  # A restored row does not count.
    names: dict[str, str] = {}
    noted: dict[str, Any] = {}
    restores_next: bool = False
    zones: list[Zone] = []
    is_in_a_zone: bool = False

    def add(self, end: int, entry: Run | Control) -> None:
        at, self.end = log.position(self.log.number, self.end), end
        if isinstance(entry, Begin) or not self.parts:
            self.parts.append(Part(at, entry if isinstance(entry, Begin) else Begin("loaded")))
        part = self.parts[-1]
        match entry:
            case Run():
                self._add_rows(part, entry)
            case log.Continues():
                part.continues = True
            case log.Restored(is_a_guess=True):
                part.guessed.append(log.position(self.log.number, end))
            case log.PushesFirst():
                part.pushes_first = True
            case log.Drop():
                self.drops.append((at, entry.start, entry.end))
                for course in part.courses.values():  # The dropped steps may come again.
                    course.latest, course.has_fallen = [], False
            case log.Role():
                self.evaluates = entry.evaluates
            case log.Renames():
                self.names.update(entry.names)
            case log.Note(lasts=True):
                self.noted.update(entry.content)
        if isinstance(entry, Run) and not self.restores_next:
            self.is_in_a_zone = zones.add(self.zones, entry, end, self.is_in_a_zone)
        elif not isinstance(entry, log.Snapshot | log.Note):
            self.is_in_a_zone = False
        self.restores_next = isinstance(entry, log.Restored)

    def _add_rows(self, part: Part, run: Run) -> None:
        if self.restores_next:
            part.restored[run.bounds[0]] = list(run.blocks[0].columns)
            run = Run(run.log, run.bounds[1:], run.rows[1:], run.steps[1:])
        self.has_rows |= bool(run.rows)
        for block in run.blocks:
            part.stepless.update(() if block.steps else block.columns)
        stepped = [block for block in run.blocks if block.steps]
        # The metrics of one block share their steps, so those are examined once.
        orders: dict[tuple[int, ...], tuple[Sequence[int], list[float], bool]] = {}
        for name, blocks in by_name(stepped).items():
            if (key := tuple(map(id, blocks))) not in orders:
                indexes = blocks[0].indexes if len(blocks) == 1 else _merged(blocks)
                steps: Any = (
                    blocks[0].steps if len(blocks) == 1 else [run.steps[n] for n in indexes]
                )
                orders[key] = indexes, steps, all(map(le, steps, steps[1:]))
            indexes, steps, rises = orders[key]
            course = part.courses.get(name)
            if course is None:
                at = run.bounds[indexes[0]]
                course = part.courses[name] = Course(steps[0], at, None, highest=steps[0])
            if course.second is None and not course.has_fallen:
                _note_beginning(course, name, blocks, indexes, run)
            falls = not rises or bool(course.latest and steps[0] < course.latest[-1])
            if (falls or course.has_fallen) and not course.goes_back:
                for before, step in pairwise([*course.latest[-1:], *steps]):
                    course.goes_back |= course.has_fallen and step > before
                    course.has_fallen |= step < before
            course.highest = max(course.highest, steps[-1] if rises else max(steps))
            course.latest = [*course.latest, *steps[-2:]][-2:]


def _merged(blocks: list[Block]) -> list[int]:
    return sorted(index for block in blocks for index in block.indexes)


def _note_beginning(
    course: Course, name: str, blocks: list[Block], indexes: Sequence[int], run: Run
) -> None:
    newest = None
    for index in indexes:
        if (step := run.steps[index]) != course.first:
            if step is not None and step > course.first:
                course.second, course.second_at = step, run.bounds[index]
            break
        course.repeats, newest = course.repeats + 1, index
    for block in blocks:
        if newest is not None and newest in block.indexes:
            course.first_value = block.columns[name][block.indexes.index(newest)]
