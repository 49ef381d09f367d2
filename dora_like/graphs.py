"""Working through pipelines in time that grows with their XPs, and not with their edges.

Siblings share one object that holds their parents, so what follows from it is found once.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from graphlib import TopologicalSorter
from typing import Any, TypeVar

T = TypeVar("T")


def once_each(function: Callable[..., T]) -> Callable[..., T]:
    """Remembers the answer by the identity of the arguments, which hashing would read whole."""
    known: dict[tuple[int, ...], tuple[Any, T]] = {}

    def call(*arguments: Any) -> T:
        key = tuple(map(id, arguments))
        if key not in known:
            known[key] = arguments, function(*arguments)
        return known[key][1]

    return call


def all_parents(families: Iterable[Collection[str]]) -> list[str]:
    distinct = {id(parents): parents for parents in families}
    return list(dict.fromkeys(sig for parents in distinct.values() for sig in parents))


def parents_before_children(parents_of: Mapping[str, Collection[str]]) -> list[str]:
    """The keys of `parents_of`. Raises CycleError, whose cycle also holds numbers."""
    graph: TopologicalSorter[str | int] = TopologicalSorter(dict.fromkeys(parents_of, ()))
    for parents in {id(parents): parents for parents in parents_of.values() if parents}.values():
        graph.add(id(parents), *parents)
    for sig, parents in parents_of.items():
        if parents:
            graph.add(sig, id(parents))
    return [str(node) for node in graph.static_order() if node in parents_of]
