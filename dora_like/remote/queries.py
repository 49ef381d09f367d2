"""The XPs of a query: this registry's, and those that were pulled from remotes.

A pulled XP has the state of its pull. Neither Slurm nor any process here is asked about it.
"""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dora_like import console
from dora_like.history.reader import History
from dora_like.registry import files, grids, records
from dora_like.registry.runs import NoSuchRun, number_of, sig_of
from dora_like.registry.states import State
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.remote.copies import LOCAL, Copy, Pulled, Seen, copies_in
from dora_like.report import entries
from dora_like.report.entries import Catalog, Entry
from dora_like.report.targets import is_grid, select_runs
from dora_like.shepherd.sheep import Freshness

_NO_RECORD = Pulled(0, Seen(State.UNKNOWN, "the record of its pull is damaged. Pull it again"))


def load(registry: Registry, targets: Sequence[str] = ()) -> list[Entry]:
    """Once a remote's XP is in a list, each of its XPs has the argument `remote`."""
    if not (copies := copies_in(registry)):
        return entries.load(registry, targets)
    own_targets = [target for target in targets if _has(registry, target)]
    their_targets = {copy: [target for target in targets if _has(copy, target)] for copy in copies}
    for unknown in set(targets).difference(own_targets, *their_targets.values()):
        # This raises. A registry that has the XP can say which of its runs exist.
        holders = (one for one in (registry, *copies) if _has(one, sig_of(unknown)))
        select_runs(next(holders, registry), [unknown])
    local = entries.load(registry, own_targets) if own_targets or not targets else []
    by_copy = {
        copy: _read(copy, named) for copy, named in their_targets.items() if named or not targets
    }
    if not any(by_copy.values()):
        return local
    found = [*local, *(entry for some in by_copy.values() for entry in some)]
    counts, key = Counter(entry.sig for entry in found), entries.unused_key(found, "remote")
    for entry in local:
        entry.delta = {key: LOCAL, **entry.delta}
    for copy, some in by_copy.items():
        for entry in some:
            entry.delta = {key: copy.remote, **entry.delta}
            if counts[entry.sig] > 1:
                entry.suffix = f"@{copy.remote}"
    return found


def marks_of(copy: Copy, sigs: Sequence[str]) -> dict[str, Freshness]:
    """Return the stale marks that these XPs had when they were pulled."""
    return {sig: Freshness(**vars((copy.pulled(sig) or _NO_RECORD).seen.marks)) for sig in sigs}


def _has(registry: Registry, target: str) -> bool:
    if number_of(target) is not None:
        with suppress(NoSuchRun):
            return _has(registry, sig_of(target)) and bool(select_runs(registry, [target]))
        return False
    if is_grid(registry, target):
        return target in grids.names(registry)
    try:
        return bool(registry.find(target))
    except NoSuchXP:
        return False


def _read(one: Copy, targets: Sequence[str]) -> list[Entry]:
    present = one.sigs()
    sigs = select_runs(one, targets) if targets else present
    if absent := {sig for sig in sigs if number_of(sig) is None}.difference(present):
        console.warn(
            f"{console.plural(len(absent), 'XP')} of this list on {one.remote} was never pulled. "
            f"`xp pull {one.remote}` brings all."
        )
    declared, catalog = records.read_declarations(one), Catalog(one)
    unended: list[float] = []  # When each XP that may have changed since was pulled.

    def read(sig: str) -> Entry:
        xp, problem = entries.read_any_xp(one, sig)
        record, history = one.pulled(sig) or _NO_RECORD, History(xp.history)
        sheep, summary = record.seen.sheep(xp), history.summary()
        delta = declared.of(xp.origin.program).translated(dict(xp.delta))
        catalog.labels.tags[sig], catalog.labels.notes[sig] = record.tags, record.note
        if record.time and sheep.may_change:
            unended.append(record.time)
        return Entry(
            one, sheep, summary, summary.last, delta,
            problem or history.problem or catalog.problem, declared,
            partial(records.read_config, one), catalog,
        )  # fmt: skip

    sigs = [sig for sig in sigs if sig not in absent]
    found = console.tracked(f"Reading {one.remote}", read, sigs, files.overlapped)
    _say_if_unended(one, unended)
    return found


def _say_if_unended(one: Copy, times: Sequence[float]) -> None:
    if times:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(min(times)))
        console.say(
            f"{console.plural(len(times), 'XP')} on {one.remote} had not ended at the pull of "
            f"{when}. `xp pull {one.remote}` updates the copy."
        )
