"""What this process is to an XP: part of a training, part of an evaluation, or a stranger."""

import functools
import os
import sys
from contextlib import suppress
from pathlib import Path

from dora_like import env
from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.attempts import Attempt, Outcome, Start
from dora_like.registry.history_files import HistoryFiles


def own_attempt(xp_folder: files.PathLike) -> str:
    """Return the folder of the attempt of this XP that this process is part of, if any."""
    attempt = env.ATTEMPT.get()
    return attempt if attempt and _is_in(attempt, os.fspath(xp_folder)) else ""


@functools.lru_cache(maxsize=16)
def _is_in(attempt: str, xp_folder: str) -> bool:
    return Path(xp_folder).resolve() in Path(attempt).resolve().parents


def start_of(attempt: str) -> Start | None:
    with suppress(files.DamagedFile):
        return Attempt.read(attempt).start if attempt else None
    return None


def is_evaluating(xp_folder: files.PathLike) -> bool:
    """Return True if this process is part of an attempt that was started to evaluate that XP."""
    return _evaluates(own_attempt(xp_folder))


@functools.lru_cache(maxsize=16)
def _evaluates(attempt: str) -> bool:
    return bool((start := start_of(attempt)) and start.evaluates)


def refuse_if_evaluating(xp_folder: files.PathLike, deed: str) -> None:
    if is_evaluating(xp_folder):
        why = "It is another program, or has other excluded arguments than the XP's training had."
        raise refusal(xp_folder, deed, why)


def refusal(xp_folder: files.PathLike, deed: str, why: str) -> XPError:
    return XPError(
        f"this is an evaluation of XP {os.path.basename(xp_folder)}, so it cannot {deed}.\n"
        f"{why}\nTo train a completed XP on, use `xp run --replace_done`."
    )


def was_completed(attempt: str) -> bool:
    """Return True if the attempt before this one ended well."""
    folder, number = attempt.rsplit("/", 1)
    outcome = files.read_if_sound(Outcome, f"{folder}/{int(number) - 1}/outcome.json")
    return bool(outcome and outcome.is_success)


def refuse_beside_format_1(history: HistoryFiles) -> None:
    """Refuse to begin a log while an earlier release may still write the XP's history."""
    if not history.logs():
        from dora_like.registry.format1 import may_still_push

        if may_still_push(history.xp_folder):
            raise XPError(
                f"an earlier release has begun XP {os.path.basename(history.xp_folder)}, and the "
                "rows that it pushes from now on would not be seen.\n"
                "Push again once it has ended. If it was killed, run the XP again first."
            )


def is_a_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())
