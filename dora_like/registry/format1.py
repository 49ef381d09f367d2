"""What the releases of format 1 stored: the old shapes of records, and the old names of modules.

Nothing is converted on disk, because their jobs may still run in the registry. A record is upgraded
in memory as it is read, and an old module name is resolved when something imports it. This module
is itself imported only then. A record that an old job reads again is written back in its old shape.

To upgrade a kind of record, write a function under `@_upgrades`. After moving a class or a function
that a pickle can hold, add a row to `MOVED`, and correct the rows that lead to it.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from dora_like.conf import DoraConfig, known_settings
from dora_like.errors import XPError
from dora_like.registry import disk, files
from dora_like.registry.causes import Cause, cause_in

Fields = dict[str, Any]
Upgrade = Callable[[Fields, str], None]

# The names that pickles, tickets and running jobs hold, and where each is now. A row names a
# package, a module or `module:name`, and the most specific row wins. A row applies only if its old
# module is gone.
MOVED = {
    # Programs.
    "entry": "programs",
    "entry.script": "programs.command.script",
    "project": "programs.project",
    # XPs.
    "registry.xp": "runtime.xp",
    "entry.recorded:RunnableXP": "runtime.xp:XP",
    "identity.recorded:RunnableXP": "runtime.xp:XP",
    "distrib.stop": "runtime.stop",
    # Links and checkpoints.
    "registry.link": "history.link",
    "registry.checkpoints": "history.checkpoints",
    "registry.checkpoint_files": "history.checkpoint_files",
    "runtime.link": "history.link",
    "runtime.checkpoints": "history.checkpoints",
    # An old Link held these, and today's passes them over.
    "registry.history:History": "registry.format1:Discarded",
    "registry.history:Summary": "registry.format1:Discarded",
    "registry.rows:Summary": "registry.format1:Discarded",
    "registry.journal:Place": "registry.format1:Discarded",
    "runtime.annotations:Annotator": "registry.format1:Discarded",
    # Sheep.
    "state": "shepherd",
    "state.rules": "shepherd.state",
    # Grids.
    "grid.flags": "grid.run",
    # Jobs.
    "snapshots": "versions.snapshots",
    "snapshots.enter": "versions.working.enter",
    "worker.elastic": "elastic.agent",
}
_PACKAGE = "dora_like."
_UPGRADES: list[tuple[re.Pattern[str], Upgrade]] = []


# Records


def upgrade(record: Fields, path: str) -> None:
    """Give a record that a release of format 1 wrote today's shape, in place."""
    for pattern, function in _UPGRADES:
        if pattern.search(path):
            function(record, path)


def _upgrades(*path_ends: str) -> Callable[[Upgrade], Upgrade]:
    """Register a function for the records whose path ends so. A `*` stands for part of one name.

    The function gets the record's fields and its path. It need not guard against damage, since
    the reader reports a missing field or a wrong type as such.
    """
    ends = "|".join(re.escape(end).replace(r"\*", "[^/]*") for end in path_ends)

    def register(function: Upgrade) -> Upgrade:
        _UPGRADES.append((re.compile(f"/(?:{ends})$"), function))
        return function

    return register


@_upgrades(".xp/config.json")
def _keep_only_what_it_ran_with(config: Fields, path: str) -> None:
    """The first release put the keys that a config gained in `values`, and moved out lost ones."""
    gained, lost = config.pop("added", []), config.pop("removed", {})
    if gained or lost:
        values, resolved = {**config["values"], **lost}, config["resolved"]
        config["values"] = {key: value for key, value in values.items() if key not in gained}
        config["resolved"] = {k: v for k, v in resolved.items() if k not in (*gained, *lost)}


@_upgrades("tickets/*/ticket.json")
def _name_our_programs_as_today(ticket: Fields, path: str) -> None:
    ticket["main"] = todays_name(ticket["main"])


@_upgrades("tickets/*/ticket.json")
def _reset_senseless_settings(ticket: Fields, path: str) -> None:
    """A setting that is refused today gets its default, so that the job still runs."""
    for key, value in known_settings(DoraConfig(), ticket["dora"]).items():
        try:
            DoraConfig().update({} if key == "dir" else {key: value})
        except XPError:
            ticket["dora"][key] = DoraConfig().to_json()[key]


