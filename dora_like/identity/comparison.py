"""How today's config departs from the one that an XP ran with, and so which XP some arguments are.

Nothing here does I/O. docs/identity.md explains the decisions.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dora_like.identity.outside import Supplier, are_comparable
from dora_like.identity.schema import Description
from dora_like.identity.secrets import HIDDEN, Secrets, holds_hidden, names_a_secret
from dora_like.identity.signature import delta_text, digest
from dora_like.identity.sources import same_code
from dora_like.registry.records import Config, Declarations, Record
from dora_like.runtime.xp import CODE, EXTENDS

Changes = dict[str, tuple[Any, Any]]  # Old value, new value.
_NO_KNOWN_SECRETS = Secrets()

_FORK_DIGITS = 4


@dataclass
class Setting:
    """What all requests of one command share."""

    declared: Declarations = field(default_factory=Declarations)
    is_excluded: Callable[[str], bool] = lambda _: False
    helper_of: Callable[[str], str] = lambda _: ""
    program: str = ""
    program_file: str = ""
    snapshot: str = ""  # Its name, if the requests are for variants.
    supplier_of: Callable[[str], Supplier] = lambda _: Supplier.MACHINE

    def __post_init__(self) -> None:
        # A change to `exclude` shows in the config's own digest.
        declared = {"added": self.declared.added, "renamed": self.declared.renamed}
        self.text = json.dumps([declared, self.program])


class Request:
    """What some arguments mean today, with its digests. `code` stands for the defaults' source."""

    def __init__(self, description: Description, code: str, setting: Setting) -> None:
        self.description, self.code, self.setting = description, code, setting
        self.arguments = digest(json.dumps(description.arguments))[:16]
        self.config_text = json.dumps(description.config)
        self.config = digest(self.config_text)
        self.exact = _exact(
            self.config, description.groups, description.objects, description.outside
        )
        self.stamp = digest(self.exact + setting.text)

    def excludes(self, key: str) -> bool:
        """A command's own patterns are in its arguments, so they show in what it has left out."""
        is_ours = key in (CODE, EXTENDS)
        return not is_ours and (key in self.description.excluded or self.setting.is_excluded(key))

    def supplier_of(self, key: str) -> Supplier | None:
        """Return None for a value that the config's own text gives."""
        today = self.description
        if key in today.outside:
            return Supplier.ENVIRONMENT if key in today.from_variables else Supplier.FILE
        if "${" in str(today.resolved[key]):
            return Supplier.JOB
        return self.setting.supplier_of(key) if key in today.computed else None

    def as_submitted(self, defaults: Mapping[str, Any]) -> "Request":
        """Return it with these defaults wherever a job's environment has given others."""
        today = self.description
        theirs = {
            key: defaults[key]
            for key in (today.computed - today.named - today.secret) & defaults.keys()
            if not same(defaults[key], today.config[key])
            if self.supplier_of(key) is Supplier.ENVIRONMENT
        }
        return self._with(theirs)

    def as_built(self, values: Mapping[str, Any]) -> "Request":
        """Return it with the recorded values that `Schema.build` puts in place of today's.

        No argument can stand for such a value if the code overwrites it, as `__post_init__` may.
        """
        today = self.description
        keys = (today.computed - today.secret - today.outside.keys()) & values.keys()
        return self._with({k: values[k] for k in keys if not same(values[k], today.config[k])})

    def _with(self, values: dict[str, Any]) -> "Request":
        today = self.description
        today = replace(today, config=today.config | values, resolved=today.resolved | values)
        return Request(today, self.code, self.setting) if values else self

    def resolved(self) -> str:
        if self.description.resolved is self.description.config:
            return self.config
        return digest(json.dumps(self.description.resolved))

    def is_settled(self, record: Record) -> bool:
        """Whether these arguments led to this record, with this very config, code and settings."""
        return record.arguments.get(self.arguments) == self.stamp and record.code == self.code

    def hidden_defaults(self) -> list[str]:
        """The keys whose default in `code` this request says nothing about."""
        return sorted(self.description.named) if self.code else []

    def first_record(self, resolved: str) -> tuple[Record, Config]:
        today, program = self.description, [self.setting.program, self.setting.program_file]
        argv, delta = list(today.argv), list(today.delta)
        config = Config(
            argv, delta, today.config, only_resolved(today.config, today.resolved),
            groups=today.groups, objects=today.objects, program=program, outside=today.outside,
        )  # fmt: skip
        record = Record(
            argv, delta, today.excluded, self.config, resolved, {self.arguments: self.stamp},
            self.code, self.hidden_defaults(), exact=self.exact, basis=basis_of(config),
            program=program[0], program_file=program[1], extends=today.config.get(EXTENDS, ""),
            snapshot=self.setting.snapshot,
        )  # fmt: skip
        return record, config


