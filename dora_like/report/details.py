"""All that is known of one XP, as `xp info` shows it."""

import os
import shlex
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from dora_like import hooks
from dora_like.console import plural, printable
from dora_like.errors import XPError
from dora_like.history import provenance
from dora_like.history.reader import History
from dora_like.registry import used
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.runs import EarlierRuns, number_of, sig_of
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.report import entries, shared_files
from dora_like.report.command import NoCommand, reproducing_line
from dora_like.report.entries import Catalog
from dora_like.report.rows import row_json
from dora_like.report.values import Moment, short_commits
from dora_like.runtime.xp import COMMAND, XP
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.stale import each_cause, way_out


def details(sheep: Sheep) -> dict[str, Any]:
    xp, job, history = sheep.xp, sheep.job, History(sheep.xp.history)
    registry, summary = Registry(xp.dora), history.summary()
    try:
        attempts = read_attempts(registry, xp.sig)
        spans = provenance.spans(registry, xp.sig, attempts, summary)
    except XPError:
        attempts, spans = [], []  # The state's reason names the file.
    if summary.rows:  # The code that made the numbers, whatever has run since.
        git = spans[-1].git if spans else {}
    elif job and sheep.last_attempt <= job.attempts_before:
        git = {**job.git, "code": job.code}
    else:
        git = attempts[-1].start.git if attempts else {}
    problems = [history.problem, *(one.damage for one in attempts)]
    unread = hooks.load("readers", "lines").problems(history)
    problems += [f"metrics from {text}" for text in unread]
    earlier = EarlierRuns(registry).of(xp.sig) if number_of(xp.sig) is None else []
    catalog = Catalog(registry)
    problems.append(catalog.problem)
    problems += shared_files.warnings(registry, [(sheep, summary)])
    try:
        command, why_not = reproducing_line(registry, xp.sig), ""
    except NoCommand as error:
        command, why_not = None, str(error)
    return {
        **row_json(sheep, summary),
        "stale_because": each_cause(sheep.freshness),
        "stale_hint": way_out([sheep]),
        "argv": xp.argv,
        "command": command,
        "command_problem": why_not,
        "tags": catalog.labels.tags.get(xp.sig, []),
        "note": catalog.labels.notes.get(xp.sig, ""),
        "folder": str(xp.folder),
        "log": str(sheep.log) if sheep.log else None,
        "backend": job.backend if job else None,
        "slurm": job.slurm if job else None,
        "parents": list(job.parents) if job else [],
        "commit": git.get("commit"),
        "dirty": git.get("dirty"),
        "code": git.get("code") or None,
        "packages": git.get("packages"),
        "made_by": [
            {
                "first_step": span.first_row + 1,
                "sig": span.sig,
                "attempt": span.attempt,
                "commit": span.git.get("commit"),
                "dirty": span.git.get("dirty"),
                "code": span.git.get("code") or None,
            }
            for span in spans
        ],
        "earlier": list(map(registry.folder, earlier)),
        "earlier_runs": list(map(_earlier_run, entries.load(registry, earlier) if earlier else ())),
        "attempt_list": [_attempt(sheep, one, one is attempts[-1]) for one in attempts],
        **(seen := _used(registry, attempts)),
        "scripts": used.scripts_of_earlier_release(registry, xp.sig) | _scripts(xp, seen["files"]),
        "problems": list(filter(None, problems)),
    }


