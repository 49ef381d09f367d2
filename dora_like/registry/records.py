"""What is recorded about an XP's identity, and how it is read with no user code.

`record.json` is small, and is all that a table or the rerun of an unchanged grid reads.
`config.json` holds the whole config, and enough to rebuild a lost `record.json`.
`declarations.json` says how to read the configs of older XPs today.
"""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from dora_like.conf import is_excluded
from dora_like.errors import XPError
from dora_like.registry import disk, files, homes
from dora_like.registry.attempts import read_attempts
from dora_like.registry.jobs import read_ticket
from dora_like.registry.store import NoSuchXP, Registry

RECORD, CONFIG = IDENTITY_FILES = ("record.json", "config.json")  # In `.xp/`.
ARGV_FILE = ".argv.json"  # Dora's, in the XP's folder.


@dataclass
class Declarations:
    """What a program says about its older XPs: the settings `added`, `renamed`, `exclude` and
    `harmless`."""

    added: dict[str, Any] = field(default_factory=dict)  # What XPs without the key amount to.
    renamed: dict[str, str] = field(default_factory=dict)  # Old name to new. Sections too.
    excluded: list[str] = field(default_factory=list)  # For queries, which pass over such keys.
    harmless: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.added or self.renamed)

    def new_name(self, key: str) -> str:
        names = [key]
        while old := self._renamed_part(names[-1]):
            names.append(self.renamed[old] + names[-1][len(old) :])
            if len(names) > len(self.renamed) + 1:
                raise XPError(f"`renamed` goes round in a circle: {' -> '.join(names)}.")
        return names[-1]

    def _renamed_part(self, key: str) -> str:
        """A key that has moved into a section of its old name, as `lr.max`, stays there."""
        for old, new in self.renamed.items():
            if _within(key, old) and not (_within(new, old) and _within(key, new)):
                return old
        return ""

    def translated(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return them under today's names, and without the keys that are excluded today.

        An XP that has both names got the old one for something else.
        """
        found = dict(values)
        if self.renamed:
            names = {key: self.new_name(key) for key in values}
            found = {key if names[key] in values else names[key]: v for key, v in values.items()}
        if self.excluded:
            for key in _matching(tuple(self.excluded), tuple(found)):
                del found[key]
        return found

    def concern(self, key: str) -> bool:
        return key in self.added or any(_within(key, new) for new in self.renamed.values())


@lru_cache(maxsize=256)
def _matching(patterns: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
    """Most XPs of a registry have the same keys, so the answer is remembered."""
    return [key for key in keys if is_excluded(key, patterns) and not key.startswith("xp.")]


def _within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


_NOTHING_DECLARED = Declarations()


@dataclass
class AllDeclarations:
    """The registry keeps each program's latest, so that a query needs no user code."""

    programs: dict[str, Declarations] = field(default_factory=dict)

    def of(self, program: str) -> Declarations:
        """An XP that has no program on record may be any one's."""
        if program:
            return self.programs.get(program.partition(":")[0], _NOTHING_DECLARED)
        added = {k: v for one in self.programs.values() for k, v in one.added.items()}
        renamed = {k: v for one in self.programs.values() for k, v in one.renamed.items()}
        return Declarations(added, renamed)


class NoRecord(XPError):
    """A folder that only Dora wrote. Its record needs the project's code."""


@dataclass
class Record:
    argv: list[str]
    delta: list[tuple[str, Any]]
    excluded: dict[str, Any]
    config: str  # The digest of the config.
    resolved: str  # The digest of its resolved values, which twins share.
    # Each set of arguments that led here, with the digest of its config when that last agreed.
    arguments: dict[str, str] = field(default_factory=dict)
    # The code that last gave these defaults, and the keys that arguments hid from it then.
    code: str = ""
    named: list[str] = field(default_factory=list)
    machine_dependent: list[str] = field(default_factory=list)
    choices: dict[str, str] = field(default_factory=dict)  # "keep" or "fork", by drift.
    declined: list[str] = field(default_factory=list)  # Digests of overruled defaults.
    created: files.Time = field(default_factory=time.time)
    exact: str = ""  # The digest of the config with its `groups` and `objects`.
    basis: str = ""  # The same, less the delta's values: XPs that share it differ only in those.
    program: str = ""  # MODULE:FUNCTION
    program_file: str = ""  # Relative to the registry.
    former_programs: list[tuple[str, str]] = field(default_factory=list)  # Both, newest first.
    helpers: dict[str, str] = field(default_factory=dict)  # Of each machine-dependent key.
    extends: str = ""  # The XP whose work it starts from.
    snapshot: str = ""  # For a variant: the name of the snapshot that it was registered from.
    homes: list[str] = field(default_factory=list)  # As on the disk. See homes.py.


@dataclass
class Config:
    """What an XP ran with. Only its first attempt, and `--on_drift accept`, change `values`."""

    argv: list[str]
    delta: list[tuple[str, Any]]
    values: dict[str, Any]
    resolved: dict[str, Any]  # Only where it differs from `values`.
    groups: dict[str, Any] = field(default_factory=dict)  # The option of each Hydra group.
    objects: dict[str, list[str]] = field(default_factory=dict)  # As in `Description`.
    later: dict[str, Any] = field(default_factory=dict)  # Keys that only later attempts had.
    local: dict[str, Any] = field(default_factory=dict)  # Machine-dependent values, as they ran.
    dismissed: list[str] = field(default_factory=list)  # Lost keys that were not renamed.
    program: list[str] = field(default_factory=list)  # `program` and `program_file` of its record.
    homes: list[str] = field(default_factory=list)  # As on the disk. See homes.py.
    outside: dict[str, Any] = field(default_factory=dict)  # As in `Description`, as it last ran.
    mixed: dict[str, list[Any]] = field(default_factory=dict)  # Those that changed on the way.
    assumed: list[str] = field(default_factory=list)  # Dora ran it, and left no value of these.

    def shown(self, declared: Declarations) -> dict[str, Any]:
        """Return what a table may state about the XP."""
        values = self.amounts_to(declared, resolved=True)
        for key in self.assumed:
            values.pop(declared.new_name(key), None)
        return values | declared.translated({**self.local, **self._in_turn()})

    def from_outside(self, declared: Declarations) -> dict[str, Any]:
        """Return what tells the XP from one with the same `values`."""
        return declared.translated({**self.outside, **self._in_turn()})

    def _in_turn(self) -> dict[str, str]:
        return {key: " -> ".join(map(str, values)) for key, values in self.mixed.items()}

    def all_resolved(self) -> dict[str, Any]:
        return {**self.values, **self.resolved}

    def ran_with(self, declared: Declarations, resolved: bool = False) -> dict[str, Any]:
        """Under today's names."""
        values = self.all_resolved() if resolved else self.values
        found = declared.translated(values)
        if len(found) < len(values):
            followed = self.followed_arguments() & values.keys()
            found |= {declared.new_name(key): values[key] for key in sorted(followed)}
        return found

    def followed_arguments(self) -> set[str]:
        """Return the keys that an argument set and that another key interpolates.

        Even an excluded one changes the experiment then, so it must keep XPs apart in a mean.
        """
        texts = [text for text in map(str, self.values.values()) if "${" in text]
        words = set(re.findall(r"\w+", " ".join(texts)))
        typed = {word.partition("=")[0].lstrip("+") for word in self.argv} & self.values.keys()
        return {key for key in typed if not words.isdisjoint(key.split("."))}

    def amounts_to(self, declared: Declarations, resolved: bool = False) -> dict[str, Any]:
        """With the declared value of each key that it lacks, unless an attempt had another."""
        values, later = self.ran_with(declared, resolved), declared.translated(self.later)
        for key, value in declared.added.items():
            if key not in values and later.get(key, value) == value:
                values[key] = value
        return values

    def encode(self, values_text: str = "") -> bytes:
        """`values_text` is `values` as JSON, where the caller has paid for it already."""
        rest = files.encode_record({k: v for k, v in vars(self).items() if k != "values"})
        return b'%s, "values": %s}\n' % (
            rest[:-2],
            (values_text or json.dumps(self.values)).encode(),
        )


def read_record(registry: Registry, sig: str) -> Record | None:
    record = files.read_as(Record, registry.own_file(sig, RECORD))
    if record and (old := _former_homes(registry, sig, record)):
        record.argv, record.delta = homes.moved(
            (record.argv, record.delta), old, homes.of(registry.xps)
        )
    return record


def read_whole_config(registry: Registry, sig: str) -> Config | None:
    config = files.read_as(Config, registry.own_file(sig, CONFIG))
    if config and (old := _former_homes(registry, sig, config)):
        moved = partial(homes.moved, old=old, new=homes.of(registry.xps))
        config.argv, config.delta, config.resolved = moved(
            (config.argv, config.delta, config.resolved)
        )
        # A default that spells out the old path still does so today.
        given = [key for key in config.values if any(_within(key, one) for one, _ in config.delta)]
        config.values |= {key: moved(config.values[key]) for key in given}
    return config


def _former_homes(registry: Registry, sig: str, stored: Record | Config) -> Sequence[str]:
    """Return where the XPs were when this was written, if it names one and they have moved."""
    if registry.remote or not homes.may_name_an_xp(stored.argv):
        return ()
    today, then = homes.of(registry.xps), tuple(stored.homes)
    if len(then) != len(today) and not homes.mentions(stored.argv, today):
        then = (f"{_where_it_ran(registry, sig)}/{registry.dora.xps}",) * 2
    return then if len(then) == len(today) and then != today else ()


def _where_it_ran(registry: Registry, sig: str) -> str:
    """An earlier release recorded no homes. A path to any other registry must stay as it is."""
    with suppress(files.DamagedFile):
        for start in (attempt.start for attempt in read_attempts(registry, sig)):
            ticket = (
                None if start.registry or not start.token else read_ticket(registry, start.token)
            )
            if found := str(ticket.dora["dir"]) if ticket else start.registry:
                return found
    return str(registry.dir)


def _with_homes(
    registry: Registry, record: Record, config: bytes | None
) -> tuple[Record, bytes | None]:
    if not homes.may_name_an_xp(record.argv):
        return record, config
    today = list(homes.of(registry.xps))
    config = config and json.dumps({**json.loads(config), "homes": today}).encode()
    return replace(record, homes=today), config


def read_dora_argv(registry: Registry, sig: str) -> list[str] | None:
    path = f"{registry.folder(sig)}/{ARGV_FILE}"
    content = files.read_bytes(path)
    if content is None:
        return None
    with suppress(ValueError, msgspec.ValidationError):
        return msgspec.convert(json.loads(content), list[str])
    raise files.DamagedFile(f"{path} is damaged: it is not a list of arguments.")


def read_config(registry: Registry, sig: str) -> Config:
    config = read_whole_config(registry, sig)
    if config is None and disk.exists(registry.own_file(sig, RECORD)):
        raise files.DamagedFile(f"{registry.own_file(sig, CONFIG)} is missing.")
    if config is None:
        raise missing(registry, sig)
    return config


def missing(registry: Registry, sig: str) -> XPError:
    if not disk.refresh(registry.folder(sig)):
        return NoSuchXP(f"no XP in {registry.dir} has the signature {sig}. `xp ls` lists them.")
    return NoRecord(f"XP {sig} has no record yet. `xp info --sig {sig}` gives it one.")


class Nested(dict[str, Any]):
    """A dict that also answers `cfg.optim.lr`, as the program's own config does."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the recorded config has no key {name!r}")
        return self[name]


def flatten(row: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"train": {"loss": 1}}` becomes `{"train.loss": 1}`."""
    flat = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: dict[str, Any]) -> Nested:
    tree = Nested()
    for key, value in flat.items():
        node = tree
        while "." in key and isinstance(node.get(key.partition(".")[0], tree), Nested):
            parent, _, key = key.partition(".")
            node = node.setdefault(parent, Nested())
        node[key] = value
    return tree


