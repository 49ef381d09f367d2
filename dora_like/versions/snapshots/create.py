"""Copies of the code as it is at submission, named by their content.

A snapshot is built under a hidden name and renamed once whole, so an interrupted one is never used.
Its files are read-only. Each is a hard link to the same file of a recent snapshot if that is still
as it was saved, and never to the checkout. All that is not copied is a symbolic link to there.
"""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from pathlib import Path

from dora_like import console
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.hooks import lasting_path, sent_code
from dora_like.process import permissions
from dora_like.process.import_path import inherited_path
from dora_like.registry import codes, disk, files
from dora_like.versions.snapshots import git, private, selection
from dora_like.versions.snapshots.selection import folders_of, fresh_status

_SHOWN_LINES = 20
_RECENT = 3  # So many snapshots are looked at for a file to share, as for work on a few branches.
# A file can change twice within one tick of its disk's clock, and some disks tick every 2 s.
_TICK_NS = 3 * 10**9


def snapshot(dora: DoraConfig, root: str | os.PathLike[str], grid_dirs: list[Path]) -> str:
    """Return the folder of a snapshot of the code of the project at `root`, made if missing."""
    top = git.top_of(root)
    place = os.path.realpath(root)[len(top) :].strip("/")
    try:
        return _Checkout(top, place, dora, grid_dirs).save()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise files.cannot_write(codes.codes_folder(dora), error) from None
        raise XPError(
            f"cannot save the code of {top} in {codes.codes_folder(dora)}: {error}."
        ) from None


@dataclass
class _Layout:
    """What to put in a folder. The files and folders are those of `source`."""

    source: str
    digests: dict[str, str]
    folders: set[str]
    links: dict[str, str]


class _Checkout:
    def __init__(self, top: str, place: str, dora: DoraConfig, grid_dirs: list[Path]) -> None:
        self.top, self.place, self.dora = top, place, dora
        self._listed_at = time.time_ns()
        found = self.found = selection.select(top, dora, place)
        linked = "A snapshot gets a link to it, and no copy."
        private.say_once(top, found.private, f"may hold secrets. {linked}")
        private.say_once(top, [*found.large, *found.bulky], f"would be too big a copy. {linked}")
        self.folders = found.folders() | folders_of([f"{place}/"])
        self.links = self._links()
        self.grids = selection.grid_files(top, list(found.files), grid_dirs)

    def _links(self) -> dict[str, str]:
        """Return the target of each link. None leads to our own part of the registry, since the
        `code` links there would make a cycle, in which a recursive search never ends."""
        top, found, registry = self.top, self.found, os.path.realpath(self.dora.dir)
        follow = {name: found.link_target(name, self.folders) for name in found.symlinks}
        real = cache(lambda name: os.path.realpath(f"{top}/{name}"))

        def is_entered(name: str) -> bool:
            if name in self.folders or name in found.files or follow.get(name):
                return name in self.folders
            is_above = f"{registry}/".startswith(f"{real(name)}/")
            # A link back up, as to the folder above the checkout, would be entered for ever.
            is_new = all(real(name) != real(above) for above in folders_of([name]))
            return is_above and is_new and not selection.is_crowded(real(name))

        def is_left_out(name: str) -> bool:
            if name in found.files or name == codes.RECORD or selection.is_job_log(name):
                return True
            if follow.get(name):
                return False
            folder, base = os.path.split(name)
            is_ours = real(folder) == registry and codes.is_of_the_registry(self.dora, base)
            return is_ours or real(name) == registry

        names = sorted(selection.names_to_link(top, is_entered, is_left_out))
        return {name: follow.get(name) or real(name) for name in names}

    def save(self) -> str:
        digests = _digests(self.found, self.dora, self._listed_at)
        folder = self._folder_for(self._name(digests))
        if disk.exists(folder):
            return folder
        layout = _Layout(self.top, digests, self.folders, self.links)
        draft, workshop = files.temporary_name(folder), files.temporary_name(folder)
        os.makedirs(os.path.dirname(draft), exist_ok=True)
        try:
            if self.dora.post_git_save_commands:
                digests, layout = self._build(workshop)
            record = _Writer(layout, draft).write(self.place)
            if not self.dora.post_git_save_commands:
                digests = {name: digest for name, (digest, _) in (record.files or {}).items()}
            folder = self._folder_for(self._name(digests))  # A file may have been edited meanwhile.
            try:
                os.rename(draft, folder)
            except OSError:
                if not disk.exists(folder):  # Else another command saved the same code first.
                    raise
        finally:
            for temporary in (draft, workshop):
                shutil.rmtree(temporary, ignore_errors=True)
        return folder

    def _name(self, digests: Mapping[str, str]) -> str:
        hashed = sorted(pair for pair in digests.items() if pair[0] not in self.grids)
        commands, empty = self.dora.post_git_save_commands, sorted(self.found.empty_folders)
        return _short_hash(json.dumps([self.place, commands, self.links, empty, hashed]))

    def _folder_for(self, name: str) -> str:
        """Skip a snapshot that has been edited, and one that is a colleague's and closed to us."""
        folder = f"{codes.codes_folder(self.dora)}/{name}"
        if not disk.exists(folder) or _is_intact(folder):
            return folder
        return self._folder_for(_short_hash(name))

    def _build(self, workshop: str) -> tuple[dict[str, str], _Layout]:
        """Run the user's commands on copies that share nothing, and with no link to ignored files.

        Return the digests of what they were given, and what they have made of it.
        """
        found = self.found
        needed = {*found.symlinks, *found.environments}
        needed.update(filter(private.is_private_name, self.links), found.private)
        links = {name: target for name, target in self.links.items() if name in needed}
        _make_folders(self.top, self.folders | folders_of(links), workshop)
        for name in (*found.files, *found.large):
            permissions.copy_file(f"{self.top}/{name}", f"{workshop}/{name}", writable=True)
        for name, target in links.items():
            os.symlink(target, f"{workshop}/{name}")
        given = _hash_files(workshop, found.files)
        large = {name: _backdate(f"{workshop}/{name}") for name in found.large}
        _run_commands(self.dora.post_git_save_commands, workshop, self.top)
        for name, seal in large.items():
            if (status := fresh_status(f"{workshop}/{name}")) and codes.seal(status) == seal:
                os.unlink(f"{workshop}/{name}")
        made = _layout_of(workshop)
        taken = {*made.digests, *made.links}
        for name, target in self.links.items():
            if name not in made.folders and not taken & {name, *folders_of([name])}:
                made.links[name] = target
        _make_folders(self.top, folders_of(made.links) - made.folders, workshop)
        return given, made


