"""A run's version: whether it is stale, and which other runs it conflicts with.

A run is stale if something that it used differs today. Two runs conflict if something that both
used differs. In either case a difference counts only if it can reach the run, and is neither
harmless nor accepted. What cannot be seen from here has not changed.

Nothing of the user's is imported. A file is parsed only if it differs, or for a version's name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

from dora_like import console
from dora_like.errors import XPError
from dora_like.history.summary import Summary
from dora_like.registry import accepted, files, records, used
from dora_like.registry.attempts import Attempt
from dora_like.registry.runs import sig_of
from dora_like.registry.store import Registry
from dora_like.runtime.xp import CODE, XP, read_xp
from dora_like.versions.comparing import kept_work
from dora_like.versions.comparing.kept_work import UNKNOWN
from dora_like.versions.comparing.listings import Listings
from dora_like.versions.comparing.made_files import MadeFiles
from dora_like.versions.comparing.names import Stage, VersionNames
from dora_like.versions.comparing.today import Checkouts
from dora_like.versions.comparing.usage import Ingredient, Usage, contested
from dora_like.versions.contents import MISSING
from dora_like.versions.startup.fingerprints import NAMES

if TYPE_CHECKING:
    from dora_like.versions.comparing.reach import Reach

DELETED = "deleted"
MADE = "made"


@dataclass(frozen=True)
class Edit:
    """One difference. A file has one for each definition or key that differs."""

    # "code", "input", "package", "variable", or "made" for an input that older code or data has
    # made. The detail of that is "FILE: DEFINITION" for code, and the path for data.
    kind: str
    name: str  # The path, the package or the variable.
    detail: str = ""  # Such as "Attention.forward" or "1.5 -> 2.0".


# One version of an item that a run used, and the others that were accepted as its equals.
_Equals = list[tuple[Usage, str]]


class RunVersion:
    """What one run used. Everything is worked out when it is first asked for."""

    def __init__(self, versions: "Versions", sig: str, key: Sequence[str], xp: XP | None) -> None:
        self.versions, self.sig, self._xp = versions, sig, xp
        self.began, *self.digests = key or [""]
        self._details: dict[tuple[str, Ingredient, str, str], list[str]] = {}

    def __repr__(self) -> str:
        return f"RunVersion({self.sig}, {self.digests})"

    @cached_property
    def name(self) -> str:
        """Such as "3fa9c1", "3fa9c1 -> 77be02" or "unknown". It is empty if there is no work."""
        names = [self.versions.names.of(tuple(stages)) for stages in self._stages]
        return " -> ".join([UNKNOWN] * self.is_unknown + names)

    @cached_property
    def changed(self) -> tuple[Edit, ...]:
        """What differs between the run and today's project."""
        edits = tuple(dict.fromkeys(edit for some in self._edits.values() for edit in some))
        edits += self._outdated_inputs()
        return () if edits and CODE in dict(self.xp.delta) else edits

    def _outdated_inputs(self) -> tuple[Edit, ...]:
        found = (one for usage in self.own for one in self.versions.made.outdated(usage))
        return tuple(
            Edit(MADE, name, f"{path}: {definition}" if definition else path)
            for name, path, definition in dict.fromkeys(found)
            if not (self._is_harmless(Ingredient(name)) or self._is_harmless(Ingredient(path)))
        )

    @property
    def is_stale(self) -> bool:
        return bool(self.changed)

    @property
    def new_inputs(self) -> list[Edit]:
        """The input files that a resume would find otherwise than the run last read them."""

        def is_new(item: Ingredient) -> bool:
            last = next((one for one in reversed(self.own) if one.values(item)), None)
            return not last or any(
                one[:2] == (item, last.values(item)[-1]) for one in last.differences
            )

        edits = (edit for item, some in self._edits.items() if is_new(item) for edit in some)
        return [edit for edit in dict.fromkeys(edits) if edit.kind == "input"]

    @cached_property
    def is_unknown(self) -> bool:
        """Whether it holds work whose version is neither on record nor accepted."""
        unread = (digest for digest in self.digests if not self.versions.usage(digest))
        return any(not (self.acceptance and one in self.acceptance.used) for one in unread)

    @property
    def has_sources(self) -> bool:
        """Whether it may hold work that was made from other XPs' work."""
        return any(usage.record.has_sources for usage in self.own)

    @property
    def is_mixed(self) -> bool:
        """Whether it has run with two versions in turn."""
        return len(self._stages) > 1

    @cached_property
    def xp(self) -> XP:
        try:
            return self._xp or read_xp(self.versions.registry, self.sig)
        except XPError:
            return XP(self.versions.registry.dora, self.sig, [], [])

    @cached_property
    def acceptance(self) -> accepted.Acceptance | None:
        return self.versions.acceptances.get(sig_of(self.sig), {}).get(self.began)

    @cached_property
    def _accepted(self) -> list[Usage]:
        digests = self.acceptance.used if self.acceptance else ()
        return list(filter(None, map(self.versions.usage, digests)))

    @cached_property
    def own(self) -> list[Usage]:
        """What its attempts used."""
        return list(filter(None, map(self.versions.usage, self.digests)))

    @cached_property
    def usages(self) -> list[Usage]:
        """What its attempts used, and the project as it was last accepted."""
        return [*self.own, *(one for one in self._accepted[-1:] if one not in self.own)]

    def _standing(self) -> list[Usage]:
        """Return the usages, with the last accepted one in place of all that it stands for."""
        return [*self._accepted[-1:], *(one for one in self.own if one not in self._accepted)]

    def to_inherit(self) -> list[str]:
        """Return the digests that an XP that extends this run takes over."""
        return [UNKNOWN] * self.is_unknown + [one.digest for one in self._standing()]

    @cached_property
    def _edits(self) -> dict[Ingredient, list[Edit]]:
        found: dict[Ingredient, list[Edit]] = {}
        for usage in self.usages:
            for item, then, now in usage.differences:
                if now == MISSING and self._only_accepted(item):
                    continue
                each = [self.details(*one, item, now) for one in self._equals(usage, item, then)]
                if all(each) and not self._is_harmless(item):
                    edits = (Edit(usage.kind(item), item.name, detail) for detail in each[-1])
                    found.setdefault(item, []).extend(edits)
        return found

    def _only_accepted(self, item: Ingredient) -> bool:
        """Return True for a file that came with an accepted edit, and so goes with its revert."""
        is_known = self.own and UNKNOWN not in self.digests
        return bool(is_known) and not any(usage.values(item) for usage in self.own)

    def _is_harmless(self, item: Ingredient) -> bool:
        return self._harmless(item.name, item.is_package)

    @cached_property
    def _harmless(self) -> Callable[[str, bool], bool]:
        return self.versions.reach.harmless(self.xp, self.usages[-1])

    def _equals(self, usage: Usage, item: Ingredient, value: str) -> _Equals:
        if not self._accepted:
            return [(usage, value)]
        equals = [(one, its) for one in self._accepted for its in one.values(item)]
        return equals if any(its == value for _, its in equals) else [(usage, value)]

    def details(self, usage: Usage, then: str, item: Ingredient, now: str) -> list[str]:
        """Return what would differ for this run if the item were `now`. Nothing may."""
        if then == now:
            return []
        if item.is_variable:
            return [f"{then} -> {now}"]
        if item.is_package:
            return [f"{then} -> {'removed' if now == MISSING else now}".replace(MISSING, "none")]
        if item.name.endswith(NAMES):
            root = usage.checkout.path("") if usage.checkout else ""
            return [""] * self.versions.listings.differ(root, item.name, then, now)
        if (key := (usage.digest, item, then, now)) not in self._details:
            reach = self.versions.reach
            found = (
                [DELETED] if now == MISSING else reach.details(self.xp, usage, item.name, then, now)
            )
            self._details[key] = found
        return self._details[key]

    @cached_property
    def _stages(self) -> list[list[Stage]]:
        """Its versions in turn. Attempts that agree make one."""
        stages: list[list[Stage]] = []
        for usage in self._standing():
            for stage in (Stage(usage, 0), Stage(usage, -1))[: 1 + bool(usage.record.later)]:
                if stages and all(self._agree(earlier, stage) for earlier in stages[-1]):
                    stages[-1].append(stage)
                else:
                    stages.append([stage])
        return stages

    def _agree(self, earlier: Stage, later: Stage) -> bool:
        for item in contested([earlier.usage, later.usage]).values():
            then, now = earlier.value(item), later.value(item)
            equals = self._equals(earlier.usage, item, then)
            differs = then and now and all(self.details(*one, item, now) for one in equals)
            if differs and not (
                self._is_harmless(item) or earlier.usage.leads_as(later.usage, item)
            ):
                return False
        return True

    @cached_property
    def shape(self) -> tuple[bool, bool]:
        """Whether it has work of an unknown version, and whether it has work of a known one."""
        return self.is_unknown, bool(self.usages)

    @cached_property
    def cached(self) -> dict[str, str]:
        """The fingerprints of what it has read in caches."""
        return {name: one for usage in self.own for name, one in usage.record.cached.items()}

    def other_caches(self, theirs: dict[str, str]) -> list[Edit]:
        """Return the files of caches that it has read, and that differ from these."""
        names = (name for name, one in self.cached.items() if theirs.get(name, one) != one)
        return [Edit("input", name) for name in names if not self._is_harmless(Ingredient(name))]

    def used_names(self) -> set[str]:
        """Return the name of every file and package that it used."""
        return {name.partition("@")[0] for one in self.usages for name in one.record.packages} | {
            name for one in self.usages for name in one.record.files
        }

    def values(self, item: Ingredient) -> tuple[str, ...]:
        """Return every value that the item had for it."""
        return tuple(dict.fromkeys(value for one in self.usages for value in one.values(item)))

    def disagreements(self, other: "RunVersion", item: Ingredient) -> list[Edit]:
        """Return how the two differ in an item, if both used it and that can matter."""
        values = {self.values(item), other.values(item)}
        if len(values) == 1 or () in values:
            return []
        if any(run._is_harmless(item) for run in (self, other)):
            return []
        if all(run._agrees_with_today(item) for run in (self, other)):
            return []
        for run in (self, other):  # The texts may be in the other's registry.
            run.versions.reach.also_look_in(self.versions.registry, other.versions.registry)
        ours, theirs = self._versions_of(item), other._versions_of(item)
        table = [[self._apart(other, item, a, b) for b in theirs] for a in ours]
        # Each version that one of them used needs its equal in the other.
        lone = [line[-1] for line in (*table, *zip(*table, strict=True)) if all(line)]
        kind = ours[0][0][0].kind(item)
        return [Edit(kind, item.name, detail) for details in lone[:1] for detail in details]

    def _agrees_with_today(self, item: Ingredient) -> bool:
        is_seen = all(one.can_see(item) for one in self.usages if one.values(item))
        return is_seen and item not in self._edits and not item.is_package

    def _versions_of(self, item: Ingredient) -> list[_Equals]:
        return [
            self._equals(usage, item, value)
            for usage in self.usages
            for value in usage.values(item)
        ]

    def _apart(
        self, other: "RunVersion", item: Ingredient, ours: _Equals, theirs: _Equals
    ) -> list[str]:
        """Return nothing if either run would have been the same with the other's version."""
        details: list[str] = []
        for usage, value in ours:
            for their_usage, their_value in theirs:
                if usage.leads_as(their_usage, item):
                    return []
                details = self.details(usage, value, item, their_value)
                if not (details and other.details(their_usage, their_value, item, value)):
                    return []
        return details