def unnest(tree: Nested, prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        is_section = isinstance(value, Nested)
        flat.update(unnest(value, f"{prefix}{key}.") if is_section else {prefix + key: value})
    return flat


def create_folder(registry: Registry, sig: str, record: Record, config: bytes) -> bool:
    """Make a new XP's folder appear whole, in one rename. False if it exists already."""
    folder = registry.folder(sig)
    temporary = files.temporary_name(folder)
    record, content = _with_homes(registry, record, config)
    try:
        os.mkdir(temporary)
        os.mkdir(f"{temporary}/.xp")
        files.write_new(f"{temporary}/{ARGV_FILE}", json.dumps(record.argv).encode())
        files.write_new(f"{temporary}/.xp/{CONFIG}", content or b"")
        files.write_new(f"{temporary}/.xp/{RECORD}", files.encode_record(vars(record)))
        os.rename(temporary, folder)
    except OSError as error:
        import shutil

        shutil.rmtree(temporary, ignore_errors=True)
        if disk.exists(folder):
            return False
        raise files.cannot_write(folder, error) from None
    return True


def rewrite(registry: Registry, sig: str, record: Record, config: bytes | None) -> None:
    """The config goes first, since the record can be rebuilt from it."""
    if (
        config is None
        and homes.may_name_an_xp(record.argv)
        and tuple(record.homes) != homes.of(registry.xps)
    ):
        config = read_config(registry, sig).encode()
    record, config = _with_homes(registry, record, config)
    if config is not None:
        files.write_whole(registry.own_file(sig, CONFIG), config)
        if not disk.exists(path := f"{registry.folder(sig)}/{ARGV_FILE}"):
            files.write_whole(path, json.dumps(record.argv).encode())
    files.write_record(registry.own_file(sig, RECORD), vars(record))


def read_declarations(registry: Registry) -> AllDeclarations:
    return (
        files.read_if_sound(AllDeclarations, registry.dir / "declarations.json")
        or AllDeclarations()
    )


def store_declarations(registry: Registry, program: str, declared: Declarations) -> None:
    stored, module = read_declarations(registry).programs, program.partition(":")[0]
    if stored.get(module, Declarations()) != declared and disk.exists(registry.xps):
        programs = {name: vars(one) for name, one in {**stored, module: declared}.items()}
        with suppress(files.CannotWrite):
            files.write_record(registry.dir / "declarations.json", {"programs": programs})