@_upgrades(".xp/job.json", "attempts/*/start.json")
def _name_the_registry(record: Fields, path: str) -> None:
    """The first release named the registry that a job writes in only in its ticket."""
    xps = os.path.dirname(path.rpartition("/.xp/")[0])
    for one in (record, *record.get("earlier", ())):
        if one.get("token") and not one.get("registry"):
            one["registry"] = _registry_in_ticket(xps, one["token"])


@lru_cache(maxsize=1024)
def _registry_in_ticket(xps: str, token: str) -> str:
    """The setting `xps` may have several parts, so the tickets are some way above that folder."""
    for folder in Path(xps).parents:
        if disk.refresh(folder / "tickets"):
            with suppress(files.DamagedFile, ValueError, TypeError, KeyError):
                content = files.read_bytes(folder / "tickets" / token / "ticket.json")
                return str(files.decode(content or b"")["dora"]["dir"])
            break
    return ""


@_upgrades("tickets/*/ticket.json")
def _name_the_assignment(record: Fields, path: str) -> None:
    record["assignment"] = "shared" if record.get("pack") else "by index"


@_upgrades(".xp/job.json")
def _turn_a_jobs_flags_into_values(job: Fields, path: str) -> None:
    for one in (job, *job.get("earlier", ())):
        _name_the_assignment(one, path)
        one["sent_by"] = "xp" if one["token"] else "dora"
    if why := job.pop("cancelled", ""):
        job["intent"], job["why_cancelled"] = "replace" if job.get("resubmit") else "cancel", why
    if reason := job.pop("held", ""):
        # The first release kept only the words.
        is_full = reason == "the queue takes no more of your jobs"
        cause = job.get("held_for") or (Cause.QUEUE_FULL if is_full else cause_in(reason))
        job["hold"] = {"reason": reason, "cause": cause, "refusal": job.get("refusal", "")}


@_upgrades("attempts/*/rank-*.json", "attempts/*/outcome.json", ".xp/final.json")
def _take_the_cause_from_the_words(record: Fields, path: str) -> None:
    """The first release recorded why an XP ended, and which rules stopped it, only as text."""
    words = record.get("reason") or record.get("error", "")
    if record.get("cause") is None:
        record["cause"] = cause_in(words)
    is_stopped = record.get("end") == "stopped" or record.get("state") == "STOPPED"
    if is_stopped and not record.get("stopped_by"):
        record["stopped_by"] = re.findall(r"\((?:min|max) .+?, grace \d+, factor \d+\)", words)


@_upgrades("cache/ended.json")
def _forget_cached_rows(cache: Fields, path: str) -> None:
    """The rows have another shape, and the next query makes them again."""
    cache["rows"] = {}


# Writing back. An old job reads its ticket and its job record again while it runs.


@_upgrades("tickets/*/ticket.json", ".xp/job.json")
def _remember_the_writer(record: Fields, path: str) -> None:
    record["writer"] = 1


def encode(record: Fields, path: str) -> bytes:
    """Return the ticket or the job record of an old job, in the shape that the job understands."""
    old = {"format": 1, **record}
    del old["writer"]
    if path.endswith("/ticket.json"):
        old["main"] = re.sub(r"^dora_like\.programs\.", "dora_like.entry.", old["main"])
    else:
        _turn_a_jobs_values_into_flags(old)
    return json.dumps(old).encode() + b"\n"


def _turn_a_jobs_values_into_flags(job: Fields) -> None:
    intent, why = job.pop("intent"), job.pop("why_cancelled")
    if intent != "run":
        job["cancelled"], job["resubmit"] = why or "cancelled", intent == "replace"
    if hold := job.pop("hold"):
        job.update(held=hold["reason"], held_for=hold["cause"], refusal=hold["refusal"])


# Histories. history.jsonl was the history itself, and was rewritten. It is read as log 0.


class Discarded:
    """Takes the place of an object in an old pickle that nothing needs any more."""

    def __new__(cls, *_arguments: Any) -> "Discarded":
        return super().__new__(cls)


def upgrade_checkpoints(state: Fields) -> None:
    """Give the state of a pickled `Checkpoints` today's shape."""
    if "_kept" in state:
        state["kept"] = state["_kept"] and vars(state["_kept"])
    else:
        state["kept"] = {name: state[f"_{name}"] for name in ("last", "best", "metric", "mode")}


