"""Who am I, and which start of the program do I belong to?"""

import os

from dora_like.registry.ranks import DistribSpec, get_distrib_spec, local_world_size

__all__ = ["DistribSpec", "export", "get_distrib_spec", "launch_id"]

# Not torchrun's restart count: it differs between hosts.
_SHARED_BY_RANKS = {
    "env": ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"),
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_LAUNCHER_PORT"),
    "empty": (),
}


def launch_id() -> str:
    """What the ranks of one torchrun, mpirun or srun have in common."""
    spec = get_distrib_spec()
    parts = [os.environ.get(name, "") for name in _SHARED_BY_RANKS[spec.source]]
    if spec.source == "env" and spec.num_nodes == 1:
        # torchrun's id and port may repeat from run to run. Its scratch folder does not.
        parts.append(os.environ.get("TORCHELASTIC_ERROR_FILE", "").rsplit("/", 2)[0])
    return ":".join([spec.source, *parts])


def export(spec: DistribSpec) -> None:
    """Put `spec` in the environment, under torchrun's names."""
    values = {
        "LOCAL_WORLD_SIZE": local_world_size(spec.source),
        "RANK": spec.rank,
        "WORLD_SIZE": spec.world_size,
        "LOCAL_RANK": spec.local_rank,
        "GROUP_RANK": spec.node_rank,
        "NODE_RANK": spec.node_rank,
        "GROUP_WORLD_SIZE": spec.num_nodes,
    }
    os.environ.update({name: str(value) for name, value in values.items()})
