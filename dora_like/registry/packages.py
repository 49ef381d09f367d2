"""The versions of the installed packages. Each distinct list is stored once, under its digest."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha1

from dora_like.registry import disk, files


@dataclass
class _Packages:
    versions: dict[str, str]


def installed() -> dict[str, str]:
    """From the names of their metadata's folders: reading each takes a second on NFS."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for entry in os.listdir(folder or "."):
                stem, suffix = os.path.splitext(entry)
                name, *version = stem.split("-")
                if suffix in (".dist-info", ".egg-info") and version:
                    versions.setdefault(name.lower().replace("_", "-"), version[0])
    return dict(sorted(versions.items()))


def record(registry_dir: files.PathLike) -> str:
    """Store the list, and return its digest, which is the same in every release."""
    packages = vars(_Packages(installed()))
    text = json.dumps({"format": 1, **packages}) + "\n"
    digest = sha1(text.encode(), usedforsecurity=False).hexdigest()[:16]
    if not disk.exists(path := f"{registry_dir}/packages/{digest}.json"):
        with suppress(files.CannotWrite):  # The caller's own write will say so.
            files.write_record(path, packages)
    return digest


def read(registry_dir: files.PathLike, digest: object) -> dict[str, str] | None:
    is_digest = isinstance(digest, str) and digest.isalnum()
    path = f"{registry_dir}/packages/{digest}.json"
    stored = files.read_if_sound(_Packages, path) if is_digest else None
    return stored.versions if stored else None
