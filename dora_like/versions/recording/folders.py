"""A named folder of which only parts are inputs: the run wrote there, or used only some of it.

Its whole listing would make the run stale for nothing. So those parts are recorded in its place.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dora_like.registry.used import FolderUse
from dora_like.versions.startup import fingerprints
from dora_like.versions.startup.own_files import OwnFiles
from dora_like.versions.startup.places import Place, pattern_of, suffix_of

_MOST_PARTS = 100
_MOST_ADDITIONS = 200  # Of one folder, that the run's next attempts are told of.


def parts(folder: Place, is_left_out: Callable[[str], bool], cache: str) -> Iterator[list[Any]]:
    """Yield a journal's line for each of the widest folders, patterns and files in `folder` that
    have nothing to leave out."""
    inside = fingerprints.names_in(os.path.join(folder.root, folder.name))[0]
    names = {name: is_left_out(name) for name in (f"{folder.name}/{one}" for one in sorted(inside))}
    for name in list(_clean_parts(folder.name, names))[:_MOST_PARTS]:
        if fingerprint := fingerprints.of(folder.root, name, cache, keeps_listing=True):
            yield ["input", name, fingerprint, os.path.join(folder.root, name), ""]


def _clean_parts(folder: str, names: dict[str, bool]) -> Iterator[str]:
    if not any(names.values()):
        yield folder
        return
    below: dict[str, dict[str, bool]] = defaultdict(dict)
    kinds: dict[str, dict[str, bool]] = defaultdict(dict)
    for name, is_left_out in names.items():
        child, is_deeper, _ = name[len(folder) + 1 :].partition("/")
        (below[f"{folder}/{child}"] if is_deeper else kinds[suffix_of(name)])[name] = is_left_out
    for suffix, some in kinds.items():
        if suffix and not any(some.values()):
            yield pattern_of(folder, suffix, is_deep=False)
        else:
            yield from (name for name, is_left_out in some.items() if not is_left_out)
    for child, some in below.items():
        yield from _clean_parts(child, some)


def at_the_end(lines: list[list[Any]], own: OwnFiles, cache: str) -> list[list[Any]]:
    """Return the lines that say what has become of the paths that an attempt's config names."""
    use, more = FolderUse(lines), []
    for _, name, root in (line for line in lines if line[0] == "awaited"):
        path = os.path.join(root, name)
        with suppress(OSError):
            if os.path.isfile(path) or os.listdir(path):
                more.append(["appeared", f"{name}/" if os.path.isdir(path) else name])
    folders = {(line[1], line[2]): line for line in lines if line[0] == "folder"}
    for _, name, fingerprint, root, kinds in folders.values():
        is_replaced = use.is_narrowed(name) and not any(map(use.may_be_read_unseen, kinds))
        if is_replaced or own.includes(f"{name}/", ""):
            continue
        inner = tuple(f"{one}/" for one, _ in folders if one.startswith(f"{name}/"))
        try:
            found = _Folder(Place(name, root), own, use, inner).lines(fingerprint, cache)
        except OSError:
            found = None
        if found is None:
            found = [["input", name, fingerprint, "", ""]]
        more += [["parted", name, fingerprint], *found]
    return more


class _Folder:
    """`inner` has the folders in it that are recorded by themselves."""

    def __init__(self, place: Place, own: OwnFiles, use: FolderUse, inner: tuple[str, ...]) -> None:
        self._place, self._own, self._use, self._inner = place, own, use, inner
        self._is_narrowed = use.is_narrowed(place.name)
        written = (name for name in own.written if name.startswith(f"{place.name}/"))
        self._kinds_written = {suffix_of(name) for name in written} - use.native - {""}

    def lines(self, fingerprint: str, cache: str) -> list[list[Any]] | None:
        """Return None if the folder stands as it was at first. So it does if a file that the run
        may have read has changed, and the run was not seen to change it."""
        folder, own = self._place, self._own
        is_whole = not (self._is_narrowed or own.has_some_in(folder.name))
        if is_whole and fingerprints.of(folder.root, folder.name, cache) == fingerprint:
            return None
        if not (listing := fingerprints.kept_listing(cache, fingerprint)):
            return None
        then = {f"{folder.name}/{name}": facts for name, facts in listing.files.items()}
        kept, entries = set(), self._entries_read_unseen(then)
        for name, facts in then.items():
            if self._is_narrowed and (self._entry(name) not in entries or self._is_inner(name)):
                continue
            if own.includes(name, self._path(name)) or own.has_appeared(name):
                continue
            # Other runs of the program put their results where it puts its own.
            is_a_result = suffix_of(name) in self._kinds_written and not own.writer.was_given(name)
            if is_a_result and folder.name not in self._use.listed:
                continue
            if not self._has_changed(name, facts, listing):
                kept.add(name)
            elif not is_a_result:
                return None

        added = []
        for inside in fingerprints.names_in(self._path(folder.name))[0]:
            if (name := f"{folder.name}/{inside}") in then:
                continue
            is_secret = fingerprints.is_secret_name(os.path.basename(name))
            if is_secret or (listing.unlisted and not self._is_recent(name)):
                kept.update([] if self._is_narrowed else [name])
            elif own.writer.was_given(name):
                if not self._is_narrowed:
                    return None
            elif not own.includes(name, self._path(name)):
                would_count = not self._is_narrowed or self._use.may_be_read_unseen(suffix_of(name))
                added += [["appeared", name]] * would_count
        return [*added[:_MOST_ADDITIONS], *parts(folder, lambda name: name not in kept, cache)]

    def _entries_read_unseen(self, names: dict[str, Any]) -> set[str]:
        return {
            self._entry(name) for name in names if self._use.may_be_read_unseen(suffix_of(name))
        }

    def _entry(self, name: str) -> str:
        return name[len(self._place.name) + 1 :].partition("/")[0]

    def _is_inner(self, name: str) -> bool:
        return name.startswith(self._inner)

    def _path(self, name: str) -> str:
        return os.path.join(self._place.root, name)

    def _has_changed(
        self, name: str, facts: list[Any], listing: fingerprints.FolderListing
    ) -> bool:
        try:
            return listing.digest(self._path(name)) != facts[1] if facts else self._is_recent(name)
        except OSError:
            return True

    def _is_recent(self, name: str) -> bool:
        try:
            return os.stat(self._path(name)).st_mtime >= self._own.writer.began
        except OSError:
            return True
