"""Giving an attempt its working folder, in which what it creates by a relative path is its XP's.

Rank 0 makes the folder, and the other ranks wait for it. registry/working.py empties it again.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dora_like import console, env
from dora_like.errors import XPError
from dora_like.hooks import lasting_path
from dora_like.process import machine, permissions
from dora_like.process.ranks import get_distrib_spec
from dora_like.registry import codes, disk, files, records, working
from dora_like.registry.attempts import Attempt, own_attempt, read_attempts
from dora_like.registry.store import Registry
from dora_like.registry.working import CWD, FOLDER, PROJECT, Borrowed
from dora_like.versions import git
from dora_like.versions.startup.working import copy_on_write
from dora_like.versions.working_plan import Origin, WorkingPlan, named_by, plan_of

_GIT = f"{PROJECT}/.git"
_LONGEST_PAUSE = 1  # Seconds between two looks of a rank that waits for the folder.


@dataclass(frozen=True)
class Wish:
    """What an attempt asks of its working folder."""

    root: str  # The project's, in the checkout.
    code: str = ""  # The snapshot, if there is one.
    is_a_command: bool = False
    cwd: str = "."  # From the root.
    spare: str = ""  # Where the last XP of a pack's slot may have left its borrowed files.


def is_wanted(registry: Registry, attempt: Attempt) -> bool:
    """Return False for a run that an earlier release began in the project's folder.

    Its checkpoints may lie there, under relative paths.
    """
    if not attempt.start.has_working_folder:
        return False
    first = _first(registry, attempt).start
    return first.has_working_folder or bool(first.git.get("code"))


def _first(registry: Registry, attempt: Attempt) -> Attempt:
    return read_attempts(registry, attempt.sig)[0] if attempt.number > 1 else attempt


def provide(registry: Registry, attempt: Attempt, wish: Wish) -> str:
    """Make the working folder or wait for it, and return the project's root in it."""
    folder, origin = os.path.realpath(registry.folder(attempt.sig)), _origin_of(wish)
    if get_distrib_spec().rank:
        borrowed = _await(folder, attempt)
    else:
        try:
            borrowed = _join(folder, registry, attempt, origin) or _make(
                folder, registry, attempt, origin, wish
            )
        except OSError as error:
            raise files.cannot_write(error.filename2 or error.filename or folder, error) from None
    top = f"{folder}/{FOLDER}/{PROJECT}"
    found = {"top": top, "source": borrowed.source, "checkout": origin.checkout}
    root = f"{origin.checkout}/{origin.place}"
    caches = [os.path.realpath(f"{root}/{path}") for path in registry.dora.caches]
    more = {"place": origin.place, "attempt": attempt.folder, "caches": caches}
    env.WORK.set(json.dumps({**found, **more}))
    return os.path.normpath(f"{top}/{origin.place}")


@contextmanager
def among_own_files(registry: Registry, sig: str, root: str) -> Iterator[None]:
    """Go to the working folder meanwhile, if the XP's jobs have left files there.

    A run by hand works where it was typed. It would then resume from, or evaluate, a checkpoint of
    the checkout's in place of the XP's own.
    """
    folder, before = own_attempt(registry, sig), os.getcwd()
    attempt = None
    if folder and not current() and disk.exists(f"{registry.folder(sig)}/{FOLDER}/{PROJECT}"):
        attempt = Attempt.read(folder)
    if not (attempt and is_wanted(registry, attempt)):
        yield
        return
    inside, work = provide(registry, attempt, Wish(root)), current()
    twin = work["top"] + before.removeprefix(work["checkout"])
    was_inside = f"{before}/".startswith(f"{work['checkout']}/") and os.path.isdir(twin)
    typed_in = os.environ.get(env.ORIGINAL_DIR.name)
    env.ORIGINAL_DIR.set(typed_in or before)
    os.chdir(twin if was_inside else inside)
    copy_on_write()
    if get_distrib_spec().rank == 0:
        console.say(f"xp: working in {os.getcwd()}, where this XP's jobs have left files.")
    try:
        yield
    finally:
        os.chdir(before)
        os.environ.pop(env.WORK.name, None)
        if not typed_in:
            os.environ.pop(env.ORIGINAL_DIR.name, None)


def current() -> dict[str, Any]:
    """Return what `provide` has told this attempt's processes, if anything."""
    found = env.WORK.get()
    return found if found.get("attempt") == env.ATTEMPT.get() else {}


def _origin_of(wish: Wish) -> Origin:
    root = os.path.realpath(wish.root)
    if wish.code:
        place = codes.read_place(wish.code)
        top = root.removesuffix(f"/{place}" if place else "")
        return Origin(lasting_path(top), place, os.path.realpath(wish.code))
    top = git.top_of(root, git.run_lightly)
    place = os.path.relpath(root, top) if root != top else ""
    # Code that a laptop has sent is a snapshot already.
    return Origin(lasting_path(top), place, top if lasting_path(top) != top else "")


