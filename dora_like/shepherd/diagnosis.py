"""Why a job failed, and what to try."""

import os
import re
from pathlib import Path

from dora_like.backends.shell import REFUSAL, RESTART
from dora_like.registry.states import State
from dora_like.shepherd.sheep import Sheep

_TAIL_BYTES = 1 << 17
_HOST_MEMORY = "Raise mem_per_gpu, or use fewer data-loading workers."
_UNSEEN_FOLDER = "Put `dir` on a disk that the nodes share. `xp doctor --job` checks that."
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b:.*)$", re.MULTILINE)
_CANNOT_RUN = r"execve\(\): |line \d+: .*: (?:No such file or directory|not found)"
_NO_PYTHON = re.compile(rf"^.*(?:No module named|{_CANNOT_RUN}).*$", re.MULTILINE)
_OOM_KILL = re.compile(
    r"oom[-_]kill event|: Out Of Memory$|Exceeded job memory limit", re.MULTILINE
)
# C++ code aborts the process, so its words are in the log and not in an exception.
_NCCL_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout.*")
_LAST_WORDS = re.compile(r"what\(\): +(.+)")
_HINTS = {
    r"(CUDA|HIP)( error:)? out of memory|OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED": (
        "The GPU ran out of memory. Lower the batch size, or ask for more or larger GPUs."
    ),
    r"\bMemoryError|DefaultCPUAllocator|Cannot allocate memory|killed by signal: Kill": (
        f"The host ran out of memory. {_HOST_MEMORY}"
    ),
    r"insufficient shared memory|out of shared memory|unable to allocate shared memory": (
        "/dev/shm is full. Use fewer data-loading workers, or give the container more of it."
    ),
    r"killed by SIGKILL|exit status 137": (
        f"That is most often the host running out of memory. {_HOST_MEMORY}"
    ),
    r"collective operation timeout|NCCL.*timed? ?out|gloo.*Timed out waiting": (
        "A rank fell behind or hung. Check that every rank makes the same collective calls, and "
        "run with NCCL_DEBUG=INFO."
    ),
    r"ModuleNotFoundError|ImportError|No module named": (
        "The job's Python lacks it. Install it, or choose the environment with `setup` or `python`."
    ),
    _CANNOT_RUN: "The node cannot run that Python. Check `python`.",
    r"a setup line failed": "Mend that line of `setup`, then submit with --retry.",
    r"cannot see the output folder|left no log": _UNSEEN_FOLDER,
    r"No space left|quota exceeded": "Free some space (see `xp gc`), then submit with --retry.",
    r"could not be requeued": "If this site forbids requeueing, set `dependents` instead.",
    r"reached its time limit": "Raise `time` or `max_num_timeout`, then submit with --retry.",
    r"max_failures=\d+ is used up": "Raise `max_failures`, then submit with --retry.",
    r"killed by SIG(SEGV|ABRT|BUS|ILL|FPE)": "Native code crashed. `xp info -l` shows where.",
    r"gloo.*Connection (closed|reset) by peer": (
        "Another rank left first. Check that every rank makes the same collective calls."
    ),
}


def diagnose(sheep: Sheep) -> None:
    """Sharpen the state and the reason of a job that did not succeed, and add a hint."""
    tail = _tail(sheep.log)
    text = (tail or "").rpartition(RESTART)[2]
    # Rank 0's log also has what the job's script and Slurm said.
    script_said = (_tail(sheep.log_of(0)) or "").rpartition(RESTART)[2] if sheep.rank else text
    if sheep.status not in (State.CANCELLED, State.TIMEOUT):
        _explain_start(sheep, text, tail is None)
    unexplained = re.search(
        r"SIGKILL|died, or never|outside xp|^(exit status|signal)", sheep.reason
    )
    if unexplained and _OOM_KILL.search(f"{text}\n{script_said}"):
        sheep.status = State.OUT_OF_MEMORY
        sheep.reason = sheep.reason if "SIGKILL" in sheep.reason else "ran out of host memory"
    if sheep.reason.endswith("killed by SIGABRT"):
        if timeout := _NCCL_TIMEOUT.search(text):
            sheep.reason += f", after an NCCL timeout: {timeout[0][:300]}"
        elif words := _LAST_WORDS.findall(text):
            sheep.reason += f": {words[-1][:300]}"
    if sheep.status is State.OUT_OF_MEMORY:
        sheep.hint = f"The host ran out of memory. {_HOST_MEMORY}"
    elif sheep.status is not State.CANCELLED:
        sheep.hint = hint_for(sheep.reason)


def _explain_start(sheep: Sheep, text: str, has_no_log: bool) -> None:
    """A start that ends before its ranks can report leaves its cause in the log alone."""
    unseen = has_no_log and (not sheep.ran or "never started" in sheep.reason)
    if REFUSAL in text:
        who = f"rank {sheep.rank}: " if sheep.rank else ""
        sheep.status = State.FAILED
        sheep.reason = who + text.rpartition(REFUSAL)[2].partition("\n")[0].strip().rstrip(".")
    elif not sheep.ran and (found := _EXCEPTION.findall(text) or _NO_PYTHON.findall(text)):
        sheep.reason = found[-1].strip()[:500]
    elif unseen and sheep.status is State.FAILED and sheep.job and sheep.job.token:
        sheep.reason += ", and left no log: the node may not see the output folder"


def hint_for(reason: str) -> str:
    return next((hint for words, hint in _HINTS.items() if re.search(words, reason)), "")


def _tail(log: Path | None) -> str | None:
    if log is None:
        return ""
    try:
        with open(log, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return None
