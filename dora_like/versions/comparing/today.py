"""The project as it is now, for comparing with what runs have used. Each file is looked at once."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import filterfalse, islice
from pathlib import Path

from dora_like import env
from dora_like.hooks import sent_code
from dora_like.registry import files
from dora_like.registry.store import Registry
from dora_like.registry.used import Used
from dora_like.versions import contents
from dora_like.versions.contents import MISSING, InstalledPackages

_MOST_CLUES = 40  # Files by which a project is recognised.


class Checkout:
    """A folder that holds the project. With no `root`, only absolute paths can be seen."""

    def __init__(self, registry: Registry, root: str | None) -> None:
        self._registry, self.root = registry, root
        self._packages = InstalledPackages(root or "/")
        self.fingerprint = cache(self._fingerprint)
        self.package_version = cache(self._package_version)
        self._unchanged: set[object] = set()  # Records share nearly all that they hold.

    def differing_files(self, pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str, str]]:
        """Return the names whose fingerprints differ today, each with the old one and the new."""
        found = []
        for name, then in filterfalse(self._unchanged.__contains__, pairs):
            if then and (now := self.fingerprint(name)) and now != then:
                found.append((name, then, now))
            else:
                self._unchanged.add((name, then))
        return found

    def differing_packages(
        self, packages: Iterable[tuple[tuple[str, str], str | None]]
    ) -> list[tuple[str, str, str]]:
        """Do the same for packages, each of which has a name, a version and a place."""
        found = []
        for one in filterfalse(self._unchanged.__contains__, packages):
            (name, then), place = one
            if (now := self.package_version(place or "", name)) not in (None, then):
                found.append((name, then, now or MISSING))
            else:
                self._unchanged.add(one)
        return found

    def _fingerprint(self, name: str) -> str:
        """Return "" for what cannot be seen from here."""
        if os.path.isabs(name):  # It may be on a node's own disk, or in a container.
            found = contents.fingerprint(self._registry, "/", name)
            return "" if found == MISSING else found
        if self.root is None:
            return ""
        found = contents.fingerprint(self._registry, self.root, name)
        return "" if found == MISSING and self._leads_elsewhere(name) else found

    def _leads_elsewhere(self, name: str) -> bool:
        """Return True if the path goes through a link to a disk that this host lacks."""
        places = (f"{self.root}/{part}" for part in (Path(name), *Path(name).parents))
        return any(os.path.islink(place) and not os.path.exists(place) for place in places)

    def _package_version(self, place: str, package: str) -> str | None:
        """Return "" if it has been removed, and None if it cannot be seen from here."""
        is_visible = place and (self.root or os.path.isabs(place))
        return self._packages.version(place, package) if is_visible else None

    def path(self, name: str) -> str:
        return os.path.join(self.root or "/", name)

    def read(self, name: str) -> bytes | None:
        with suppress(files.Unreadable):
            return files.read_bytes(self.path(name)) if self.root or os.path.isabs(name) else None
        return None


class Checkouts:
    """Finds the project that a run's code belongs to.

    It is the one in which the command was typed, wherever the registry is. For a registry that is
    read from elsewhere, it is the project around the registry, if there is one.
    """

    def __init__(self, registry: Registry, root: files.PathLike | None) -> None:
        self._registry, self._given = registry, root and os.path.abspath(root)
        self._exists = cache(os.path.exists)
        self._with = cache(self._root_with)
        self.at = cache(lambda root: Checkout(registry, root))

    def of(self, used: Used) -> Checkout:
        inputs = set(used.inputs)
        present = (name for name, fingerprint in used.files.items() if fingerprint != MISSING)
        code = (name for name in present if name[0] != "/" and name not in inputs)
        clues = list(islice(code, _MOST_CLUES))
        return self.holding(clues or [name for name in used.files if name[0] != "/"])

    def holding(self, names: Sequence[str]) -> Checkout:
        return self.at(self._given or self._with(tuple(names[:_MOST_CLUES])))

    def _root_with(self, names: tuple[str, ...]) -> str | None:
        typed_in, around = self._typed_in(), self._registry.dir.parent
        found, count = self._best(typed_in, names) if typed_in else (None, 0)
        if count * 2 <= len(names):
            other, others = self._best(around, names)
            found = other if others > count and not (count and _is_a_top(found)) else found
        if found is None and typed_in and (typed_in.is_relative_to(around) or _is_a_top(around)):
            return str(around)  # The project is here, and all that the run used has gone from it.
        return found

    def _typed_in(self) -> Path | None:
        with suppress(OSError):
            return Path(env.ORIGINAL_DIR.get() or os.getcwd())
        return None

    def _best(self, start: Path, names: Sequence[str]) -> tuple[str | None, int]:
        """Return the folder, at or above `start`, that has most of these files."""
        best, most = None, 0
        sent = sent_code(start)
        for folder in map(str, (start, *start.parents)):
            count = sum(self._exists(f"{folder}/{name}") for name in names)
            if count > most:
                best, most = folder, count
            # Above lies a remote's old copy, or the checkout that holds this worktree.
            is_sent_top = sent and folder == sent.top
            if most == len(names) or is_sent_top or (most and self._exists(f"{folder}/.git")):
                break
        return best, most


def _is_a_top(folder: files.PathLike | None) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in (".git", "pyproject.toml"))
