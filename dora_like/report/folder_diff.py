"""What differs between two versions of an input that is a folder or a pattern."""

from typing import Any

from dora_like import console
from dora_like.report.run_code import RunCode
from dora_like.versions import contents
from dora_like.versions.startup.fingerprints import NAMES, FolderListing, kept_listing

_KINDS = ("added", "removed", "changed")
_MOST_IN_JSON, _MOST_SHOWN = 100, 3


def of_inputs(inputs: dict[str, dict[str, str]], *runs: RunCode) -> dict[str, dict[str, Any]]:
    """Return the difference for each input of which both listings are still at hand."""
    caches = [contents.cache_folder(registry) for run in runs for registry in run.registries]
    found = {}
    for name, sides in inputs.items():
        a, b = (
            next(filter(None, (kept_listing(cache, sides.get(side, "")) for cache in caches)), None)
            for side in "ab"
        )
        if a and b:
            found[name] = _between(a, b)
    return found


def _between(a: FolderListing, b: FolderListing) -> dict[str, Any]:
    """A name may only seem to come or go, if a listing stopped before its folder."""
    read = [name for name, facts in a.files.items() if facts and b.files.get(name)]

    def differs(name: str) -> bool:
        (size, digest), (other_size, other) = a.files[name], b.files[name]
        is_comparable = a.share == b.share or size <= min(a.share, b.share)
        return bool(size != other_size or (is_comparable and digest != other))

    def only_in(one: FolderListing, other: FolderListing) -> list[str]:
        unknown = tuple(line[: line.rfind("/") + 1] for line in other.unlisted)
        return [n for n in one.files.keys() - other.files.keys() if not n.startswith(unknown)]

    names = dict(zip(_KINDS, (only_in(b, a), only_in(a, b), [*filter(differs, read)]), strict=True))
    return {
        **{
            kind: {"count": len(some), "names": sorted(some)[:_MOST_IN_JSON]}
            for kind, some in names.items()
        },
        **{side: _totals(one) for side, one in (("a", a), ("b", b))},
        "compared": len(read),
    }


def _totals(listing: FolderListing) -> dict[str, Any]:
    is_measured = not listing.unlisted and all(listing.files.values())
    size = sum(facts[0] for facts in listing.files.values()) if is_measured else None
    return {"files": len(listing.files), "bytes": size, "is_whole": not listing.unlisted}


def describe(name: str, found: dict[str, Any]) -> str:
    changes = []
    for kind in _KINDS:
        if count := found[kind]["count"]:
            names = ", ".join(
                [*found[kind]["names"][:_MOST_SHOWN], *["..."] * (count > _MOST_SHOWN)]
            )
            changes.append(f"{count:,} {kind} ({names})")
    text = f"{name}: {', '.join(changes) or 'no file is known to differ'}."
    text += f" It went from {_extent(found['a'])} to {_extent(found['b'])}."
    if None in (found["a"]["bytes"], found["b"]["bytes"]) and not name.endswith(NAMES):
        text += f" The content of {console.plural(found['compared'], 'file')} was compared."
    return text


def _extent(totals: dict[str, Any]) -> str:
    count = "at least " * (not totals["is_whole"]) + console.plural(totals["files"], "file")
    return count if totals["bytes"] is None else f"{count} ({totals['bytes']:,} bytes)"
