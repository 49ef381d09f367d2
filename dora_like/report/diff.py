"""What differs between two XPs, or between one XP and today: config, metrics, code and more."""

import json
import os
from pathlib import Path
from typing import Any

from dora_like.console import printable
from dora_like.identity.messages import some
from dora_like.identity.secrets import SecretDefaults
from dora_like.identity.variants import code_of
from dora_like.registry import packages
from dora_like.registry.store import Registry
from dora_like.report import code_diff, folder_diff, formats, run_code
from dora_like.report.details import describe_code, details
from dora_like.report.entries import Entry
from dora_like.report.listing import Listing
from dora_like.report.marks import Marked, is_unfinished
from dora_like.report.rows import is_number, row_json
from dora_like.report.run_code import RunCode
from dora_like.runtime.xp import COMMAND
from dora_like.shepherd import stale
from dora_like.versions.contents import MISSING
from dora_like.versions.snapshots import git

_OF_THE_CODE = ("commit", "dirty", "made_by", "scripts")
Sides = dict[str, dict[str, Any]]


def diff(a: Entry, b: Entry, local: Registry, root: Path) -> dict[str, Any]:
    """Each difference is `{"a": ..., "b": ...}`, less the side that lacks the key."""
    infos = [details(entry.sheep) for entry in (a, b)]
    runs = [run_code.of_run(e, info, local, root) for e, info in zip((a, b), infos, strict=True)]
    config = _sides(_config(a, b), _config(b, a))
    return {
        "a": _row(a, infos[0], runs[0]),
        "b": _row(b, infos[1], runs[1]),
        "config": {k: v for k, v in config.items() if _text(v, "a") != _text(v, "b")},
        "metrics": _sides(a.last, b.last),
        "packages": _packages([a, b], infos, runs),
        "variables": {
            name: sides
            for name, sides in _differing(*(run.variables for run in runs)).items()
            if len(sides) == 2
        },
        **_files(*runs),
    }


def since(entry: Entry, local: Registry, root: Path) -> dict[str, Any]:
    """Return what has changed since the run. The side "b" is today."""
    info = details(entry.sheep)
    run = run_code.of_run(entry, info, local, root, as_judged=True)
    is_variant = bool(code_of(entry.sheep.xp.delta))
    today = run_code.of_today(run, local, is_whole=is_variant or not run.is_observed)
    unseen = [name for name in run.files if name not in today.files]
    unseen += [name for name in run.packages if name not in today.packages]
    run.files = {name: run.files[name] for name in today.files}
    run.packages = {name: run.packages[name] for name in today.packages}
    return {
        "a": _row(entry, info, run),
        "b": None,
        "stale": entry.sheep.is_stale,
        "why_stale": stale.causes([entry.sheep.freshness]),
        "is_variant": is_variant,
        "remote": entry.registry.remote or None,
        "packages": _differing(run.packages, today.packages) if run.is_observed else None,
        **_files(run, today),
        "unseen": unseen,
    }


def _row(entry: Entry, info: dict[str, Any], run: RunCode) -> dict[str, Any]:
    return {
        **row_json(entry.sheep, entry.summary),
        **{key: info[key] for key in _OF_THE_CODE},
        "sig": entry.sig,
        "unfinished": is_unfinished(entry.sheep),
        "code": run.tree.top if run.tree and run.tree.kind == "snapshot" else None,
    }


def _files(a: RunCode, b: RunCode) -> dict[str, Any]:
    """`code` is empty only if it is known to be the same."""
    place = os.path.relpath(os.path.realpath(a.root), git.top_of(a.root))
    found = code_diff.compare(a, b, place)
    are_observed = a.is_observed and b.is_observed
    if not (a.whole_tree and b.whole_tree) and not found.doubts:
        if not are_observed:
            found.doubts.append("only one of the two has a record of the files that it used")
        elif not a.files.keys() - a.inputs:
            found.doubts.append(f"{a.name} was not seen to use any of the project's code")
    return {
        "code": found.patches or (None if found.doubts else {}),
        "code_doubts": found.doubts,
        "inputs": found.inputs if are_observed else None,
        "folders": folder_diff.of_inputs(found.inputs, a, b),
        "other_files": found.unused,
    }


def _packages(pair: list[Entry], infos: list[dict[str, Any]], runs: list[RunCode]) -> Sides | None:
    """Return None unless the versions of both are on record."""
    imported, sides = {name for run in runs for name in run.packages}, []
    for entry, info, run in zip(pair, infos, runs, strict=True):
        is_a_command = COMMAND in entry.delta
        if run.is_observed and (run.packages or not is_a_command or _ran_python(run)):
            sides.append(run.packages)
            continue
        # An earlier release listed what `xp` itself could import, which a command need not share.
        installed = None if is_a_command else packages.read(entry.registry.dir, info["packages"])
        if installed is None:
            return None
        is_alone = not any(one.is_observed for one in runs)
        sides.append({n: [v] for n, v in installed.items() if is_alone or n in imported})
    return _differing(*sides)


def _ran_python(run: RunCode) -> bool:
    return any(name.endswith(".py") for name in run.files)


def _differing(a: dict[str, list[str]], b: dict[str, list[str]]) -> Sides:
    ours, theirs = ({n: " -> ".join(v) for n, v in side.items() if v != [""]} for side in (a, b))
    return {name: v for name, v in _sides(ours, theirs).items() if v.get("a") != v.get("b")}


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


