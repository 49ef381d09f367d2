"""What each key of a space does to the program's config, found by trying its values.

A key may be spelt otherwise in a config, and a choice may be stored otherwise or set many keys.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.comparison import same
from dora_like.identity.schema import Description
from dora_like.search import space
from dora_like.search.records import Defaults, Point

_ABSENT = "xp.absent"


class Probes:
    """Raises if the program refuses a key or a value."""

    def __init__(self, dimensions: space.Space, describe: Callable[[Point], Description]) -> None:
        self._space, start = dimensions, space.first_point(dimensions)
        self.first = describe(start)
        self.defaults = [Defaults(start, self.first.config)]
        self.searched: set[str] = set()  # The keys of a delta that a point gives.
        self._marks: dict[str, list[dict[str, Any]]] = {}  # By key, and then by sample.
        for key, dimension in dimensions.items():
            points = [{**start, key: value} for value in space.samples(dimension)]
            found = [describe(point) for point in points]
            if len(found) > 1 and all(one.arguments == found[0].arguments for one in found):
                raise XPError(f"{key} is excluded from signatures, so all its values are one XP.")
            groups, configs = [one.groups for one in found], [one.config for one in found]
            of_groups, of_configs = _varying(groups), _varying(configs)
            marked, names = (groups, of_groups) if of_groups else (configs, of_configs)
            self._marks[key] = [{name: one.get(name, _ABSENT) for name in names} for one in marked]
            if of_groups or len(of_configs) > 1:  # Each choice brings defaults of its own.
                self.defaults += map(Defaults, points[1:], configs[1:])
            with suppress(XPError):
                found.append(describe({name: start[name] for name in start if name != key}))
            self.searched.update(_varying(dict(one.delta) for one in found))

    def point_of(self, values: Mapping[str, Any]) -> Point | None:
        """The only point that could give a config with these values."""
        point = {}
        for key, dimension in self._space.items():
            marks = self._marks[key]
            if dimension.choices or len(marks) == 1:
                pairs = zip(space.samples(dimension), marks, strict=True)
                fitting = [value for value, mark in pairs if _has(values, mark)]
            else:
                held = (values.get(name) for name in marks[0])
                fitting = [value for value in held if space.in_range(dimension, value)]
            if not fitting:
                return None
            point[key] = fitting[0]
        return point


def _varying(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    first, *others = every = list(mappings)
    names = dict.fromkeys(name for one in every for name in one)
    return [
        name
        for name in names
        if any(not same(first.get(name, _ABSENT), one.get(name, _ABSENT)) for one in others)
    ]


def _has(values: Mapping[str, Any], mark: Mapping[str, Any]) -> bool:
    return all(same(values.get(name, _ABSENT), value) for name, value in mark.items())
