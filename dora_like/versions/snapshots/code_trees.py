"""A whole version of the project's files: in a snapshot, in a commit or in the checkout.

Every name is relative to the project's root, as in the record of what an attempt used.
"""

import filecmp
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dora_like.conf import DoraConfig
from dora_like.registry import codes
from dora_like.versions.snapshots import git
from dora_like.versions.snapshots.selection import select

LARGEST_TEXT = 1 << 20
_NOT_CODE = (".git", "__pycache__", ".xp-imports", codes.RECORD)
_COMMIT = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_LINK, _SUBMODULE = "120000", "160000"


@dataclass
class CodeTree:
    kind: Literal["snapshot", "commit", "checkout"]
    top: str  # For a commit, that of the repository.
    files: dict[str, str]  # The path of each, or in a commit its object's id.
    links: dict[str, str] = field(default_factory=dict)  # What lies behind these is not known.
    has_submodules: bool = False

    def hides(self, name: str) -> bool:
        """Return True if the tree cannot say whether this file was there."""
        return name in self.links or any(str(up) in self.links for up in Path(name).parents)

    def read(self, name: str) -> bytes | None:
        """Return the file, or enough of it to show that it is too large for a diff."""
        if name not in self.files:
            return None
        if self.kind == "commit":
            size = int(git.run(self.top, "cat-file", "-s", self.files[name]) or 0)
            if size > LARGEST_TEXT:
                return bytes(LARGEST_TEXT + 1)
            return git.run(self.top, "cat-file", "blob", self.files[name])
        with suppress(OSError), open(self.files[name], "rb") as file:
            return file.read(LARGEST_TEXT + 1)
        return None

    def has_the_same(self, name: str, other: "CodeTree") -> bool:
        ours, theirs = self.files.get(name), other.files.get(name)
        if not (ours and theirs) or self.kind == other.kind == "commit":
            return ours == theirs
        with suppress(OSError):
            if "commit" in (self.kind, other.kind):
                return _is_blob(*((theirs, ours) if self.kind == "commit" else (ours, theirs)))
            return os.path.samefile(ours, theirs) or filecmp.cmp(ours, theirs, shallow=False)
        return False


def _is_blob(path: str, object_id: str) -> bool:
    """Hash the file as git does, so that the commit's files need not be read."""
    header = b"blob %d\0" % os.path.getsize(path)
    digest = hashlib.new("sha1" if len(object_id) == 40 else "sha256", header)
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest() == object_id


def _from_root(name: str, place: str) -> str:
    return os.path.relpath(f"/{name}", f"/{place}")


def of_snapshot(folder: str) -> CodeTree:
    """It may also be Dora's or an earlier release's, whose record lists no files."""
    record = codes.read_snapshot(folder)
    if record and record.files is not None:
        names, links = list(record.files), record.links
    else:
        names, links = _listed(folder)
    place = record.place if record else ""
    paths = {_from_root(name, place): f"{folder}/{name}" for name in names}
    return CodeTree("snapshot", folder, paths, {_from_root(n, place): t for n, t in links.items()})


def _listed(top: str) -> tuple[list[str], dict[str, str]]:
    names, links = [], {}
    for folder, folders, leaves in os.walk(top):
        folders[:] = [name for name in folders if name not in _NOT_CODE]
        for path in (f"{folder}/{name}" for name in (*folders, *leaves) if name not in _NOT_CODE):
            if os.path.islink(path):
                links[os.path.relpath(path, top)] = os.readlink(path)
            elif os.path.isfile(path):
                names.append(os.path.relpath(path, top))
    return names, links


def of_commit(root: Path, commit: object) -> CodeTree | None:
    """Return None if the project's repository does not have it."""
    top = git.checkout_of(root)
    if not (top and isinstance(commit, str) and _COMMIT.fullmatch(commit)):
        return None
    if (listing := git.run(top, "ls-tree", "-r", "-z", commit)) is None:
        return None
    tree, place = CodeTree("commit", top, {}), os.path.relpath(os.path.realpath(root), top)
    for line in os.fsdecode(listing).split("\0")[:-1]:
        facts, _, path = line.partition("\t")
        (mode, _, object_id), name = facts.split(), _from_root(path, place)
        if mode == _SUBMODULE:
            tree.links[name], tree.has_submodules = f"the commit {object_id}", True
        elif mode == _LINK:
            tree.links[name] = os.fsdecode(git.run(top, "cat-file", "blob", object_id) or b"")
        else:
            tree.files[name] = object_id
    return tree


def of_checkout(dora: DoraConfig, root: Path) -> CodeTree:
    """Return the files that a snapshot would hold now."""
    top = git.top_of(root)
    place = os.path.relpath(os.path.realpath(root), top)
    found = select(top, dora, "" if place == "." else place)
    paths = {_from_root(name, place): f"{top}/{name}" for name in (*found.files, *found.large)}
    linked = (*found.symlinks, *found.bulky, *found.environments, *found.private)
    return CodeTree("checkout", top, paths, {_from_root(name, place): "" for name in linked})
