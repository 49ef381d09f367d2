"""Why a job failed, and what to try."""

import os
import re
from pathlib import Path

from dora_like.backends.shell import REFUSAL
from dora_like.registry.states import State
from dora_like.shepherd.sheep import Sheep

_TAIL_BYTES = 1 << 15
_HOST_MEMORY = "Raise mem_per_gpu, or use fewer data-loading workers."
_UNSEEN_FOLDER = "Put `dir` on a disk that the nodes share. `xp doctor --job` checks that."
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b:.*)$", re.MULTILINE)
_OOM_KILL = re.compile(r"oom[-_]kill event|Out Of Memory$", re.MULTILINE)
# A watchdog aborts the process from C++, so its words are in the log and not in an exception.
_NCCL_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout|NCCL.*tim(ed )?out")
_HINTS = {
    r"(CUDA|HIP)( error:)? out of memory|OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED": (
        "The GPU ran out of memory. Lower the batch size, or ask for more or larger GPUs."
    ),
    r"\bMemoryError|DefaultCPUAllocator|Cannot allocate memory|killed by signal: Kill": (
        f"The host ran out of memory. {_HOST_MEMORY}"
    ),
    r"killed by SIGKILL": f"That is most often the host running out of memory. {_HOST_MEMORY}",
    _NCCL_TIMEOUT.pattern: (
        "A rank fell behind or hung. Check that every rank makes the same collective calls, and "
        "run with NCCL_DEBUG=INFO."
    ),
    r"ModuleNotFoundError|ImportError|No module named": (
        "The job's Python lacks it. Install it, or choose the environment with `setup` or `python`."
    ),
    r"a setup line failed": "Mend that line of `setup`, then submit with --retry.",
    r"cannot see the output folder|left no log": _UNSEEN_FOLDER,
    r"No space left|quota exceeded": "Free some space (see `xp gc`), then submit with --retry.",
    r"max_num_timeout|time limit": "Raise `time` or `max_num_timeout`, then submit with --retry.",
}


def diagnose(sheep: Sheep) -> None:
    """Sharpen the state and the reason of a job that did not succeed, and add a hint."""
    tail = _tail(sheep.log)
    text = tail or ""
    if not sheep.ran and sheep.status is not State.CANCELLED:
        if REFUSAL in text:
            sheep.status = State.FAILED
            sheep.reason = text.rpartition(REFUSAL)[2].partition("\n")[0].strip().rstrip(".")
        elif found := _EXCEPTION.findall(text) or re.findall(r"(?m)^.*No module named.*$", text):
            sheep.reason = found[-1].strip()[:500]
        elif tail is None and sheep.status is State.FAILED and sheep.job and sheep.job.token:
            sheep.reason += ", and left no log: the node may not see the output folder"
    if sheep.status is State.FAILED and "SIGKILL" in sheep.reason and _OOM_KILL.search(text):
        sheep.status = State.OUT_OF_MEMORY
    if "SIGABRT" in sheep.reason and (timeout := _NCCL_TIMEOUT.search(text)):
        sheep.reason += f", after an NCCL timeout ({timeout[0][:200]})"
    if sheep.status is State.OUT_OF_MEMORY:
        sheep.hint = f"The host ran out of memory. {_HOST_MEMORY}"
    elif sheep.status is not State.CANCELLED:
        sheep.hint = hint_for(sheep.reason)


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
