"""What the words of a query mean: fields, arguments and metrics."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

from dora_like import console
from dora_like.errors import XPError, did_you_mean
from dora_like.history import provenance
from dora_like.identity.names import name_of
from dora_like.registry import files
from dora_like.report.differences import PROGRAM, Differences
from dora_like.report.entries import Entry, differences
from dora_like.report.marks import Marked, marked
from dora_like.report.values import Names

FIELDS: dict[str, Callable[[Entry], Any]] = {
    "sig": lambda entry: entry.sheep.xp.sig,
    "state": lambda entry: entry.sheep.status.value,
    "name": lambda entry: name_of(entry.sheep.xp.delta),
    "reason": lambda entry: entry.sheep.reason,
    "job_id": lambda entry: entry.sheep.current_job_id,
    "commit": lambda entry: provenance.commits(entry.spans()),
    "attempts": lambda entry: entry.sheep.attempts,
    "steps": lambda entry: entry.summary.rows,  # Scripts know `rows` by this name.
    "gpu_hours": lambda entry: entry.sheep.gpu_hours,
    "failed_gpu_hours": lambda entry: entry.sheep.failed_gpu_hours,
    "peak_memory": lambda entry: entry.resource("used", "memory_gb"),
    "peak_gpu_memory": lambda entry: entry.resource("used", "gpu_memory_gb"),
    "cpu_hours": lambda entry: entry.resource("used", "cpu_hours"),
    "asked_memory": lambda entry: entry.resource("asked", "memory_gb"),
    "asked_cpus": lambda entry: entry.resource("asked", "cpus"),
    "tags": lambda entry: Names(entry.tags),
    "note": lambda entry: entry.note,
    "grids": lambda entry: Names(entry.grids),
    "disk": Entry.disk,
    "started": Entry.started,
    "ended": Entry.ended,
    "step": lambda entry: entry.summary.step,
    "rows": lambda entry: entry.summary.rows,
    "stale": lambda entry: entry.sheep.is_stale,
    "version": lambda entry: entry.sheep.version,
}
# Each of these costs a read of every XP's attempts, or of its whole folder.
COSTLY = (
    "commit", "peak_memory", "peak_gpu_memory", "cpu_hours", "asked_memory", "asked_cpus", "disk",
    "started", "ended",
)  # fmt: skip
LABELS, TIMES = ("tags", "note"), ("started", "ended")
_ALWAYS_FIELDS = ("sig", "state")
# Queries written before these were fields mean an argument, even one that few XPs have.
LATER_FIELDS = ("tags", "note", "grids", "disk", "started", "ended", "stale", "version")


class Key(NamedTuple):
    """`label` is how a user writes it."""

    label: str
    kind: Literal["field", "config", "excluded", "last", "min", "max"]
    name: str

    @property
    def is_metric(self) -> bool:
        return self.kind in ("last", "min", "max")

    def of(self, entry: Entry) -> Any:
        if self.kind == "last":
            return entry.last.get(self.name)
        if self.kind == "field":
            return FIELDS[self.name](entry)
        if self.kind == "config":
            return entry.arguments([self.name])[0]
        if self.kind == "excluded":
            return entry.excluded().get(self.name)
        return getattr(entry.summary, self.kind).get(self.name)


def values_of(entry: Entry, keys: Sequence[Key]) -> list[Any]:
    """Reads the config once at most."""
    config = iter(entry.arguments([key.name for key in keys if key.kind == "config"]))
    return [next(config) if key.kind == "config" else key.of(entry) for key in keys]


def marked_values_of(entry: Entry, keys: Sequence[Key]) -> list[Any]:
    """Return the values for people to read, with the marks that metrics and the state need."""

    def with_mark(key: Key, value: Any) -> Any:
        if key.is_metric:
            return marked(entry.sheep, entry.ending(key.name), value)
        is_stale = key.label == "state" and entry.sheep.is_stale
        return Marked(value, unfinished=False, stale=True) if is_stale else value

    return list(map(with_mark, keys, values_of(entry, keys)))


def column_of(key: Key, entries: Sequence[Entry]) -> list[Any]:
    if key.is_metric or (key.kind == "field" and key.name not in COSTLY):
        return [key.of(entry) for entry in entries]
    return console.tracked(f"Reading {key.label}", key.of, entries, files.overlapped)


class Keys:
    """What the words of a query mean for these XPs."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._metrics = dict.fromkeys(chain.from_iterable(entry.last for entry in entries))

    @cached_property
    def _config(self) -> set[str]:
        """Not all of it: that would mean reading every config."""
        first = next(filter(None, (entry.config() for entry in self._entries[:20])), {})
        return {*first, *chain.from_iterable(entry.delta for entry in self._entries)}

    @cached_property
    def _in_any_config(self) -> set[str]:
        """XPs with one basis have the same keys, so one of each is read."""
        kinds: dict[str, list[Entry]] = {}
        for entry in self._entries:
            kinds.setdefault(entry.sheep.xp.origin.basis or entry.sig, []).append(entry)

        def keys_of(kind: list[Entry]) -> set[str]:
            return next(filter(None, ({*one.config(), *one.choices()} for one in kind)), set())

        found = console.tracked("Reading configs", keys_of, kinds.values(), files.overlapped)
        return self._config.union(*found)

    def _is_argument(self, word: str) -> bool:
        is_later = word.removeprefix("xp.") in LATER_FIELDS
        return word in (self._in_any_config if is_later else self._config)

    def config(self, name: str) -> Key:
        return Key(f"config.{name}" if name in _ALWAYS_FIELDS else name, "config", name)

    def field(self, name: str) -> Key:
        hidden = name not in _ALWAYS_FIELDS and (self._is_argument(name) or name in self._metrics)
        return Key(f"xp.{name}" if hidden else name, "field", name)

    def metric(self, name: str, kind: Literal["last", "min", "max"] = "last") -> Key:
        label = f"metrics.{name}" if name in _ALWAYS_FIELDS or name in self._config else name
        return Key(label if kind == "last" else f"{label}:{kind}", kind, name)

    def metrics(self, entries: Iterable[Entry]) -> list[Key]:
        """Those for which one of these XPs has a single value."""
        shown = {k for entry in entries for k, v in entry.last.items() if type(v) is not list}
        return [self.metric(name) for name in self._metrics if name in shown]

    def lengths(self, entries: Sequence[Entry]) -> list[Key]:
        """Return the columns that say how far XPs have come: the step, and rows for the rest."""
        stepped = [entry for entry in entries if entry.summary.step is not None]
        has_others = not stepped or any(e.summary.rows and e.summary.step is None for e in entries)
        is_a_metric = all(entry.last.get("step") == entry.summary.step for entry in stepped)
        return [self.field(name) for name in ["step"] * (not is_a_metric) + ["rows"] * has_others]

    def find_metric(self, word: str) -> Key:
        name = word if word in self._metrics else word.removeprefix("metrics.")
        if name not in self._metrics:
            advice = _nearest(name, self._metrics) or _some(self._metrics)
            raise XPError(f"no XP here has the metric {word}.{advice}")
        return self.metric(name)

    def find(self, word: str) -> Key:
        """An argument comes before a metric of the same name, and that before a field."""
        stem, _, kind = word.rpartition(":")
        prefix, _, rest = word.partition(".")
        if word in _ALWAYS_FIELDS:
            return self.field(word)
        if word in self._config:
            return self.config(word)
        if word in self._metrics or (prefix == "metrics" and rest in self._metrics):
            return self.find_metric(word)
        if self._is_argument(word):
            return self.config(word)
        if word.removeprefix("xp.") in FIELDS:
            return self.field(word.removeprefix("xp."))
        if kind in ("min", "max"):
            return self.extreme(stem, "min" if kind == "min" else "max")
        known = {*self._in_any_config, PROGRAM}
        if word in known or (prefix == "config" and rest in known):
            return self.config(word if word in known else rest)
        for entry in self._entries:
            known.update(excluded := entry.excluded())
            if word in excluded or (prefix == "config" and rest in excluded):
                return Key(word, "excluded", word if word in excluded else rest)
        known.update(self._metrics, FIELDS)
        advice = _nearest(word, known) or _some(self._metrics)
        raise XPError(f"no XP here has a key or metric {word}.{advice}")

    def hides_labels(self, word: str) -> bool:
        """Whether an argument or a metric takes this name from tags, notes or stale marks."""
        is_used = word in (*LABELS, "stale") and any(map(FIELDS[word], self._entries))
        return is_used and self.find(word).kind != "field"

    def extreme(self, word: str, kind: Literal["min", "max"]) -> Key:
        name = self.find_metric(word).name
        if not any(entry.has_numbers(name) for entry in self._entries):
            raise XPError(f"{word} is not a number in any XP here, so it has no {kind}.")
        return self.metric(name, kind)


def _nearest(word: str, known: Collection[str]) -> str:
    ending = sorted(name for name in known if name.endswith(f".{word}"))
    return f" Did you mean {' or '.join(ending[:3])}?" if ending else did_you_mean(word, known)


def _some(metrics: Iterable[str]) -> str:
    names = sorted(metrics)
    return f" The metrics are {', '.join(names[:12])}." if names else " None has metrics yet."


def varying(
    entries: Sequence[Entry], found: Differences | None = None
) -> tuple[list[str], dict[str, Any]]:
    """The keys in which these XPs differ, and the rest of their delta."""
    if not entries:
        return [], {}
    names = dict.fromkeys(chain.from_iterable(entry.delta for entry in entries))
    shared = dict(entries[0].delta)
    if entries[0].registry.remote:  # Its `remote` comes first, and is always a column.
        del shared[next(iter(shared))]
    for entry in entries:
        if shared:
            shared = {k: v for k, v in shared.items() if k in entry.delta and entry.delta[k] == v}
    names |= dict.fromkeys((found or differences(entries)).beyond)
    return [name for name in names if name not in shared], shared
