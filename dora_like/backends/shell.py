"""The parts of a job's script and environment that both backends share."""

import os
import shlex
import sys

from dora_like import env
from dora_like.process.ranks import RANK_VARIABLES
from dora_like.registry.jobs import Ticket

# A job that fails before it may write in its XP's folder says why in its log, after these words.
REFUSAL = "xp: the job stops here: "
# A requeued job appends to its logs. These words part one attempt from the next.
RESTART = "xp: the job starts again, as attempt "

_OF_THE_PARENT = (
    "SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_", "OMPI_COMM_", "TORCHELASTIC_",
)  # fmt: skip
_OF_THE_SITE = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE"}


def job_environment() -> dict[str, str]:
    """Ours, without what would make the job believe that it is the job we are in."""
    dropped = {*RANK_VARIABLES, *(variable.name for variable in env.ALL if variable.internal)}
    dropped |= {"WANDB_RUN_ID", "WANDB_RESUME"} if env.ATTEMPT.get() else set()
    return {
        key: value
        for key, value in os.environ.items()
        if key in _OF_THE_SITE or not (key in dropped or key.startswith(_OF_THE_PARENT))
    }


def setup_lines(ticket: Ticket) -> list[str]:
    """The user's lines. One that fails ends the job; a failure inside a sourced file does not."""
    if not (slurm := ticket.slurm_config()).setup:
        return []
    report = f'echo "{REFUSAL}a setup line failed with status $xp_status: $BASH_COMMAND"'
    wanted = shlex.quote(f"{ticket.dora['dir']}/on_done")  # It may be the last job of its grid.
    report += f"; [ ! -d {wanted} ] || {worker_command('finish', ticket)} 1 &>/dev/null; exit 1"
    trap = f'xp_status=$?; if [ "${{#BASH_SOURCE[@]}}" -le 1 ]; then {report}; fi'
    return [f"trap {shlex.quote(trap)} ERR", *slurm.setup, "trap - ERR"]


def worker_command(step: str, ticket: Ticket, python: str | None = None) -> str:
    """`python` is a shell command, as in submitit."""
    interpreter = python or shlex.quote(sys.executable)
    return f"{interpreter} -u -m dora_like.worker {step} {shlex.quote(ticket.path)}"
