"""From a grid's function to the XPs that it wants. Nothing is written or cancelled."""

from pathlib import Path

from dora_like import console
from dora_like.conf import SlurmConfig, SubmitRules
from dora_like.console import plural
from dora_like.early_stop import rungs
from dora_like.errors import XPError
from dora_like.graphs import all_parents, once_each
from dora_like.grid import patterns
from dora_like.grid.explorer import Explorer
from dora_like.grid.flags import RunGridArgs, opens_a_row
from dora_like.grid.launcher import Launcher
from dora_like.grid.listing import Listing
from dora_like.grid.record import GridRecord, checksums
from dora_like.grid.searches import Searches
from dora_like.grid.submission import Submission
from dora_like.identity import messages
from dora_like.identity.lookup import Lookup
from dora_like.on_done import command as on_done
from dora_like.programs.main import DecoratedMain
from dora_like.registry import grids
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.report import entries
from dora_like.report.filters import filtered
from dora_like.report.keys import Keys
from dora_like.runtime.xp import read_xp
from dora_like.shepherd.plan import Wanted, parents_first
from dora_like.shepherd.restart import restart_of


def read(
    main: DecoratedMain,
    explorer: Explorer,
    name: str,
    rules: SubmitRules,
    slurm: SlurmConfig | None,
    args: RunGridArgs,
    root: Path,
) -> Submission:
    before = grids.read_grid(main.registry, name)
    lookup = main.lookup(args.on_drift, before.found)
    listing = Listing(name, main, lookup, (slurm or main.get_slurm_config()).checked(), root)
    with console.Progress("Running the grid file"):
        explorer(Launcher(listing))
    listing.look_up()
    searches = Searches(main.registry, listing, name)
    if not (args.cancel or args.patterns or args.where or opens_a_row(args)):
        lookup.check()
        every_xp_again = SubmitRules(retry=True, replace=True, replace_done=True)
        searches.advance(every_xp_again if restart_of(args) else rules)
    if restart_of(args) or not args.cancel:  # Drift must not keep anyone from stopping jobs.
        lookup.check()
    listed = list(listing.wanted.values())
    _complete_parents(main.registry, listing)
    wanted, dropped = _selected(main.registry, lookup, listed, _dropped(listing, before), args)
    if not wanted and (args.patterns or args.where):
        console.warn(f"no XP of {name} matches {' '.join([*args.patterns, *args.where])}.")
    brackets = [bracket for bracket in listing.brackets if bracket.sigs]
    if not opens_a_row(args):
        _warn_if_nothing_stops(main.registry, listing, brackets)
    when_done = on_done.EndCommand(listing.on_done, str(root)) if listing.on_done else None
    record = GridRecord(
        main.registry, name, before, brackets, searches, when_done, lookup.found, checksums(wanted)
    )
    return Submission(
        main, lookup, root, listed, wanted, name=name, backend=args.backend or "",
        git_save=args.git_save, record=record, dropped=dropped,
    )  # fmt: skip


def _complete_parents(registry: Registry, listing: Listing) -> None:
    """Give each its whole signature, and refuse a cycle."""
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}

    @once_each
    def in_full(parents: tuple[str, ...]) -> tuple[str, ...]:
        sigs = tuple(sorted({_parent(registry, listing, sig) for sig in parents}))
        return shared.setdefault(sigs, sigs)

    for one in listing.wanted.values():
        one.parents = in_full(one.parents)
    parents_first(list(listing.wanted.values()))


def _parent(registry: Registry, listing: Listing, sig: str) -> str:
    try:
        return sig if sig in listing.wanted else registry.find(sig)
    except NoSuchXP as error:
        raise XPError(f"after({sig!r}) names a parent that nothing will run: {error}") from None


def _dropped(listing: Listing, before: grids.Grid) -> list[str]:
    needed = {*listing.wanted, *all_parents(one.parents for one in listing.wanted.values())}
    dropped = [sig for sig in dict.fromkeys([*before.sigs, *before.dropped]) if sig not in needed]
    if dropped and not before.found and (fresh := listing.wanted.keys() - before.sigs):
        console.warn(
            f"{listing.name} no longer lists {messages.some(dropped)}, and now lists "
            f"{messages.some(sorted(fresh))}. If Dora ran it last and you have changed nothing, "
            "Dora misread a launcher's value: docs/moving-from-dora.md says how to keep its XPs."
        )
    return dropped


def _selected(
    registry: Registry, lookup: Lookup, listed: list[Wanted], dropped: list[str], args: RunGridArgs
) -> tuple[list[Wanted], list[str]]:
    """What the patterns and filters leave of each."""
    wanted, declared, stored = listed, lookup.declared, lookup.all_declared()
    if args.patterns:
        deltas = [list(declared.translated(dict(one.xp.delta)).items()) for one in listed]
        wanted = [listed[row] for row in patterns.select(deltas, args.patterns)]
        dropped = [sig for sig in dropped if _matches(registry, sig, args.patterns)]
    if args.where:
        rows = entries.of_xps(registry, [one.xp for one in listed], stored, lookup.staged.config)
        kept = {row.sig for row in filtered(rows, Keys(rows), args.where)}
        wanted, dropped = [one for one in wanted if one.xp.sig in kept], []
    return wanted, dropped


def _matches(registry: Registry, sig: str, wanted: list[str]) -> bool:
    try:
        delta = read_xp(registry, sig).delta
    except XPError:
        return False
    return patterns.matches(delta, wanted) and not any(map(str.isdecimal, wanted))


def _warn_if_nothing_stops(
    registry: Registry, listing: Listing, brackets: list[rungs.Bracket]
) -> None:
    if any(len(one.sigs) == 1 and not listing.wanted[one.sigs[0]].feed for one in brackets):
        console.warn(
            "an early-stopping rule covers only one XP, so stops nothing. Each call starts a new\n"
            "comparison: make it once, outside the loop."
        )
    ruled = {sig for bracket in brackets for sig in bracket.sigs}
    for name in sorted(set(grids.names(registry)) - {listing.name}) if ruled else ():
        shared = ruled.intersection(grids.linked(registry, name))
        for bracket in rungs.read_brackets(registry, name) if shared else ():
            shared -= set(bracket.sigs)
        if shared:
            count = plural(len(shared), "XP")
            console.warn(f"{count} will not stop early: the grid {name} has no rule for them.")
