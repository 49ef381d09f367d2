"""Warnings about files outside an XP's own folder that may have spoilt its results."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from dora_like.console import plural
from dora_like.history.summary import Summary
from dora_like.registry import disk, working
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import COMMAND
from dora_like.shepherd.sheep import Sheep

_CHECKPOINT = re.compile(r"(?i)ckpt|checkpoint|resume|(?:^|[/_.-])(?:last|latest|state)[_.-][^/]*$")


def warnings(registry: Registry, runs: Sequence[tuple[Sheep, Summary]]) -> list[str]:
    """Return a line for each problem, however many XPs have it."""
    are_shared = disk.exists(f"{registry.dir}/{working.CLAIMS}")
    noted = _noted(registry, [sheep.xp.sig for sheep, _ in runs] if are_shared else [])
    return [*noted, *_resumed(registry, runs)]


def _noted(registry: Registry, sigs: Sequence[str]) -> Iterator[str]:
    found: dict[tuple[str, str], dict[str, None]] = {}
    folders = {}
    for sig in sigs:
        for kind, name, folder, other in working.shared_notes(registry.folder(sig)):
            what = folder or name if kind == "unread" else name
            found.setdefault((kind, what), {}).update(dict.fromkeys([sig, other]))
            folders[what] = folder
    for (kind, what), writers in found.items():
        advice = "Write it by a relative path, from the folder where the job starts."
        if folders[what]:
            advice = f'To give each XP its own, set outputs=["{folders[what]}"] and use --rerun.'
        if kind == "unread":
            yield f"metrics in {what} are not read, since XPs share it. {advice}"
        elif kind == "redirected":
            first, second, *_ = writers
            yield (
                f"XPs {first} and {second} both sent their output to {what}, so what was read back "
                f"from it may be the other's. {advice}"
            )


def _resumed(registry: Registry, runs: Sequence[tuple[Sheep, Summary]]) -> Iterator[str]:
    """A run that only reads a checkpoint looks like one that starts from pretrained weights. So it
    is its results that give it away: they are another XP's, or it has none."""
    alike: dict[str, list[Sheep]] = {}
    for sheep, summary in runs:
        if sheep.status is State.COMPLETED:
            alike.setdefault(repr(summary.merged) if summary.rows else "", []).append(sheep)
    by_sig = {sheep.xp.sig: sheep for sheep, _ in runs}
    measured = {sheep.xp.sig for key, some in alike.items() if key for sheep in some}
    for metrics, some in alike.items():
        if not (some[1:] if metrics else measured):
            continue
        readers: dict[str, list[Sheep]] = {}
        for sheep in some:
            for name in _checkpoints_read_by(sheep):
                readers.setdefault(name, []).append(sheep)
        for name, flock in readers.items():
            writer = _writer_of(registry, flock[0], name)
            peers = {sheep.xp.sig for sheep in some} if metrics else measured
            if writer in peers - {flock[0].xp.sig}:
                program = _program_of(by_sig[writer])  # Any other evaluates, and does not resume.
                if not (flock := [sheep for sheep in flock if _program_of(sheep) == program]):
                    continue
                what = f"{name}, which XP {writer} wrote, and reported nothing new"
            elif metrics and flock[1:]:
                what = f"the checkout's {name}, and reported the same numbers"
            else:
                continue
            yield (
                f"{plural(len(flock), 'XP')} ({flock[0].xp.sig}{', ...' * bool(flock[1:])}) read "
                f"{what}. If that was a resume, set "
                f'outputs=["{os.path.dirname(name) or name}"] and use --rerun.'
            )


def _program_of(sheep: Sheep) -> str:
    """A command's is the first script or module that it names, or else its first word."""
    from dora_like.programs.command.line import CommandLine
    from dora_like.versions.startup.authored import SCRIPTS

    if COMMAND not in dict(sheep.xp.delta):
        return sheep.xp.origin.program
    words = [part for word in CommandLine.parse(sheep.xp.argv).words for part in word.split()]
    for before, word in pairwise(["", *words]):
        if before == "-m" or word.endswith(SCRIPTS):
            return os.path.normpath(word)
    return "".join(words[:1])


def _checkpoints_read_by(sheep: Sheep) -> set[str]:
    """One that its arguments name was read on purpose."""
    usages = sheep.freshness.own.own if sheep.freshness.own else []
    names = {name for usage in usages for name in usage.record.inputs if _CHECKPOINT.search(name)}
    return {
        name
        for name in names
        if not (os.path.isabs(name) or any(word.endswith(name) for word in sheep.xp.argv))
    }


def _writer_of(registry: Registry, reader: Sheep, name: str) -> str:
    from dora_like.versions.startup.guards import writer_of

    checkout = reader.freshness.own and reader.freshness.own.own[-1].checkout
    if not checkout:
        return ""
    top = os.path.realpath(registry.dir)
    key = os.path.relpath(os.path.realpath(checkout.path(name)), top)
    return writer_of(f"{top}/{working.CLAIMS}", key)
