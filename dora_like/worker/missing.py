"""Explaining a failure on a file that a parent has made in its own working folder."""

import os
import re

from dora_like.registry import disk, files, working
from dora_like.registry.attempts import Attempt, Outcome
from dora_like.worker.job import RunningJob

_MOST_PARENTS = 20
_LOG_TAIL = 2000  # Bytes.


def explain(job: RunningJob, attempt: Attempt, outcome: Outcome) -> None:
    """Add to the reason, if the error names a relative path that a parent has and this XP lacks."""
    registry, parents = job.registry, list(job.ticket.parents_of(job.position))[:_MOST_PARENTS]
    if not (parents and attempt.start.has_working_folder):
        return
    log = attempt.start.log.replace("{rank}", str(outcome.rank or 0))
    tail = (disk.tail(f"{registry.dir}/{log}", _LOG_TAIL) or b"").decode(errors="replace")
    lines = [line for line in tail.splitlines() if line.strip() and not line.startswith("xp: ")]
    text = " ".join([outcome.reason, *lines[-4:]])
    own = f"{registry.folder(job.sig)}/{working.cwd_in(registry.folder(job.sig))}"
    for parent in parents:
        theirs = f"{registry.folder(parent)}/{working.cwd_in(registry.folder(parent))}"
        for name in files.list_folder(theirs):
            for path in re.findall(rf"(?<![\w.-]){re.escape(name)}(?:/[\w./-]*|(?![\w.-]))", text):
                if os.path.exists(f"{theirs}/{path}") and not os.path.exists(f"{own}/{path}"):
                    shares = (
                        f'caches=["{name}"] shares it' if os.path.isdir(f"{theirs}/{name}") else ""
                    )
                    advice = shares or "a folder that `caches` names is shared"
                    outcome.reason += f" ({path} is its parent {parent}'s own, and {advice})"
                    return
