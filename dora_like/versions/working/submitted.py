"""Arguments that name the project's files by their absolute paths in the checkout.

A job runs the files as they were submitted, so it gets the paths of those. Its records keep the
arguments as they were typed.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dora_like import env
from dora_like.registry.codes import read_place
from dora_like.versions.recording import recorder
from dora_like.versions.recording.named import is_an_output

_IN_A_WORD = re.compile(r"""(?:^|(?<=[=,\["']))/[^,\]"']+""")
_KEY = re.compile(r"[-+]*([\w.-]+)=")
# Runs share these by writing to them, whatever the key is called.
_WRITTEN_TO = (".db", ".sqlite", ".sqlite3", ".log", ".lock")


class _Trees(NamedTuple):
    checkout: str
    snapshot: str
    own: str  # The working folder, or else the snapshot.


def as_submitted(words: Sequence[str]) -> list[str]:
    """Return these arguments, with the submitted file for each that the program is to read."""
    if not any(map(_IN_A_WORD.search, words)) or not (trees := _trees()):
        return list(words)
    found, flag = [], ""
    for word in words:
        named = _KEY.match(word)
        flag = "" if named else word if word.startswith("-") else flag
        if is_an_output(named[1] if named else flag):
            flag = flag if flag == word else ""
            found.append(word)
        else:
            found.append(_IN_A_WORD.sub(lambda path: _twin(path[0], trees), word))
    return found


def _trees() -> _Trees | None:
    work = env.WORK.get()
    if work and work["source"] != work["checkout"]:
        return _Trees(work["checkout"], work["source"], work["top"])
    if not (snapshot := recorder.snapshot_in_use()):
        return None
    place, root = read_place(snapshot), os.path.realpath(recorder.checkout_root(os.getcwd))
    return _Trees(root.removesuffix(f"/{place}" if place else ""), snapshot, snapshot)


def _twin(path: str, trees: _Trees) -> str:
    """Any other folder than one of code or configs may be a place to write in, and stays."""
    from dora_like.versions.startup.code_files import holds_only_code, is_a_result

    # The checkout may have been named through a link. A link inside it counts as it was submitted.
    parts = path.rstrip("/").split("/")
    tops = (end for end in range(2, len(parts)) if _is_at("/".join(parts[:end]), trees.checkout))
    if (end := next(tops, None)) is None:
        return path
    given = "/".join(parts[end:])
    real = os.path.realpath(f"{trees.snapshot}/{given}")
    if not real.startswith(f"{trees.snapshot}/"):
        return path
    name = real.removeprefix(f"{trees.snapshot}/")
    is_data = os.path.isfile(real) and not (is_a_result(name) or name.endswith(_WRITTEN_TO))
    twin = f"{trees.own}/{given}" + "/" * path.endswith("/")
    is_read = is_data or holds_only_code(trees.snapshot, name)
    return twin if is_read and os.path.exists(twin) else path


def _is_at(folder: str, real: str) -> bool:
    return folder == real or os.path.realpath(folder) == real
