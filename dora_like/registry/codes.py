"""Where code snapshots are kept. A folder in `codes/` is whole, because it was renamed there."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.store import Registry

RECORD = ".xp-snapshot.json"
NAMES_ABOVE = "__pycache__/xp-names-above"  # A cache of the names that its text gives under `..`.
_OURS = (
    "cache", "codes", "grid_records", "grids", "nodes", "on_done", "packages", "remotes",
    "searches", "stop_rules", "tickets", "used", "written", "xp_logs", "accepted.json",
    "declarations.json", "earlier_runs.json", "labels.json",
)  # fmt: skip


def codes_folder(dora: DoraConfig) -> str:
    return os.path.join(dora.dir, "codes")


def link_code(registry: Registry, sig: str, code: str) -> None:
    """Point the XP's `code` link at this snapshot. With none, the link is removed."""
    folder = registry.folder(sig)
    link, target = f"{folder}/code", code and os.path.relpath(code, folder)
    if code and os.path.islink(folder):  # The XP lies on a larger disk.
        target = code
    try:
        if not os.path.islink(link):
            with suppress(FileExistsError):  # That is the program's own.
                if code:
                    os.symlink(target, link)
        elif not code:
            os.unlink(link)
        elif os.readlink(link) != target:
            os.symlink(target, temporary := files.temporary_name(link))
            os.replace(temporary, link)
    except OSError as error:
        raise files.cannot_write(link, error) from None


@dataclass
class SnapshotRecord:
    """What was saved. All else in the snapshot is a job's. An earlier release kept no lists."""

    place: str
    files: dict[str, tuple[str, str]] | None = None  # The digest and the `seal` of each.
    links: dict[str, str] = field(default_factory=dict)  # The target of each.


def seal(status: os.stat_result) -> str:
    """Return what changes if a saved file is written to. A new hard link does not change it."""
    return f"{status.st_mode:o} {status.st_size} {status.st_mtime_ns}"


def hash_file(path: str) -> str:
    """Return a digest of the content and of whether it can be run, or "" if the file has gone."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        digest = hashlib.sha256(b"x" if os.fstat(file.fileno()).st_mode & 0o100 else b"-")
        while chunk := file.read(1 << 16):
            digest.update(chunk)
        return digest.hexdigest()[:20]
    return ""


def read_snapshot(code: str) -> SnapshotRecord | None:
    """Return None if the record is missing, damaged or closed to us."""
    with suppress(files.DamagedFile):
        return files.read_as(SnapshotRecord, f"{code}/{RECORD}")
    return None


def is_of_the_registry(dora: DoraConfig, name: str) -> bool:
    """Return True if this entry at the top of the registry is ours or Dora's, not the user's."""
    return name.startswith(".") or name in names_in_the_registry(dora)


def names_in_the_registry(dora: DoraConfig) -> list[str]:
    named = (dora.xps, dora.shep.arrays, dora.shep.by_id, dora.shep.orphans)
    return [*_OURS, *(one.split("/")[0] for one in named)]


def read_place(code: str) -> str:
    """The project's root, relative to the top of the snapshot. Empty if it is the top."""
    record = files.read_record(f"{code}/{RECORD}")
    if record is None or not isinstance(record.get("place"), str):
        raise XPError(
            f"the code snapshot {code} is missing on {os.uname().nodename}. "
            "If it was deleted, submit the XP again with --retry."
        )
    return str(record["place"])