@dataclass
class Difference:
    drifted: Changes = field(default_factory=dict)
    regrouped: Changes = field(default_factory=dict)  # Hydra groups whose default option changed.
    contradicted: list[str] = field(default_factory=list)  # The arguments give another value.
    unproven: dict[str, Any] = field(default_factory=dict)  # They name a key that it never had.
    machine_dependent: list[str] = field(default_factory=list)
    retyped: Changes = field(default_factory=dict)  # Such as 1 and 1.0, which are one value.
    gained: dict[str, Any] = field(default_factory=dict)
    lost: dict[str, Any] = field(default_factory=dict)
    groups_exchanged: tuple[Sequence[str], Sequence[str]] = (), ()  # Those lost, and those gained.
    # Those of `drifted` that have another value though their own code or text is the same.
    suppliers: dict[str, Supplier] = field(default_factory=dict)
    gone_program: str = ""  # It made the XP, and ours is not the same code under a new name.

    @property
    def by_environment(self) -> list[str]:
        return [key for key in self.drifted if self.suppliers.get(key) is Supplier.ENVIRONMENT]

    @property
    def is_only_environment(self) -> bool:
        others = {k: v for k, v in self.drifted.items() if k not in self.by_environment}
        return replace(self, drifted=others).agrees

    @property
    def exchanged(self) -> bool:
        """Keys were both gained and lost, so one may be a rename. An empty section is no key."""
        return all(any(value != {} for value in keys.values()) for keys in (self.gained, self.lost))

    @property
    def agrees(self) -> bool:
        changed = self.drifted or self.regrouped or self.contradicted or self.gone_program
        return not (changed or self.unproven or self.exchanged)

    @property
    def exchange(self) -> str:
        """What a choice to keep the XP through this exchange is recorded as."""
        return digest(json.dumps([sorted(self.gained), sorted(self.lost)]))[:16]


def same(old: Any, new: Any) -> bool:
    """`==`, but NaN is itself."""
    return bool(old == new) or json.dumps(old) == json.dumps(new)


def compare(request: Request, record: Record, config: Config) -> Difference:
    today, declared, found = request.description, request.setting.declared, Difference()
    ran, resolved = config.ran_with(declared), config.ran_with(declared, resolved=True)
    proven, objects = config.amounts_to(declared), declared.translated(config.objects)
    recorded = {**declared.translated(config.later), **proven}
    unedited = set(still_machine_dependent(request, record))
    if same_code(record.code, request.code):
        unedited |= today.computed.difference(record.named)
    local = declared.translated(config.local)
    for key, new in today.config.items():
        old = recorded.get(key, new)
        is_equal = same(old, new) or same(resolved.get(key, old), today.resolved[key])
        if key not in recorded:
            found.gained[key] = new
        if is_equal and not _other_object(objects.get(key), today.objects.get(key)):
            if key in today.named and key not in proven:
                found.unproven[key] = new
            elif type(old) is not type(new) and old == new:
                found.retyped[key] = (old, new)
            elif key in today.outside and key in ran:
                _compare_supplied(found, request, key, resolved[key], local)
        elif key in today.named:
            found.contradicted.append(key)
        elif key in unedited and key in ran and "${" not in f"{old}{new}":
            _compare_supplied(found, request, key, old, local)
        elif key in unedited and key in ran:
            found.machine_dependent.append(key)
        else:
            found.drifted[key] = (old, new)
    for key, old in {**declared.translated(config.later), **ran}.items():
        if key not in today.config and key not in config.dismissed:
            found.lost.update({} if request.excludes(key) else {key: old})
    chosen = {str(left).lstrip("+~") for left, _ in today.arguments} if today.groups else ()
    options = {group: declared.added[group] for group in today.groups if group in declared.added}
    for group, option in (options | declared.translated(config.groups)).items():
        if today.groups.get(group, option) == option:
            continue
        if group not in chosen:
            found.regrouped[group] = (option, today.groups[group])
        elif group in options:
            found.contradicted.append(group)
    had = {*options, *declared.translated(config.groups)}
    old_groups = [g for g in declared.translated(config.groups) if g not in today.groups]
    found.groups_exchanged = old_groups, [group for group in today.groups if group not in had]
    _compare_shapes(found, today)
    return found