def _await(folder: str, attempt: Attempt) -> Borrowed:
    pause, number = 0.01, attempt.number
    while not (
        (borrowed := working.read(folder)) and borrowed.is_ready and number in borrowed.attempts
    ):
        # A job's launcher ends this rank if rank 0 fails, but a hand-written srun does not.
        if not attempt.start.token and Attempt.read(attempt.folder).outcome:
            raise XPError("rank 0 has ended before it made the working folder. See its output.")
        time.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE))
    # NFS may remember these folders from an earlier attempt on this node.
    for name in ("", FOLDER, *(f"{FOLDER}/{name}" for name in borrowed.folders if number > 1)):
        disk.refresh(f"{folder}/{name}")
    return borrowed


def _join(folder: str, registry: Registry, attempt: Attempt, origin: Origin) -> Borrowed | None:
    """Share the folder with an attempt that may still work there, or clear what a dead one left."""
    if (borrowed := working.read(folder)) is None:
        return None
    if borrowed.is_ready and attempt.number in borrowed.attempts:
        return borrowed
    attempts = read_attempts(registry, attempt.sig) if attempt.start.forced else []
    others = [one.number for one in attempts if one.number in borrowed.attempts and _may_run(one)]
    if not (others and borrowed.is_ready):
        working.clear(folder, borrowed)
        return None
    if borrowed.source != origin.source:
        console.warn(
            f"attempt {others[0]} may still be running, so this one shares its working folder, "
            f"which has the files of {borrowed.source}."
        )
    working.write(folder, borrowed := replace(borrowed, attempts=[*others, attempt.number]))
    return borrowed


def _may_run(attempt: Attempt) -> bool:
    start = attempt.start
    is_alive = machine.is_alive(start.host, start.pid, start.process_started, start.machine)
    return attempt.outcome is None and is_alive is not False


def _make(
    folder: str, registry: Registry, attempt: Attempt, origin: Origin, wish: Wish
) -> Borrowed:
    top = f"{folder}/{FOLDER}"
    _keep_what_an_old_snapshot_holds(top, registry, attempt)
    is_new = not disk.exists(top)
    borrowed = _take_spare(folder, wish.spare, attempt, origin) if is_new and wish.spare else None
    if borrowed is None:
        plan = plan_of(origin, registry.dora, is_guarded=not wish.is_a_command)
        if not is_new:
            _give_way_to_own_files(top, plan, registry, origin)
        borrowed = _borrow(folder, plan, attempt, origin)
    config = files.read_bytes(registry.own_file(attempt.sig, records.CONFIG)) or b""
    text = " ".join([*attempt.start.argv, os.fsdecode(config), *os.environ.values()])
    _add_particular(folder, borrowed, named_by(text, origin, registry, attempt.sig))
    if (cwd := origin.name_of(wish.cwd)) != PROJECT and not os.path.lexists(f"{top}/{CWD}"):
        os.symlink(cwd, f"{top}/{CWD}")
    borrowed.is_ready = True
    working.write(folder, borrowed)
    return borrowed


def _keep_what_an_old_snapshot_holds(top: str, registry: Registry, attempt: Attempt) -> None:
    """The jobs of earlier releases wrote in their snapshot, and a retry must still find that."""
    attempts = read_attempts(registry, attempt.sig)[:-1] if attempt.number > 1 else []
    if not attempts or any(one.start.has_working_folder for one in attempts):
        return
    code = attempts[-1].start.git.get("code") or ""
    if not (code and (made := disk.modified(f"{code}/{codes.RECORD}"))):
        return
    for parent, folders, names in os.walk(code):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (f"{parent}/{name}" for name in names if not name.startswith(".xp-")):
            if not os.path.islink(path) and os.path.getmtime(path) > made:
                copy = f"{top}/{PROJECT}{path.removeprefix(code)}"
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                with suppress(FileExistsError):
                    permissions.copy_file(path, copy)
                    os.utime(copy, ns=(os.stat(path).st_mtime_ns,) * 2)


def _take_spare(folder: str, spare: str, attempt: Attempt, origin: Origin) -> Borrowed | None:
    borrowed = working.read(spare)
    if not (borrowed and borrowed.source == origin.source and disk.exists(f"{spare}/{FOLDER}")):
        return None
    for name in borrowed.particular:
        with suppress(FileNotFoundError):
            os.unlink(f"{spare}/{FOLDER}/{name}")
        del borrowed.symlinks[name]
    borrowed = replace(borrowed, attempts=[attempt.number], is_ready=False, particular=[])
    working.write(folder, borrowed)
    try:
        os.rename(f"{spare}/{FOLDER}", f"{folder}/{FOLDER}")
    except OSError:  # The XP's folder may be on another disk.
        return None
    return borrowed


