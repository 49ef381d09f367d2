"""The code of a variant: its name, and the snapshot that it runs from."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.hooks import lasting_path
from dora_like.identity.messages import some
from dora_like.identity.variants import Variant, code_of
from dora_like.registry import codes, disk, files, garbage
from dora_like.registry.attempts import have_completed, read_attempts
from dora_like.registry.by_tickets import read_or_recover_job
from dora_like.registry.store import Registry
from dora_like.runtime.xp import CODE, XP
from dora_like.versions.comparing import syntax
from dora_like.versions.comparing.staleness import Versions
from dora_like.versions.snapshots import code_trees, git
from dora_like.versions.snapshots.create import edited_files, snapshot
from dora_like.versions.snapshots.selection import folders_of, grid_files, select
from dora_like.versions.startup.code_files import is_code, is_code_in
from dora_like.versions.startup.fingerprints import matches

_DIGITS = 10


def save(
    dora: DoraConfig, root: Path, grid_folders: list[Path], scripts: Sequence[Path] = ()
) -> Variant:
    """Save the checkout. `scripts` are files that a command may run, whatever their names."""
    version, top = git.describe(root, dora.dir, git.run), git.top_of(root)
    folder = os.path.realpath(snapshot(dora, root, grid_folders))
    saved = codes.read_snapshot(folder)
    if saved is None or saved.files is None:
        raise XPError(f"the code snapshot {folder} has just been deleted. Run the command again.")
    names = set(saved.files)
    if dora.post_git_save_commands:  # What they build may hold a comment, a path or the time.
        names &= select(top, dora, saved.place).files.keys()

    def inside(paths: Sequence[Path]) -> list[str]:
        return [name for path in paths for name in git.paths_inside(top, path)]

    declared = [os.path.normpath(os.path.join(saved.place, one)) for one in dora.harmless]
    counted = {
        name
        for name in names.difference(_of_grids(folder, sorted(names), inside(grid_folders)))
        if is_code_in(folder, name) and not any(matches(name, one) for one in declared)
    }
    counted |= names.intersection(inside(scripts))
    described = _described(folder, counted, saved.links)
    return Variant(
        _name([described, dora.post_git_save_commands]), folder, lasting_path(top), version
    )


def _described(folder: str, names: set[str], links: Mapping[str, str]) -> list[tuple[str, str]]:
    found = {}
    for name in names:
        digest = syntax.normal_digest(name, Path(folder, name).read_bytes())
        # A file with nothing but comments or our own settings is as good as none.
        if digest != syntax.normal_digest(name, b""):
            found[name] = digest
    targets = {*found, *folders_of(found)}
    for name, target in links.items():  # Such a link may choose between two models.
        if os.path.normpath(os.path.join(os.path.dirname(name), target)) in targets:
            found[name] = target
    return sorted(found.items())


def _name(described: object) -> str:
    """With a letter first, no filter or spreadsheet takes it for a number."""
    digits = sha256(json.dumps(described).encode()).hexdigest()
    return "abcdef"[int(digits[-8:], 16) % 6] + digits[: _DIGITS - 1]


def _of_grids(folder: str, names: list[str], given: list[str]) -> Collection[str]:
    """Return the grid files, and their helpers too if no other code mentions their folder."""
    grids = grid_files(folder, names, [Path(folder, name) for name in given])
    usual = {found[0] for name in names if (found := re.match(r"(.*/)?grids/", name))}
    homes = tuple({f"{name}/" for name in given} | usual)
    helpers = {n for n in names if n.startswith(homes) and re.fullmatch(r".*/_[^/]*\.py", n)}
    if helpers:
        words = b"|".join(re.escape(os.fsencode(Path(home).name)) for home in homes)
        mention = re.compile(rb"(?m)^[^#\n]*(?:import\b.*\b(?:%b)\b|\b(?:%b)\.\w)" % (words, words))
        others = (n for n in names if n.endswith((".py", ".yaml")) and n not in {*grids, *helpers})
        if not any(
            n.startswith(homes) or mention.search(Path(folder, n).read_bytes()) for n in others
        ):
            return grids | helpers
    return grids


def of_xp(registry: Registry, xp: XP, root: Path) -> Variant:
    """Return the code that a variant was last sent with."""
    problem = "its snapshot is gone"
    for name, version in _snapshots_of(registry, xp.sig):
        folder = os.path.realpath(f"{codes.codes_folder(registry.dora)}/{os.path.basename(name)}")
        if not (name and disk.refresh(f"{folder}/{codes.RECORD}")):
            continue
        if edited := [one for one in edited_files(folder) if is_code(one, b"{}")]:
            problem = f"{some(edited)} changed in its snapshot {folder}"
            continue
        place = codes.read_place(folder)
        top = os.path.realpath(root).removesuffix(f"/{place}" if place else "")
        kept: dict[str, object] = {k: version[k] for k in ("commit", "dirty") if k in version}
        return Variant(code_of(xp.delta), folder, lasting_path(top), kept)
    raise XPError(
        f"XP {xp.sig} is a variant, and {problem}. It cannot run other code.\n"
        "Restore its code in the checkout, and use `xp launch --variant`."
    )


def unnamed_changes(registry: Registry, xp: XP, today: Variant, root: Path) -> list[str]:
    """Return what differs since a variant was sent, although its name is the same.

    Once it has completed, that is what it used. Until then, it may read any saved file.
    """
    attempts, versions = read_attempts(registry, xp.sig), Versions(registry, root)
    ordinary = XP(xp.dora, xp.sig, xp.argv, [pair for pair in xp.delta if pair[0] != CODE])
    ordinary.origin = xp.origin
    edits = versions.of(xp.sig, versions.key(xp.sig, attempts), ordinary).changed
    names = [edit.name for edit in edits]
    if not have_completed(attempts, None):
        then, now = map(
            code_trees.of_snapshot, (of_xp(registry, xp, root).snapshot, today.snapshot)
        )
        differing = (n for n in then.files if n in now.files and not then.has_the_same(n, now))
        names += [name for name in differing if not is_code(name, now.read(name) or b"")]
    return list(dict.fromkeys(names))


def _snapshots_of(registry: Registry, sig: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the newest first, each with its commit. They all have the same `xp.code`."""
    with suppress(files.DamagedFile):
        if job := read_or_recover_job(registry, sig):
            yield job.code, job.git
    with suppress(files.DamagedFile):
        for attempt in reversed(read_attempts(registry, sig)):
            yield str(attempt.start.git.get("code") or ""), attempt.start.git
    yield garbage.first_snapshot_of(registry, sig) or "", {}
