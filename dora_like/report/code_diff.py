"""How the files of two runs differ. No private file and no secret gets into the result."""

import difflib
import os
import re
from dataclasses import dataclass, field

from dora_like.identity.secrets import HIDDEN
from dora_like.report.run_code import RunCode
from dora_like.versions import contents
from dora_like.versions.snapshots.code_trees import LARGEST_TEXT, CodeTree
from dora_like.versions.snapshots.private import is_private_name
from dora_like.versions.startup.code_files import is_code
from dora_like.versions.startup.fingerprints import is_secret_name, of_bytes

_LARGEST_INPUT = 1 << 16  # A larger input file is data, and is only named.
_GRID = re.compile(r"(?:.*/)?grids/.*\.py")


@dataclass
class CodeDiff:
    patches: dict[str, list[str]] = field(default_factory=dict)  # Or one line that says why not.
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # The fingerprint on each side.
    unused: list[str] = field(default_factory=list)  # They differ, and are not code.
    doubts: list[str] = field(default_factory=list)


def compare(a: RunCode, b: RunCode, place: str) -> CodeDiff:
    """`place` is the project's root in its checkout, from whose top the patches name files."""
    found = CodeDiff(doubts=list(dict.fromkeys([*a.doubts, *b.doubts])))
    trees = (a.whole_tree, b.whole_tree) if a.whole_tree and b.whole_tree else None
    in_trees = {*trees[0].files, *trees[1].files} if trees else set()
    in_trees -= {name for name in in_trees for tree in trees or () if tree.hides(name)}
    for name in sorted({*a.files, *b.files, *in_trees}):
        shown = os.path.normpath(os.path.join(place, name))
        is_input, users = (
            name in a.inputs or name in b.inputs,
            [s for s in (a, b) if name in s.files],
        )
        if trees and name in in_trees and len(users) < 2:
            differs: bool | None = not trees[0].has_the_same(name, trees[1])
        else:
            differs = _differs(name, a, b)
        if is_input and (differs or (len(users) == 1 and a.is_observed and b.is_observed)):
            sides = (("a", a), ("b", b))
            found.inputs[name] = {key: s.files[name][-1] for key, s in sides if name in s.files}
        if differs is None and not is_input and a.is_observed and b.is_observed:
            found.patches[shown] = [f"only {users[0].name} is known to have had {shown}"]
        elif differs and not users and a.is_observed and b.is_observed and not _is_code(name, a, b):
            # A snapshot's copy of a grid may be older than the one that was run.
            found.unused += [] if _GRID.fullmatch(name) else [shown]
        elif differs and (patch := _patch(shown, a.content(name), b.content(name), is_input)):
            found.patches[shown] = patch
    if trees:
        _compare_links(*trees, found, place)
    return found


def _differs(name: str, a: RunCode, b: RunCode) -> bool | None:
    """Return None if only one of the two is known."""

    def fingerprint(run: RunCode) -> str:
        if name in run.files:
            return run.files[name][-1]
        content = run.whole_tree.read(name) if run.whole_tree else None
        return of_bytes(content) if content is not None and len(content) <= LARGEST_TEXT else ""

    ours, theirs = fingerprint(a), fingerprint(b)
    return ours != theirs if ours and theirs else None


def _is_code(name: str, a: RunCode, b: RunCode) -> bool:
    return is_code(name, b.content(name) or a.content(name) or b"") and not _GRID.fullmatch(name)


def _compare_links(a: CodeTree, b: CodeTree, found: CodeDiff, place: str) -> None:
    if a.kind != b.kind:
        if a.has_submodules or b.has_submodules:
            found.doubts.append("submodules are compared only in the files that were used")
        return
    for name in sorted(a.links.keys() & b.links.keys()):
        # An absolute link leads to what was not copied, and differs once the checkout has moved.
        targets = [tree.links[name] for tree in (a, b)]
        if targets[0] != targets[1] and not all(map(os.path.isabs, targets)):
            shown = os.path.normpath(os.path.join(place, name))
            old, new = (os.fsencode(f"(a link to {target})") for target in targets)
            found.patches[shown] = _patch(shown, old, new)


def _patch(name: str, old: bytes | None, new: bytes | None, is_input: bool = False) -> list[str]:
    """An input file gets only a real patch, since it is listed anyway."""
    largest = _LARGEST_INPUT if is_input else LARGEST_TEXT
    known = [one for one in (old, new) if one is not None]
    is_private = is_private_name(name) or is_secret_name(os.path.basename(name))
    if is_private or any(b"PRIVATE KEY" in one and b"-----BEGIN" in one for one in known):
        why = "may hold secrets"
    elif any(len(one) > largest or b"\0" in one for one in known):
        why = "is binary or large"
    elif old is None or new is None:
        why = "its text is not on record"
    else:
        return _unified(name, old.decode(errors="replace"), new.decode(errors="replace"))
    return [] if is_input else [f"{name} differs, and {why}"]


def _unified(name: str, old: str, new: str) -> list[str]:
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    lines = list(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm=""))
    found = {one for text in (old, new) for one in contents.secrets_in(text, name.endswith(".py"))}
    if parts := {part for secret in found for part in secret.split("\n") if part}:
        anywhere = re.compile("|".join(map(re.escape, sorted(parts, key=len, reverse=True))))
        lines[2:] = [line[0] + anywhere.sub(HIDDEN, line[1:]) for line in lines[2:]]
    return lines or [f"{name} differs only in its last line break, or in being there"]
