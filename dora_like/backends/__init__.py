"""Where jobs run: Slurm, or this machine. Each is imported only when it is used."""

import os

from dora_like import env
from dora_like.backends.protocol import Backend, Inside, NotInstalled
from dora_like.registry.store import Registry


def get_backend(name: str, registry: Registry) -> Backend:
    """With no name: `XP_BACKEND`, else Slurm if it is configured, whether or not it answers."""
    from dora_like.backends.slurm.site import is_configured

    name = name or env.BACKEND.get() or ("slurm" if is_configured() else "local")
    if name == "slurm":
        from dora_like.backends.slurm.backend import SlurmBackend

        return SlurmBackend()
    if name == "local":
        from dora_like.backends.local.backend import LocalBackend

        return LocalBackend(registry)
    raise NotInstalled(f"there is no backend {name!r}. Choose local or slurm.")


def get_inside(name: str) -> Inside:
    """For a process of a job that went to this backend."""
    if name == "local":
        from dora_like.backends.local.inside import InsideLocal

        return InsideLocal()
    from dora_like.backends.slurm.inside import InsideSlurm

    return InsideSlurm()


def allocation() -> Inside | None:
    """The job that an `xp run` is in, as under `salloc` or a hand-written script."""
    return get_inside("slurm") if os.environ.get("SLURM_JOB_ID") else None
