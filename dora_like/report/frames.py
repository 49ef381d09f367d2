"""Results as pandas DataFrames, for scripts and notebooks."""

import os
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from dora_like import console
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.programs.project import Project
from dora_like.registry.records import flatten
from dora_like.registry.store import Registry
from dora_like.report import entries, features
from dora_like.report.conflicts import VersionSplit
from dora_like.report.extras import require
from dora_like.report.keys import COSTLY, FIELDS, values_of, varying
from dora_like.report.marks import is_unfinished
from dora_like.report.query import Found, Query
from dora_like.report.values import Moment, Names, Size
from dora_like.shepherd.stale import why_stale

Words = str | Sequence[str]
Folder = str | os.PathLike[str] | None


def results(*targets: str, where: Words = (), columns: Words = (), dir: Folder = None) -> Any:
    """One row for each XP, indexed by signature: its state, the arguments that vary, the last
    value of each metric, and the keys in `columns`.

    `targets` are grids or signatures; with none, every XP. `where` is as in `xp ls`. `dir` is an
    output folder, by default that of the project that holds the working directory.
    """
    pandas, found = require("pandas", "pandas"), _find(targets, where, dir)
    keys, matching = found.keys, found.matching
    chosen = [
        *map(keys.field, ("sig", "state")),
        *map(keys.config, varying(matching)[0]),
        *keys.metrics(matching),
        *map(keys.find, _listed(columns) if matching else ()),
        *(keys.field(name) for name in FIELDS if name not in (*COSTLY, "rows")),
    ]
    chosen = list(dict.fromkeys(chosen))
    rows = [list(map(_plain, values_of(entry, chosen))) for entry in matching]
    return pandas.DataFrame(rows, columns=[key.label for key in chosen]).set_index("sig")


def histories(*targets: str, where: Words = (), metrics: Words = (), dir: Folder = None) -> Any:
    """One row for each row of metrics: `sig`, `step` (the program's, or else from 1), the
    arguments that vary, and `metrics`, by default all. If some rows are of an unfinished XP, a
    last column has each XP's `state`. Likewise `stale` is there if an XP is, and `version` if
    versions conflict. The rest is as in `results`."""
    pandas, found = require("pandas", "pandas"), _find(targets, where, dir)
    keys = found.keys
    arguments = [keys.config(name) for name in varying(found.matching)[0]]
    wanted = [keys.find_metric(word).name for word in _listed(metrics)] if found.matching else []

    def frame_of(entry: entries.Entry) -> Any:
        rows, steps = entry.history()
        if not rows:
            return None
        frame = pandas.DataFrame(map(flatten, rows), columns=wanted or None)
        frame.columns = [_apart(keys.metric(name).label, "metrics") for name in frame.columns]
        ours: dict[str, Any] = {"sig": entry.sheep.xp.sig, "step": steps}
        if all(step is None for step in steps):
            ours["step"] = range(1, len(rows) + 1)
        for key, value in zip(arguments, values_of(entry, arguments), strict=True):
            ours[_apart(key.label, "config")] = [value] * len(rows)
        return pandas.concat([pandas.DataFrame(ours), frame], axis=1)

    read = console.tracked("Reading metrics", frame_of, found.matching)
    frames = {e: frame for e, frame in zip(found.matching, read, strict=True) if frame is not None}
    if not frames:
        return pandas.DataFrame(columns=["sig", "step"])
    whole = pandas.concat(frames.values(), ignore_index=True).infer_objects()
    needed = ["state"] * any(is_unfinished(entry.sheep) for entry in frames)
    needed += ["stale"] * any(entry.sheep.is_stale for entry in frames)
    needed += ["version"] * (len(VersionSplit(list(frames)).parts) > 1)
    for key in map(keys.field, needed):
        values = {entry: key.of(entry) for entry in frames}
        whole[key.label] = [values[entry] for entry, frame in frames.items() for _ in frame.index]
    return whole


def _plain(value: Any) -> Any:
    if type(value) is Moment:
        return datetime.fromtimestamp(value)
    return list(value) if type(value) is Names else int(value) if type(value) is Size else value


def _apart(label: str, prefix: str) -> str:
    return f"{prefix}.step" if label == "step" else label


def _listed(words: Words) -> Sequence[str]:
    return [words] if isinstance(words, str) else words


def _find(targets: Sequence[str], where: Words, dir: Folder) -> Found:
    if not all(isinstance(target, str) for target in targets):
        raise XPError("give each grid or signature as a string of its own: `results(*sigs)`.")
    registry = Project().registry if dir is None else Registry(DoraConfig().update({"dir": dir}))
    if dir is not None and not (os.path.isdir(registry.xps) or features.has_remotes(registry)):
        raise XPError(f"{registry.dir} is not an output folder: it has no {registry.dora.xps}/.")
    found = Query(_listed(where)).run(features.load_with_pulled(registry, targets))
    found.warn_of_hidden_labels()
    for problem in entries.problems(found.matching):
        console.warn(problem)
    if why := why_stale([entry.sheep for entry in found.matching]):
        console.warn(why)
    return found
