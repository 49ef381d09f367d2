"""One call of `launcher.search`, checked before anything is written."""

import json
from typing import Any, NamedTuple, cast

from dora_like.directions import required_direction
from dora_like.early_stop.rungs import StopRule
from dora_like.errors import XPError
from dora_like.grid.listing import GridListing, Template
from dora_like.identity.names import name_of
from dora_like.identity.signature import delta_text, digest
from dora_like.registry.packs import Pack
from dora_like.report.extras import require
from dora_like.search import space
from dora_like.search.probes import Probes
from dora_like.search.records import Search
from dora_like.search.trials import argv_of
from dora_like.shepherd.plan import Feed

_SAMPLERS = ("tpe", "random", "qmc")
_MOST_TRIALS, _MOST_AT_ONCE = 10_000, 1000


class SearchCall(NamedTuple):
    """A search that a grid has listed. `template` is that of its trials, and holds `feed`."""

    search: Search
    probes: Probes
    feed: Feed
    template: Template


def checked_call(
    listing: GridListing, template: Template, given_space: Any, **given: Any
) -> SearchCall:
    """Return the search with no trial yet. It is the same one for as long as its program, bound
    arguments, space, metric and mode are."""
    require("optuna", "search")
    program, bound, extends, pack = template.program, template.argv, template.extends, template.pack
    if given["parallel"] is None:
        given["parallel"] = min(pack.slots * pack.jobs, _MOST_AT_ONCE) if pack else 1
    _check_settings(**given)
    rule = cast(StopRule | None, template.stop_rule)
    given["mode"] = _direction(given["metric"], given["mode"], rule)
    dimensions = space.checked(given_space)

    probes = Probes(
        dimensions,
        lambda point: program.lookup.describe(argv_of(program.main, bound, point), extends),
    )
    others = [pair for pair in probes.first.delta if pair[0] not in probes.searched]
    base = digest(program.lookup.program + delta_text(others))
    shape = {key: vars(dimension) for key, dimension in dimensions.items()}
    name = digest(json.dumps([base, shape, given["metric"], given["mode"]], sort_keys=True))[:12]
    search = Search(
        f"{listing.name}/{name}", base, dimensions, argv=bound, excluded=probes.first.excluded,
        extends=extends, defaults=probes.defaults, label=name_of(others),
        rule=rule, budget=given.pop("trials"),
        **given,
    )  # fmt: skip
    if any(call.search.name == search.name for call in listing.calls.get("search", ())):
        raise XPError("this search is listed twice. Raise the first one's `trials`.")
    feed, pack = Feed(search.name), _pack_for(search.parallel, pack)
    template = _with_one_job(listing, template, dimensions)
    return SearchCall(search, probes, feed, template._replace(pack=pack, feed=feed))


def _with_one_job(listing: GridListing, template: Template, dimensions: space.Space) -> Template:
    """Settle the Slurm settings. Any job may run any trial, so a choice cannot have its own."""
    main, bound = template.program.main, template.argv
    first = {key: one.choices[0] if one.choices else one.low for key, one in dimensions.items()}
    slurm = listing.slurm_of(template, argv_of(main, bound, first))
    for key, dimension in dimensions.items():
        for choice in dimension.choices[1:]:
            own = listing.slurm_of(template, argv_of(main, bound, {**first, key: choice}))
            if differing := [name for name, v in vars(own).items() if v != vars(slurm)[name]]:
                raise XPError(
                    f"{key}={first[key]} and {key}={choice} have different Slurm settings "
                    f"({', '.join(differing)}), and trials share their jobs.\nSet those with "
                    "`launcher.slurm(...)`, or make one search for each."
                )
    return template._replace(slurm=slurm, fixed=frozenset(vars(slurm)))


def _direction(metric: str, mode: str | None, rule: StopRule | None) -> str:
    if not rule or rule.metric != metric:
        return required_direction(metric, mode)
    if (found := required_direction(metric, mode or rule.mode)) != rule.mode:
        raise XPError(
            f"mode={mode!r} contradicts early stopping, which has mode={rule.mode!r} for {metric}."
        )
    return found


def _check_settings(**given: Any) -> None:
    def is_count(key: str, least: int, most: int) -> tuple[str, str, bool]:
        fine = type(given[key]) is int and least <= given[key] <= most
        return key, f"a whole number from {least} to {most:,}", fine

    metric = given["metric"]
    for key, wanted, fine in (
        ("metric", "a metric's dotted name", isinstance(metric, str) and bool(metric)),
        ("sampler", "'tpe', 'random' or 'qmc' (quasi-random)", given["sampler"] in _SAMPLERS),
        is_count("trials", 1, _MOST_TRIALS),
        is_count("parallel", 1, _MOST_AT_ONCE),
        is_count("seed", 0, 2**32 - 1),
    ):
        if not fine:
            raise XPError(f"{key}={given[key]!r} must be {wanted}.")


def _pack_for(parallel: int, asked: Pack | None) -> Pack:
    """Return the fewest jobs that run this many trials at once."""
    if asked is None:
        return Pack(1, parallel)
    if parallel > asked.slots * asked.jobs:
        raise XPError(
            f"parallel={parallel} is more than the pack's {asked.slots * asked.jobs} slots."
        )
    return Pack(asked.slots, asked.size(parallel))
