"""Which files are the code of a variant.

A missed edit would show old numbers for new code, and a needless one only costs a run. So every
source and config file counts, unless it is plainly something else.
"""

from __future__ import annotations

import json
import os
import re

from .fingerprints import is_secret_name

_SOURCE = re.compile(
    r"(?i).*\.(?:py|pyx|pxd|(?:ba|z|k|c)?sh|fish|sbatch|slurm|[ch](?:c|h|pp|xx)?|cuh?|hip|cl|metal"
    r"|f(?:9[05])?|rs|go|jl|r|m|lua|pl|rb|java|scala|m?js|ts|stan|sql|jinja2?|j2|mk|smk|so)"
    r"|(?:.*/)?(?:Makefile|Snakefile|CMakeLists\.txt)"
)
_CONFIG = re.compile(r"(?i).*\.(?:ya?ml|toml|json[5c]?|(?:jso|libso)nnet|ini|cfg|conf|gin|xml)")
_OF_CONFIGS = re.compile(r"(?i)conf(?:ig\w*)?|cfgs?|settings")
# Other tools keep their own records in these folders, with copies of the code among them.
_OF_OTHER_TOOLS = re.compile(r"\.(?!config$|\.$).*|wandb|mlruns|lightning_logs|multirun")
_RESULTS = r"results?|outputs?|out|logs?|runs|checkpoints|ckpts?|reports?|figures|plots"
_RESULTS_FOLDER = re.compile(rf"(?i){_RESULTS}")
_RESULTS_FILE = re.compile(
    rf"(?i)(?:.*[._-])?(?:results?(?:[._\d-].*)?\.\w+"
    rf"|(?:{_RESULTS}|metrics?|scores?|stats|summary|history|preds|predictions)(?:[._\d-].*)?\.json)"
)
_NOTE = re.compile(r"(?i)\..*|__pycache__|readme.*|.*\.(?:md|rst)")
_LARGEST_CONFIG = 1 << 20  # Bytes. A larger file is data.


def is_code_in(top: str, name: str) -> bool:
    """Return True if this snapshot holds its own copy of a source or config file of this name."""
    path = f"{top}/{name}"
    return is_saved(path) and os.path.isfile(path) and is_code(name, _start_of(path))


def holds_only_code(top: str, name: str) -> bool:
    """Return True for such a file, and for a folder with nothing else but notes in it."""
    if not (is_saved(path := f"{top}/{name}") and os.path.isdir(path)):
        return is_code_in(top, name)
    found = [one for one in os.listdir(path) if not _NOTE.fullmatch(one)]
    return bool(found) and all(holds_only_code(top, f"{name}/{one}") for one in found)


def is_saved(path: str) -> bool:
    """`path` starts with a snapshot's real path. A link there may lead to the checkout."""
    return os.path.realpath(path) == path and os.path.exists(path)


def is_a_result(name: str) -> bool:
    *folders, leaf = name.split("/")
    return bool(_RESULTS_FILE.fullmatch(leaf)) or any(map(_RESULTS_FOLDER.fullmatch, folders))


def _start_of(path: str) -> bytes:
    """Read what `is_code` looks at. A checkout may hold thousands of images."""
    if not (_CONFIG.fullmatch(path) or "." not in os.path.basename(path)):
        return b""
    with open(path, "rb") as file:
        return file.read(_LARGEST_CONFIG + 1)


def is_code(name: str, content: bytes) -> bool:
    """Return True for a source or config file. `name` is its place in the checkout."""
    *folders, leaf = name.split("/")
    if any(map(_OF_OTHER_TOOLS.fullmatch, folders)):
        return False
    if _SOURCE.fullmatch(name):
        return True
    if not _CONFIG.fullmatch(name):
        return "." not in leaf and content.startswith(b"#!")
    if leaf.startswith(".") or is_secret_name(leaf) or len(content) > _LARGEST_CONFIG:
        return False
    for folder in folders:
        if _OF_CONFIGS.fullmatch(folder) or _RESULTS_FOLDER.fullmatch(folder):
            return bool(_OF_CONFIGS.fullmatch(folder))
    if _RESULTS_FILE.fullmatch(leaf):
        return False
    return not leaf.endswith(".json") or _may_be_a_config(content)


def _may_be_a_config(text: bytes) -> bool:
    """A list of rows is none, and neither is what `xp info --json` prints."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return bool(text.strip())
    return isinstance(found, dict) and not {"sig", "state"} <= found.keys()
