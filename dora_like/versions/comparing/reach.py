"""Whether a difference between two versions of a file reaches an XP, and what to call it.

Each pair of versions is compared once. What then remains to ask of each XP is cheap: whether its
config names a new definition, and whether its arguments override a key.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from dora_like.errors import XPError
from dora_like.registry import records
from dora_like.registry.records import AllDeclarations
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.versions import contents
from dora_like.versions.comparing import config_text, hydra_files, syntax
from dora_like.versions.comparing.harmless import Harmless
from dora_like.versions.comparing.hydra_files import Composition, KeyChange, Layer
from dora_like.versions.comparing.usage import Usage
from dora_like.versions.contents import MISSING
from dora_like.versions.startup.fingerprints import of_bytes

_WHOLE_FILE = [""]  # The details of a difference that we cannot narrow down.
_BROKEN = ["does not parse"]
_LARGEST_TEXT = 1 << 20


class Reach:
    def __init__(self, registry: Registry, declared: AllDeclarations) -> None:
        self._registry, self._declared, self._stores = registry, declared, [registry]
        self._harmless = Harmless(registry, declared)
        self._texts: dict[str, bytes] = {}
        self._values: dict[str, str] = {}
        self._compositions: dict[tuple[str, str], Composition] = {}
        self._named: dict[tuple[Any, ...], bool] = {}
        self._source, self._layer = cache(syntax.parse), cache(Layer.parse)
        self._python_changes, self._key_changes = cache(syntax.changes), cache(hydra_files.changes)
        self._config_details, self._has_word = cache(_config_details), cache(_has_word)
        self._texts_of, self._group_of = cache(self._files_with_text), cache(_group_of)
        self._known_sets: dict[frozenset[tuple[str, str]], frozenset[tuple[str, str]]] = {}
        self._has_text = cache(contents.has_text)
        self._no_text: set[tuple[str, int]] = set()

    def also_look_in(self, *registries: Registry) -> None:
        self._stores += [one for one in registries if all(one.dir != s.dir for s in self._stores)]

    def harmless(self, xp: XP, usage: Usage) -> Callable[[str, bool], bool]:
        """Return a test of a name, and of whether it is a package's."""
        return self._harmless.test_for(xp.origin.program, usage.record, usage.checkout)

    def text(self, usage: Usage, name: str, fingerprint: str) -> bytes | None:
        """Return the stored text, or today's if it has this fingerprint."""
        if (known := self._texts.get(fingerprint)) is not None:
            return known
        if (attempt := (fingerprint, len(self._stores))) in self._no_text:
            return None
        stored = (contents.text(registry, fingerprint) for registry in self._stores)
        content = next((one for one in stored if one is not None), None)
        if content is None and (checkout := usage.checkout):
            with suppress(OSError):
                is_small = os.path.getsize(checkout.path(name)) <= _LARGEST_TEXT
                content = checkout.read(name) if is_small else None
        if content is None or of_bytes(content) != fingerprint:
            self._no_text.add(attempt)
            return None
        return self._texts.setdefault(fingerprint, content)

    def details(self, xp: XP, usage: Usage, name: str, then: str, now: str) -> list[str]:
        """Return the definitions or keys that differ for this XP. The list may be empty."""
        is_python = syntax.is_python(name)
        if then == MISSING and name in dict(usage.record.hydra):
            return self._in_new_layer(xp, usage, name, self.text(usage, name, now))
        if MISSING in (then, now) or not (is_python or config_text.is_config(name)):
            return _WHOLE_FILE
        old, new = self.text(usage, name, then), self.text(usage, name, now)
        if old is None or new is None:
            return _WHOLE_FILE
        if is_python:
            return self._in_python(xp, usage, name, old, new)
        if any(path == name for path, _ in usage.record.hydra):
            return self._in_hydra(xp, usage, name, old, new)
        return self._config_details(name, old, new)

    def _in_python(self, xp: XP, usage: Usage, name: str, old: bytes, new: bytes) -> list[str]:
        before, after = self._source(old), self._source(new)
        if before is None or after is None:  # A job's Python may be newer than this one.
            is_same = old.splitlines() == new.splitlines()
            return [] if is_same else _BROKEN if before else _WHOLE_FILE
        changes = self._python_changes(before, after)
        optional = frozenset(one.name for one in changes if one.must_be_named)
        return [
            one.name
            for one in changes
            if not one.must_be_named
            or self._code_names(usage, name, before, one, optional)
            or self._config_names(xp, one.name)
        ]

    def _code_names(
        self, usage: Usage, path: str, source: syntax.NormalModule, change: syntax.DefinitionChange,
        optional: frozenset[str],
    ) -> bool:  # fmt: skip
        """Return True if a file that the XP used may look this definition up."""
        key = (self._texts_of(usage), source, path, change, optional)
        if key not in self._named:
            self._named[key] = source.mentions(change.name, optional) or "" in source.listed_modules
            for name, fingerprint in key[0]:
                if not self._named[key] and fingerprint != MISSING:
                    text = self.text(usage, name, fingerprint)
                    self._named[key] = self._file_names(name, text, path, change)
            self._named[key] = self._named[key] or self._is_registered(usage, change.bases)
        return self._named[key]

    def _files_with_text(self, usage: Usage) -> frozenset[tuple[str, str]]:
        """Records with the same code get the same object, which is quick to look up."""
        files = usage.record.files
        names = list(filter(self._has_text, files))
        found = frozenset(zip(names, map(files.__getitem__, names), strict=True))
        return self._known_sets.setdefault(found, found)

    def _file_names(
        self, name: str, text: bytes | None, path: str, change: syntax.DefinitionChange
    ) -> bool:
        if not syntax.is_python(name):
            if text is None or not self._has_word(text, change.name):
                return False
            return change.name in re.findall(r"\w+", config_text.meaning(name, text) or repr(text))
        if text is None:
            return True
        clues = f"{change.name}|getattr|hasattr|getmembers|dir(?=\\()|vars(?=\\()|__dict__"
        if name == path or not self._has_word(text, clues):
            return False
        source = self._source(text)
        # A package often takes over all the names of its modules.
        modules = set(path.removesuffix(".py").split("/"))
        return not source or source.mentions(change.name) or bool(source.listed_modules & modules)

    def _is_registered(self, usage: Usage, bases: Sequence[str]) -> bool:
        """Return True if the project may keep track of the subclasses of one of these."""
        if not bases:
            return False
        python = (pair for pair in self._texts_of(usage) if syntax.is_python(pair[0]))
        texts = [self.text(usage, *pair) or b"" for pair in python]
        hooks = "__init_subclass__|__subclasses__|metaclass"
        sources = (self._source(text) for text in texts if self._has_word(text, hooks))
        if not any(source is None or source.tracks_subclasses for source in sources):
            return False
        own = rf"__subclasses__|(class|as)\s+({'|'.join(bases)})"
        return any(self._has_word(text, own) for text in texts)

    def _config_names(self, xp: XP, name: str) -> bool:
        given = [word.partition("=")[2] or word for word in xp.argv]
        texts = f"{given} {[value for _, value in xp.delta]}", self._defaults(xp)
        return any(name in text and re.search(rf"\b{name}\b", text) for text in texts)

    def _defaults(self, xp: XP) -> str:
        """Return the rest of its config's values, one a line. XPs with one basis share them."""
        basis = xp.origin.basis or xp.sig
        if basis not in self._values:
            self._values[basis], delta = "", dict(xp.delta)
            with suppress(XPError):
                config = records.read_config(self._registry, xp.sig)
                values = {**config.later, **config.values}
                self._values[basis] = "\n".join(str(v) for k, v in values.items() if k not in delta)
        return self._values[basis]

    def _in_hydra(self, xp: XP, usage: Usage, name: str, old: bytes, new: bytes) -> list[str]:
        found: list[KeyChange] = []
        for index, (path, package) in enumerate(usage.record.hydra):
            if path != name:
                continue
            group = self._group_of(usage, path)
            before, after = self._layer(old, package, group), self._layer(new, package, group)
            if before is None or after is None:
                return _BROKEN if before else _WHOLE_FILE
            for change in self._key_changes(before, after):
                if self._composition(xp, usage).is_reached_by(change, index):
                    found.append(change)
        return list(dict.fromkeys(change.key for change in found))

    def _in_new_layer(self, xp: XP, usage: Usage, name: str, new: bytes | None) -> list[str]:
        """An optional file has appeared. It often holds only a machine's own, excluded settings."""
        record, group = usage.record, self._group_of(usage, name)
        texts = [self.text(usage, path, record.files.get(path, "")) for path, _ in record.hydra]
        moved = f"{os.path.basename(group)}@"  # We do not know where that puts its keys.
        if new is None or moved in f"{xp.argv} {texts}":
            return _WHOLE_FILE
        package = hydra_files.package_of(new, dict(record.hydra)[name])
        if package is None or (layer := self._layer(new, package, group)) is None:
            return _WHOLE_FILE
        changes = hydra_files.changes(Layer({}, layer.header, package, group), layer)
        composition, last = self._composition(xp, usage), len(record.hydra)
        return list(dict.fromkeys(c.key for c in changes if composition.is_reached_by(c, last)))

    def _composition(self, xp: XP, usage: Usage) -> Composition:
        if (key := (xp.sig, usage.digest)) not in self._compositions:
            record, layers = usage.record, []
            for path, package in record.hydra:
                text = self.text(usage, path, record.files.get(path, "")) or b""
                group = self._group_of(usage, path)
                layers.append(self._layer(text, package, group) or Layer({}, "", package, group))
            excluded = self._harmless.excluded(xp.origin.program, record, usage.checkout)
            kept = [self._defaults(xp), *(value for _, value in xp.delta)]
            self._compositions[key] = Composition(xp.argv, excluded, kept, layers)
        return self._compositions[key]


def _group_of(usage: Usage, path: str) -> str:
    """Return the config group of one of Hydra's files. The primary config lies above the groups."""
    top = min((os.path.dirname(name) for name, _ in usage.record.hydra), key=len)
    folder = f"{os.path.dirname(path)}/"
    return folder.removeprefix(f"{top}/").strip("/") if folder.startswith(top) else ""


def _has_word(text: bytes, pattern: str) -> bool:
    return bool(re.search(rf"\b(?:{pattern})\b", text.decode(errors="replace")))


def _config_details(name: str, old: bytes, new: bytes) -> list[str]:
    before, after = config_text.load(name, old), config_text.load(name, new)
    if before is None or after is None:
        return [] if old.splitlines() == new.splitlines() else _BROKEN if before else _WHOLE_FILE
    keys = config_text.changed_keys(before, after)
    return [] if keys is None else keys or _WHOLE_FILE
