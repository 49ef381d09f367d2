"""The fold's rules for a row that a checkpoint held, and that a kill kept from being pushed."""

from collections.abc import Iterator
from itertools import groupby

from dora_like.history.outline import Part
from dora_like.history.sieve import Range, Rule


def never_pushed(parts: list[Part]) -> Iterator[Range]:
    """A checkpoint's metrics are a lost row only if the program does push such metrics."""
    if restored := {at: names for part in parts for at, names in part.restored.items()}:
        pushed = {name for part in parts for name in (*part.courses, *part.stepless)}
        yield from ((at, at + 1) for at, names in restored.items() if not pushed.issuperset(names))
        if any(part.pushes_first for part in parts):
            yield from ((at, at + 1) for part in parts for at in part.guessed)


def give_steps(rules: dict[int, Rule], parts: list[Part], void: list[Range]) -> None:
    """A checkpoint does not know its row's step. It is the one that the steps around it skip."""
    restored = [
        (at, names[0], part)
        for part in parts
        for at, names in part.restored.items()
        if names and not any(start <= at < end for start, end in void)
    ]
    given: dict[str, set[float]] = {}

    def gap_of(one: tuple[int, str, Part]) -> tuple[str, list[float], list[float]]:
        _, name, own = one
        before, after = set[float](), set[float]()
        for part in parts:
            if (course := part.courses.get(name)) and name not in rules[part.start].stepless:
                steps = {course.first, *course.latest}
                steps |= set() if course.second is None else {course.second}
                (after if part.start > own.begin.mark else before).update(steps)
        later = sorted(step for step in after if not before or step > max(before))
        return name, sorted(before), later[:2]

    for (name, before, after), in_the_gap in groupby(restored, gap_of):
        rows = list(in_the_gap)
        steps = _steps_between(sorted({*before, *given.get(name, ())})[-2:], after, len(rows))
        for (at, _, part), step in zip(rows, steps, strict=False):
            rules[part.start].steps[at] = int(step) if step == int(step) else step
        given.setdefault(name, set()).update(steps)


def _steps_between(before: list[float], after: list[float], count: int) -> list[float]:
    """Return `count` evenly spaced steps, or none if too few are known to tell the spacing."""
    if len(before) == 2 and not (after and before[1] + count * (before[1] - before[0]) >= after[0]):
        start, stride = before[1], before[1] - before[0]
    elif before and after:
        start, stride = before[-1], (after[0] - before[-1]) / (count + 1)
    elif len(after) == 2:
        stride = after[1] - after[0]
        start = after[0] - (count + 1) * stride
    else:
        return []
    return [start + stride * number for number in range(1, count + 1)]
