"""Copies of the code as it is at submission, named by their content.

A snapshot is built under a hidden name and renamed once whole, so an interrupted one is never used.
"""

import hashlib
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from dora_like import console
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.hooks import sent_code
from dora_like.process import permissions
from dora_like.process.import_path import inherited_path
from dora_like.registry import codes, disk, files
from dora_like.versions import private
from dora_like.versions.git import checkout_of
from dora_like.versions.selection import grid_files, list_files

_SHOWN_LINES = 20


def snapshot(dora: DoraConfig, root: str | os.PathLike[str], grid_dirs: list[Path]) -> str:
    """The folder of a snapshot of the checkout that holds `root`, made if it is missing."""
    top = checkout_of(root)
    if top is None:
        raise XPError(
            f"git_save needs a git repository, and {root} is not in one. "
            "Run `git init` there, or go without git_save."
        )
    place = os.path.relpath(os.path.realpath(root), top)
    try:
        return _Checkout(top, "" if place == "." else place, dora, grid_dirs).save()
    except OSError as error:
        raise XPError(
            f"cannot save the code of {top} in {codes.codes_folder(dora)}: {error}."
        ) from None


class _Checkout:
    def __init__(self, top: str, place: str, dora: DoraConfig, grid_dirs: list[Path]) -> None:
        self.top, self.place, self.dora = top, place, dora
        self.names, linked = list_files(top, dora)
        self.folders = sorted({str(p) for name in self.names for p in Path(name).parents})
        self.held = {*self.names, *self.folders}
        if (place or ".") not in self.held:
            raise XPError(
                f"git ignores every file in {top}/{place}, so git_save has nothing to save. "
                "Run `git init` there, or go without git_save."
            )
        private.say_once(top, linked, "A snapshot gets a link to it, and no copy.")
        linked += [name for name in private.beside(top, self.folders) if name not in self.held]
        self.links = {n: self._link_target(n) for n in self.names if os.path.islink(f"{top}/{n}")}
        self.links |= {name: os.path.realpath(f"{top}/{name}") for name in sorted(linked)}
        self.grids = grid_files(top, self.names, grid_dirs)

    def save(self) -> str:
        folder = self._folder_for(self._digest(self.top))
        if disk.exists(folder):
            return folder
        draft = files.temporary_name(folder)
        try:
            self._copy_to(draft)
            digest = self._digest(draft)  # A file may have been edited meanwhile.
            folder = self._folder_for(digest)
            if commands := self.dora.post_git_save_commands:
                _run_commands(commands, draft, self.top)
                digest = self._digest(draft)
            codes.write_record(draft, self.place, digest)
            try:
                os.rename(draft, folder)
            except OSError:
                if not disk.exists(folder):  # Else another command saved the same code first.
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return folder

    def _folder_for(self, digest: str) -> str:
        """Passes over a snapshot that a job, or someone through a `code` link, has edited, and
        one that is a colleague's and closed to us."""
        folder = f"{codes.codes_folder(self.dora)}/{digest}"
        with suppress(PermissionError):
            if not disk.exists(folder) or codes.read_digest(folder) == self._digest(folder):
                return folder
        return self._folder_for(_short_hash(digest))

    def _digest(self, source: str) -> str:
        contents = {
            name: _hash_file(f"{source}/{name}")
            for name in self.names
            if name not in self.grids and name not in self.links
        }
        described = [self.place, self.dora.post_git_save_commands, self.links, contents]
        return _short_hash(json.dumps(described))

    def _link_target(self, name: str) -> str:
        """A link to saved code follows it into the snapshot. Any other still leads where it did."""
        target = os.path.realpath(f"{self.top}/{name}")
        if os.path.relpath(target, self.top) in self.held:
            return os.path.relpath(target, os.path.dirname(f"{self.top}/{name}"))
        return target

    def _copy_to(self, draft: str) -> None:
        os.makedirs(os.path.dirname(draft), exist_ok=True)
        permissions.make_folder_like(self.top, draft)
        parents = {str(parent) for name in self.links for parent in Path(name).parents}
        for parent in sorted(parents.union(self.folders)):
            permissions.make_folder_like(f"{self.top}/{parent}", f"{draft}/{parent}")
        was_sent = bool(sent_code(self.top))  # Then its files are read-only.
        with console.Progress("Saving the code", len(self.names)) as progress:
            for name in self.names:
                if name not in self.links:
                    permissions.copy_file(f"{self.top}/{name}", f"{draft}/{name}", was_sent)
                progress.advance()
        for name, target in self.links.items():
            os.symlink(target, f"{draft}/{name}")


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _hash_file(path: str) -> str:
    """Empty for a file that is gone."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        digest = hashlib.sha256(b"x" if os.fstat(file.fileno()).st_mode & 0o100 else b"-")
        while chunk := file.read(1 << 20):
            digest.update(chunk)
        return digest.hexdigest()
    return ""


def _run_commands(commands: list[str], draft: str, top: str) -> None:
    environ = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    twins = [entry.replace(top, draft, 1) for entry in inherited_path() if entry.startswith(top)]
    environ["PYTHONPATH"] = os.pathsep.join([*twins, *inherited_path()])
    # The registry is often inside the checkout, and a `git` command must not act on that.
    subprocess.run(["git", "init", "--quiet", draft], env=environ, capture_output=True)
    for command in commands:
        console.say(f"Running in the snapshot: {command}")
        done = subprocess.run(
            command, shell=True, cwd=draft, env=environ, text=True, errors="replace",
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        if done.returncode:
            output = "".join(f"\n{line}" for line in done.stdout.splitlines()[-_SHOWN_LINES:])
            raise XPError(
                f"`{command}` in post_git_save_commands exited with {done.returncode}, "
                f"so the code was not saved.{output}"
            )
    with suppress(FileNotFoundError):
        shutil.rmtree(f"{draft}/.git")
