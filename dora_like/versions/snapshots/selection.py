"""Which files of a checkout are copied into a tree of code, and which are linked.

Snapshots and the trees that are sent to a remote both go by this. The work is bounded: no folder of
data is listed to its end.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.hooks import SENT_FOLDER, sent_code
from dora_like.registry import files
from dora_like.versions.snapshots import git
from dora_like.versions.snapshots.private import is_private_file
from dora_like.versions.startup.authored import ANY_NAME, is_code_in

MOST_FILES = 5000  # In an untracked folder that is copied.
_MOST_UNTRACKED_MB = 200  # In all. The smallest files are copied first.
# Once so many entries have been listed, the project is known to hold data, and only small folders
# are still counted through.
_PATIENCE, _FEW_FILES = 30_000, 100
# A working folder links each entry of a folder that has only ignored files. Beyond so many in one
# tree, further folders are linked whole.
_MOST_LINKS = 300
_CODE = (".py", ".yaml", ".yml", ".sh")
_NOT_PROJECT = (SENT_FOLDER, ".git", "__pycache__")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_JOB_LOG = re.compile("|".join(map(translate, git.JOB_LOGS)))
_IMPORT = re.compile(rb"^[^\n#]*import[^\n(]*(?:\([^)]*\))?", re.MULTILINE)
_ENTRY_POINT = re.compile(rb"\b(?:argparse|hydra|typed)_main\b")


@dataclass
class Selection:
    """Each name is relative to `top`. What is in none of these lists is ignored, and is linked."""

    top: str
    files: dict[str, os.stat_result] = field(default_factory=dict)
    symlinks: list[str] = field(default_factory=list)
    empty_folders: list[str] = field(default_factory=list)  # All that they hold may be ignored.
    large: dict[str, os.stat_result] = field(default_factory=dict)  # Only tracked files.
    bulky: list[str] = field(default_factory=list)  # Untracked files, and folders, too big to copy.
    environments: list[str] = field(default_factory=list)
    private: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)  # Untracked ones, which may never stop growing.

    def folders(self) -> set[str]:
        """Return the folders that are copied. The top is the empty name."""
        linked = (*self.large, *self.bulky, *self.private, *self.logs)
        above = folders_of([*self.files, *self.symlinks, *self.empty_folders, *linked])
        return above.union(self.empty_folders)

    def link_target(self, name: str, folders: set[str]) -> str | None:
        """Return the relative target of a link to copied code, which follows it into the tree."""
        target = os.path.relpath(os.path.realpath(f"{self.top}/{name}"), self.top)
        if target in self.files or target in folders or target == ".":
            return os.path.relpath(target, os.path.dirname(name) or ".")
        return None


def select(top: str, dora: DoraConfig, place: str = "", ask: git.Ask = git.run) -> Selection:
    """Sort the files of a checkout, or of a folder outside git. `place` is the project's root."""
    if sent := sent_code(top):  # The laptop has chosen.
        return _sorted_out(Selection(top), dict.fromkeys(sent.names(), True), float("inf"))
    skipped = git.paths_inside(top, dora.dir) | git.paths_inside(top, dora.shared)
    if "." in skipped:
        raise XPError(
            f"the code in {top} cannot be told from results, so it cannot be copied. "
            "Set `dir` to a subfolder, or set `git_save` to false."
        )
    finder = _Finder(Selection(top), place, skipped, ask)
    is_tracked = finder.in_repository("")
    _keep_only_code_in_declared_folders(finder.found, is_tracked, dora, place)
    return _sorted_out(finder.found, is_tracked, dora.max_untracked_mb)


def _keep_only_code_in_declared_folders(
    found: Selection, is_tracked: dict[str, bool], dora: DoraConfig, place: str
) -> None:
    """The rest of a cache or an output is linked, however large it is."""
    known = {name for name in is_tracked if is_tracked[name]}
    is_in_a_crowd = crowd_test(found.top)
    for path in (*dora.outputs, *dora.caches):
        if (folder := os.path.normpath(os.path.join(place, path))) in (place, "."):
            continue
        inside = f"{folder}/"
        for name in [name for name in is_tracked if f"{name}/".startswith(inside)]:
            is_code = is_code_in(folder, path in dora.caches, name, known)
            if not is_code or is_in_a_crowd(name, folder):
                del is_tracked[name]
        for names in (found.bulky, found.empty_folders):
            names[:] = [name for name in names if not f"{name}/".startswith(inside)]


