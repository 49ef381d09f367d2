"""Filling an XP's working folder with the project's files, as working_plan.py says."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from dora_like import console
from dora_like.process import permissions
from dora_like.registry import codes, disk, files, records, working
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.store import Registry
from dora_like.registry.working import CWD, FOLDER, PROJECT, Borrowed
from dora_like.versions.startup.authored import CONFIGS, SCRIPTS
from dora_like.versions.working.working_plan import MirroredProject, WorkingPlan, named_by, plan_of

_GIT = f"{PROJECT}/.git"
_JSON_CONFIG = re.compile(r"(?i).*(?:conf|cfg|param|setting).*\.json")
_LARGEST_COPY = 64 << 20  # Bytes, of a file that a job has left in an old snapshot.


@dataclass(frozen=True)
class FolderRequest:
    """What an attempt asks of its working folder."""

    root: str  # The project's, in the checkout.
    code: str = ""  # The snapshot, if there is one.
    is_a_command: bool = False
    cwd: str = "."  # From the root.
    words: tuple[str, ...] = ()  # A command's.
    spare: str = ""  # Where the last XP of a pack's slot may have left its borrowed files.


def fill(
    folder: str, registry: Registry, attempt: Attempt, origin: MirroredProject, wish: FolderRequest
) -> Borrowed:
    """Put the project's files among the XP's own. `folder` is the XP's. Raises OSError."""
    top = f"{folder}/{FOLDER}"
    _keep_what_an_old_snapshot_holds(top, registry, attempt)
    is_new = not disk.exists(top)
    borrowed = _take_spare(folder, wish.spare, attempt, origin) if is_new and wish.spare else None
    if borrowed is None:
        plan = plan_of(origin, registry.dora, not wish.is_a_command, wish.cwd)
        if not is_new:
            _set_aside_outdated_code(top, plan, registry, attempt, origin)
            _give_way_to_own_files(top, plan, registry, origin)
        borrowed = _borrow(folder, plan, attempt, origin)
    config = files.read_bytes(registry.own_file(attempt.sig, records.CONFIG)) or b""
    text = " ".join([*attempt.start.argv, os.fsdecode(config), *os.environ.values()])
    links = named_by(text, origin, registry, attempt.sig)
    if wish.words:
        from dora_like.versions.working import path_links

        links |= path_links.links_for(wish.words, wish.cwd, origin, borrowed)
    _add_particular(folder, borrowed, links)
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
                if os.path.getsize(path) > _LARGEST_COPY:  # It may be any XP's, and each gets it.
                    with suppress(OSError):
                        os.link(path, copy)
                with suppress(FileExistsError):
                    permissions.copy_file(path, copy)
                    os.utime(copy, ns=(os.stat(path).st_mtime_ns,) * 2)


def _take_spare(
    folder: str, spare: str, attempt: Attempt, origin: MirroredProject
) -> Borrowed | None:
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


def _set_aside_outdated_code(
    top: str, plan: WorkingPlan, registry: Registry, attempt: Attempt, origin: MirroredProject
) -> None:
    """A wrapper may edit a source, as with `sed -i`. That copy must not hide a later fix."""
    earlier = [one for one in read_attempts(registry, attempt.sig) if one.number < attempt.number]
    originals = {**plan.symlinks, **plan.hard_links, **plan.copies}
    for parent, folders, names in os.walk(top):
        prefix = f"{parent}/".removeprefix(f"{top}/")
        folders[:] = [one for one in folders if prefix + one in plan.folders]
        for name in filter(originals.__contains__, (prefix + one for one in names)):
            own, inside = f"{top}/{name}", name.removeprefix(f"{PROJECT}/")
            is_a_config = name.endswith(CONFIGS) or _JSON_CONFIG.fullmatch(inside)
            if not (is_a_config or name.endswith(SCRIPTS)) or not os.path.isfile(originals[name]):
                continue
            # A run by hand may have left the config that each run writes for itself.
            if is_a_config and origin.commit and origin.tracked(name) == set():
                continue
            if _has_changed_since_the_copy(own, inside, earlier, origin):
                os.rename(own, aside := f"{own}.before-attempt-{attempt.number}")
                console.say(
                    f"xp: {inside} has changed since this XP made its own copy, so it gets the new "
                    f"one. Its copy is now {aside}."
                )


def _has_changed_since_the_copy(
    own: str, inside: str, earlier: list[Attempt], at: MirroredProject
) -> bool:
    """Compare the snapshot that the copy was made from, or else the checkout's time, with now."""
    written = os.lstat(own).st_mtime
    makers = [one for one in earlier if one.start.started <= written] or earlier
    code = makers[-1].start.git.get("code") if makers else ""
    if code and disk.exists(f"{code}/{codes.RECORD}") and not os.path.islink(f"{code}/{inside}"):
        then = codes.hash_file(f"{code}/{inside}")
        return then != codes.hash_file(f"{at.source}/{inside}")
    is_newer = disk.modified(f"{at.checkout}/{inside}") > written
    return is_newer and codes.hash_file(own) != codes.hash_file(f"{at.source}/{inside}")


def _give_way_to_own_files(
    top: str, plan: WorkingPlan, registry: Registry, origin: MirroredProject
) -> None:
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


def _borrow(folder: str, plan: WorkingPlan, attempt: Attempt, origin: MirroredProject) -> Borrowed:
    top, has_git = f"{folder}/{FOLDER}", os.path.exists(f"{origin.checkout}/.git")
    borrowed = Borrowed(
        [attempt.number], origin.source, False, list(plan.folders), plan.symlinks,
        dict.fromkeys(plan.hard_links, 0), dict.fromkeys(plan.copies, (0, 0)),
        [_GIT] if has_git and not os.path.lexists(f"{top}/{_GIT}") else [], mirrors=plan.mirrors,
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


def _stand_in_for_git(top: str, origin: MirroredProject, commit: str | None) -> bool:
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
