"""The files of a checkout that hold secrets, which stay where they are."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

from dora_like import console, env
from dora_like.identity.messages import some
from dora_like.registry import files
from dora_like.versions.startup.fingerprints import PRIVATE_NAME

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\[rn])+[\w+/-]")
_LARGEST_KEY_FILE = 1 << 16
_CODE = (".py", ".ipynb", ".sh", ".md", ".rst")


def is_private_name(path: str) -> bool:
    """Return True if the file's name is that of a `.env`, a usual file of keys, or their copy."""
    return bool(PRIVATE_NAME.fullmatch(os.path.basename(path))) and not path.endswith(_CODE)


def is_private_file(path: str) -> bool:
    """Return True for a `.env` or a private key. A key's file may have any name."""
    if os.path.islink(path) or path.endswith(_CODE):
        return False
    with suppress(OSError):
        if is_private_name(path):
            return os.path.isfile(path)
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_KEY_FILE:
            with open(path, "rb") as file:
                return bool(_PRIVATE_KEY.search(file.read()))
    return False


def say_once(top: str, names: Sequence[str], remark: str) -> None:
    """The user's cache remembers each file, since a laptop may have no registry."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = f"{env.CACHE_DIR.get() or f'{home}/dora_like'}/said"
    marks = {
        name: f"{folder}/{sha256(ascii([top, name, remark]).encode()).hexdigest()[:20]}"
        for name in names
    }
    if new := [name for name, mark in marks.items() if not os.path.exists(mark)]:
        console.say(f"{some(new)} {remark}", "note: ")
        with suppress(files.CannotWrite):
            for name in new:
                files.write_whole(marks[name], b"")
