"""All that is on record of the files and packages with which one run made its numbers."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dora_like.registry import codes, files, garbage, used
from dora_like.registry.attempts import read_attempts
from dora_like.registry.store import Registry
from dora_like.report.entries import Entry
from dora_like.versions import contents
from dora_like.versions.comparing.kept_work import UNKNOWN
from dora_like.versions.comparing.staleness import Versions
from dora_like.versions.comparing.usage import spelt
from dora_like.versions.snapshots import code_trees
from dora_like.versions.snapshots.code_trees import LARGEST_TEXT, CodeTree
from dora_like.versions.startup.fingerprints import MISSING, of_bytes


@dataclass
class RunCode:
    """Each file and package has every version that the run used, oldest first."""

    name: str
    root: Path
    registries: list[Registry]  # Texts are named by their content, so any of them may have one.
    is_observed: bool = False  # Otherwise it has not started, or is an earlier release's.
    files: dict[str, list[str]] = field(default_factory=dict)
    inputs: set[str] = field(default_factory=set)
    packages: dict[str, list[str]] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    variables: dict[str, list[str]] = field(default_factory=dict)
    tree: CodeTree | None = None
    is_tree_whole: bool = True  # A commit lacks the changes that were not committed.
    doubts: list[str] = field(default_factory=list)  # What a diff of it cannot show.

    @property
    def whole_tree(self) -> CodeTree | None:
        """Return the tree to go by for the files that the run was not seen to use."""
        return self.tree if self.is_tree_whole or not self.is_observed else None

    def content(self, name: str) -> bytes | None:
        """Return the file as the run last had it. It is empty if missing, and None if unknown."""
        if name not in self.files:
            if (tree := self.whole_tree) is None:
                return None
            return tree.read(name) if name in tree.files else b""
        fingerprint = self.files[name][-1]
        if fingerprint == MISSING:
            return b""
        for registry in self.registries:
            if (text := contents.text(registry, fingerprint)) is not None:
                return text
        for text in (self.tree.read(name) if self.tree else None, _read(self.root / name)):
            if text is not None and of_bytes(text) == fingerprint:
                return text
        return None

    def add(self, one: used.Used) -> None:
        self.is_observed = True
        self.inputs.update(one.inputs)
        self.places.update(one.places)
        for name in one.files:
            for fingerprint in one.fingerprints(name):
                _note(self.files, name, fingerprint)
        for name, version in one.packages.items():
            _note(self.packages, name, version)
        for name, value in one.variables.items():
            _note(self.variables, name, spelt(value))


def _note(versions: dict[str, list[str]], name: str, version: str) -> None:
    if versions.setdefault(name, [])[-1:] != [version]:
        versions[name].append(version)


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= LARGEST_TEXT:
            return path.read_bytes()
    return None


def of_run(
    entry: Entry, info: dict[str, Any], local: Registry, root: Path, as_judged: bool = False
) -> RunCode:
    """`info` is the run's `details`. A pulled run's code may also be in the `local` registry.

    With `as_judged`, it also gets the files that can make it stale although it was not seen to use
    them: those of the runs that stopped it early, and those that `xp accept` has given it.
    """
    registry, sig = entry.registry, entry.sheep.xp.sig
    run, versions = RunCode(entry.sig, root, [registry, local]), Versions(registry)
    with suppress(files.DamagedFile):
        attempts = read_attempts(registry, sig)
        version = versions.of(sig, versions.key(sig, attempts, entry.summary), entry.sheep.xp)
        of_rivals = {digest for one in attempts if one.ending for digest in one.ending.beaten_by}
        of_rivals -= {used.digest_of(registry, one) for one in attempts}
        own = [usage for usage in version.own if usage.digest not in of_rivals]
        for usage in own:
            run.add(usage.record)
        for usage in version.usages if as_judged else ():
            run.add(_unused_by(run, usage.record))
        if run.is_observed and not own:
            run.doubts.append(f"what {run.name} used is known only as of `xp accept`")
        elif run.is_observed and UNKNOWN in version.digests:
            run.doubts.append(f"the version of some of the work of {run.name} is unknown")
    if folder := _snapshot(entry, info, run):
        run.tree = code_trees.of_snapshot(folder)
    else:
        run.tree, run.is_tree_whole = code_trees.of_commit(root, info["commit"]), not info["dirty"]
    if not (run.is_observed or run.tree):
        run.doubts.append(f"neither git nor a snapshot has the code of {run.name}")
    elif not (run.is_observed or run.is_tree_whole):
        run.doubts.append(f"{run.name} also had uncommitted changes, which are not on record")
    stretches = {(one["commit"], one["code"]) for one in info["made_by"]}
    has_two = any(versions[1:] for versions in run.files.values())
    is_own = all(one["sig"] == sig.partition("@")[0] for one in info["made_by"])
    if has_two or (len(stretches) > 1 and not (run.is_observed and is_own)):
        run.doubts.append(
            f"the files of {run.name} changed on the way, and only the last count here"
        )
    return run


def _unused_by(run: RunCode, record: used.Used) -> used.Used:
    return replace(
        record,
        variables={},
        files={name: one for name, one in record.files.items() if name not in run.files},
        packages={name: one for name, one in record.packages.items() if name not in run.packages},
        places={name: one for name, one in record.places.items() if name not in run.places},
    )


def _snapshot(entry: Entry, info: dict[str, Any], run: RunCode) -> str | None:
    """Return the one that made its metrics. Dora and the first release only left a link."""
    if not (run.is_observed or info["packages"] or info["code"] or info["commit"]):
        return garbage.snapshot_of(entry.registry, entry.sig)
    name = os.path.basename(info["code"] or ".none")  # Registries get moved.
    folders = (f"{codes.codes_folder(registry.dora)}/{name}" for registry in run.registries)
    return next(filter(os.path.isdir, folders), None)


def of_today(run: RunCode, local: Registry, is_whole: bool) -> RunCode:
    """Return today's version of what the run used, and with `is_whole` the checkout too.

    What cannot be seen from here is left out. That includes all that a pulled run had on its host.
    """
    root, is_pulled = run.root, bool(run.registries[0].remote)
    today = RunCode("today", root, [local], is_observed=True, inputs=run.inputs)
    names = [name for name in run.files if not (is_pulled and name in run.inputs)]
    found = files.overlapped(lambda name: contents.fingerprint(local, root, name, True), names)
    for name, fingerprint in zip(names, found, strict=True):
        is_elsewhere = os.path.isabs(name) and (is_pulled or fingerprint == MISSING)
        if fingerprint and not is_elsewhere:
            today.files[name] = [fingerprint]
    installed = contents.InstalledPackages(root)
    for name, place in () if is_pulled else run.places.items():
        if (version := installed.version(place, name)) is not None:
            today.packages[name] = [version]
    if is_whole and run.whole_tree:
        today.tree = code_trees.of_checkout(local.dora, root)
    return today