def _compare_supplied(
    found: Difference, request: Request, key: str, recorded: Any, local: dict[str, Any]
) -> None:
    """A job's set-up may give a variable another value than the shell did. Either is the XP's."""
    now, supplier = request.description.resolved[key], request.supplier_of(key)
    known = [old for old in (recorded, local.get(key, recorded)) if are_comparable(old, now)]
    if not known or same(recorded, now):
        return
    is_its_own = supplier is Supplier.ENVIRONMENT and same(known[-1], now)
    if is_its_own or supplier not in (Supplier.ENVIRONMENT, Supplier.FILE):
        found.machine_dependent.append(key)
    else:
        found.drifted[key], found.suppliers[key] = (known[0], now), supplier


def still_machine_dependent(request: Request, record: Record) -> list[str]:
    """The keys that were noted as such, and whose default is computed as it was then."""
    helper_of, new_name = request.setting.helper_of, request.setting.declared.new_name
    today = {key: helper_of(new_name(key)) for key in record.machine_dependent}
    return [new_name(key) for key, now in today.items() if record.helpers.get(key, now) == now]


def noting(request: Request, record: Record, found: Difference) -> Record:
    keys = sorted({*still_machine_dependent(request, record), *found.machine_dependent})
    helpers = {key: request.setting.helper_of(key) for key in keys}
    return replace(record, machine_dependent=keys, helpers=helpers)


def _other_object(old: list[str] | None, new: list[str] | None) -> bool:
    """The same typed text is the same value, even if the object holds the time of day."""
    return bool(old and new and old[1] != new[1] and (old[0] != new[0] or not new[0]))


def _compare_shapes(found: Difference, today: Description) -> None:
    """A value that became a section, or the reverse, has changed, though no key is in both."""
    for old, value in found.lost.items():
        for new in found.gained:
            if new.startswith(f"{old}.") and value != {}:
                change = (value, _section(today.config, old))
            elif old.startswith(f"{new}.") and today.config[new] != {}:
                change = (_section(found.lost, new), today.config[new])
            else:
                continue
            if new in today.named:
                found.contradicted.append(new)
            else:
                found.drifted[min(old, new, key=len)] = change


def _section(config: dict[str, Any], parent: str) -> dict[str, Any]:
    start = f"{parent}."
    return {key[len(start) :]: value for key, value in config.items() if key.startswith(start)}


def recorded_values(request: Request, config: Config, found: Difference) -> dict[str, Any]:
    """What must replace today's values for the program to get the recorded ones."""
    today, declared = request.description, request.setting.declared
    recorded = {**declared.translated(config.later), **config.amounts_to(declared)}
    supplied = {key: old for key, (old, _) in found.drifted.items() if key in found.suppliers}
    return supplied | {
        key: old
        for key, old in recorded.items()
        if key in today.config
        and not same(old, today.config[key])
        and key not in found.machine_dependent
        and (key not in today.named or key in found.contradicted)
    }