def _sorted_out(found: Selection, is_tracked: dict[str, bool], largest_mb: float) -> Selection:
    names, untracked = sorted(is_tracked), []
    statuses = files.overlapped(lambda name: fresh_status(f"{found.top}/{name}"), names)
    for name, status in zip(names, statuses, strict=True):
        if status is None:
            continue
        if stat.S_ISLNK(status.st_mode):
            found.symlinks.append(name)
        elif not stat.S_ISREG(status.st_mode):
            continue
        elif not is_tracked[name] and is_private_file(f"{found.top}/{name}"):
            found.private.append(name)
        elif name.endswith(_CODE):
            found.files[name] = status
        elif is_tracked[name]:
            (found.large if status.st_size > largest_mb * 1e6 else found.files)[name] = status
        elif name.endswith(".log") or is_job_log(name):
            found.logs.append(name)
        else:
            untracked.append((name, status))
    room = max(_MOST_UNTRACKED_MB, 4 * largest_mb) * 1e6
    for name, status in sorted(untracked, key=lambda pair: pair[1].st_size):
        room -= status.st_size
        if room < 0 or status.st_size > largest_mb * 1e6:
            found.bulky.append(name)
        else:
            found.files[name] = status
    return found


def fresh_status(path: str) -> os.stat_result | None:
    """Return `lstat`, or None for a file that is gone or closed to us.

    The file is opened, because NFS may answer `stat` from before an edit on another host.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ELOOP:
            return os.lstat(path)
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENXIO):
            return None
        raise
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def is_job_log(name: str) -> bool:
    return bool(_JOB_LOG.match(os.path.basename(name)))


def folders_of(names: Iterable[str]) -> set[str]:
    """Return every folder above these names. The top is the empty name."""
    found = {""}
    for name in names:
        while (name := name.rpartition("/")[0]) not in found:
            found.add(name)
    return found


def names_to_link(
    source: str, is_entered: Callable[[str], bool], is_left_out: Callable[[str], bool]
) -> Iterator[str]:
    """Yield what a tree links to, so that a relative path finds all that lies in `source`."""
    folders = [""]
    while folders:
        folder = folders.pop()
        for entry in _entries(f"{source}/{folder}"):
            name = folder + entry.name
            if entry.name in _NOT_PROJECT:
                continue
            if is_entered(name):
                folders.append(f"{name}/")
            elif not is_left_out(name):
                yield name


def _entries(folder: str, most: int | None = None) -> "list[os.DirEntry[str]]":
    with (
        suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        os.scandir(folder) as entries,
    ):
        return list(islice(entries, most))
    return []


def is_crowded(folder: str, copied: int = 0) -> bool:
    """Return True if the folder itself has too many entries to link each, apart from the copied."""
    return len(_entries(folder, copied + MOST_FILES + 1)) > copied + MOST_FILES


def crowd_test(top: str) -> Callable[[str, str], bool]:
    """Return a test of whether a file lies in a crowded folder, from a given folder downwards."""
    crowded = cache(lambda folder: is_crowded(f"{top}/{folder}"))
    return lambda name, start: any(crowded(n) for n in folders_of([name]) if len(n) >= len(start))


class _Finder:
    """It lists the files that may be copied, and notes in `found` the folders that must not be."""

    def __init__(self, found: Selection, place: str, skipped: set[str], ask: git.Ask) -> None:
        self.found, self._top, self._place = found, found.top, place
        self._skipped, self._listed, self._ask = skipped, 0, ask
        self._to_the_root = folders_of([f"{place}/"])
        self._walked: set[str] = set()  # Outside git, the folders that no rule ignores.
        self._is_home = git.holds_home(found.top)

    def in_repository(self, prefix: str) -> dict[str, bool]:
        """Return each name, and whether git tracks it. `prefix` is empty or ends in a slash."""
        folder = f"{self._top}/{prefix}"
        tracked = git.ls_files(folder, ask=self._ask) if os.path.exists(f"{folder}.git") else None
        if tracked is None:
            return self._without_git(prefix)
        tracked = [prefix + name for name in tracked]
        self._skip_tracked_data(tracked)
        untracked = self._untracked(prefix, "--directory")
        if self._is_home:  # Most of what it does not track is no part of the project.
            inside = f"{self._place}/".lstrip("/")
            foreign = (n for n in untracked if not n.startswith(inside) or n.startswith("."))
            self._skipped.update(name.rstrip("/") for name in foreign)
        if folders := [name[:-1] for name in untracked if name.endswith("/")]:
            self._survey(folders)
            untracked = self._untracked(prefix)
            self._keep_unignored(folders, untracked, partial(self._ignored_by_git, prefix))
        below = tuple(f"{name}/" for name in self._skipped)
        names = {name.rstrip("/"): False for name in untracked} | dict.fromkeys(tracked, True)
        names = {name: known for name, known in names.items() if not f"{name}/".startswith(below)}
        for name in [name for name in names if not name.endswith(_CODE)]:
            path = f"{self._top}/{name}"
            if os.path.exists(f"{path}/.git") and not os.path.islink(path):
                names |= self.in_repository(f"{name}/")
        return names

    def _untracked(self, prefix: str, *flags: str) -> list[str]:
        own = [name.removeprefix(prefix) for name in self._skipped if name.startswith(prefix)]
        patterns = ["--exclude=/" + re.sub(r"([^\w/])", r"\\\1", name) for name in own]
        patterns += ["--exclude-standard", "--exclude=__pycache__"]
        names = git.ls_files(f"{self._top}/{prefix}", "--others", *patterns, *flags, ask=self._ask)
        if names is None:
            raise XPError(f"git cannot list the files of {self._top}/{prefix}. See `git status`.")
        return [prefix + name for name in names]

    def _keep_unignored(
        self, tops: list[str], copied: list[str], ignored_among: Callable[[list[str]], set[str]]
    ) -> None:
        """Note the folders that hold nothing to copy, and that no rule ignores. A link to one would
        let jobs write among the user's files."""
        full = folders_of([*(name.rstrip("/") for name in copied), *self.found.bulky])
        nested = {name[:-1] for name in copied if name.endswith("/")}
        level = [(top, top) for top in sorted(tops)]
        room = dict.fromkeys(tops, _MOST_LINKS)
        while level := [one for one in level if one[1] not in self._skipped | nested]:
            ignored, below = ignored_among([one for _, one in level if one not in full]), []
            for top, folder in (one for one in level if one[1] not in ignored):
                names, inside = self._list(folder, None if folder in full else room[top] + 3)
                if folder not in full:
                    if len(names) + len(inside) > room[top]:
                        continue
                    room[top] -= len(names) + len(inside)
                    self.found.empty_folders.append(folder)
                below += [(top, one) for one in sorted(inside)]
            level = below

    def _ignored_by_git(self, prefix: str, folders: list[str]) -> set[str]:
        """A folder counts as ignored if any new file in it would be, as under the rule `data/*`."""
        ignored = set()
        for start in range(0, len(folders), _MOST_LINKS):
            some = folders[start : start + _MOST_LINKS]
            paths = [f"./{name.removeprefix(prefix)}/{ANY_NAME}" for name in some]
            said = self._ask(f"{self._top}/{prefix}", "check-ignore", "-nv", "--", *paths) or b""
            for name, line in zip(some, said.splitlines(), strict=False):
                if re.match(rb"[^\t]*?:\d+:[^!]", line):
                    ignored.add(name)
        return ignored

    def _skip_tracked_data(self, tracked: list[str]) -> None:
        """A folder of data often has one tracked file, such as a README."""
        with_code = folders_of(name for name in tracked if name.endswith(".py"))
        counts = dict.fromkeys(folders_of(tracked), 0)
        for name in (*tracked, *counts):
            counts[name.rpartition("/")[0]] += 1
        for folder in sorted(counts.keys() - self._to_the_root - self._skipped):
            if self._is_environment(folder):
                self._skip(folder, self.found.environments)
            elif folder not in with_code and is_crowded(f"{self._top}/{folder}", counts[folder]):
                self._skip(folder, self.found.bulky)

    def _skip(self, name: str, kind: list[str]) -> None:
        if name not in self._skipped:
            self._skipped.add(name)
            kind.append(name)

    def _is_environment(self, folder: str) -> bool:
        parent, _, name = folder.rpartition("/")
        if parent in self._to_the_root and name in ("bin", "lib", "lib64"):  # `python -m venv .`
            folder = parent
        return any(os.path.exists(f"{self._top}/{folder}/{mark}") for mark in _ENVIRONMENT_MARKS)

    def _survey(self, folders: Iterable[str]) -> None:
        """Skip each untracked folder that is too big. In one with code, judge each subfolder."""
        for folder in sorted(set(folders) - self._skipped):
            if folder in self._to_the_root:
                self._survey(self._list(folder)[1])
            elif self._is_environment(folder):
                self._skip(folder, self.found.environments)
            elif self._is_small(folder):
                continue
            elif self._holds_code(folder) and not is_crowded(f"{self._top}/{folder}"):
                self._survey(self._list(folder)[1])
            else:
                self._skip(folder, self.found.bulky)

    def _list(self, folder: str, most: int | None = None) -> tuple[list[str], list[str]]:
        """Return the files and the subfolders, out of the first `most` entries."""
        entries = _entries(f"{self._top}/{folder}", most)
        self._listed += len(entries)
        found: tuple[list[str], list[str]] = [], []
        for entry in entries:
            name = f"{folder}/{entry.name}".lstrip("/")
            if entry.name not in _NOT_PROJECT and name not in self._skipped:
                found[entry.is_dir(follow_symlinks=False)].append(name)
        return found

    def _is_small(self, top: str) -> bool:
        room = MOST_FILES if self._listed < _PATIENCE else _FEW_FILES
        folders, environments, subfolders = [top], [], room
        while folders:
            if self._is_environment(folder := folders.pop()):
                environments.append(folder)
                continue
            names, inside = self._list(folder, room + subfolders + len(_NOT_PROJECT) + 1)
            room, subfolders = room - len(names), subfolders - len(inside)
            if room < 0 or subfolders < 0:
                return False
            folders += inside
        for folder in environments:
            self._skip(folder, self.found.environments)
        return True

    def _holds_code(self, top: str) -> bool:
        """Look at a sample of the upper levels, such as `src/package/`."""
        folders, limit = [top], min(self._listed + 10 * _FEW_FILES, 5 * _PATIENCE)
        while folders and self._listed < limit:
            names, inside = self._list(folders.pop(0), _FEW_FILES)
            if any(name.endswith(_CODE) for name in names):
                return True
            folders += [name for name in sorted(inside) if not self._is_environment(name)]
        return False

    def _without_git(self, prefix: str) -> dict[str, bool]:
        """Hidden things are linked, since nobody has said which of them are caches or secrets."""
        top = prefix.rstrip("/")
        names, folders = self._list(top)
        self._skipped.update(name for name in (*names, *folders) if name[len(prefix)] == ".")
        self._survey(folders)
        # A `.gitignore` that leaves nothing hides the project from a repository above it.
        kept = list(self._walk(top, [])) or list(self._walk(top, None))
        self._keep_unignored(folders, kept, lambda some: set(some) - self._walked)
        return dict.fromkeys(kept, False)

    def _walk(self, folder: str, rules: list[tuple[str, Any]] | None) -> Iterator[str]:
        """`rules` has the `.gitignore` of each folder above. With None, no such file is obeyed."""
        path = Path(self._top, folder, ".gitignore")
        if rules is not None and path.is_file():
            rules = [(folder, _ignore_rules(path)), *rules]

        def is_ignored(name: str) -> bool:
            for above, spec in rules or ():
                verdict = spec.check_file(name[len(above) :].lstrip("/")).include
                if verdict is not None:
                    return bool(verdict)
            return False

        names, folders = self._list(folder)
        if not is_ignored(f"{folder}/{ANY_NAME}"):
            self._walked.add(folder)
        yield from (name for name in names if not is_ignored(name))
        for name in folders:
            if not is_ignored(f"{name}/"):
                yield from self._walk(name, rules)


