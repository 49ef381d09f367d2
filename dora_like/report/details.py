"""All that is known of one XP, as `xp info` shows it."""

import shlex
import time
from typing import Any

from dora_like.console import printable
from dora_like.errors import XPError
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.history import History
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.report.rows import row_json
from dora_like.shepherd.sheep import Sheep


def details(sheep: Sheep) -> dict[str, Any]:
    xp, job, history = sheep.xp, sheep.job, History(sheep.xp.history)
    try:
        attempts = read_attempts(Registry(xp.dora), xp.sig)
    except XPError:
        attempts = []  # The state's reason names the file.
    last_run = attempts[-1].start.git if attempts else {}
    is_newer = bool(job and sheep.last_attempt <= job.attempts_before)
    git = job.git if job and is_newer else last_run
    return {
        **row_json(sheep, history.summary()),
        "argv": xp.argv,
        "folder": str(xp.folder),
        "log": str(sheep.log) if sheep.log else None,
        "backend": job.backend if job else None,
        "slurm": job.slurm if job else None,
        "parents": list(job.parents) if job else [],
        "commit": git.get("commit"),
        "dirty": git.get("dirty"),
        "code": (job.code or None) if job else None,
        "attempt_list": [_attempt(sheep, one, one is attempts[-1]) for one in attempts],
        "problems": list(filter(None, [history.problem, *(one.damage for one in attempts)])),
    }


def _attempt(sheep: Sheep, attempt: Attempt, is_last: bool) -> dict[str, Any]:
    start, outcome = attempt.start, attempt.outcome
    running = is_last and sheep.status in (State.RUNNING, State.SUSPENDED, State.UNKNOWN)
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
    }


def describe(info: dict[str, Any]) -> str:
    commit = info["commit"] and info["commit"] + " (with uncommitted changes)" * info["dirty"]
    failed = info["failed_gpu_hours"] / info["gpu_hours"] if info["gpu_hours"] else 0
    metrics = [f"{key}: {_number(value)}" for key, value in info["metrics"].items()]
    fields = {
        "XP": [info["sig"]],
        "Name": [info["name"] or "(the defaults)"],
        "Arguments": [shlex.join(info["argv"])],
        "State": [": ".join(filter(None, [info["state"], info["reason"]])), info["hint"]],
        "Job": [info["job_id"] and f"{info['job_id']} ({info['backend']})"],
        "After": [" ".join(info["parents"])],
        "Attempts": [_describe_attempt(attempt) for attempt in info["attempt_list"]],
        "GPU-hours": [
            info["gpu_hours"] and f"{info['gpu_hours']:.3g} ({failed:.0%} in failed attempts)"
        ],
        "Commit": [commit],
        "Code": [info["code"]],
        "Folder": [info["folder"]],
        "Log": [info["log"]],
        "Metrics": [info["steps"] and f"after step {info['steps']}", *metrics],
        "Problems": info["problems"],
    }
    return "\n".join(
        f"{label if number == 0 else '':<11}{printable(line)}"
        for label, lines in fields.items()
        for number, line in enumerate(filter(None, lines))
    )


def _number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:200]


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
    return (
        f"{attempt['number']}. {when}, {who}: {end}{reason}" + " (requeued)" * attempt["requeued"]
    )
