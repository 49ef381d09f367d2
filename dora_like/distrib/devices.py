"""Which accelerators a process sees."""

import os
import subprocess
from collections.abc import Sequence

from dora_like.errors import XPError
from dora_like.registry.ranks import get_distrib_spec, local_world_size

VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "NEURON_RT_VISIBLE_CORES",
    "ASCEND_RT_VISIBLE_DEVICES",
)
# HIP numbers its devices within those that this one leaves, so it is read and never narrowed.
_ROCR = "ROCR_VISIBLE_DEVICES"


def _listed(variable: str) -> list[str] | None:
    text = os.environ.get(variable)
    if text is None:
        return None
    devices: list[str] = []
    for item in text.replace(" ", "").split(","):
        first, _, last = item.partition("-")
        if first.isdecimal() and last.isdecimal():  # Neuron takes ranges.
            devices += map(str, range(int(first), int(last) + 1))
        elif item not in ("", "NoDevFiles") and not item.startswith("-"):
            devices.append(item)
    return devices


def allotted() -> int | None:
    """How many devices the environment gives this process, or None if it does not say."""
    lists = [found for name in (*VARIABLES, _ROCR) if (found := _listed(name)) is not None]
    return len(lists[0]) if lists else None


def visible_gpus() -> tuple[str, list[str]]:
    """The variable that selects devices here, and those that we may use. Imports no torch."""
    for name in VARIABLES:
        if (listed := _listed(name)) is not None:
            return name, listed
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return VARIABLES[0], []
    return VARIABLES[0], [index for index in answer.stdout.split() if index.isdecimal()]


def count() -> int:
    """How many devices this process can use."""
    if (listed := allotted()) is not None:
        return listed
    import torch

    return int(getattr(torch, "accelerator", torch.cuda).device_count())


def select(indices: Sequence[int]) -> None:
    """Keep these of the visible devices, by position. Call it before any device is used."""
    lists = {name: found for name in VARIABLES if (found := _listed(name)) is not None}
    if not lists:
        os.environ.update(dict.fromkeys(VARIABLES, ",".join(map(str, indices))))
    for name, devices in lists.items():
        if devices and max(indices) >= len(devices):
            raise XPError(f"there is no device {max(indices)} in {name}={os.environ[name]}.")
        os.environ[name] = ",".join(devices[index] for index in indices if devices)


def restrict(mode: str) -> None:
    """With "own", hide the devices of this node's other ranks. "all" changes nothing."""
    if mode != "own":
        return
    spec = get_distrib_spec()
    total, ranks = allotted(), local_world_size(spec.source)
    if total is None and ranks > 1:
        select([spec.local_rank])
    elif total:
        share = max(total // ranks, 1)
        select([(spec.local_rank * share + offset) % total for offset in range(share)])