def cached_summary(journal: str, version: tuple[int, int, int]) -> Fields | None:
    """Return the summary that was stored for this inode, size and time of the file, if any."""
    folder, name = os.path.split(journal)
    with suppress(files.DamagedFile, LookupError, TypeError, ValueError):
        record = files.read_record(f"{folder}/.{name}.summary") or {}
        inode, modified, _, _, end, _ = record["place"]
        if (inode, end) == version[:2] and abs(modified - version[2] / 1e9) < 1e-5:
            known = "rows", "damaged", "merged", "min", "max", "step"
            return {key: value for key, value in record["summary"].items() if key in known}
    return None


def first_row_pushed(attempt_folder: str) -> tuple[int | None, bool]:
    """Return the first row of log 0 that an attempt pushed, and whether that is certain.

    An attempt of the first release did not say, so it may have pushed any.
    """
    with suppress(files.DamagedFile, KeyError):
        start = files.read_record(f"{attempt_folder}/start.json") or {}
        if start and start.get("writer", 1) == 1 and not start.get("notes_pushes"):
            return 0, False
        return (files.read_record(f"{attempt_folder}/pushed.json") or {})["first_row"], True
    return None, True


def may_still_push(xp_folder: str) -> bool:
    """Return True if an old attempt of the XP has no outcome, or its old job has no attempt yet."""
    own = f"{xp_folder}/.xp"
    numbers = [int(name) for name in files.list_folder(f"{own}/attempts") if name.isdecimal()]
    with suppress(files.DamagedFile):
        job = files.read_record(f"{own}/job.json") or {}
        is_due = job.get("writer") == 1 and job.get("intent") != "cancel"
        if is_due and max(numbers, default=0) <= job.get("attempts_before", 0):
            return not disk.exists(f"{own}/final.json")
        last = f"{own}/attempts/{max(numbers, default=0)}"
        start = files.read_record(f"{last}/start.json")
        outcome = files.read_record(f"{last}/outcome.json")
        is_old = bool(start) and (start or {}).get("writer", 1) == 1
        return is_old and (outcome is None or (is_due and bool(outcome.get("requeued"))))
    return False


def how_far_files_were_read(xp_folder: str) -> Fields:
    """Return the readers' state for log 0, which has a `size` up to which it covers that log."""
    with suppress(files.DamagedFile, LookupError, TypeError):
        stored = files.read_record(f"{xp_folder}/.read.json") or {}
        for metric in (one for known in stored["metrics"].values() for one in known):
            metric["key"] = ".".join([*metric["label"], metric["tag"]])
        return stored
    return {}


# Names


def todays_name(old: str) -> str:
    """Return where a `module` or a `module:name` is now. One that has not moved is unchanged."""
    if not old.startswith(_PACKAGE):
        return old
    start = name = old.removeprefix(_PACKAGE)
    while start and start not in MOVED:
        start = start[: max(start.rfind(":"), start.rfind("."), 0)]
    return _PACKAGE + MOVED.get(start, "") + name[len(start) :]


def spec_of_moved(module: str) -> ModuleSpec | None:
    """Return the spec of a stand-in for a module that is gone, or None if it was never ours."""
    inside = (f"{module}.", f"{module}:")
    has_rows = any((_PACKAGE + old).startswith(inside) for old in MOVED)
    if has_rows or (todays_name(module) != module and find_spec(todays_name(module))):
        return ModuleSpec(module, _StandInLoader())  # type: ignore[arg-type]
    return None


class _StandInLoader:
    """Loads a module that has no code, and fetches each name from where it is now."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def fetch(name: str) -> Any:
            home, _, new_name = todays_name(f"{module.__name__}:{name}").partition(":")
            if name.startswith("__") or home == module.__name__:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(import_module(home), new_name)

        vars(module).update(__getattr__=fetch, __path__=[])

    def get_code(self, module: str) -> CodeType:
        """Serve `python -m`, and multiprocessing, which runs its parent's main module by name."""
        run = f"__import__('runpy').run_module({todays_name(module)!r}, run_name=__name__)"
        return compile(run, module, "exec")
