"""This module stores a grid's command, and runs it once each time that the grid ends."""

import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from dora_like import hooks
from dora_like.backends import job_environment
from dora_like.console import plural, printable
from dora_like.identity.secrets import Secrets
from dora_like.registry import disk, files, grids
from dora_like.registry.states import SUCCEEDED, State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.shepherd.earlier import EarlierCosts
from dora_like.shepherd.observe import Observer
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.withheld import Withheld

_PATIENCE = 300  # Seconds.
_SAMPLE, _MOST_CAUSES = 20, 20


@dataclass
class EndCommand:
    command: str
    root: str


@dataclass
class _Telling:
    work: list[str]  # What it was about.


@dataclass
class _Failure:
    text: str


def _folder(registry: Registry, grid: str) -> str:
    return f"{registry.dir}/on_done/{grid}"


def read(registry: Registry, grid: str) -> EndCommand | None:
    return files.read_if_sound(EndCommand, f"{_folder(registry, grid)}/command.json")


def write(registry: Registry, grid: str, request: EndCommand | None) -> None:
    if request:
        files.write_record(f"{_folder(registry, grid)}/command.json", vars(request))
    else:
        with suppress(FileNotFoundError):
            os.unlink(f"{_folder(registry, grid)}/command.json")


def _last_number(registry: Registry, grid: str) -> int:
    names = files.list_folder(_folder(registry, grid))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def failure(registry: Registry, grid: str) -> str:
    """Return what went wrong the last time that the command ran."""
    path = f"{_folder(registry, grid)}/{_last_number(registry, grid)}/failure.json"
    return found.text if (found := files.read_if_sound(_Failure, path)) else ""


def tell_all_that_are_done(registry: Registry) -> None:
    """Call this after cancelling, since a job that never started runs no last step."""
    for grid in files.list_folder(registry.dir / "on_done"):
        tell_if_done(registry, grid)


def tell_if_done(registry: Registry, grid: str, own_job: str = "") -> None:
    """Of several that see the end at once, the one that creates the next numbered folder tells."""
    if not (request := read(registry, grid)):
        return
    leaving = _leaving(registry, grid, own_job) if own_job else []
    has_searches = disk.refresh(f"{registry.dir}/searches/{grid}")
    if has_searches and hooks.load("search", "jobs").will_propose(registry, grid, leaving):
        return
    number, sigs = _last_number(registry, grid), grids.read_grid(registry, grid).sigs
    observer = Observer(registry, leaving=leaving)
    for some in (sigs[-_SAMPLE:], sigs):  # Most looks end with the sample.
        flock = observer.observe(XP(registry.dora, sig, [], []) for sig in some)
        if not flock or any(sheep.may_change or sheep.status is State.NEW for sheep in flock):
            return
    if any(not (sheep.is_done() or sheep.status is State.WAITING) for sheep in flock):
        return
    work = [f"{s.xp.sig} {s.work_token} {s.last_attempt}" for s in flock if s.is_done()]
    last = files.read_if_sound(_Telling, f"{_folder(registry, grid)}/{number}/work.json")
    if last and set(work) <= set(last.work):
        return
    temporary = files.temporary_name(folder := f"{_folder(registry, grid)}/{number + 1}")
    files.write_record(f"{temporary}/work.json", vars(_Telling(work)))
    try:
        os.rename(temporary, folder)
    except OSError:
        return disk.remove_tree(temporary)
    if text := _run(request, _summary(registry, grid, flock)):
        files.write_record(f"{folder}/failure.json", vars(_Failure(text)))


def _leaving(registry: Registry, grid: str, own_job: str) -> list[str]:
    """Jobs that end together would each see the others still in the queue."""
    folder = f"{_folder(registry, grid)}/leaving"
    files.write_whole(f"{folder}/{own_job}", b"")
    names, now = files.list_folder(folder), disk.modified(f"{folder}/{own_job}")
    old = {name for name in names if now - disk.modified(f"{folder}/{name}") > _PATIENCE}
    for name in old:
        with suppress(OSError):
            os.unlink(f"{folder}/{name}")
    return [name for name in names if name not in old]


def _run(request: EndCommand, summary: str) -> str:
    """Return what went wrong."""
    try:
        done = subprocess.run(
            request.command, shell=True, input=summary, cwd=request.root, env=job_environment(),
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", timeout=_PATIENCE,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    where = f"exit status {done.returncode} on {os.uname().nodename}"
    return f"{where}: {done.stdout.strip()[-300:]}" if done.returncode else ""


def _summary(registry: Registry, grid: str, flock: Sequence[Sheep]) -> str:
    """It is made to be mailed or posted, so a reason shows no secret or excluded argument."""
    counts = Counter(sheep.status.lower() for sheep in flock)
    states = ", ".join(f"{count:,} {state}" for state, count in counts.most_common())
    earlier = EarlierCosts(registry).of_xps(sheep.xp.sig for sheep in flock)
    hours = sum(sheep.gpu_hours for sheep in flock) + earlier.gpu_hours
    lines = [
        f"The grid {grid} has ended. {plural(len(flock), 'XP')}: {states}. {hours:,.1f} GPU-hours."
    ]
    failed = [sheep for sheep in flock if sheep.status not in SUCCEEDED]
    secrets = Secrets.of_the_environment()
    for sheep in failed[:_MOST_CAUSES]:
        reason = Withheld(registry, sheep, secrets, registry.dora.is_excluded).text(sheep.reason)
        lines.append(f"{sheep.status} {sheep.xp.sig}: {printable(reason)}")
    if more := len(failed[_MOST_CAUSES:]):
        lines.append(f"And {more:,} more. `xp ls {grid}` lists them.")
    return "\n".join([*lines, ""])