class _Group:
    """Runs of which no two conflict, with an index so that few pairs need comparing."""

    def __init__(self, shape: tuple[bool, bool]) -> None:
        self._shape = shape
        self._cached: dict[str, str] = {}
        self._members: dict[Ingredient, dict[tuple[str, ...], list[RunVersion]]] = {}

    def add(self, run: RunVersion, items: Sequence[Ingredient]) -> None:
        self._cached |= run.cached
        for item in items:
            self._members.setdefault(item, {}).setdefault(run.values(item), []).append(run)

    def admits(self, run: RunVersion, items: Sequence[Ingredient]) -> bool:
        is_alike = run.shape == self._shape and not run.other_caches(self._cached)
        return is_alike and not any(
            run.disagreements(member, item)
            for item in items
            for theirs, members in self._members.get(item, {}).items()
            if theirs != run.values(item) and not _is_indifferent(run, item, theirs)
            for member in members
        )


def _is_indifferent(run: RunVersion, item: Ingredient, values: Sequence[str]) -> bool:
    """Return True if the run would be the same with each of these values, whoever used them."""
    return run._is_harmless(item) or all(
        any(not run.details(*one, item, value) for one in equals)
        for equals in run._versions_of(item)
        for value in values
    )


class Versions:
    """The versions of one registry's runs. It remembers what it has seen, so make a new one for
    each command and each refresh. `root` is today's project or a snapshot. By default it is found.
    """

    def __init__(self, registry: Registry, root: files.PathLike | None = None) -> None:
        self.registry = registry
        self.checkouts = None if registry.remote else Checkouts(registry, root)
        self.usage, self.names = cache(self._usage), VersionNames(registry)
        self.listings = Listings(registry)
        self.made = MadeFiles(registry, self.listings)

    def _usage(self, digest: str) -> Usage | None:
        record = used.read(self.registry, digest)
        return Usage(digest, record, self.checkouts) if record else None

    @cached_property
    def reach(self) -> "Reach":
        from dora_like.versions.comparing.reach import (
            Reach,  # Most commands find nothing that differs.
        )

        return Reach(self.registry, records.read_declarations(self.registry))

    @cached_property
    def acceptances(self) -> dict[str, dict[str, accepted.Acceptance]]:
        try:
            return accepted.read(self.registry)
        except files.DamagedFile as error:
            console.warn(f"{error} Until it is restored or deleted, nothing counts as accepted.")
            return {}

    def accepted_at(self, sig: str) -> float:
        """Return the time of the XP's last `xp accept`, or 0."""
        return max((one.time for one in self.acceptances.get(sig_of(sig), {}).values()), default=0)

    def key(
        self, sig: str, attempts: Sequence[Attempt], summary: Summary | None = None
    ) -> list[str]:
        """Return all that `of` needs, as plain JSON. It holds until the XP's own files change."""
        return kept_work.key_of(self.registry, sig, attempts, summary)

    def of(self, sig: str, key: Sequence[str], xp: XP | None = None) -> RunVersion:
        """`sig` may be SIG@N. Without `xp`, its record is read if something differs."""
        return RunVersion(self, sig, key, xp)

    def conflicts(self, one: RunVersion, other: RunVersion) -> list[Edit]:
        """Return why the two must not share a mean. They may be of different registries."""
        if not (one.digests and other.digests):
            return []
        if one.shape != other.shape:
            return [Edit("code", "the version", UNKNOWN)]
        items = sorted(contested([*one.usages, *other.usages]).values())
        edits = [edit for item in items for edit in one.disagreements(other, item)]
        return edits + one.other_caches(other.cached)

    def groups(self, versions: Sequence[RunVersion]) -> list[int]:
        """Return a number for each run. Runs with the same number never conflict.

        Conflict is not transitive, so each run joins the first group that admits it. The runs that
        are current go first, and the order does not depend on the caller's.
        """
        groups: list[_Group] = []
        numbers = [0] * len(versions)
        worked = [index for index, run in enumerate(versions) if run.digests]
        every = contested(usage for run in versions for usage in run.usages)
        is_plain = not every and not any(run.cached for run in versions)
        if is_plain and len({versions[index].shape for index in worked}) < 2:
            return numbers
        in_each = cache(lambda usage: [every[name] for name, _ in usage.pairs if name in every])
        for index in sorted(worked, key=lambda index: _precedence(versions[index])):
            run = versions[index]
            items = sorted({item for usage in run.usages for item in in_each(usage)})
            number = next(
                (n for n, one in enumerate(groups) if one.admits(run, items)), len(groups)
            )
            groups += [_Group(run.shape)] * (number == len(groups))
            groups[number].add(run, items)
            numbers[index] = number
        return numbers

    def labels(self, versions: Sequence[RunVersion]) -> list[str]:
        """Return a label for each of `groups`: the name of its first run's version."""
        numbers, names = self.groups(versions), dict[int, str]()
        pairs = sorted(zip(numbers, versions, strict=True), key=lambda p: (p[0], _precedence(p[1])))
        for number, run in pairs:
            if number not in names:
                is_taken = run.name in names.values()
                names[number] = f"{run.name} ({number + 1})" if is_taken else run.name
        return [names[number] for number in numbers]


def _precedence(run: RunVersion) -> tuple[object, ...]:
    digests = [usage.digest for usage in run.usages]
    place = str(run.versions.registry.dir)
    return not run.digests, run.is_unknown, bool(run._edits), len(digests), digests, run.sig, place
