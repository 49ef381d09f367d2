"""What XPs' parents were, in words that are the same for parents that differ only by seed.

A value that points to an XP, by its signature or a path in its folder, differs for each seed. In a
mean it stands for that XP's config, less the keys that are averaged over.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from dora_like.errors import XPError
from dora_like.registry import disk
from dora_like.registry.runs import sig_of
from dora_like.report.entries import Entry, differences
from dora_like.runtime.xp import EXTENDS, read_xp
from dora_like.shepherd.sheep import Sheep

if TYPE_CHECKING:
    from dora_like.shepherd.ancestry import ParentsAsRead, RunRecords

# A whole value may be a prefix, since `get_xp_from_sig` takes one.
_POINTER = re.compile(r"(?<![0-9a-zA-Z])[0-9a-f]{8,40}(?![0-9a-zA-Z])|^[0-9a-f]{4,7}$")
_DEEPEST = 30  # Generations. An XP beyond them, or in a cycle, stands only for itself.
_LONGEST = 300


def family_of(entry: Entry) -> "ParentsAsRead | None":
    """Return the XPs that it waited for, read or points to. Most XPs cost no read here."""
    sheep, own, named = entry.sheep, entry.sheep.freshness.own, _named_by(entry)
    is_a_child = (sheep.job and sheep.job.parents) or (own and own.has_sources)
    if named or is_a_child or EXTENDS in entry.delta or entry.registry.remote:
        return entry.catalog.ancestry.family(sheep.xp.sig, named)
    return None


def _named_by(entry: Entry) -> list[str]:
    words = dict.fromkeys(_pointers(list(entry.delta.values())))
    whole = (word for word in words if len(word) >= 8 and word != entry.sheep.xp.sig)
    return [sig for sig in whole if disk.exists(entry.registry.folder(sig))]


def _pointers(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from _POINTER.findall(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _pointers(item)
    elif type(value) is int and value >= 10**7:  # A signature may have no letter.
        yield str(value)


class Lineage:
    """The ancestors of some entries, each read once."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        # By each entry, its parents by their signatures. None is one whose record is gone.
        self.parents: dict[Entry, dict[str, Entry | None]] = {}
        self._known: dict[tuple[object, str], Entry | None] = {}
        self._of_family: dict[ParentsAsRead, dict[str, Entry | None]] = {}
        self._due = [(entry, family) for entry in entries if (family := family_of(entry))]
        while self._due:
            child, family = self._due.pop()
            if family not in self._of_family:
                found = {sig_of(run.name): self._ancestor(child, run) for run in family.runs}
                self._of_family[family] = found
            if family.runs:
                self.parents[child] = self._of_family[family]
        ancestors = [entry for entry in self._known.values() if entry]
        self.configs: dict[Entry, dict[str, Any]] = {}  # Only the keys in which ancestors differ.
        self.differing = differences(ancestors) if ancestors else None
        if self.differing:
            named = (key for entry in ancestors for key in entry.delta)
            keys = list(dict.fromkeys([*named, *self.differing.beyond]))
            rows = [entry.arguments(keys) for entry in ancestors]
            varies = [len(set(map(repr, column))) > 1 for column in zip(*rows, strict=True)]
            for entry, row in zip(ancestors, rows, strict=True):
                self.configs[entry] = {k: row[n] for n, k in enumerate(keys) if varies[n]}

    @property
    def keys(self) -> list[str]:
        """The arguments in which the ancestors differ."""
        return list(next(iter(self.configs.values()), ()))

    def _ancestor(self, child: Entry, run: "RunRecords") -> Entry | None:
        """Return an entry that has only a config, since its state and metrics do not matter."""
        name = run.name
        if (known := (child.registry.dir, name)) not in self._known:
            self._known[known] = None
            with suppress(XPError):
                xp = read_xp(child.registry, name)
                sheep = Sheep(xp, run.job, attempts=len(run.attempts))
                entry = self._known[known] = child.relative(sheep)
                self._due.append((entry, entry.catalog.ancestry.family(name, _named_by(entry))))
        return self._known[known]


class Descriptions:
    """Describes the parents in a lineage by these `keys` of their configs."""

    def __init__(self, lineage: Lineage, keys: Collection[str], over: Sequence[str]) -> None:
        self._lineage, self._keys, self.exist = lineage, keys, bool(lineage.parents)
        varied = [key for key in over if key in lineage.keys]
        self._any = f"any {', '.join(varied)}" if varied else "an XP"
        self._of_entry: dict[Entry, str] = {}
        self._of_parents: dict[int, str] = {}
        self._open: list[Entry] = []

    def in_place_of(self, value: Any, entry: Entry) -> Any:
        """Return the value with each pointer to a parent of the entry replaced."""
        if not (parents := self._lineage.parents.get(entry)):
            return value
        if isinstance(value, dict):
            return {key: self.in_place_of(item, entry) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.in_place_of(item, entry) for item in value]

        def described(found: re.Match[str]) -> str:
            word = found[0]
            sigs = [word] if word in parents else [s for s in parents if s.startswith(word)]
            return f"({self._one(sigs[0], parents[sigs[0]])})" if len(sigs) == 1 else word

        if not any(_pointers(value)):
            return value
        return value if (text := _POINTER.sub(described, str(value))) == str(value) else text

    def of_parents(self, entry: Entry) -> str | None:
        """Describe all the entry's parents, as in `lr=0.1` or `3 x (lr=0.1), (lr=0.2)`."""
        if not (parents := self._lineage.parents.get(entry)):
            return None
        if id(parents) not in self._of_parents:
            counts = Counter(sorted(self._one(sig, parent) for sig, parent in parents.items()))
            each = (f"{f'{n} x ' * (n > 1)}({text})" for text, n in counts.items())
            self._of_parents[id(parents)] = ", ".join(each) if len(parents) > 1 else min(counts)
        return self._of_parents[id(parents)]

    def _one(self, sig: str, parent: Entry | None) -> str:
        if parent in self._of_entry:
            return self._of_entry[parent]
        if parent is None or parent in self._open or len(self._open) > _DEEPEST:
            return sig
        self._open.append(parent)
        config = self._lineage.configs[parent]
        values = {key: self.in_place_of(config[key], parent) for key in self._keys}
        text = " ".join(f"{key}={_written(v)}" for key, v in values.items() if v is not None)
        text = text or self._any
        pointed = set(_pointers([config[key] for key in self._keys]))
        if not pointed.issuperset(self._lineage.parents.get(parent, ())):
            text += f" after ({self.of_parents(parent)})"
        self._open.pop()
        if len(text) > _LONGEST:  # In a deep pipeline, it would double with each generation.
            text = f"{text[:_LONGEST]}… {sha256(ascii(text).encode()).hexdigest()[:8]}"
        self._of_entry[parent] = text
        return text


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
