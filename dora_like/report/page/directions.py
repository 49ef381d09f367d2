"""Whether a lower or a higher value of each metric is better."""

from collections.abc import Iterable, Mapping, Sequence

from dora_like.directions import direction_in_name
from dora_like.registry import grids, rungs
from dora_like.registry.store import Registry
from dora_like.report.entries import Entry
from dora_like.report.query import Found


def directions(found: Found, metrics: Sequence[str], declared: Mapping[str, str]) -> list[str]:
    """ "min", "max", or "" if nothing says. What users declared comes before a metric's name, and
    that before `--sort`, which may as well ask for the worst XPs first."""
    query, order = found.query, found.order
    asked = {order.name: "max" if query.reverse else "min"} if order and order.is_metric else {}
    return [
        declared.get(name) or direction_in_name(name) or asked.get(name, "") for name in metrics
    ]


def of_stop_rules(registries: Iterable[Registry], entries: Sequence[Entry]) -> dict[str, str]:
    sigs = {entry.sig for entry in entries}
    return {
        bracket.rule.metric: bracket.rule.mode
        for registry in registries
        for grid in grids.names(registry)
        for bracket in rungs.read_brackets(registry, grid)
        if not sigs.isdisjoint(bracket.sigs)
    }