def _used(registry: Registry, attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Return each version of the files, packages and variables that the attempts used, in turn."""
    found: dict[str, dict[str, list[Any]]] = {"files": {}, "imported": {}, "variables": {}}
    records = (used.read(registry, used.digest_of(registry, one)) for one in attempts)
    for record in filter(None, records):
        pairs: list[tuple[str, str, Any]] = [
            ("files", name, one) for name in record.files for one in record.fingerprints(name)
        ]
        pairs += [("variables", name, value) for name, value in record.variables.items()]
        for kind, name, version in [*pairs, *(("imported", *p) for p in record.packages.items())]:
            if (seen := found[kind].setdefault(name, []))[-1:] != [version]:
                seen.append(version)
    return found


def _scripts(xp: XP, files: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return each version of the files that a command names, as it spells them."""
    delta = dict(xp.delta)
    words = shlex.split(str(delta.get(COMMAND, "")))
    names = [word.partition("=")[2] if word.startswith("-") else word for word in words]
    for path in (module.replace(".", "/") for flag, module in pairwise(words) if flag == "-m"):
        names += [f"{path}.py", f"{path}/__main__.py", f"src/{path}.py"]
    paths = {name: os.path.normpath(os.path.join(delta.get("xp.cwd", ""), name)) for name in names}
    return {
        name: [one[:12] for one in files[path]] for name, path in paths.items() if path in files
    }


def _earlier_run(entry: entries.Entry) -> dict[str, Any]:
    return {
        **row_json(entry.sheep, entry.summary),
        "ended": entry.ended(),
        "commit": provenance.commits(entry.spans()),
        "folder": entry.registry.folder(entry.sig),
    }


def _attempt(sheep: Sheep, attempt: Attempt, is_last: bool) -> dict[str, Any]:
    running = is_last and sheep.status in (State.RUNNING, State.SUSPENDED, State.UNKNOWN)
    start, outcome = attempt.start, attempt.outcome if running else attempt.ending
    return {
        "number": attempt.number,
        "job_id": start.job_id if start.token else None,
        "host": start.host,
        "world_size": start.world_size,
        "started": start.started,
        "ended": outcome.ended if outcome else None,
        "end": outcome.end if outcome else None if running else "lost",
        "reason": outcome.reason if outcome else "",
        "requeued": bool(outcome and outcome.requeued),
        "commit": start.git.get("commit"),
        "values": attempt.values(),
        "used": attempt.usage(),
        "asked": start.asked,
    }


def describe(info: dict[str, Any]) -> str:
    failed = info["failed_gpu_hours"] / info["gpu_hours"] if info["gpu_hours"] else 0
    metrics = [f"{key}: {_number(value)}" for key, value in info["metrics"].items()]
    fields = {
        "XP": [info["sig"]],
        "Name": [info["name"] or "(the defaults)"],
        "Arguments": [shlex.join(info["argv"])],
        "Command": [info["command"] or f"none: {info['command_problem']}"],
        "Tags": [", ".join(info["tags"])],
        "Note": info["note"].splitlines(),
        "State": [": ".join(filter(None, [info["state"], info["reason"]])), info["hint"]],
        "Job": [info["job_id"] and f"{info['job_id']} ({info['backend']})"],
        "After": [" ".join(info["parents"])],
        "Attempts": [_describe_attempt(attempt) for attempt in info["attempt_list"]],
        "Used": [_describe_usage(one) for one in info["attempt_list"] if one["used"]][-1:],
        "GPU-hours": [
            info["gpu_hours"] and f"{info['gpu_hours']:.3g} ({failed:.0%} in failed attempts)"
        ],
        "Version": [info["version"]],
        "Stale": [*info["stale_because"], info["stale_hint"]],
        "Commit": describe_code(info),
        "Code": [info["code"]],
        "Folder": [info["folder"]],
        "Earlier": list(map(_describe_earlier_run, info["earlier_runs"])),
        "Log": [info["log"]],
        "Metrics": [_how_far(info), *metrics],
        "Problems": info["problems"],
    }
    return "\n".join(
        f"{label if number == 0 else '':<11}{printable(line)}"
        for label, lines in fields.items()
        for number, line in enumerate(filter(None, lines))
    )


def describe_code(info: dict[str, Any]) -> list[str]:
    """The commit that made the metrics or, if the code changed on the way, each of them."""

    def commit(of: dict[str, Any]) -> str:
        return (
            f"{of['commit']}{' (with uncommitted changes)' * bool(of['dirty'])}"
            if of["commit"]
            else ""
        )

    lines, before = [], None
    for span in info["made_by"]:
        if (code := (commit(span), span["code"])) != before:
            whose = "" if sig_of(span["sig"]) == sig_of(info["sig"]) else f" of XP {span['sig']}"
            where = f"from row {span['first_step']}, attempt {span['attempt']}{whose}"
            lines.append(f"{where}: {commit(span) or 'no commit'}")
        before = code
    return ["the code changed on the way", *lines] if len(lines) > 1 else [commit(info)]


def _how_far(row: dict[str, Any]) -> str:
    if row["last_step"] is not None:
        return f"after step {row['last_step']}"
    return f"after {plural(row['steps'], 'row')}" if row["steps"] else ""


def _describe_earlier_run(run: dict[str, Any]) -> str:
    facts = [
        f"{run['state']} {_how_far(run)}".rstrip(),
        run["ended"] and f"ended {Moment(run['ended'])}",
        run["gpu_hours"] and f"{run['gpu_hours']:.3g} GPU-hours",
        run["version"] and f"version {run['version']}" + " (stale)" * run["stale"],
        run["commit"] and f"commit {short_commits(run['commit'])}",
    ]
    return f"{run['sig']}: {', '.join(filter(None, facts))}"


def _number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:200]


def _describe_usage(attempt: dict[str, Any]) -> str:
    used, asked = attempt["used"], attempt["asked"]
    seconds = (attempt["ended"] or time.time()) - attempt["started"]
    busy = used["cpu_hours"] * 3600 / max(seconds, 1e-3) / attempt["world_size"]
    memory, cpus = (
        f" of {asked[key]:.3g}" if asked.get(key) else "" for key in ("memory_gb", "cpus")
    )
    gpu = f", {used['gpu_memory_gb']:.3g} GB of GPU memory" if "gpu_memory_gb" in used else ""
    return f"for a rank: {used['memory_gb']:.3g}{memory} GB of memory, {busy:.2g}{cpus} CPUs{gpu}"


def _describe_attempt(attempt: dict[str, Any]) -> str:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt["started"]))
    who = f"job {attempt['job_id']}" if attempt["job_id"] else "xp run"
    who += f" on {attempt['host']}" + f", {attempt['world_size']} ranks" * (
        attempt["world_size"] > 1
    )
    end = (attempt["end"] or "running").replace("_", " ")
    if attempt["ended"]:
        minutes, seconds = divmod(int(attempt["ended"] - attempt["started"]), 60)
        end += f" after {minutes // 60}:{minutes % 60:02}:{seconds:02}"
    reason = f": {attempt['reason']}" if attempt["reason"] not in ("", attempt["end"]) else ""
    got = ", ".join(f"{key}={value}" for key, value in attempt["values"].items())
    more = " (requeued)" * attempt["requeued"] + (f" (it got {got})" if got else "")
    return f"{attempt['number']}. {when}, {who}: {end}{reason}{more}"
