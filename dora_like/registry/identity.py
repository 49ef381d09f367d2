"""Which XP a list of arguments is. The decision does no I/O; docs/identity.md explains it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dora_like.registry.meaning import Meaning
from dora_like.registry.records import Config, Record
from dora_like.registry.signature import delta_text, digest

_FORK_DIGITS = 4


class Request:
    """What some arguments mean today, with its digests. `code` stands for the defaults' source."""

    def __init__(self, meaning: Meaning, code: str) -> None:
        self.meaning, self.code = meaning, code
        self.arguments = digest(json.dumps(meaning.arguments))[:16]
        self.config_text = json.dumps(meaning.config)
        self.config = digest(self.config_text)

    def resolved(self) -> str:
        if self.meaning.resolved is self.meaning.config:
            return self.config
        return digest(json.dumps(self.meaning.resolved))

    def is_settled(self, record: Record) -> bool:
        """Whether these arguments led to this record, with this very config and code."""
        return record.arguments.get(self.arguments) == self.config and record.code == self.code

    def hidden_defaults(self) -> list[str]:
        """The keys whose default in `code` this request says nothing about."""
        return sorted(self.meaning.named) if self.code else []

    def first_record(self, resolved: str) -> tuple[Record, Config]:
        meaning = self.meaning
        delta = [list(pair) for pair in meaning.delta]
        argv, named = list(meaning.argv), self.hidden_defaults()
        led = {self.arguments: self.config}
        return (
            Record(argv, delta, meaning.excluded, self.config, resolved, led, self.code, named),
            Config(argv, delta, meaning.config, _only_resolved(meaning.config, meaning.resolved)),
        )


@dataclass
class Difference:
    """How today's config departs from a recorded one."""

    drifted: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # Old value, new value.
    contradicted: list[str] = field(default_factory=list)  # The arguments give another value.
    machine_dependent: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return not self.drifted and not self.contradicted


def same(old: Any, new: Any) -> bool:
    """`==`, but NaN is itself."""
    return bool(old == new) or json.dumps(old) == json.dumps(new)


def compare(request: Request, record: Record, config: Config) -> Difference:
    today, found = request.meaning, Difference()
    # A key that comes back must come back with the value that the XP ran with.
    recorded = {**config.removed, **config.values}
    same_code = bool(request.code) and request.code == record.code
    for key, new in today.config.items():
        if key not in config.values:
            found.added.append(key)
        if key not in recorded or same(old := recorded[key], new):
            continue
        if same(config.resolved.get(key, old), today.resolved[key]):
            continue
        if key in today.named:
            found.contradicted.append(key)
        elif key in record.machine_dependent or (
            same_code and key in today.computed and key not in record.named
        ):
            found.machine_dependent.append(key)
        else:
            found.drifted[key] = (old, new)
    found.removed = [key for key in config.values if key not in today.config]
    _compare_shapes(found, config.values, today)
    return found


def _compare_shapes(found: Difference, recorded: dict[str, Any], today: Meaning) -> None:
    """A value that became a section, or the reverse, has changed, though no key is in both."""
    for old in found.removed:
        for new in found.added:
            if new.startswith(f"{old}.") and recorded[old] != {}:
                change = (recorded[old], _section(today.config, old))
            elif old.startswith(f"{new}.") and today.config[new] != {}:
                change = (_section(recorded, new), today.config[new])
            else:
                continue
            if new in today.named:
                found.contradicted.append(new)
            else:
                found.drifted[min(old, new, key=len)] = change


def _section(config: dict[str, Any], parent: str) -> dict[str, Any]:
    start = f"{parent}."
    return {key[len(start) :]: value for key, value in config.items() if key.startswith(start)}


@dataclass
class Candidate:
    """An XP that these arguments led to in the grid's last run, or that has their delta."""

    sig: str
    record: Record
    difference: Difference

    def drift(self, request: Request) -> str:
        """What a choice is remembered under: those arguments, and those values."""
        return digest(json.dumps([request.arguments, sorted(self.difference.drifted.items())]))


@dataclass
class Decision:
    step: Literal["same", "drift", "keep", "accept", "twin", "fork", "new"]
    sig: str
    # The XP that was compared: the one found, or the one that a twin or a fork leaves behind.
    candidate: Candidate | None = None