class _Writer:
    """It fills the draft of a snapshot."""

    def __init__(self, layout: _Layout, draft: str) -> None:
        self._layout, self._draft, self._umask = layout, draft, permissions.umask()
        self._was_sent = bool(sent_code(layout.source))
        self._read = cache(codes.read_snapshot)

    def write(self, place: str) -> codes.SnapshotRecord:
        layout = self._layout
        _make_folders(layout.source, layout.folders | folders_of(layout.links), self._draft)
        saved = console.tracked("Saving the code", self._save, layout.digests, files.overlapped)
        files.overlapped(self._link, layout.links)
        entries = {name: one for name, one in zip(layout.digests, saved, strict=True) if one}
        record = codes.SnapshotRecord(place, entries, layout.links)
        files.write_record(f"{self._draft}/{codes.RECORD}", vars(record))
        return record

    @cached_property
    def _recent(self) -> list[str]:
        """Only our own: Linux refuses a hard link to a colleague's file, and they may change it."""
        top, found = os.path.dirname(self._draft), []
        for name in files.list_folder(top):
            with suppress(OSError):
                if (status := os.stat(f"{top}/{name}/{codes.RECORD}")).st_uid == os.geteuid():
                    found.append((status.st_mtime_ns, f"{top}/{name}"))
        return [folder for _, folder in sorted(found, reverse=True)[:_RECENT]]

    def _save(self, name: str) -> tuple[str, str] | None:
        """Return the digest and the seal of what was saved, or None if the file has gone."""
        original, copy = f"{self._layout.source}/{name}", f"{self._draft}/{name}"
        digest = self._layout.digests[name]
        try:
            status = os.stat(original)
            mode = f"{status.st_mode & ~(self._umask | 0o7222):o} "
            for folder in self._recent:
                known, seal = (self._record(folder).files or {}).get(name, ("", ""))
                is_same = known == digest and seal.startswith(mode)
                if is_same and _share(f"{folder}/{name}", copy, seal):
                    return digest, seal
            # A sent tree is itself a read-only copy, which nobody edits.
            seal = codes.seal(status)
            if self._was_sent and seal.startswith(mode) and _share(original, copy, seal):
                return digest, seal
            permissions.copy_file(original, copy, writable=False)
        except FileNotFoundError:
            if os.path.exists(original):
                raise
            return None
        return codes.hash_file(copy), _backdate(copy)

    def _link(self, name: str) -> None:
        """Symbolic links are shared too, since each would cost an inode."""
        target, link = self._layout.links[name], f"{self._draft}/{name}"
        for folder in self._recent[:1]:
            with suppress(OSError):
                if os.readlink(f"{folder}/{name}") == target:
                    return os.link(f"{folder}/{name}", link, follow_symlinks=False)
        with suppress(FileExistsError):
            os.symlink(target, link)

    def _record(self, folder: str) -> codes.SnapshotRecord:
        return self._read(folder) or codes.SnapshotRecord("")


def _share(saved: str, copy: str, seal: str) -> bool:
    """Make a hard link. Return False if the disk takes none, or if the file has been changed."""
    with suppress(OSError):
        os.link(saved, copy, follow_symlinks=False)
        if codes.seal(os.lstat(copy)) == seal:
            return True
    with suppress(FileNotFoundError):
        os.unlink(copy)
    return False