def describe(found: dict[str, Any], colored: bool) -> str:
    lines = _of_a_pair(found) if found["b"] else _of_one(found)
    for line in (line for patch in (found["code"] or {}).values() for line in patch):
        text, color = printable(line.expandtabs()), {"-": 31, "+": 32, "@": 36}.get(line[:1])
        lines.append(f"\x1b[{color}m{text}\x1b[0m" if colored and color else text)
    return "\n".join(lines)


def _section(head: list[str], rows: list[list[Any]], empty: str = "") -> list[str]:
    table = formats.as_table(Listing(head, rows, list))
    return [*table, ""] if rows else [f"{head[0]}: {empty}", ""] * bool(empty)


def _packages_and_inputs(found: dict[str, Any], *names: str) -> list[str]:
    def short(fingerprint: str | None) -> str | None:
        return fingerprint if fingerprint in (None, MISSING) else str(fingerprint)[-8:]

    versions = [[name, v.get("a"), v.get("b")] for name, v in (found["packages"] or {}).items()]
    inputs = [[n, short(v.get("a")), short(v.get("b"))] for n, v in (found["inputs"] or {}).items()]
    folders = [printable(folder_diff.describe(*one)) for one in found["folders"].items()]
    lines = _section(["Packages", *names], versions) + _section(["Input files", *names], inputs)
    return lines + folders + [""] * bool(folders)


def _about_the_code(found: dict[str, Any], if_the_same: str) -> list[str]:
    doubts = "; ".join(found["code_doubts"])
    lines = [f"{name} differs, and was not seen to be used." for name in found["other_files"][:5]]
    lines += [f"So do {len(more):,} more files."] if (more := found["other_files"][5:]) else []
    if found["code"] is None:
        lines.append(f"Code: not compared in full, since {doubts}.")
    elif doubts:
        lines.append(f"Code: there may be more than this, since {doubts}.")
    elif not found["code"]:
        lines.append(if_the_same)
    return list(map(printable, lines))


def _of_one(found: dict[str, Any]) -> list[str]:
    lines = [printable(_verdict(found)), ""]
    lines += _packages_and_inputs(found, found["a"]["sig"], "today")
    if found["unseen"]:
        lines.append(printable(f"Not compared, since out of sight here: {some(found['unseen'])}."))
    return lines + _about_the_code(found, "Code: the same as today's.")


def _verdict(found: dict[str, Any]) -> str:
    row = found["a"]
    if found["remote"] and not found["is_variant"]:
        mark = f"stale on {found['remote']} ({found['why_stale']})"
        mark = mark if row["stale"] else f"not stale on {found['remote']}"
        return f"XP {row['sig']} was {mark} when it was pulled. Below, today is this checkout."
    if row["stale"]:
        return f"XP {row['sig']} is stale: {found['why_stale']}."
    if found["is_variant"]:
        return f"XP {row['sig']} is a variant, so it is never stale."
    if not row["attempts"] and not row["steps"]:
        return f"XP {row['sig']} has not started, so it is not stale."
    if found["inputs"] is None:
        return f"XP {row['sig']} has no record of what it used, so it is never marked as stale."
    if found["code"] or found["inputs"] or found["packages"]:
        why = "the changes below have no effect on it, are `harmless`, or were accepted"
        return f"XP {row['sig']} is not stale: {why}."
    return f"XP {row['sig']} is not stale."


def _of_a_pair(found: dict[str, Any]) -> list[str]:
    a, b = found["a"], found["b"]
    names = a["sig"], b["sig"]

    def change(x: Any, y: Any) -> str:
        return f"{y - x:+.4g}" if is_number(x) and is_number(y) else ""

    def marked(value: Any, *sides: dict[str, Any]) -> Any:
        is_early, is_stale = (any(side[key] for side in sides) for key in ("unfinished", "stale"))
        needs_a_mark = (is_early or is_stale) and value not in (None, "")
        return Marked(value, is_early, stale=is_stale) if needs_a_mark else value

    def metric(key: str, x: Any, y: Any) -> list[Any]:
        return [key, marked(x, a), marked(y, b), marked(change(x, y), a, b)]

    config = [[key, _text(v, "a"), _text(v, "b")] for key, v in found["config"].items()]
    metrics = [metric(key, v.get("a"), v.get("b")) for key, v in found["metrics"].items()]
    facts = {"state": "state", "step": "last_step", "rows": "steps", "gpu_hours": "gpu_hours"}
    metrics += [
        [f"({label})", a[key], b[key], change(a[key], b[key])]
        for label, key in facts.items()
        if (a[key], b[key]) != (None, None)
    ]
    lines = _section(["Config", *names], config, "the same.")
    lines += _section(["Metrics", *names, "change"], metrics, "none.")
    lines += _packages_and_inputs(found, *names)
    variables = [[name, v["a"], v["b"]] for name, v in found["variables"].items()]
    lines += _section(["Variables", *names], variables)
    if found["packages"] is None:
        lines.append("Packages: not compared, since they are not on record for both.")
    for side in (a, b):
        first, *spans = map(printable, describe_code(side))
        if spans:
            lines += [f"{side['sig']}: {first}", *(f"  {line}" for line in spans)]
        elif first:
            lines.append(f"{side['sig']} ran {first}")
    return lines + _about_the_code(found, "Code: the same.")
