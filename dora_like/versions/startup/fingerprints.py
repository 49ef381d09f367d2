"""The fingerprint of a file, a folder or a pattern, at a bounded cost.

It depends on names and contents, and not on times or places. So a touched file, a copy and a
snapshot all give the same one. Times only say when a remembered fingerprint still holds.
"""

from __future__ import annotations

import json
import os
import re
import stat
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple
from zlib import crc32

from .turns import turn_at

MISSING = "missing"
LISTING = "list-"  # It starts the fingerprint of a folder or a pattern.
SAMPLE = "sample-"
NAMES = " (listing)"  # It ends a pattern of which only the names count.
EMPTY = LISTING + sha256(b"").hexdigest()[:24]
_WHOLE = 16 << 20  # Bytes. A larger file is sampled.
_PIECES, _PIECE = 64, 1 << 16
_MOST_NAMES = 20_000  # After this many, a listing enters no more folders.
_MOST_IN_A_FOLDER = 100_000
_MOST_FILES_READ = 1000  # Of a listing. They share the next number of bytes.
_BYTES_OF_A_LISTING = 32 << 20
_WORTH_REMEMBERING = 1 << 20  # Bytes to read, where opening a file counts as `_PIECE`.
_SETTLED = 2  # Seconds, after which another write is sure to change a file's time.
_MAGIC = re.compile(r"[*?[]")
_NO_DATA = ("__pycache__", ".pyc", ".lock", "~")

# Editors and people name a copy by adding to both ends, as in `..env.swp` or `prod.env.old`.
PRIVATE_NAME = re.compile(
    r"""(?ix) (?!.*[._-](?:example|sample|template|dist|defaults?)\b|(?:example|sample|template)\.)
    (?: \.env[._-].*
      | (?!.*\.(?:pub|ya?ml|json|toml)$)
        (?: .*\.(?:env|envrc|netrc|pgpass|p12|pfx|ppk) | [.\#]*id_(?:[rd]sa|ecdsa|ed25519) )
        (?: [._~\#\ (-].* )? )"""
)
_HOLDS_ONLY_SECRETS = re.compile(
    r"""(?ix) (?: (?:.*[._-])? (?:secrets?|credentials?|passwords?|api[_-]?keys?)
                | \.? (?:(?:hf|wandb|github|access|auth|api)[_-](?:token|key)|token) )
              (?:\.(?:txt|json|ya?ml|toml|ini))?
            | .*\.pem"""
)


def is_secret_name(name: str) -> bool:
    """Return True if a file of this name holds secrets, which are no input."""
    is_private = PRIVATE_NAME.fullmatch(name) or _HOLDS_ONLY_SECRETS.fullmatch(name)
    return bool(is_private) and not name.endswith((".py", ".sh"))


def is_pattern(name: str) -> bool:
    return bool(_MAGIC.search(name))


def of_bytes(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]


def of(root: str, name: str, cache: str = "", keeps_listing: bool = False) -> str:
    """Return the fingerprint of `name`, which is taken from `root` unless it is absolute.

    It is MISSING if nothing is there, and empty if it cannot be read. `cache` is a folder for the
    answers that are slow to get. With `keeps_listing`, `kept_listing` will find it there too.
    """
    path = os.path.join(root, name)
    try:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            if not is_pattern(name):
                return MISSING
            parts = (name[: -len(NAMES)] if name.endswith(NAMES) else name).split("/")
            first = next(index for index, part in enumerate(parts) if is_pattern(part))
            folder = os.path.join(root, "/".join([*parts[:first], ""]))
            if not os.path.isdir(folder):
                return MISSING
            if name.endswith(NAMES):
                return _of_names(folder, parts[first:], cache)
            return _of_listing(folder, parts[first:], cache, keeps_listing)
        if stat.S_ISDIR(status.st_mode):
            return _of_listing(path, [], cache, keeps_listing)
        if not stat.S_ISREG(status.st_mode):
            return ""  # Reading a pipe would take the program's input.
        if status.st_size > _WORTH_REMEMBERING:
            with open(path, "rb") as file:  # NFS answers `stat` from its memory, but not this.
                status = os.fstat(file.fileno())
        memory = _Memory(cache, [status], "", status.st_size)
        return memory.recall() or memory.keep(_of_file(path, _WHOLE, _PIECES * _PIECE))
    except (OSError, ValueError):
        return ""


def matches(name: str, pattern: str) -> bool:
    """Return True if the path `name` is, or lies in, something that the pattern names."""
    return _matches(name.split("/"), pattern.rstrip("/").split("/"))


def _matches(names: list[str], parts: list[str]) -> bool:
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return any(_matches(names[skipped:], parts[1:]) for skipped in range(len(names)))
    is_same = names[0] == parts[0] or fnmatchcase(names[0], parts[0])
    return is_same and _matches(names[1:], parts[1:])