def accepted(
    request: Request, record: Record, config: Config, found: Difference, has_work: bool = False
) -> tuple[Record, Config]:
    """After `--on_drift accept`. A key that was merely gained stays a gap.

    No stale mark tells of a variable, so work keeps the value that a variable gave it.
    """
    today, declared = request.description, request.setting.declared
    values = {
        key: old for key, old in config.ran_with(declared).items() if key not in found.drifted
    }
    values |= {k: v for k, v in today.config.items() if k in found.drifted or k in found.unproven}
    values = {key: values[key] for key in {**today.config, **values} if key in values}
    was = config.ran_with(declared, resolved=True)
    # An accepted value reaches the keys that interpolate it.
    current = [
        key for key in values if key in today.config and same(values[key], today.config[key])
    ]
    unread = {key for key in config.outside if key not in today.outside} - found.drifted.keys()
    resolved = {**was, **{key: today.resolved[key] for key in current if key not in unread}}
    settled_now = {*found.drifted, *found.unproven}

    def unsettled(old: dict[str, Any]) -> dict[str, Any]:
        return {key: v for key, v in old.items() if declared.new_name(key) not in settled_now}

    outside = unsettled(config.outside)
    outside |= {key: today.outside[key] for key in settled_now & today.outside.keys()}
    local, mixed = unsettled(config.local), unsettled(config.mixed)
    for key in found.by_environment if has_work else ():
        local[key] = declared.translated(config.local).get(key, was[key])
        outside[key] = declared.translated(config.outside).get(key, local[key])
        mixed |= {old: v for old, v in config.mixed.items() if declared.new_name(old) == key}
    # Under its own names, since a job may still run older code, from its snapshot.
    own = {declared.new_name(key): key for key in config.ran_with(Declarations())}
    own = {new: old for new, old in own.items() if old not in values or old == new}
    resolved = {own.get(key, key): resolved[key] for key in values}
    values = {own.get(key, key): value for key, value in values.items()}
    config = replace(
        config, values=values, resolved=only_resolved(values, resolved),
        groups=today.groups, objects=today.objects, dismissed=[*config.dismissed, *found.lost],
        later=unsettled(config.later), local=local, mixed=mixed,
        outside=dict(sorted(outside.items())),
        assumed=list(unsettled(dict.fromkeys(config.assumed))),
    )  # fmt: skip
    replaced = {default_digest(own.get(key, key), old) for key, (old, _) in found.drifted.items()}
    return for_config(
        replace(record, declined=sorted({*record.declined, *replaced})), config
    ), config


def for_config(record: Record, config: Config) -> Record:
    """With the digests of this config. Every set of arguments is then compared afresh."""
    text = digest(json.dumps(config.values))
    is_plain = not (config.later or config.local or config.mixed or config.assumed)
    return replace(
        record, config=text, resolved=digest(json.dumps(config.all_resolved())),
        exact=_exact(text, config.groups, config.objects, config.outside) if is_plain else "",
        basis=basis_of(config), arguments=dict.fromkeys(record.arguments, ""),
    )  # fmt: skip


def settled(request: Request, record: Record, found: Difference) -> Record:
    """The record, knowing that this request agrees with it."""
    arguments = {**record.arguments, request.arguments: request.stamp}
    record = replace(noting(request, record, found), arguments=arguments)
    if record.code == request.code:
        return record
    return replace(record, code=request.code, named=request.hidden_defaults())


def basis_of(config: Config) -> str:
    rest = dict(config.values)
    for key, _ in config.delta:
        if key in rest and "${" not in str(rest[key]):
            rest[key] = ...
    parts = [rest, config.groups, config.later, *filter(None, [config.outside, config.mixed])]
    return digest(json.dumps(parts, default=repr))[:16]


def _exact(
    config: str, groups: dict[str, Any], objects: dict[str, list[str]], outside: dict[str, Any]
) -> str:
    parts = [config, groups, objects, *([sorted(outside.items())] if outside else [])]
    return digest(json.dumps(parts)) if groups or objects or outside else config


def default_digest(key: str, value: Any) -> str:
    return digest(json.dumps([key, value]))[:16]


def only_resolved(values: dict[str, Any], resolved: dict[str, Any]) -> dict[str, Any]:
    if resolved is values:
        return {}
    return {k: new for k, new in resolved.items() if new is not values[k] and new != values[k]}


def with_todays_secrets(
    config: Config, today: Description, new_name: Callable[[str], str]
) -> Config:
    """Return the recorded config with today's value wherever the two differ only in a secret."""

    def is_same(key: str, old: Any, new: Any) -> bool:
        is_default = key not in today.named
        if key in today.secret and (old is None or (is_default and _fits(new or HIDDEN, old))):
            return True
        if not is_default and key in dict(today.delta):
            return False
        # It may be in clear from before it counted as a secret, and be unset or elsewhere now.
        pattern = HIDDEN if old is None and names_a_secret(key) else old
        pattern = _NO_KNOWN_SECRETS.value(key, pattern) if is_default else pattern
        return holds_hidden(pattern) and (new in (None, "") or _fits(pattern, new))

    return _with_todays(config, today, new_name, is_same)


def without_secret_defaults(
    config: Config, today: Description, new_name: Callable[[str], str]
) -> Config:
    """Return the config without the defaults that it got before they counted as secrets."""

    def is_same(key: str, old: Any, new: Any) -> bool:
        is_hidden = key in today.secret and key not in today.named
        return is_hidden and (old is None or _fits(new or HIDDEN, old))

    return _with_todays(config, today, new_name, is_same)