def _give_way_to_own_files(top: str, plan: WorkingPlan, registry: Registry, origin: Origin) -> None:
    """Drop from the plan whatever the XP has made for itself in an earlier attempt."""
    caches, left = {origin.name_of(path): path for path in registry.dora.caches}, [""]
    for prefix in left:
        for entry in os.scandir(f"{top}/{prefix}"):
            name, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            if is_folder and name in plan.folders:
                left.append(f"{name}/")
            elif is_folder and name in caches and not os.listdir(entry.path):
                os.rmdir(entry.path)
            elif any(name in entries for entries in vars(plan).values()):
                plan.remove(name)
                if name in caches:
                    console.warn(
                        f"this XP made its own {caches[name]} before `caches` named it, and keeps "
                        "it. With --rerun, it uses the shared one."
                    )


def _borrow(folder: str, plan: WorkingPlan, attempt: Attempt, origin: Origin) -> Borrowed:
    top, has_git = f"{folder}/{FOLDER}", os.path.exists(f"{origin.checkout}/.git")
    borrowed = Borrowed(
        [attempt.number], origin.source, False, list(plan.folders), plan.symlinks,
        dict.fromkeys(plan.hard_links, 0), dict.fromkeys(plan.copies, (0, 0)),
        [_GIT] if has_git and not os.path.lexists(f"{top}/{_GIT}") else [],
    )  # fmt: skip
    working.write(folder, borrowed)
    os.makedirs(top, exist_ok=True)
    for name, original in plan.folders.items():
        permissions.make_folder_like(original, f"{top}/{name}")
    files.overlapped(lambda pair: os.symlink(pair[1], f"{top}/{pair[0]}"), plan.symlinks.items())
    files.overlapped(partial(_link, top, borrowed), plan.hard_links.items())
    files.overlapped(partial(_copy, top, borrowed), plan.copies.items())
    if borrowed.scratch and not _stand_in_for_git(top, origin, attempt.start.git.get("commit")):
        borrowed.scratch = []
    return borrowed


def _link(top: str, borrowed: Borrowed, pair: tuple[str, str]) -> None:
    name, original = pair
    try:
        os.link(original, f"{top}/{name}")
        borrowed.hard_links[name] = os.lstat(original).st_ino
    except OSError:  # Another disk, a colleague's file, or a disk with no hard links.
        del borrowed.hard_links[name]
        _copy(top, borrowed, pair)


def _copy(top: str, borrowed: Borrowed, pair: tuple[str, str]) -> None:
    """The copy has the original's time, so that any write to it shows."""
    name, original = pair
    try:
        time_ns = disk.status(original).st_mtime_ns
        permissions.copy_file(original, f"{top}/{name}", writable=True)
    except (FileNotFoundError, PermissionError):  # The program gets the same error, if it asks.
        borrowed.copies.pop(name, None)
        return
    os.utime(f"{top}/{name}", ns=(time_ns, time_ns))
    status = os.lstat(f"{top}/{name}")
    borrowed.copies[name] = status.st_size, status.st_mtime_ns


def _stand_in_for_git(top: str, origin: Origin, commit: str | None) -> bool:
    """Let `git rev-parse HEAD` give the commit that was submitted, as a linked worktree does."""
    real = f"{origin.checkout}/.git"
    if os.path.isfile(real):
        pointer = os.fsdecode(files.read_bytes(real) or b"").removeprefix("gitdir:").strip()
        real = os.path.join(origin.checkout, pointer)
    common = os.path.join(real, os.fsdecode(files.read_bytes(f"{real}/commondir") or b"").strip())
    # With no snapshot, git finds the checkout by itself from a folder inside it.
    if not commit or (not origin.code and top.startswith(f"{origin.checkout}/")):
        return False
    os.mkdir(own := f"{top}/{_GIT}")
    files.write_new(f"{own}/HEAD", f"{commit}\n".encode())
    files.write_new(f"{own}/commondir", os.fsencode(os.path.normpath(common)) + b"\n")
    for name in ("objects", "refs"):  # GitPython looks for them.
        os.mkdir(f"{own}/{name}")
    with suppress(OSError):
        permissions.copy_file(f"{real}/index", f"{own}/index")
    return True


def _add_particular(folder: str, borrowed: Borrowed, links: dict[str, str]) -> None:
    top = f"{folder}/{FOLDER}"
    links = {name: path for name, path in links.items() if not os.path.lexists(f"{top}/{name}")}
    if not links:
        return
    above = {name.rsplit("/", up)[0] for name in links for up in range(1, name.count("/") + 1)}
    borrowed.folders += sorted(above.difference(borrowed.folders))
    borrowed.symlinks, borrowed.particular = {**borrowed.symlinks, **links}, list(links)
    working.write(folder, borrowed)
    for name, path in links.items():
        os.makedirs(os.path.dirname(f"{top}/{name}"), exist_ok=True)
        os.symlink(path, f"{top}/{name}")