def _of_file(path: str, whole: int, sampled: int) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size, digest = os.fstat(descriptor).st_size, sha256()
        if size <= whole:
            while chunk := os.read(descriptor, 1 << 20):
                digest.update(chunk)
            return digest.hexdigest()[:24]
        digest.update(str(size).encode())
        count = max(sampled // _PIECE, 4)
        piece = sampled // count
        for index in range(count):
            digest.update(os.pread(descriptor, piece, (size - piece) * index // (count - 1)))
        return SAMPLE + digest.hexdigest()[:24]
    finally:
        os.close(descriptor)


def _shuffled(name: str) -> tuple[int, str]:
    """Give an order that is always the same, and that spreads a sample over all the names."""
    return crc32(os.fsencode(name)), name


def names_in(top: str, parts: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """Return the files in a folder that match, and a line for each part that was not listed."""
    found: list[str] = []
    unlisted, waiting, count = [], deque([""]), 0
    fixed = parts[: parts.index("**")] if "**" in parts else parts
    while waiting and count < _MOST_NAMES:
        folder, inner = waiting.popleft(), []
        depth = folder.count("/")
        try:
            with os.scandir(f"{top}/{folder}") as listing:
                entries = list(islice(listing, _MOST_IN_A_FOLDER))
        except OSError:
            if not folder:
                raise
            continue
        if len(entries) == _MOST_IN_A_FOLDER:  # Its time shows a name that comes or goes.
            unlisted.append(f"{folder} {os.stat(f'{top}/{folder}').st_mtime_ns}")
        part = fixed[depth] if depth < len(fixed) else ""
        for entry in entries:
            name = entry.name
            if (name[0] == "." and part[:1] != ".") or name.endswith(_NO_DATA):
                continue
            if part and not fnmatchcase(name, part):
                continue
            count += 1
            with suppress(OSError):
                if entry.is_dir():
                    inner.append(f"{folder}{name}/")
                else:
                    found.append(folder + name)
        waiting += sorted(inner, key=_shuffled)
    if parts:
        found = [name for name in found if _matches(name.split("/"), list(parts))]
    else:  # Code counts when it is imported, and then by its syntax.
        found = [name for name in found if not name.endswith(".py")]
    return found, [*unlisted, *waiting]


class FolderListing(NamedTuple):
    """What the fingerprint of a folder or a pattern was made from."""

    files: dict[str, list[Any]]  # Each file that was read has its size and its digest.
    share: int  # A file with more bytes was sampled.
    unlisted: list[str]

    def digest(self, path: str) -> str:
        return _of_file(path, self.share, min(self.share, _PIECES * _PIECE))


def kept_listing(cache: str, fingerprint: str) -> FolderListing | None:
    if cache and re.fullmatch(rf"{LISTING}\w+", fingerprint):
        path = f"{cache}/{fingerprint}.json"
        with suppress(OSError, ValueError, TypeError), turn_at(path), open(path) as file:
            return FolderListing(*json.load(file))
    return None


def _keep_listing(cache: str, fingerprint: str, listing: FolderListing) -> None:
    _make_cache(cache)
    with suppress(OSError):
        with open(temporary := f"{cache}/.{os.urandom(6).hex()}.tmp", "w") as file:
            file.write(json.dumps(listing))
        os.rename(temporary, f"{cache}/{fingerprint}.json")


def _make_cache(cache: str) -> None:
    for folder in (os.path.dirname(cache), cache):  # Never the registry: it may have moved.
        with suppress(OSError):
            os.mkdir(folder)


def _of_names(top: str, parts: list[str], cache: str) -> str:
    """The names are always kept, since a comparison has to know which of them differ."""
    names = sorted(one for one in names_in(top, parts)[0] if not is_secret_name(one))
    fingerprint = LISTING + of_bytes(os.fsencode("\0".join(names)))
    if cache and not os.path.exists(f"{cache}/{fingerprint}.json"):
        _keep_listing(cache, fingerprint, FolderListing({name: [] for name in names}, 0, []))
    return fingerprint


def _of_listing(top: str, parts: list[str], cache: str, keeps_listing: bool) -> str:
    names, unlisted = names_in(top, parts)
    statuses, left_out = {}, set()
    for name in sorted(names, key=_shuffled):
        try:
            status = os.stat(f"{top}/{name}")
        except OSError:
            status = None
        if status and stat.S_ISREG(status.st_mode) and not is_secret_name(os.path.basename(name)):
            statuses[name] = status
        else:
            left_out.add(name)
        if len(statuses) == _MOST_FILES_READ or len(left_out) == _MOST_NAMES:
            break
    digest = sha256(os.fsencode("\0".join([*sorted(set(names) - left_out), "", *unlisted])))
    share = _BYTES_OF_A_LISTING // max(len(statuses), 2)
    cost = sum(min(status.st_size, share) + _PIECE for status in statuses.values())
    memory = _Memory(cache, list(statuses.values()), digest.hexdigest(), cost)

    def is_wanted(fingerprint: str) -> bool:
        return keeps_listing and bool(cache) and not os.path.exists(f"{cache}/{fingerprint}.json")

    if (known := memory.recall()) and not is_wanted(known):
        return known
    listing = FolderListing({name: [] for name in names if name not in left_out}, share, unlisted)
    for name, status in statuses.items():
        with suppress(PermissionError, FileNotFoundError):
            listing.files[name] = [status.st_size, found := listing.digest(f"{top}/{name}")]
            digest.update(found.encode())
    if is_wanted(fingerprint := LISTING + digest.hexdigest()[:24]):
        _keep_listing(cache, fingerprint, listing)
    return memory.keep(fingerprint)


class _Memory:
    """Remembers a slow fingerprint under the sizes and times of the files that it was made from."""

    def __init__(self, cache: str, statuses: list[os.stat_result], names: str, cost: int) -> None:
        self._path = ""
        settled = time.time() - _SETTLED
        if cache and cost > _WORTH_REMEMBERING and all(one.st_ctime < settled for one in statuses):
            stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
            self._path = f"{cache}/{of_bytes(repr([names, stamps]).encode())}"

    def recall(self) -> str:
        """A line with no end is still being written."""
        if self._path:
            with suppress(OSError, ValueError), turn_at(self._path), open(self._path) as file:
                fingerprint, is_whole, _ = file.read().partition("\n")
                return fingerprint if is_whole else ""
        return ""

    def keep(self, fingerprint: str) -> str:
        if self._path:
            _make_cache(os.path.dirname(self._path))
            with suppress(OSError), turn_at(self._path), open(self._path, "w") as file:
                file.write(f"{fingerprint}\n")
        return fingerprint
