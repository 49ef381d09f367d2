"""Why XPs are stale, in words, and what to do about it."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dora_like.console import cut, plural, printable
from dora_like.graphs import all_parents
from dora_like.identity.messages import some
from dora_like.registry.runs import number_of
from dora_like.shepherd.sheep import Freshness, Sheep
from dora_like.versions.comparing.staleness import MADE, Edit

_MOST_NAMES, _MOST_DETAILS, _LONGEST_NAME = 3, 2, 60
_TRAINED_ON = "trained on after being read"


def stale_fields(sheep: Sheep) -> dict[str, Any]:
    """Return what a row of JSON says of the XP's version."""
    return {
        "version": sheep.version,
        "stale": sheep.is_stale,
        "changed": changed_names([sheep]),
    }


def changed_names(flock: Iterable[Sheep]) -> list[str]:
    """Return the paths and packages that have made these XPs stale."""
    return list(dict.fromkeys(edit.name for sheep in flock for edit in sheep.freshness.changed))


def why_stale(flock: Sequence[Sheep]) -> str:
    """Return one short line, or nothing if no XP is stale."""
    if not (stale := [sheep for sheep in flock if sheep.is_stale]):
        return ""
    subject = f"{plural(len(stale), 'XP')} {'are' if stale[1:] else 'is'} stale"
    listed = {sheep.xp.sig for sheep in stale}
    return f"{subject}: {causes([sheep.freshness for sheep in stale], listed)}"


def causes(marks: Sequence[Freshness], listed: Collection[str] = ()) -> str:
    """Name the commonest edits, then the parents, except stale ones that are `listed` too."""
    edits = sorted(_by_name(marks).items(), key=lambda pair: -pair[1][0])
    made = _outdated_files(marks)
    named = [_with_details(name, details) for name, (_, details) in edits if name not in made]
    older = [_with_details(name, details) for name, (_, details) in edits if name in made]
    trained_on = dict.fromkeys(all_parents(one.trained_on for one in marks))
    rerun = [sig for sig in all_parents(one.rerun for one in marks) if sig not in trained_on]
    unlisted = [sig for sig in all_parents(one.stale_parents for one in marks) if sig not in listed]
    parts = [
        named and f"{some(named, _MOST_NAMES)} changed",
        older and f"older {_makers(marks)} made {some(older, _MOST_NAMES)}",
        rerun and f"{_parents(rerun)} {'were' if rerun[1:] else 'was'} run again",
        trained_on and f"{_parents(list(trained_on))} {_TRAINED_ON}",
        unlisted and f"{_parents(unlisted)} {'are' if unlisted[1:] else 'is'} stale",
    ]
    return printable("; ".join(part for part in parts if part))


def each_cause(mark: Freshness) -> list[str]:
    """Return a line for every cause, with all its details."""
    made, edits = _outdated_files([mark]), []
    for name, (_, details) in _by_name([mark]).items():
        named = f"{name} ({', '.join(details)})" if details else name
        edits.append(
            f"older {_makers([mark])} made {named}" if name in made else f"{named} changed"
        )
    rerun = [
        f"parent {sig} {_TRAINED_ON if sig in mark.trained_on else 'was run again'}"
        for sig in mark.rerun
    ]
    return [*edits, *rerun, *(f"parent {sig} is stale" for sig in mark.stale_parents)]


def way_out(flock: Iterable[Sheep], grid: str = "") -> str:
    """Name the commands that deal with the stale XPs. None can change an earlier run or a copy."""
    stale = [one for one in flock if one.is_stale and one.freshness.own]
    if not (stale := [one for one in stale if number_of(one.xp.sig) is None]):
        return ""
    it = "them" if stale[1:] else "it"
    rerun = f"`xp grid {grid} --where stale=true --rerun`" if grid else "--rerun"
    edited = [one.xp.sig for one in stale if one.freshness.own and one.freshness.own.is_stale]
    sigs = {one.xp.sig for one in stale}
    # An XP stays stale for as long as a parent is.
    parents = [sig for one in stale for sig in one.freshness.stale_parents if sig not in sigs]
    see = "".join(f"See `xp diff {sig}`. " for sig in [*edited, *parents][:1])
    if parents:
        return f"{see}Start with the parent: `xp accept {parents[0]}` keeps it, --rerun redoes it."
    target = stale[0].xp.sig if len(stale) == 1 else grid or "SIG..."
    advice = f"{see}`xp accept {target}` keeps {it}, and {rerun} redoes {it}."
    if made := _outdated_files(one.freshness for one in stale):
        advice += printable(f" Delete {some(made, _MOST_NAMES)} first, or a new run reads it too.")
    return advice


def _outdated_files(marks: Iterable[Freshness]) -> list[str]:
    edits = (edit for one in marks for edit in one.changed)
    return list(dict.fromkeys(edit.name for edit in edits if edit.kind == MADE))


def _makers(marks: Iterable[Freshness]) -> str:
    edits = (edit for one in marks for edit in one.changed if edit.kind == MADE)
    return " and ".join(sorted({"code" if ": " in edit.detail else "data" for edit in edits}))


def stale_notes(flock: Sequence[Sheep], grid: str = "") -> list[str]:
    """Return the lines that go below a table."""
    why = why_stale(flock)
    advice = why and way_out(flock, grid)
    return list(filter(None, [why, advice and f"  {advice}"]))


def _by_name(marks: Iterable[Freshness]) -> dict[str, tuple[int, list[str]]]:
    """Return how many runs each file or package has made stale, and what has changed in it."""
    counts: dict[tuple[Edit, ...], int] = {}
    for one in marks:
        counts[one.changed] = counts.get(one.changed, 0) + 1
    found: dict[str, tuple[int, list[str]]] = {}
    for edits, count in counts.items():
        for name in dict.fromkeys(edit.name for edit in edits):
            before, details = found.get(name, (0, []))
            new = (part for e in edits if e.name == name for part in e.detail.split(", ") if part)
            found[name] = before + count, list(dict.fromkeys([*details, *new]))
    return found


def _with_details(name: str, details: Sequence[str]) -> str:
    name = name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
    short = [cut(detail, _LONGEST_NAME) for detail in details]
    return f"{name} ({some(short, _MOST_DETAILS)})" if details else name


def _parents(sigs: Sequence[str]) -> str:
    return f"parent{'s' * bool(sigs[1:])} {some(sigs, _MOST_DETAILS)}"
