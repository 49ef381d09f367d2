"""Which installed package a module belongs to, and its version, with no import.

It goes by the names of the metadata's folders where it can. `importlib.metadata` reads every one,
which takes a second on NFS, and it looks only at the running Python's own environment.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

_VERSION = re.compile(r"(?m)^Version: *(\S+)")
_COMMIT = re.compile(r'"commit_id": *"(\w{7})')


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _read(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


class Site:
    """A folder of installed packages, as it was when this was made. Raises OSError."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        entries = sorted(os.listdir(folder))
        self._modules = {_normal(entry.partition(".")[0]) for entry in entries}
        # In a source folder, an .egg-info is what an editable install leaves, and its code changes.
        kinds = (".dist-info", ".egg-info") if folder.endswith("-packages") else (".dist-info",)
        self._metadata: dict[str, list[str]] = {}
        for entry in entries:
            if entry.endswith(kinds):
                name = _normal(entry.rpartition(".")[0].partition("-")[0])
                self._metadata.setdefault(name, []).append(entry)
        self._contents: dict[str, tuple[list[str], str]] = {}

    @property
    def has_packages(self) -> bool:
        return bool(self._metadata)

    def version(self, package: str) -> str:
        """Return its version, with its commit if it came from git, or "" if it is not installed."""
        versions = []
        for entry in self._metadata.get(package, ()):  # An upgrade may leave the old one behind.
            path = f"{self.folder}/{entry}"
            version = [*entry.rpartition(".")[0].split("-"), ""][1]
            if not version:
                texts = (_read(f"{path}{name}") for name in ("/METADATA", "/PKG-INFO", ""))
                found = next(filter(None, map(_VERSION.search, texts)), None)
                version = found[1] if found else "?"
            commit = _COMMIT.search(_read(f"{path}/direct_url.json"))
            versions.append(f"{version} ({commit[1]})" if commit else version)
        return " or ".join(dict.fromkeys(versions))

    def owner(self, module: str) -> str:
        """Return the package that installed a module such as `yaml` or `google/protobuf`, or ""."""
        if _normal(module.replace("/", "-")) in self._metadata:
            return _normal(module.replace("/", "-"))
        # Most packages have a module of their own name, so the others are the likely owners.
        for package in sorted(self._metadata, key=self._modules.__contains__):
            if self._installs(package, module):
                return package
        return ""

    def _installs(self, package: str, module: str) -> bool:
        path = f"{self.folder}/{self._metadata[package][-1]}"
        if package not in self._contents:
            self._contents[package] = _read(f"{path}/top_level.txt").split(), ""
        tops, record = self._contents[package]
        if tops and (module in tops or module.partition("/")[0] not in tops):
            return module in tops
        if not record:
            record = "\n" + _read(f"{path}/RECORD")
            self._contents[package] = tops, record
        return f"\n{module}/" in record or f"\n{module}." in record
