"""Keys, filters and order. A filter is parsed, and never evaluated."""

import json
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

from dora_like.errors import UsageError, XPError, did_you_mean
from dora_like.registry.names import name_of
from dora_like.registry.signature import SIGNATURE_DIGITS
from dora_like.registry.states import State
from dora_like.report.entries import Entry
from dora_like.report.rows import is_number, ranking

FIELDS: dict[str, Callable[[Entry], Any]] = {
    "sig": lambda entry: entry.sig,
    "state": lambda entry: entry.sheep.status.value,
    "name": lambda entry: name_of(entry.sheep.xp.delta),
    "reason": lambda entry: entry.sheep.reason,
    "job_id": lambda entry: entry.sheep.current_job_id,
    "attempts": lambda entry: entry.sheep.attempts,
    "steps": lambda entry: entry.summary.rows,
    "gpu_hours": lambda entry: entry.sheep.gpu_hours,
    "failed_gpu_hours": lambda entry: entry.sheep.failed_gpu_hours,
}
_ALWAYS_FIELDS = ("sig", "state")
_FILTER = re.compile(r"\s*([^<>=!~]*[^<>=!~\s])\s*(<=|>=|!=|==|=|<|>|~)\s*(.*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Key(NamedTuple):
    """`label` is how a user writes it."""

    label: str
    kind: Literal["field", "config", "last", "min", "max"]
    name: str

    @property
    def is_metric(self) -> bool:
        return self.kind not in ("field", "config")

    def of(self, entry: Entry) -> Any:
        if self.kind == "last":
            return entry.last.get(self.name)
        if self.kind == "field":
            return FIELDS[self.name](entry)
        if self.kind == "config":
            return entry.arguments([self.name])[0]
        return getattr(entry.summary, self.kind).get(self.name)


def values_of(entry: Entry, keys: Sequence[Key]) -> list[Any]:
    """Reads the config once at most."""
    config = iter(entry.arguments([key.name for key in keys if key.kind == "config"]))
    return [next(config) if key.kind == "config" else key.of(entry) for key in keys]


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

    def config(self, name: str) -> Key:
        return Key(f"config.{name}" if name in _ALWAYS_FIELDS else name, "config", name)

    def field(self, name: str) -> Key:
        hidden = name not in _ALWAYS_FIELDS and (name in self._config or name in self._metrics)
        return Key(f"xp.{name}" if hidden else name, "field", name)

    def metric(self, name: str, kind: Literal["last", "min", "max"] = "last") -> Key:
        label = f"metrics.{name}" if name in _ALWAYS_FIELDS or name in self._config else name
        return Key(label if kind == "last" else f"{label}:{kind}", kind, name)

    def metrics(self, entries: Iterable[Entry]) -> list[Key]:
        """Those for which one of these XPs has a single value."""
        shown = {k for entry in entries for k, v in entry.last.items() if type(v) is not list}
        return [self.metric(name) for name in self._metrics if name in shown]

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
        if word.removeprefix("xp.") in FIELDS:
            return self.field(word.removeprefix("xp."))
        if kind in ("min", "max"):
            return self.metric(self.find_metric(stem).name, "min" if kind == "min" else "max")
        known = set(self._config)
        for entry in self._entries:
            known.update(entry.config(), entry.choices())
            if word in known or (prefix == "config" and rest in known):
                return self.config(word if word in known else rest)
        known.update(self._metrics, FIELDS)
        advice = _nearest(word, known) or _some(self._metrics)
        raise XPError(f"no XP here has a key or metric {word}.{advice}")

    def order(self, word: str, best: bool, reverse: bool) -> Key:
        """The best value is the one that this order puts first."""
        if not best:
            return self.find(word)
        return self.metric(self.find_metric(word).name, "max" if reverse else "min")


def _nearest(word: str, known: Collection[str]) -> str:
    ending = sorted(name for name in known if name.endswith(f".{word}"))
    return f" Did you mean {' or '.join(ending[:3])}?" if ending else did_you_mean(word, known)


def _some(metrics: Iterable[str]) -> str:
    names = sorted(metrics)
    return f" The metrics are {', '.join(names[:12])}." if names else " None has metrics yet."


def varying(entries: Sequence[Entry]) -> tuple[list[str], dict[str, Any]]:
    """The arguments that differ between these XPs, and the rest of their delta."""
    names = dict.fromkeys(chain.from_iterable(entry.delta for entry in entries))
    shared = dict(entries[0].delta) if entries else {}
    families: dict[str, list[Entry]] = {}
    for entry in entries:
        if shared:
            shared = {k: v for k, v in shared.items() if k in entry.delta and entry.delta[k] == v}
        families.setdefault(entry.sig[:SIGNATURE_DIGITS], []).append(entry)
    # Forks have the same arguments, and differ in a default.
    for first, *forks in (family for family in families.values() if len(family) > 1):
        config = first.config()
        for fork in forks:
            names.update({k: None for k, v in fork.config().items() if config.get(k, v) != v})
    return [name for name in names if name not in shared], shared


def parse_filter(text: str) -> tuple[str, Callable[[Any], bool]]:
    """The key, and the test of its value."""
    match = _FILTER.fullmatch(text)
    if not match:
        raise UsageError(
            f"cannot read the filter {text!r}. Write KEY, one of = != < <= > >= ~, and a value, "
            "in quotes for the shell: --where 'lr<1e-3'."
        )
    word, sign, wanted = match.groups()
    if sign == "=" and wanted[:1] in ("<", ">") and _number(wanted[1:]) is not None:
        raise UsageError(f"in the filter {text!r}, write {wanted[0]}= and not ={wanted[0]}.")
    if sign in _ORDERS:
        if (limit := _number(wanted)) is None:
            raise UsageError(
                f"in the filter {text!r}, {sign} needs a number. Give one --where each."
            )
        return word, lambda value: is_number(value) and _ORDERS[sign](value, limit)
    if sign == "~":
        return word, lambda value: value is not None and wanted.lower() in str(value).lower()
    choices = [choice.strip().strip("'\"") for choice in wanted.split(",")]
    if word == "state":
        choices = [choice.upper() for choice in choices]
        for choice in set(choices).difference(State.__members__):
            advice = did_you_mean(choice, State.__members__) or f" There are {', '.join(State)}."
            raise UsageError(f"there is no state {choice}.{advice}")
    choices.append(wanted)
    return word, lambda value: any(_equals(value, choice) for choice in choices) != (sign == "!=")


def _number(text: str) -> float | None:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return None


def _equals(value: Any, text: str) -> bool:
    if isinstance(value, str):
        return value == text
    if is_number(value):
        return bool(value == _number(text))
    spellings = (str(value), json.dumps(value), json.dumps(value).replace('"', ""))
    return text.lower().replace(" ", "") in [one.lower().replace(" ", "") for one in spellings]


def filtered(entries: Sequence[Entry], keys: Keys, filters: Iterable[str]) -> list[Entry]:
    kept = list(entries)
    for word, test in map(parse_filter, filters):
        if entries:
            key = keys.find(word)
            kept = [entry for entry in kept if test(key.of(entry))]
    return kept


class Query(NamedTuple):
    """What `ls`, `plot` and `report` share."""

    where: Sequence[str] = ()
    sort: str | None = None
    best: bool = False
    reverse: bool = False
    top: int | None = None

    def run(self, entries: Sequence[Entry]) -> "Found":
        keys = Keys(entries)
        matching = filtered(entries, keys, self.where)
        order = keys.order(self.sort, self.best, self.reverse) if self.sort and entries else None
        if order:
            matching = [matching[r] for r in ranking([order.of(e) for e in matching], self.reverse)]
        elif self.reverse:
            matching.reverse()
        return Found(self, keys, order, matching)


class Found(NamedTuple):
    query: Query
    keys: Keys
    order: Key | None
    matching: list[Entry]  # In order.

    @property
    def shown(self) -> list[Entry]:
        return self.matching[: self.query.top]
