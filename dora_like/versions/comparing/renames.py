"""Whether a program is the code that made an XP, under a new name."""

import os
import re
from contextlib import suppress

from dora_like.identity.sources import Program
from dora_like.registry import files, used
from dora_like.registry.attempts import read_attempts
from dora_like.registry.records import Record
from dora_like.registry.store import Registry
from dora_like.versions import contents
from dora_like.versions.comparing.syntax import normal_digest


def is_same_source(registry: Registry, sig: str, record: Record, program: Program) -> bool | None:
    """Compare the program with the source that the XP last ran. Return None if that is not stored.

    Files that went with the program must be the same too, as when its whole package has moved.
    """
    top, ran = os.path.realpath(registry.dir), _last_used(registry, sig)
    names = [name for name in ran.files if name.endswith(".py") and name not in ran.inputs]
    # The XP may not have run since an earlier rename.
    for former, file in [(record.program, record.program_file), *record.former_programs]:
        old = os.path.normpath(f"{top}/{file}")
        if entry := max((name for name in names if old.endswith(f"/{name}")), key=len, default=""):
            functions = [name.partition(":")[2].encode() for name in (former, program.name)]
            break
    if not (entry and (text := contents.text(registry, ran.files[entry]))):
        return None
    new = os.path.normpath(f"{top}/{program.file}")
    renamed = re.sub(rb"\b%s\b" % re.escape(functions[0]), functions[1], text)
    if not (_holds(new, text) or (all(functions) and _holds(new, renamed))):
        return False
    root = old.removesuffix(entry)
    for name in names:
        if name != entry and not os.path.isabs(name) and not os.path.exists(root + name):
            place = os.path.relpath(root + name, os.path.dirname(old))
            if not _holds(
                f"{os.path.dirname(new)}/{place}", contents.text(registry, ran.files[name])
            ):
                return False
    return True


def _last_used(registry: Registry, sig: str) -> used.Used:
    with suppress(files.DamagedFile):
        for attempt in reversed(read_attempts(registry, sig)):
            if attempt.has_trained and (
                found := used.read(registry, used.digest_of(registry, attempt))
            ):
                return found
    return used.Used()


def _holds(path: str, text: bytes | None) -> bool:
    with suppress(files.Unreadable):
        if text is not None and (today := files.read_bytes(path)) is not None:
            return normal_digest(path, today) == normal_digest(path, text)
    return False
