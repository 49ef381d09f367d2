"""What an attempt used: the project's files, its input files and the packages that it imported.

While it runs, its processes append to a journal, of which each host has its own. So the record can
be read at any time, and outlives a kill. When the attempt ends, the journals become one `Used`. It
is stored in the registry under its digest, and the outcome holds only that digest.
"""

import json
import re
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Protocol

from dora_like.registry import disk, files
from dora_like.registry.store import Registry


@dataclass
class Used:
    """A path is relative to the project's root if it is in the checkout, and else absolute."""

    # The fingerprint of each file, folder or pattern, as it was when the attempt first used it.
    files: dict[str, str] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # Those of `files` that are not code.
    # The other fingerprints of a file that changed during the attempt, and that it used again.
    later: dict[str, list[str]] = field(default_factory=dict)
    # The version of each package. If two environments gave two, the second is `NAME@PLACE`.
    packages: dict[str, str] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # Each package's `site-packages`.
    # The files that Hydra merged, in order, each with the package that it went under.
    hydra: list[tuple[str, str]] = field(default_factory=list)

    def fingerprints(self, path: str) -> list[str]:
        """Return every version of this file that the attempt used."""
        return [self.files[path], *self.later.get(path, ())]


class _Ending(Protocol):
    used: str


class _Attempt(Protocol):
    @property
    def folder(self) -> str: ...

    @property
    def outcome(self) -> _Ending | None: ...


_DIGEST = re.compile(r"[0-9a-f]{16}")
_unstored: dict[str, Used] = {}  # What a reader that may not write has made from journals.


def digest_of(registry: Registry, attempt: _Attempt) -> str:
    """Return the digest of what the attempt has used so far.

    It is empty for an attempt of an earlier release, and for one that never reached its program.
    """
    return attempt.outcome.used if attempt.outcome else ""


def read(registry: Registry, digest: str) -> Used | None:
    if not _DIGEST.fullmatch(digest):
        return None
    return _unstored.get(digest) or files.read_if_sound(Used, f"{registry.dir}/used/{digest}.json")


def store(registry_dir: files.PathLike, used: Used) -> str:
    """Store it if it is new, and return its digest."""
    record = {name: value for name, value in vars(used).items() if value}
    digest = sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]
    if not disk.refresh(path := f"{registry_dir}/used/{digest}.json"):
        try:
            files.write_record(path, record)
        except files.CannotWrite:
            _unstored[digest] = used
    return digest
