"""Where jobs run: Slurm, or this machine."""

from typing import TYPE_CHECKING

from dora_like import env
from dora_like.errors import XPError
from dora_like.registry.store import Registry

if TYPE_CHECKING:
    from dora_like.backends.protocol import Backend


def get_backend(name: str, registry: Registry) -> "Backend":
    """With no name: `XP_BACKEND`, else Slurm if it is configured, whether or not it answers."""
    from dora_like.backends.slurm.site import is_configured

    name = name or env.BACKEND.get() or ("slurm" if is_configured() else "local")
    if name == "slurm":
        from dora_like.backends.slurm.backend import SlurmBackend

        return SlurmBackend()
    if name == "local":
        from dora_like.backends.local.backend import LocalBackend

        return LocalBackend(registry)
    raise XPError(f"there is no backend {name!r}. Choose local or slurm.")
