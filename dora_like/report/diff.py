"""What differs between two XPs: config, metrics and code."""

import difflib
import filecmp
import json
import os
from typing import Any

from dora_like.console import printable
from dora_like.identity.secrets import SecretDefaults
from dora_like.registry import codes, garbage, packages
from dora_like.report import formats
from dora_like.report.details import describe_code, details
from dora_like.report.entries import Entry
from dora_like.report.listing import Listing
from dora_like.report.marks import Marked, is_unfinished
from dora_like.report.rows import is_number, row_json
from dora_like.versions.private import is_private_file

_OF_THE_CODE = ("commit", "dirty", "made_by")
_LARGEST_TEXT = 1 << 20
_NOT_CODE = (".git", "__pycache__", ".xp-imports", codes.RECORD)


def diff(a: Entry, b: Entry) -> dict[str, Any]:
    """Each difference is `{"a": ..., "b": ...}`, less the side that lacks the key."""
    infos = [details(entry.sheep) for entry in (a, b)]
    folders = [_snapshot(entry, info) for entry, info in zip((a, b), infos, strict=True)]
    a_row, b_row = (
        {**row_json(entry.sheep, entry.summary), **{key: info[key] for key in _OF_THE_CODE}}
        for entry, info in zip((a, b), infos, strict=True)
    )
    versions = [packages.read(a.registry.dir, info["packages"]) for info in infos]
    installed = None if None in versions else _sides(versions[0] or {}, versions[1] or {})
    config = _sides(_config(a, b), _config(b, a))
    return {
        "a": {**a_row, "unfinished": is_unfinished(a.sheep), "code": folders[0]},
        "b": {**b_row, "unfinished": is_unfinished(b.sheep), "code": folders[1]},
        "config": {k: v for k, v in config.items() if _text(v, "a") != _text(v, "b")},
        "metrics": _sides(a.last, b.last),
        "packages": installed and {k: v for k, v in installed.items() if v.get("a") != v.get("b")},
        "code": _code(folders[0], folders[1]) if folders[0] and folders[1] else None,
    }


def _snapshot(entry: Entry, info: dict[str, Any]) -> str | None:
    """The one that made its metrics. Without that on record, the one that it last ran from."""
    if not info["packages"]:
        return garbage.snapshot_of(entry.registry, entry.sig)
    # By name, since registries get moved.
    folder = (
        f"{codes.codes_folder(entry.registry.dora)}/{os.path.basename(info['code'] or '.none')}"
    )
    return folder if os.path.isdir(folder) else None


def _config(entry: Entry, other: Entry) -> dict[str, Any]:
    """With its own choice in each Hydra group that the other has too."""
    theirs = other.choices()
    choices = {g: one for g, one in entry.choices().items() if g in other.delta or g in theirs}
    config = entry.config()
    defaults = {key: value for key, value in config.items() if key not in entry.delta}
    config |= SecretDefaults.of_the_environment().blanked(defaults)
    return {**choices, **entry.delta, **config}


def _sides(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    both = {"a": a, "b": b}
    return {key: {side: of[key] for side, of in both.items() if key in of} for key in {**a, **b}}


def _text(sides: dict[str, Any], side: str) -> str:
    """As JSON, which tells 1 from "1" and from true."""
    return json.dumps(sides[side], ensure_ascii=False) if side in sides else "(not set)"


def _code(a: str, b: str) -> dict[str, list[str]]:
    """The lines of a unified diff, for each file that differs."""
    changes: dict[str, list[str]] = {}
    for name in sorted({*_files(a), *_files(b)}) if a != b else ():
        paths = [f"{a}/{name}", f"{b}/{name}"]
        plain = all(os.path.isfile(path) and not os.path.islink(path) for path in paths)
        if plain and filecmp.cmp(paths[0], paths[1], shallow=False):
            continue
        if any(map(is_private_file, paths)):  # An earlier release copied those, and git may too.
            changes |= {name: [f"{name} differs, and may hold secrets"]} if plain else {}
            continue
        old, new = map(_lines, paths)
        if old is None or new is None:
            changes[name] = [f"{name} differs, and is binary or large"]
        elif old != new:
            changes[name] = list(
                difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm="")
            )
    return changes


def _files(top: str) -> list[str]:
    found = []
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name not in _NOT_CODE]
        names += [name for name in folders if os.path.islink(f"{folder}/{name}")]
        found += [os.path.relpath(f"{folder}/{n}", top) for n in names if n not in _NOT_CODE]
    return found


def _lines(path: str) -> list[str] | None:
    if os.path.islink(path):
        return [f"(a link to {os.readlink(path)})"]
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        content = file.read(_LARGEST_TEXT + 1)
    is_text = len(content) <= _LARGEST_TEXT and b"\0" not in content
    return content.decode(errors="replace").removesuffix("\n").split("\n") if is_text else None


def describe(found: dict[str, Any], colored: bool) -> str:
    a, b = found["a"], found["b"]

    def section(title: str, rows: list[list[Any]], empty: str, *more: str) -> list[str]:
        table = formats.as_table(Listing([title, a["sig"], b["sig"], *more], rows, list))
        return [*(table or [f"{title}: {empty}"]), ""]

    def change(x: Any, y: Any) -> str:
        return f"{y - x:+.4g}" if is_number(x) and is_number(y) else ""

    def metric(key: str, x: Any, y: Any) -> list[Any]:
        flags = a["unfinished"], b["unfinished"], a["unfinished"] or b["unfinished"]
        cells = zip((x, y, change(x, y)), flags, strict=True)
        return [key, *(Marked(v, True) if flag and v not in (None, "") else v for v, flag in cells)]

    config = [[key, _text(v, "a"), _text(v, "b")] for key, v in found["config"].items()]
    metrics = [metric(key, v.get("a"), v.get("b")) for key, v in found["metrics"].items()]
    facts = {"state": "state", "step": "last_step", "rows": "steps", "gpu_hours": "gpu_hours"}
    metrics += [
        [f"({label})", a[key], b[key], change(a[key], b[key])]
        for label, key in facts.items()
        if (a[key], b[key]) != (None, None)
    ]
    lines = section("Config", config, "the same.")
    lines += section("Metrics", metrics, "none.", "change")
    if found["packages"]:
        versions = [[name, v.get("a"), v.get("b")] for name, v in found["packages"].items()]
        lines += section("Packages", versions, "")
    for side in (a, b):
        first, *spans = describe_code(side)
        if spans:
            lines += [f"{side['sig']}: {first}", *(f"  {line}" for line in spans)]
        elif first:
            lines.append(f"{side['sig']} ran {side['commit']}" + ", changed" * bool(side["dirty"]))
    if found["code"] is None:
        lines.append("Code: not compared, since that needs a snapshot of each (see git_save).")
    elif not found["code"]:
        lines.append("Code: the same.")
    for line in (line for patch in (found["code"] or {}).values() for line in patch):
        text, color = printable(line.expandtabs()), {"-": 31, "+": 32, "@": 36}.get(line[:1])
        lines.append(f"\x1b[{color}m{text}\x1b[0m" if colored and color else text)
    return "\n".join(lines)
