"""Users' tags and notes.

One record holds them all, so that a list of any length costs one read. It lies outside the XPs'
folders, which `--clear` replaces. It is changed under the lock, and never while it is damaged.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field

from dora_like.errors import UsageError
from dora_like.registry import files
from dora_like.registry.lock import check_still_held
from dora_like.registry.store import NoSuchXP, Registry

LONGEST_TAG, LONGEST_NOTE = 64, 2000
# A filter splits at commas, and strips spaces and quotes.
_TAG = re.compile(r"[^\s,'\"=<>](?:[^,]*[^\s,'\"])?")


@dataclass
class Labels:
    """Both are by signature, and hold no empty value."""

    tags: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def read(registry: Registry) -> Labels:
    try:
        return files.read_as(Labels, _path(registry)) or Labels()
    except files.DamagedFile as error:
        raise type(error)(f"{error} It holds the tags and notes.") from None


def tag(
    registry: Registry, sigs: Iterable[str], names: Iterable[str], remove: bool = False
) -> list[str]:
    """Returns the XPs whose tags changed."""
    given = set(names) if remove else set(map(check_tag, names))
    sigs, changed = list(sigs), []
    with _changing(registry, sigs) as labels:
        for sig in sigs:
            old = set(labels.tags.pop(sig, ()))
            new = old - given if remove else old | given
            if new:
                labels.tags[sig] = sorted(new)
            if new != old:
                changed.append(sig)
    return changed


def note(registry: Registry, sigs: Iterable[str], text: str) -> dict[str, str]:
    """An empty text removes the note. Returns the notes that this has replaced."""
    if len(text) > LONGEST_NOTE:
        raise UsageError(f"a note takes up to {LONGEST_NOTE:,} characters, not {len(text):,}.")
    sigs, text = list(sigs), text.strip()
    with _changing(registry, sigs) as labels:
        old = {sig: labels.notes.pop(sig) for sig in sigs if sig in labels.notes}
        labels.notes.update(dict.fromkeys(sigs if text else (), text))
    return {sig: was for sig, was in old.items() if was != text}


def forget(registry: Registry, gone: Collection[str]) -> None:
    """So that an XP that is deleted and run again does not get its old labels."""
    with _changing(registry, []) as labels:
        for sig in gone:
            labels.tags.pop(sig, None)
            labels.notes.pop(sig, None)


def check_tag(name: str) -> str:
    if not (len(name) <= LONGEST_TAG and name.isprintable() and _TAG.fullmatch(name)):
        raise UsageError(
            f"{name[: LONGEST_TAG + 1]!r} cannot be a tag. A tag has 1 to {LONGEST_TAG} printable "
            "characters and no comma.\nIt has no space or quote at either end, and does not start "
            "with =, < or >."
        )
    return name


@contextmanager
def _changing(registry: Registry, sigs: list[str]) -> Iterator[Labels]:
    with registry.lock():
        if sigs and (sig := min(set(sigs).difference(registry.sigs()), default=None)):
            raise NoSuchXP(f"no XP in {registry.dir} has the signature {sig}. Nothing was changed.")
        before = read(registry)
        labels = deepcopy(before)
        yield labels
        if labels != before:
            check_still_held(registry.dir)
            files.write_record(_path(registry), vars(labels))


def _path(registry: Registry) -> str:
    return f"{registry.dir}/labels.json"