def _ignore_rules(path: Path) -> Any:
    from pathspec import GitIgnoreSpec

    valid: list[Any] = []
    for line in os.fsdecode(path.read_bytes()).splitlines():
        with suppress(ValueError, re.error):  # Git skips a line that makes no sense, too.
            valid += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(valid)


def grid_files(top: str, names: list[str], grid_dirs: list[Path]) -> set[str]:
    """The grid files, which no job runs. None, if other code imports one of them."""
    given = {f"{path}/" for each in grid_dirs for path in git.paths_inside(top, each)}
    usual = {found[0] for name in names if (found := re.match(r"(.*/)?grids/", name))}
    folders = tuple(given | usual)
    sources = [name for name in names if name.endswith((".py", ".yaml"))]

    def read(name: str) -> bytes:
        with suppress(OSError), open(f"{top}/{name}", "rb", buffering=0) as file:
            return file.read()
        return b""

    grids = {
        name
        for name in sources
        if name.startswith(folders)
        and name.endswith(".py")
        and not os.path.basename(name).startswith("_")
        and b"explorer" in (source := read(name))
        and not _ENTRY_POINT.search(source)
    }
    packages = {os.fsencode(Path(name).name) for name in folders}
    packages |= {os.fsencode(Path(name).parent.name) for name in grids}
    stems = {os.fsencode(Path(name).stem) for name in grids}
    dotted = [os.fsencode(".".join(Path(name).with_suffix("").parts[-2:])) for name in grids]
    # As in `import_module("proj.grids.big")` or `f"grids.{name}"`, and Hydra's `_target_`.
    by_name = re.compile(
        rb"""(?:["']|_target_: *)(?:\w*\.)*(?:(?:%s)\b(?!\.py)|(?:%s)\.["'{%%])"""
        % (b"|".join(map(re.escape, dotted)), b"|".join(map(re.escape, packages)))
    )

    def uses_a_grid(name: str) -> bool:
        source, is_beside = read(name), name.startswith(folders)
        if not (is_beside or any(package in source for package in packages)):
            return False
        imports = (set(re.findall(rb"\w+", statement)) for statement in _IMPORT.findall(source))
        is_imported = any(words & stems and (is_beside or words & packages) for words in imports)
        return is_imported or bool(by_name.search(source))

    others = [name for name in sources if name not in grids] if grids else []
    return set() if any(files.overlapped(uses_a_grid, others)) else grids
