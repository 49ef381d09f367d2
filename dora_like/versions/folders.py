"""A named folder that also holds what is no input, such as a cache that the run adds to its data.

Its whole listing would make the run stale at once. So its other parts are recorded in its place.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from dora_like.versions.startup import fingerprints
from dora_like.versions.startup.places import Place, pattern_of, suffix_of

_MOST_PARTS = 100


def parts(folder: Place, is_left_out: Callable[[str], bool], cache: str) -> Iterator[list[Any]]:
    """Yield a journal's line for each of the widest folders, patterns and files in `folder` that
    have nothing to leave out."""
    inside = fingerprints.files_in(os.path.join(folder.root, folder.name))
    names = {name: is_left_out(name) for name in (f"{folder.name}/{one}" for one in sorted(inside))}
    for name in list(_clean_parts(folder.name, names))[:_MOST_PARTS]:
        if fingerprint := fingerprints.of(folder.root, name, cache):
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


def without_additions(
    folder: Place, fingerprint: str, began: float, written: Collection[str], cache: str
) -> list[list[Any]]:
    """Return the lines that replace a folder, if files were added to it since the attempt began.

    There are none if a file that it had has changed, unless the attempt was seen to write there.
    """
    if fingerprints.of(folder.root, folder.name, cache) in (fingerprint, fingerprints.MISSING, ""):
        return []
    has_written = any(name.startswith(f"{folder.name}/") for name in written)
    if not has_written and fingerprints.of(folder.root, folder.name, cache, began) != fingerprint:
        return []

    def is_new(name: str) -> bool:
        try:
            return os.stat(os.path.join(folder.root, name)).st_mtime >= began
        except OSError:
            return True

    return [["wrote", folder.name], *parts(folder, is_new, cache)]
