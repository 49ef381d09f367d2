"""Starting torch.distributed, under any launcher. Importing this does not import torch."""

import itertools
import os
from pathlib import Path
from typing import Any

from dora_like import console, env
from dora_like.conf import ElasticConfig
from dora_like.distrib.spec import DistribSpec, export, get_distrib_spec, launch_id
from dora_like.errors import XPError
from dora_like.registry.ranks import process_group, rank
from dora_like.registry.xp import get_xp, is_xp

__all__ = [
    "DistribSpec", "get_distrib_spec", "init", "is_master", "rank", "set_distrib_env", "shutdown",
    "world_size",
]  # fmt: skip

_hosted: list[Any] = []  # Rank 0's stores, which serve only while they are referred to.
_joined: set[str] = set()  # The ports of the stores that a rendezvous file led to.
_groups = itertools.count()


def world_size() -> int:
    dist = process_group()
    return int(dist.get_world_size()) if dist else get_distrib_spec().world_size


def is_master() -> bool:
    return rank() == 0


def set_distrib_env() -> None:
    """Meet the other ranks, and export what torchrun would. Every rank must call it."""
    spec = get_distrib_spec()
    if spec.world_size == 1 and not env.FORCE_DISTRIB.get():
        return
    from dora_like.distrib import network

    config = get_xp().dora.elastic if is_xp() else ElasticConfig()
    path = _rendezvous_file()
    given = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
    # Without RANK beside it, MASTER_ADDR may be a leftover from the job that submitted this one.
    if not given or (path and spec.source != "env"):
        address, port = _meet(path, spec, config)
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # Join the store; open no other.
        os.environ.setdefault("TORCHELASTIC_RUN_ID", "xp")  # Lightning then trusts these ranks.
        _joined.add(str(port))
    network.choose_interface(os.environ["MASTER_ADDR"], config, spec.num_nodes > 1)
    export(spec)


def _rendezvous_file() -> Path | None:
    from hashlib import sha1

    from dora_like.distrib.rendezvous import file_for

    attempt = env.ATTEMPT.get()
    if not is_xp():
        return Path(attempt, "rendezvous.txt") if attempt else None
    tag = os.path.basename(attempt) or sha1(launch_id().encode()).hexdigest()[:8]
    return file_for(get_xp().rendezvous_file, tag)


def _meet(path: Path | None, spec: DistribSpec, config: ElasticConfig) -> tuple[str, int]:
    from dora_like.distrib import rendezvous

    if path is None:
        raise XPError(
            "the ranks have nowhere to meet, since no XP is running. Call `distrib.init()` "
            "under the decorated `main`, or set MASTER_ADDR and MASTER_PORT."
        )
    if spec.rank:
        return rendezvous.join(path, spec.rank, spec.world_size, config.rdzv_timeout)
    with rendezvous.Host(path, spec.world_size, config, local_only=spec.num_nodes == 1) as host:
        _hosted.append(host.store)
        return host.gather(spec.world_size, config.rdzv_timeout), host.port


def init(backend: str | None = None) -> None:
    """Select this rank's GPU and start the process group: NCCL with CUDA, else gloo.

    Does nothing for a single process, or if the group has been started.
    """
    if process_group() or (world_size() == 1 and not env.FORCE_DISTRIB.get()):
        return
    import torch
    import torch.distributed as dist

    set_distrib_env()
    spec = get_distrib_spec()
    if torch.cuda.is_available():
        torch.cuda.set_device(spec.local_rank % torch.cuda.device_count())
        backend = backend or "nccl"
    elif backend == "nccl":
        backend = "gloo"
        if spec.rank == 0:
            console.warn("NCCL needs CUDA, which is not available here. Using gloo.")
    store = None
    if os.environ["MASTER_PORT"] in _joined:
        client = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(f"xp{next(_groups)}", client)  # An earlier group left its keys.
    dist.init_process_group(
        backend or "gloo", store=store, rank=spec.rank, world_size=spec.world_size
    )


def shutdown(timeout: float = 30) -> bool:
    """Destroy the process group, if there is one. False if that took over `timeout` seconds."""
    dist = process_group()
    if not dist:
        return True
    import threading

    thread = threading.Thread(target=dist.destroy_process_group, daemon=True)
    thread.start()
    thread.join(timeout)
    return not thread.is_alive()
