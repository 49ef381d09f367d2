"""An XP's work, which is all that its program wrote: to clear or to inherit."""

import os
import re
import shutil
import time
from contextlib import suppress

from dora_like.errors import XPError
from dora_like.process import permissions
from dora_like.registry import disk, files, logs, pushes
from dora_like.registry.attempts import (
    Attempt,
    read_attempts,
)
from dora_like.registry.progress import progress
from dora_like.registry.records import ARGV_FILE, IDENTITY_FILES
from dora_like.registry.states import State
from dora_like.registry.store import Registry


def program_names(registry: Registry, sig: str) -> list[str]:
    """What is in the XP's folder, less what we, Dora and Hydra keep there."""
    dora, shep = registry.dora, registry.dora.shep
    ours = {".xp", ".hydra", ARGV_FILE, "code", shep.submitit_folder, shep.latest_submitit}
    ours.add(shep.job_file)
    rendezvous = os.path.splitext(dora.rendezvous_file)[0]
    with suppress(FileNotFoundError):
        names = disk.listing(registry.folder(sig))
        return [name for name in names if name not in ours and not name.startswith(rendezvous)]
    return []


def has_work(registry: Registry, sig: str) -> bool:
    return bool(program_names(registry, sig))


def clear(registry: Registry, sig: str, keep_as: str = "") -> None:
    """Leave the XP as if it had only been registered. The caller holds the lock.

    Its old folder is deleted, or becomes the earlier run `keep_as`. It is renamed away first, so a
    kill leaves nothing half gone.
    """
    folder = os.path.realpath(registry.folder(sig))  # It may be a link to a larger disk.
    parent, name = os.path.split(folder)
    spare = f"{parent}/.{name}.cleared.tmp"  # Always the same, so that the next clear finds it.
    # A file that is still open may have kept what an earlier clear left there.
    old = registry.folder(keep_as) if keep_as else files.temporary_name(f"{spare}/old")
    try:
        disk.remove_tree(spare)
        if not disk.refresh(folder):
            return
        os.makedirs(f"{spare}/new/.xp", exist_ok=True)
        for kept in (ARGV_FILE, *(f".xp/{file}" for file in IDENTITY_FILES)):
            if disk.exists(f"{folder}/{kept}"):
                shutil.copyfile(f"{folder}/{kept}", f"{spare}/new/{kept}")
        gone_logs = old.startswith(spare) and logs.linked_from(registry, folder)
        os.rename(folder, old)
        os.rename(f"{spare}/new", folder)
        disk.remove_tree(spare)
        if gone_logs:
            disk.remove_tree(gone_logs)
    except OSError as error:
        raise files.cannot_write(folder, error) from None


def inherit(registry: Registry, sig: str, parent: str) -> None:
    """Give an XP the work of the one that it extends, once. The caller holds the claim."""
    registry.refresh(parent)
    if pushes.has_inherited(registry, sig):
        own = read_attempts(registry, sig)
        is_newer = any(
            one.start.started > own[0].start.started for one in _pushers(registry, parent) if own
        )
        if is_newer and any(one.completes(None) for one in own):
            raise XPError(
                f"XP {sig} holds the work of an earlier run of {parent}. "
                "--rerun starts it from that XP's present work."
            )
        return
    source, target = os.path.realpath(registry.folder(parent)), registry.folder(sig)
    attempts = read_attempts(registry, parent)
    is_done = progress(None, attempts).state is State.COMPLETED and attempts[-1].ending
    if not has_work(registry, parent) or (attempts and not is_done):
        raise XPError(f"XP {sig} extends {parent}, which has no completed work. Run that first.")
    stem = os.path.splitext(registry.dora.history)[0]
    passed_over = re.compile(
        rf"\.?{re.escape(stem)}\.(old\d|(read\.)?dropped\d|.*summary).*|\..*\.tmp"
    )
    try:
        for name in program_names(registry, parent):
            if not passed_over.fullmatch(name):
                _copy(source, target, name)
    except OSError as error:
        raise files.cannot_write(target, error) from None
    pushes.note_inherited(registry, sig, pushes.spans(registry, parent, attempts))


def _pushers(registry: Registry, sig: str) -> list[Attempt]:
    """The attempts that did some of its work. A first one did, even if it has no metrics."""
    attempts = read_attempts(registry, sig)
    return [one for one in attempts if one.number == 1 or _has_trained(one)]


def _has_trained(attempt: Attempt) -> bool:
    return not attempt.start.evaluates and pushes.first_row(attempt.folder) is not None


def await_inheritance(registry: Registry, sig: str) -> None:
    """For the other ranks. If rank 0 fails, its launcher ends them."""
    while not pushes.has_inherited(registry, sig):
        time.sleep(0.2)
    registry.refresh(sig)


def _copy(source: str, target: str, name: str) -> None:
    old, new = f"{source}/{name}", f"{target}/{name}"
    if os.path.isdir(old) and not os.path.islink(old):
        permissions.make_folder_like(old, new)
        for inner in disk.listing(old):
            _copy(source, target, f"{name}/{inner}")
        return
    with suppress(FileNotFoundError):  # An attempt that was killed may have left part of it.
        os.unlink(new)
    if os.path.islink(old):
        leads_to = os.path.realpath(old)
        if leads_to.startswith(f"{source}/"):  # Or a write through it would reach the parent.
            leads_to = os.path.relpath(leads_to, os.path.dirname(old))
        os.symlink(leads_to, new)
        return
    if _is_our_checkpoint(old, name):
        with suppress(OSError):  # Another disk, or another user's file.
            return os.link(old, new)
    if os.path.isfile(old):
        permissions.copy_file(old, new)


def _is_our_checkpoint(path: str, name: str) -> bool:
    """Those files are never rewritten, so two XPs can share them."""
    found = re.fullmatch(r"checkpoints/\d+/(state\.pt|state\.pkl|checkpoint\.json|shards/.+)", name)
    return bool(found and os.path.exists(f"{path.removesuffix(found[1])}checkpoint.json"))