def _with_todays(
    config: Config,
    today: Description,
    new_name: Callable[[str], str],
    is_same: Callable[[str, Any, Any], bool],
) -> Config:
    def updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        differing = ((key, new_name(key)) for key in old if new.get(key, ...) != old[key])
        changes = {
            key: new[name]
            for key, name in differing
            if name in new and is_same(name, old[key], new[name])
        }
        return {**old, **changes} if changes else old

    return replace(
        config,
        values=updated(config.values, today.config),
        resolved=updated(config.resolved, today.resolved),
        later=updated(config.later, today.config),
        local=updated(config.local, today.config),
    )


def _fits(pattern: Any, value: Any) -> bool:
    """Return True if some secrets in place of each HIDDEN would give this value."""
    if pattern == HIDDEN:
        return True
    if isinstance(pattern, list) and isinstance(value, list):
        return len(pattern) == len(value) and all(map(_fits, pattern, value))
    if isinstance(pattern, dict) and isinstance(value, dict):
        return pattern.keys() == value.keys() and all(_fits(pattern[k], value[k]) for k in value)
    if isinstance(pattern, str) and isinstance(value, str):
        return bool(re.fullmatch(".*".join(map(re.escape, pattern.split(HIDDEN))), value, re.S))
    return bool(pattern == value)


@dataclass
class Candidate:
    """An XP that these arguments may mean. `was_theirs` if they have led to it before."""

    sig: str
    record: Record
    difference: Difference
    was_theirs: bool
    has_run: bool = False  # Known only where several agree.

    @property
    def is_in_doubt(self) -> bool:
        """Whether only the user can say that it is their XP, or that it is not."""
        found = self.difference
        if found.agrees or found.contradicted:
            return False
        return self.was_theirs or not (found.drifted or found.regrouped)

    def drift(self, request: Request) -> str:
        """What a choice is remembered under: those arguments, and those changes."""
        found = self.difference
        others = [found.regrouped, found.unproven, found.exchanged and found.exchange]
        others.append(found.gone_program)
        changes = [sorted(found.drifted.items()), *filter(None, others)]
        return digest(json.dumps([request.arguments, *changes]))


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
    on_drift: str | None,
    find_twin: Callable[[], str | None],
    is_taken: Callable[[str], bool],
) -> Decision:
    """`sig` is the hash of the delta. Of `candidates`, the grid's is first, then the newest."""
    drifted = [candidate for candidate in candidates if candidate.is_in_doubt]
    chosen = {each.record.choices.get(each.drift(request)): each for each in reversed(drifted)}
    if "keep" in chosen and on_drift in (None, "keep"):
        return Decision("keep", chosen["keep"].sig, chosen["keep"])
    agreeing = [candidate for candidate in candidates if candidate.difference.agrees]
    left = drifted[0] if drifted and "fork" not in chosen else None
    if agreeing and not any(request.arguments in each.record.arguments for each in agreeing):
        # That other arguments have registered today's config does not say that theirs is to go.
        left = left and next((c for c in drifted if request.arguments in c.record.arguments), None)
    elif agreeing:
        left = None
    best = max(agreeing, key=lambda candidate: candidate.has_run, default=None)
    if best and not left:
        return Decision("same", best.sig, best)
    # No recorded value can bring back a program that is gone.
    if left and (on_drift is None or (on_drift == "keep" and left.difference.gone_program)):
        return Decision("drift", left.sig, left)
    if left and on_drift in ("keep", "accept"):
        return Decision("keep" if on_drift == "keep" else "accept", left.sig, left)
    if twin := best.sig if best else find_twin():
        return Decision("twin", twin, left)
    if is_taken(sig):
        return Decision("fork", _free(request, sig, is_taken), left)
    return Decision("new", sig, left)


def longest(request: Request, sig: str) -> str:
    """A fork's digits come from its config, so that every registry gives it the same ones."""
    digits = digest(delta_text(request.description.delta) + request.config)
    if request.description.outside:  # Any number of forks may differ in nothing else.
        digits = digits[:_FORK_DIGITS] + request.exact[_FORK_DIGITS:]
    return sig + digits


def _free(request: Request, sig: str, is_taken: Callable[[str], bool]) -> str:
    digits = longest(request, sig)
    longer = (digits[:count] for count in range(len(sig), len(digits) + 1, _FORK_DIGITS))
    return next(each for each in longer if not is_taken(each))