def _backdate(path: str) -> str:
    """Return the file's seal, after making sure that even a write in this tick will break it."""
    written = os.stat(path).st_mtime_ns - _TICK_NS
    with suppress(PermissionError):  # Some mounts let nobody set times.
        os.utime(path, ns=(written, written))
    return codes.seal(os.stat(path))


def _is_intact(code: str) -> bool:
    record = codes.read_snapshot(code)
    if record is None or record.files is None:
        return False
    statuses = files.overlapped(lambda name: fresh_status(f"{code}/{name}"), record.files)
    seals = [status and codes.seal(status) for status in statuses]
    has_its_links = all(os.path.islink(f"{code}/{name}") for name in record.links)
    return has_its_links and seals == [seal for _, seal in record.files.values()]


def edited_files(code: str) -> list[str]:
    """Return the saved files that now have other content. A copy of a snapshot has new seals."""
    record = codes.read_snapshot(code)
    saved = (record.files or {}) if record else {}

    def is_edited(name: str) -> bool:
        status, (digest, seal) = fresh_status(f"{code}/{name}"), saved[name]
        return not status or (
            codes.seal(status) != seal and codes.hash_file(f"{code}/{name}") != digest
        )

    return list(compress(saved, files.overlapped(is_edited, saved)))


def _make_folders(source: str, folders: Iterable[str], copy: str) -> None:
    for folder in sorted(folders):
        permissions.make_folder_like(f"{source}/{folder}", f"{copy}/{folder}")


def _layout_of(top: str) -> _Layout:
    names, folders, links = [], {""}, {}
    for folder, inside, others in os.walk(top):
        inside[:] = [name for name in inside if name != "__pycache__"]
        for path in (f"{folder}/{name}" for name in (*inside, *others)):
            name = path[len(top) + 1 :]
            if os.path.islink(path):
                links[name] = os.readlink(path)
            elif os.path.isdir(path):
                folders.add(name)
            elif os.path.isfile(path):
                names.append(name)
    return _Layout(top, _hash_files(top, names), folders, links)


@dataclass
class _KnownDigests:
    files: dict[str, tuple[str, str]] = field(default_factory=dict)  # A stamp and a digest.


def _digests(found: selection.Selection, dora: DoraConfig, listed_at: int) -> dict[str, str]:
    """Return the digest of each file. Only those that have changed since last time are read."""
    owner = _short_hash(ascii([os.geteuid(), lasting_path(found.top)]))
    path, known = f"{dora.dir}/cache/checkout-{owner}.json", _KnownDigests()
    with suppress(files.DamagedFile):
        known = files.read_as(_KnownDigests, path) or known
    was_sent = bool(sent_code(found.top))  # Each new hard link then moves a file's ctime.
    stamps = {
        name: f"{codes.seal(status)} {status.st_ino} {0 if was_sent else status.st_ctime_ns}"
        for name, status in found.files.items()
    }
    digests = {n: digest for n, (stamp, digest) in known.files.items() if stamps.get(n) == stamp}
    digests |= _hash_files(found.top, stamps.keys() - digests.keys())
    settled = {
        name: (stamps[name], digest)
        for name, digest in digests.items()
        if was_sent or found.files[name].st_ctime_ns < listed_at - _TICK_NS
    }
    if settled != known.files:
        with suppress(files.CannotWrite, OSError):
            files.write_record(path, {"files": settled})
            os.chmod(path, 0o600)
    return dict(sorted(digests.items()))


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _hash_files(top: str, names: Iterable[str]) -> dict[str, str]:
    """A file that has gone is left out."""
    names = list(names)
    digests = files.overlapped(lambda name: codes.hash_file(f"{top}/{name}"), names)
    return {name: digest for name, digest in zip(names, digests, strict=True) if digest}


def _run_commands(commands: list[str], folder: str, top: str) -> None:
    environ = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    twins = [entry.replace(top, folder, 1) for entry in inherited_path() if entry.startswith(top)]
    environ["PYTHONPATH"] = os.pathsep.join([*twins, *inherited_path()])
    # The registry is often inside the checkout, and a `git` command must not act on that.
    git.run(folder, f"--git-dir={folder}/.git", f"--work-tree={folder}", "init", "--quiet")
    for command in commands:
        console.say(f"Running in the snapshot: {command}")
        done = subprocess.run(
            command, shell=True, cwd=folder, env=environ, text=True, errors="replace",
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        if done.returncode:
            output = "".join(f"\n{line}" for line in done.stdout.splitlines()[-_SHOWN_LINES:])
            raise XPError(
                f"`{command}` in post_git_save_commands exited with {done.returncode}, "
                f"so the code was not saved.{output}"
            )
    with suppress(FileNotFoundError):
        shutil.rmtree(f"{folder}/.git")
