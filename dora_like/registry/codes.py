"""Where code snapshots are kept. A folder in `codes/` is whole, because it was renamed there."""

import os
from contextlib import suppress

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.store import Registry

RECORD = ".xp-snapshot.json"


def codes_folder(dora: DoraConfig) -> str:
    return os.path.join(dora.dir, "codes")


def link_code(registry: Registry, sig: str, folder: str) -> None:
    """Point the XP's `code` link at this snapshot."""
    link = f"{registry.folder(sig)}/code"
    target = os.path.relpath(folder, registry.folder(sig))
    try:
        try:
            os.symlink(target, link)
        except FileExistsError:
            if os.path.islink(link):  # Anything else is the program's own.
                os.symlink(target, temporary := files.temporary_name(link))
                os.replace(temporary, link)
    except OSError as error:
        raise files.cannot_write(link, error) from None


def write_record(code: str, place: str, digest: str) -> None:
    files.write_record(f"{code}/{RECORD}", {"place": place, "digest": digest})


def read_digest(code: str) -> str | None:
    """Of its content when it was saved."""
    with suppress(files.DamagedFile):
        return (files.read_record(f"{code}/{RECORD}") or {}).get("digest")
    return None


def read_place(code: str) -> str:
    """The project's root, relative to the top of the snapshot. Empty if it is the top."""
    record = files.read_record(f"{code}/{RECORD}")
    if record is None or not isinstance(record.get("place"), str):
        raise XPError(
            f"the code snapshot {code} is missing on {os.uname().nodename}. "
            "If it was deleted, submit the XP again with --retry."
        )
    return str(record["place"])