def decide(
    request: Request,
    sig: str,
    candidates: Sequence[Candidate],
    *,
    previous: str | None,
    on_drift: str | None,
    find_twin: Callable[[], str | None],
    is_taken: Callable[[str], bool],
) -> Decision:
    """`sig` is the hash of the delta. `candidates` has `previous` first, then the newest."""
    drifted = [
        candidate
        for candidate in candidates
        if candidate.difference.drifted
        and not candidate.difference.contradicted
        and (candidate.sig == previous or request.arguments in candidate.record.arguments)
    ]
    chosen = {each.record.choices.get(each.drift(request)): each for each in reversed(drifted)}
    if "keep" in chosen and on_drift in (None, "keep"):
        return Decision("keep", chosen["keep"].sig, chosen["keep"])
    for candidate in candidates:
        if candidate.difference.agrees:
            return Decision("same", candidate.sig, candidate)
    left = drifted[0] if drifted and "fork" not in chosen else None
    if left and on_drift is None:
        return Decision("drift", left.sig, left)
    if left and on_drift in ("keep", "accept"):
        return Decision("keep" if on_drift == "keep" else "accept", left.sig, left)
    if twin := find_twin():
        return Decision("twin", twin, left)
    if is_taken(sig):
        return Decision("fork", _free(request, sig, is_taken), left)
    return Decision("new", sig, left)


def longest(request: Request, sig: str) -> str:
    """A fork's digits come from its config, so that every registry gives it the same ones."""
    return sig + digest(delta_text(request.meaning.delta) + request.config)


def _free(request: Request, sig: str, is_taken: Callable[[str], bool]) -> str:
    digits = longest(request, sig)
    longer = (digits[:count] for count in range(len(sig), len(digits) + 1, _FORK_DIGITS))
    return next(each for each in longer if not is_taken(each))


def recorded_values(
    request: Request, config: Config, difference: Difference, *, with_removed: bool
) -> dict[str, Any]:
    """What must replace today's values for the program to get the recorded config."""
    today = request.meaning
    values = {
        key: old
        for key, old in {**config.removed, **config.values}.items()
        if key in today.config
        and not same(old, today.config[key])
        and key not in difference.machine_dependent
        and (key not in today.named or key in difference.contradicted)
    }
    if with_removed:
        values.update({key: config.values[key] for key in difference.removed})
    return values


def revised(
    request: Request, record: Record, config: Config, difference: Difference, *, accept: bool
) -> tuple[Record, Config]:
    """The record with today's keys in today's order. Only `accept` changes a recorded value."""
    today = request.meaning
    kept = {**config.removed, **config.values}
    for key in difference.drifted if accept else ():
        kept.pop(key, None)
    values = {key: kept.get(key, value) for key, value in today.config.items()}
    # An accepted value reaches the keys that interpolate it.
    resolved = {
        key: value
        if key not in kept or (accept and same(kept[key], today.config[key]))
        else config.resolved.get(key, kept[key])
        for key, value in today.resolved.items()
    }
    new = replace(
        config,
        values=values,
        resolved=_only_resolved(values, resolved),
        added=[key for key in values if key in config.added or key in difference.added],
        removed={key: value for key, value in kept.items() if key not in values},
    )
    changed = difference.added or difference.removed or accept
    # A job may still run older code, from its snapshot.
    replaced = {default_digest(key, old) for key, (old, _) in difference.drifted.items() if accept}
    return (
        replace(
            record,
            config=digest(json.dumps(values)),
            resolved=digest(json.dumps(resolved)),
            arguments=dict.fromkeys(record.arguments, "") if changed else record.arguments,
            machine_dependent=sorted({*record.machine_dependent, *difference.machine_dependent}),
            declined=sorted({*record.declined, *replaced}),
        ),
        new,
    )


def settled(request: Request, record: Record) -> Record:
    """The record, knowing that this request agrees with it."""
    record = replace(record, arguments={**record.arguments, request.arguments: request.config})
    if record.code == request.code:
        return record
    return replace(record, code=request.code, named=request.hidden_defaults())


def default_digest(key: str, value: Any) -> str:
    return digest(json.dumps([key, value]))[:16]


def _only_resolved(values: dict[str, Any], resolved: dict[str, Any]) -> dict[str, Any]:
    if resolved is values:
        return {}
    return {k: new for k, new in resolved.items() if new is not values[k] and new != values[k]}
