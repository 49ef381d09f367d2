"""Which of a program's files hold its metrics."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from glob import glob, has_magic
from pathlib import Path
from typing import NamedTuple

from dora_like.conf import check_metrics
from dora_like.readers import formats
from dora_like.registry import disk, working
from dora_like.registry.attempts import Attempt
from dora_like.registry.store import Registry

EVENTS, TABLE, TRAINER, NAMED = "events", "table", "trainer", "named"
_TRAINER_STATE = "trainer_state.json"


class Source(NamedTuple):
    key: str  # The same for every version of the file.
    path: str
    folder: str  # From the XP's.
    kind: str
    format: formats.Format


def find(registry: Registry, attempt: Attempt) -> list[Source]:
    """In the order to read them: by kind, and older files first."""
    top, setting = registry.folder(attempt.sig), registry.dora.metrics
    if pattern := setting and check_metrics(setting):
        log = attempt.start.log.replace("{rank}", "0")
        scan = partial(formats.output, pattern=pattern)
        return [Source(log, f"{registry.dir}/{log}", "", NAMED, scan)]

    def sources(names: list[str], kind: str, format: formats.Format) -> list[Source]:
        names.sort(key=lambda name: (disk.modified(f"{top}/{name}"), name))
        return [
            Source(n, f"{top}/{n}", os.path.dirname(n.removeprefix(f"{cwd}/")), kind, format)
            for n in names
            if not is_borrowed(n)
        ]

    disk.refresh(top)
    cwd, is_borrowed = working.cwd_in(top), working.borrowed_test(top)
    if setting:
        places = [""] if setting.startswith("{folder}/") else ["", f"{cwd}/"]
        setting = setting.removeprefix("{folder}/")
        table = partial(formats.table, delimiter="\t" if setting.endswith(".tsv") else ",")
        parts = Path(setting).parts
        names = list({name for place in places for name in _matches(top, place, parts)})
        found = sources(names, NAMED, table if setting.endswith("sv") else formats.json_lines)
        if not has_magic(os.path.basename(setting)):
            return found
        stems = (os.path.splitext(one.key.removeprefix(f"{cwd}/"))[0] for one in found)
        return [one._replace(folder=stem) for one, stem in zip(found, stems, strict=True)]
    names = list(_walk(top))
    newest = {}  # Each checkpoint holds the whole log so far.
    for one in sources(
        [n for n in names if n.endswith(_TRAINER_STATE)], TRAINER, formats.trainer_state
    ):
        is_checkpoint = os.path.basename(one.folder).startswith("checkpoint-")
        folder = os.path.dirname(one.folder) if is_checkpoint else one.folder
        newest[folder] = one._replace(key=os.path.join(folder, _TRAINER_STATE), folder=folder)
    shared = {name: path for kind, name, _, path in working.shared_notes(top) if kind == EVENTS}
    return [
        *(
            Source(name, f"{registry.dir}/{path}", os.path.dirname(name), EVENTS, formats.events)
            for name, path in shared.items()
        ),
        *sources([n for n in names if "tfevents" in os.path.basename(n)], EVENTS, formats.events),
        *sources([n for n in names if os.path.basename(n) == "metrics.csv"], TABLE, formats.table),
        *newest.values(),
    ]


def _matches(top: str, prefix: str, parts: Sequence[str]) -> Iterator[str]:
    """Do as `glob` does, except that no link is followed to the code, or from the working folder
    to what other XPs write too."""
    part, *rest = parts
    is_working = prefix.startswith(f"{working.FOLDER}/")
    for name in glob("*" if part == "**" else part, root_dir=f"{top}/{prefix}"):
        path = prefix + name
        may_leave = (is_working or path == "code") and os.path.islink(f"{top}/{path}")
        if may_leave and not Path(top, path).resolve().is_relative_to(os.path.realpath(top)):
            continue
        if part == "**":
            yield from _matches(top, f"{path}/", parts)
        else:
            yield from _matches(top, f"{path}/", rest) if rest else [path]
    if part == "**":
        yield from _matches(top, prefix, rest)


def _walk(top: str) -> Iterator[str]:
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith((".", "tmp-checkpoint"))]
        for name in names:
            is_wanted = "tfevents" in name or name in ("metrics.csv", _TRAINER_STATE)
            if is_wanted and not os.path.islink(f"{parent}/{name}"):  # W&B links to event files.
                yield os.path.relpath(f"{parent}/{name}", top)
