"""Where code snapshots are kept. A folder in `codes/` is whole, because it was renamed there."""

import os

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.registry import files

RECORD = ".xp-snapshot.json"


def codes_folder(dora: DoraConfig) -> str:
    return os.path.join(dora.dir, "codes")


def write_place(code: str, place: str) -> None:
    files.write_record(f"{code}/{RECORD}", {"place": place})


def read_place(code: str) -> str:
    """The project's root, relative to the top of the snapshot. Empty if it is the top."""
    record = files.read_record(f"{code}/{RECORD}")
    if record is None or not isinstance(record.get("place"), str):
        raise XPError(
            f"the code snapshot {code} is missing on {os.uname().nodename}. "
            "If it was deleted, submit the XP again with --retry."
        )
    return str(record["place"])
