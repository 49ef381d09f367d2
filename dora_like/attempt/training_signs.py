"""Telling from what an attempt has written whether it trained, or only looked."""

import re
from collections import Counter
from dataclasses import dataclass

from dora_like.history import log
from dora_like.history.fold import EVALUATION
from dora_like.history.log import Run
from dora_like.history.reader import History
from dora_like.history.writer import LogWriter
from dora_like.registry import changes, spares
from dora_like.registry.attempts import Attempt
from dora_like.registry.history_files import writer_of
from dora_like.registry.store import Registry


@dataclass
class _Usual:
    """The metrics of the training's commonest row, and how many such rows it has."""

    names: tuple[str, ...] = ()
    rows: int = 0


def _history(registry: Registry, attempt: Attempt) -> History:
    return History(f"{registry.folder(attempt.sig)}/{registry.dora.history}")


def has_trained(
    registry: Registry, attempt: Attempt, found: changes.Found, changed: list[str]
) -> bool:
    """Return True if the attempt saved a model as the training does, or went on with its curve.

    One row of the training's metrics is no sign, since an evaluation may push it too.
    """
    written = [name for name in changed if not changes.is_history(registry, name)]
    models = {_unnumbered(name) for name in found.trainings if _may_be_a_model(name)}
    if any(name.startswith("checkpoints/") or _unnumbered(name) in models for name in written):
        return True
    history, writer = _history(registry, attempt), writer_of(attempt.folder)
    usual = _usual_row(history, writer)
    if not usual.names:
        return not models and any(not spares.is_note(name) for name in written)
    counts: Counter[str] = Counter()
    for run in (run for run in history.runs() if run.log.writer == writer):
        for block in run.blocks:
            counts.update(dict.fromkeys(block.columns, len(block.indexes)))
    enough = 2 if models or usual.rows > 1 else 1
    return all(counts[name] >= enough for name in usual.names)


def _usual_row(history: History, writer: str) -> _Usual:
    trainings = {one.log for one in history.outlines() if not one.evaluates}
    kinds: Counter[tuple[str, ...]] = Counter()
    for run in history.runs(is_wanted=lambda name: name in trainings and name.writer != writer):
        for block in run.blocks:
            names = tuple(name for name in block.columns if not name.startswith("xp."))
            kinds[names] += len(block.indexes) if names else 0
    return _Usual(*kinds.most_common(1)[0]) if kinds else _Usual()


def _may_be_a_model(name: str) -> bool:
    return not (spares.is_text(name) or "tfevents" in name)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def mark_as_an_evaluation(registry: Registry, attempt: Attempt) -> None:
    """Make the fold treat the attempt's rows as only added."""
    history = _history(registry, attempt)
    for name in (name for name in history.logs() if name.writer == writer_of(attempt.folder)):
        LogWriter(history, name).append([log.Role(evaluates=True)])


def withdraw_rows(registry: Registry, attempt: Attempt) -> None:
    """Drop the rows of an unfinished evaluation that began to train.

    A program that counts its epochs by its rows would skip them later.
    """
    history = _history(registry, attempt)
    if not (own := LogWriter.of(history, writer_of(attempt.folder))):
        return
    runs: list[Run] = [run for run in history.runs() if run.log == own.log.name]
    if any(EVALUATION in row for run in runs for row in run.rows):
        own.append([log.Drop(own.log.start, own.end())])
