"""What is recorded about an XP's identity, and how it is read with no user code.

`record.json` is small, and is all that a table or the rerun of an unchanged grid reads.
`config.json` holds the whole config, and enough to rebuild a lost `record.json`.
"""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.registry.xp import XP

RECORD, CONFIG = IDENTITY_FILES = ("record.json", "config.json")  # In `.xp/`.
ARGV_FILE = ".argv.json"  # Dora's, in the XP's folder.


class NoRecord(XPError):
    """A folder that only Dora wrote. Its record needs the project's code."""


@dataclass
class Record:
    argv: list[str]
    delta: list[Any]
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
    created: float = field(default_factory=time.time)


@dataclass
class Config:
    argv: list[str]
    delta: list[Any]
    values: dict[str, Any]
    resolved: dict[str, Any]  # Only where it differs from `values`.
    added: list[str] = field(default_factory=list)
    removed: dict[str, Any] = field(default_factory=dict)  # With the last value of each.

    def all_resolved(self) -> dict[str, Any]:
        return {**self.values, **self.resolved}

    def encode(self, values_text: str = "") -> bytes:
        """`values_text` is `values` as JSON, where the caller has paid for it already."""
        rest = files.encode_record({k: v for k, v in vars(self).items() if k != "values"})
        return b'%s, "values": %s}\n' % (
            rest[:-2],
            (values_text or json.dumps(self.values)).encode(),
        )


def read_record(registry: Registry, sig: str) -> Record | None:
    path = registry.own_file(sig, RECORD)
    record = files.read_as(Record, path)
    if record and not (
        _is_origin(record.argv, record.delta)
        and type(record.excluded) is type(record.arguments) is type(record.choices) is dict
        and type(record.named) is type(record.machine_dependent) is type(record.declined) is list
        and type(record.config) is type(record.resolved) is str
        and isinstance(record.created, int | float)
    ):
        raise files.DamagedFile(f"{path} is damaged: a field has the wrong type.")
    return record


def read_whole_config(registry: Registry, sig: str) -> Config | None:
    path = registry.own_file(sig, CONFIG)
    config = files.read_as(Config, path)
    if config and not (
        _is_origin(config.argv, config.delta)
        and type(config.values) is type(config.resolved) is type(config.removed) is dict
        and type(config.added) is list
    ):
        raise files.DamagedFile(f"{path} is damaged: a field has the wrong type.")
    return config


def _is_argv(argv: Any) -> bool:
    return type(argv) is list and all(type(argument) is str for argument in argv)


def _is_origin(argv: Any, delta: Any) -> bool:
    return (
        _is_argv(argv)
        and type(delta) is list
        and all(type(pair) is list and len(pair) == 2 and type(pair[0]) is str for pair in delta)
    )


def read_dora_argv(registry: Registry, sig: str) -> list[str] | None:
    path = f"{registry.folder(sig)}/{ARGV_FILE}"
    content = files.read_bytes(path)
    if content is None:
        return None
    with suppress(ValueError):
        if _is_argv(argv := json.loads(content)):
            return list(argv)
    raise files.DamagedFile(f"{path} is damaged: it is not a list of arguments.")


def read_xp(registry: Registry, sig: str) -> XP:
    """The XP as it was recorded. Its `cfg` is plain nested data, read on first use."""
    record = read_record(registry, sig)
    if record is None:
        raise _missing(registry, sig)
    delta = [(key, value) for key, value in record.delta]
    make_cfg = partial(_read_nested, registry, sig)
    return XP(registry.dora, sig, record.argv, delta, record.excluded, make_cfg)


def read_config(registry: Registry, sig: str) -> dict[str, Any]:
    """The recorded config, with dotted keys, and resolved where that was recorded."""
    config = read_whole_config(registry, sig)
    if config is None and os.path.exists(registry.own_file(sig, RECORD)):
        raise files.DamagedFile(f"{registry.own_file(sig, CONFIG)} is missing.")
    if config is None:
        raise _missing(registry, sig)
    return config.all_resolved()


def _missing(registry: Registry, sig: str) -> XPError:
    if not os.path.isdir(registry.folder(sig)):
        return NoSuchXP(f"no XP in {registry.dir} has the signature {sig}. `xp ls` lists them.")
    return NoRecord(f"XP {sig} has no record yet. `xp info --sig {sig}` gives it one.")


class Nested(dict[str, Any]):
    """A dict that also answers `cfg.optim.lr`, as the program's own config does."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the recorded config has no key {name!r}")
        return self[name]


def nest(flat: dict[str, Any]) -> Nested:
    tree = Nested()
    for key, value in flat.items():
        node = tree
        while "." in key and isinstance(node.get(key.partition(".")[0], tree), Nested):
            parent, _, key = key.partition(".")
            node = node.setdefault(parent, Nested())
        node[key] = value
    return tree


def _read_nested(registry: Registry, sig: str) -> Nested:
    return nest(read_config(registry, sig))


def create_folder(registry: Registry, sig: str, record: Record, config: bytes) -> bool:
    """Make a new XP's folder appear whole, in one rename. False if it exists already."""
    folder = registry.folder(sig)
    temporary = files.temporary_name(folder)
    try:
        os.mkdir(temporary)
        os.mkdir(f"{temporary}/.xp")
        files.write_new(f"{temporary}/{ARGV_FILE}", json.dumps(record.argv).encode())
        files.write_new(f"{temporary}/.xp/{CONFIG}", config)
        files.write_new(f"{temporary}/.xp/{RECORD}", files.encode_record(vars(record)))
        os.rename(temporary, folder)
    except OSError as error:
        import shutil

        shutil.rmtree(temporary, ignore_errors=True)
        if os.path.isdir(folder):
            return False
        raise files.cannot_write(folder, error) from None
    return True


def rewrite(registry: Registry, sig: str, record: Record, config: bytes | None) -> None:
    """The config goes first, since the record can be rebuilt from it."""
    if config is not None:
        files.write_whole(registry.own_file(sig, CONFIG), config)
        if not os.path.exists(path := f"{registry.folder(sig)}/{ARGV_FILE}"):
            files.write_whole(path, json.dumps(record.argv).encode())
    files.write_record(registry.own_file(sig, RECORD), vars(record))
