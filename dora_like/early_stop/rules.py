"""The grid's side of early stopping: `launcher.early_stop_`, and the record of its rules."""

from collections.abc import Container

from dora_like import console
from dora_like.console import plural
from dora_like.directions import required_direction
from dora_like.early_stop import rungs
from dora_like.early_stop.rungs import Bracket, StopRule
from dora_like.errors import did_you_mean
from dora_like.grid.listing import GridListing
from dora_like.grid.roster import GridPart
from dora_like.history.summary import Summary
from dora_like.registry import grids
from dora_like.registry.store import Registry


def checked_call(
    listing: GridListing, metric: str, mode: str | None, grace: int, factor: int, count: str
) -> StopRule:
    """Each call starts a new comparison, so it returns a new object even for an equal rule."""
    mode, is_auto = required_direction(metric, mode), count == "auto"
    return StopRule(metric, mode, grace, factor, "rows" if is_auto else count, is_auto)


def part_of(listing: GridListing) -> GridPart:
    return _GridRules(listing)


class _GridRules(GridPart):
    def __init__(self, listing: GridListing) -> None:
        self._registry, self._listing = listing.main.registry, listing

    def _brackets(self) -> list[Bracket]:
        """Work them out each time, since a search may have listed more trials."""
        by_call = {
            id(rule): Bracket(rule, []) for rule in self._listing.calls.get("early_stop", ())
        }
        for sig, one in self._listing.wanted.items():
            if one.stop_rule:
                by_call[id(one.stop_rule)].sigs.append(sig)
        return [bracket for bracket in by_call.values() if bracket.sigs]

    def is_recorded(self) -> bool:
        return self._brackets() == rungs.read_brackets(self._registry, self._listing.name)

    def record(self) -> None:
        rungs.write_brackets(self._registry, self._listing.name, self._brackets())

    def warn(self) -> None:
        registry, listing, brackets = self._registry, self._listing, self._brackets()
        if any(len(one.sigs) == 1 and not listing.wanted[one.sigs[0]].feed for one in brackets):
            console.warn(
                "an early-stopping rule covers only one XP, so stops nothing. Each call starts a "
                "new\ncomparison: make it once, outside the loop."
            )
        ruled = {sig for bracket in brackets for sig in bracket.sigs}
        for name in sorted(set(grids.names(registry)) - {listing.name}) if ruled else ():
            shared = ruled.intersection(grids.linked(registry, name))
            for bracket in rungs.read_brackets(registry, name) if shared else ():
                shared -= set(bracket.sigs)
            if shared:
                count = plural(len(shared), "XP")
                console.warn(f"{count} will not stop early: the grid {name} has no rule for them.")


def problem_with(rule: StopRule, summary: Summary) -> str:
    """Return the table's warning for an XP that does not report the rule's metric, if any."""
    if summary.rows < rule.grace or rule.metric in summary.last:
        return ""
    advice = did_you_mean(rule.metric, summary.last)
    return f"early stopping has not seen {rule.metric}, so stops nothing.{advice}"


def modes(registry: Registry, grid: str, sigs: Container[str]) -> list[tuple[str, str]]:
    """Return the metric and the mode of the grid's rules that cover any of these XPs."""
    brackets = rungs.read_brackets(registry, grid)
    covering = (one.rule for one in brackets if any(sig in sigs for sig in one.sigs))
    return [(rule.metric, rule.mode) for rule in covering]
