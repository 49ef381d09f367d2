"""Declaring that the changes so far are harmless to some runs.

An acceptance stores today's form of all that a run used, as one more version that is as good as its
own. So a later edit is still caught, and a revert to either version marks nothing.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

from dora_like.errors import XPError
from dora_like.registry import accepted, files, used
from dora_like.registry.runs import sig_of
from dora_like.registry.used import Used
from dora_like.runtime.xp import XP
from dora_like.versions import contents
from dora_like.versions.comparing import syntax
from dora_like.versions.comparing.references import Reference, References
from dora_like.versions.comparing.staleness import RunVersion, Versions
from dora_like.versions.comparing.today import Checkout
from dora_like.versions.comparing.usage import Ingredient
from dora_like.versions.contents import MISSING
from dora_like.versions.startup.fingerprints import matches


@dataclass
class EntryPoints:
    """Where an XP's program would begin today. A path is absolute, or starts from the root."""

    modules: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # What its config names, and its `inputs`.
    words: list[str] = field(default_factory=list)  # Its values. Some may name a definition.
    hydra: list[tuple[str, str]] = field(default_factory=list)


class VariableValue(NamedTuple):
    name: str
    value: str | None


def other_settings(
    runs: Sequence[RunVersion], peers: Sequence[RunVersion]
) -> dict[RunVersion, list[VariableValue]]:
    """Return, for each run, the values of variables by which some of its peers conflict with it."""
    readers: dict[VariableValue, dict[tuple[str, ...], RunVersion]] = {}
    for peer in peers:
        for pair in (pair for one in peer.own for pair in one.record.variables.items()):
            accepted_as = tuple(peer.acceptance.used if peer.acceptance else ())
            readers.setdefault(VariableValue(*pair), {}).setdefault(accepted_as, peer)
    found: dict[RunVersion, list[VariableValue]] = {}
    for setting, some in readers.items():
        item = Ingredient(setting.name, is_variable=True)
        for run in runs:
            if any(run.disagreements(peer, item) for peer in some.values()):
                found.setdefault(run, []).append(setting)
    return found


def accept(
    runs: Sequence[RunVersion], root: files.PathLike, find: Callable[[XP], EntryPoints],
    variables: Mapping[RunVersion, Sequence[VariableValue]] = MappingProxyType({}),
) -> None:  # fmt: skip
    """Accept the project as these runs of one registry have been compared with it.

    A run with no record is of the project at `root`. `find` may import the program, so it is asked
    only where the records do not say enough. `variables` has the values that are as good as a
    run's own.
    """
    registry, new = runs[0].versions.registry, {}
    here = Checkout(registry, os.fspath(root))
    today_in = cache(lambda versions, checkout: _Today(versions, checkout, runs, find))
    store_setting = cache(lambda one: used.store(registry.dir, Used(variables=dict([one]))))
    for run in runs:
        today = today_in(run.versions, here if run.is_unknown else run.usages[-1].checkout)
        equals = [store_setting(one) for one in variables.get(run, ())]
        new[sig_of(run.sig), run.began] = [*run.digests, *equals, today.digest_for(run)]
    if not all(used.is_stored(digests[-1]) for digests in new.values()):
        raise files.CannotWrite(f"cannot write in {registry.dir}. Nothing was accepted.")
    for run in runs:
        run.versions.made.accept(run.own)
    accepted.add(registry, new)


class _Today:
    """Makes the record of what a run would use if it ran now."""

    def __init__(
        self, versions: Versions, checkout: Checkout, runs: Sequence[RunVersion],
        find: Callable[[XP], EntryPoints],
    ) -> None:  # fmt: skip
        self._versions, self._checkout, self._find = versions, checkout, find
        sites = {
            place for run in runs for one in run.usages for place in one.record.places.values()
        }
        self._references = References(versions.registry, checkout, sorted(sites))
        self._keep_text, self._stored = cache(contents.keep_text), dict[str, str]()
        self._gained = cache(self._gained_by)

    def digest_for(self, run: RunVersion) -> str:
        record = self._refreshed(run)
        changed = {edit.name for edit in run.changed}
        wanted: set[Reference] = set()
        for usage in run.usages:
            for name in changed & usage.record.files.keys():
                old = self._versions.reach.text(usage, name, usage.record.files[name])
                wanted |= self._gained(name, old)
        if run.is_unknown:
            wanted |= self._from_scratch(run.xp, record)
        elif any(path in changed for path, _ in record.hydra):
            wanted |= self._add_hydra(self._find(run.xp).hydra, record)
        for one in sorted(self._references.closure(wanted, map(Reference, record.files))):
            self._add(one, record)
        record.inputs.sort()
        if (key := repr(record)) not in self._stored:
            for name, fingerprint in record.files.items():
                self._keep_text(self._versions.registry, self._checkout.path(name), fingerprint)
            self._stored[key] = used.store(self._versions.registry.dir, record)
        return self._stored[key]

    def _refreshed(self, run: RunVersion) -> Used:
        """What cannot be seen from here stays as the run's last attempt found it."""
        today = Used()
        for record in (usage.record for usage in run.usages):
            for name in record.files:
                today.files[name] = (
                    self._checkout.fingerprint(name) or record.fingerprints(name)[-1]
                )
            for name, then in record.packages.items():
                now = self._checkout.package_version(record.places.get(name, ""), name)
                today.packages[name] = then if now is None else now or MISSING
            today.inputs = list({*today.inputs, *record.inputs})
            today.places.update(record.places)
            today.variables.update(record.variables)
            today.hydra = record.hydra or today.hydra
        return today

    def _gained_by(self, name: str, old: bytes | None) -> set[Reference]:
        """Return what a file refers to now, and did not before."""
        return self._references.of_file(name) - self._references.of_text(name, old or b"")

    def _from_scratch(self, xp: XP, record: Used) -> set[Reference]:
        points, references = self._find(xp), self._references
        found = {one for module in points.modules for one in references.of_module(module)}
        if points.modules and not any(not one.site for one in found):
            raise XPError(
                f"XP {xp.sig} was made by {points.modules[0]}, which is not in "
                f"{self._checkout.root}.\nRun `xp accept` in that program's project, or leave the "
                "XP out. Nothing was accepted."
            )
        registry = f"{os.path.realpath(self._versions.registry.dir)}/"
        paths = (
            one for one in points.paths if not f"{os.path.realpath(one)}/".startswith(registry)
        )
        names = (self._name(path) for path in paths)
        found.update(Reference(name) for name in names if not self._is_shared_output(name))
        return found | references.of_words(points.words) | self._add_hydra(points.hydra, record)

    def _is_shared_output(self, name: str) -> bool:
        dora = self._versions.registry.dora
        return any(matches(name, pattern) for pattern in (*dora.outputs, *dora.caches))

    def _add_hydra(self, layers: Sequence[tuple[str, str]], record: Used) -> set[Reference]:
        record.hydra = [(self._name(path), package) for path, package in layers] or record.hydra
        return {Reference(path) for path, _ in record.hydra}

    def _name(self, path: str) -> str:
        root = self._checkout.path("")
        for top in (root, f"{os.path.realpath(root)}/"):
            path = path.removeprefix(top)
        return path

    def _add(self, reference: Reference, record: Used) -> None:
        name, site = reference
        if site:
            version = self._checkout.package_version(site, name)
            if version and name not in record.packages:
                record.packages[name], record.places[name] = version, self._name(site)
        elif fingerprint := self._checkout.fingerprint(name):
            record.files[name] = fingerprint
            if not (syntax.is_python(name) or name in dict(record.hydra)):
                record.inputs.append(name)
