"""The batch script, which submitit renders and sends."""

import os
import shlex
from typing import Any

from submitit import SlurmExecutor

from dora_like.backends import shell
from dora_like.backends.protocol import Order, Unclear, signal_lead
from dora_like.backends.slurm import commands, parse
from dora_like.conf import SlurmConfig
from dora_like.errors import XPError
from dora_like.registry.jobs import Receipt

# Flags that we rely on, or that another setting owns.
_RESERVED = {
    "job-name", "array", "output", "error", "open-mode", "signal", "wrap", "wait", "parsable",
    "test-only", "nodes", "ntasks", "ntasks-per-node", "time",
}  # fmt: skip
_MEMORY_FLAGS = {"mem", "mem-per-cpu", "mem-per-gpu"}
_GPU_FLAGS = {"gpus", "gpus-per-node", "gpus-per-task"}
# SBATCH_* variables beat the script. These may be the site's defaults, so they stay unless the
# script has the same flag.
_SITE_DEFAULTS = ("account", "qos", "reservation", "constraint", "wckey", "partition", "clusters")
_UNSEEN = 66  # An exit status of our own: no other failure of the roll call ends the job.


class Executor(SlurmExecutor):
    """Runs our worker on a ticket, in place of a pickle that is renamed after `sbatch` returns."""

    def __init__(self, order: Order, after_failure_of: list[str] | None = None) -> None:
        super().__init__(order.ticket.logs)
        self._order, self._slurm = order, SlurmConfig(**order.ticket.slurm)
        self._flags = self._directives(after_failure_of or [])
        self.parameters = {
            "job_name": None,
            "time": None,
            "wckey": None,  # Some sites reject it.
            "stderr_to_stdout": True,
            "use_srun": False,
            "setup": shell.setup_lines(self._slurm) or None,
            "additional_parameters": {
                # sbatch reads a backslash as an escape, even between quotes.
                flag: value.replace("\\", "\\\\") if isinstance(value, str) else value
                for flag, value in self._flags.items()
            },
        }

    @classmethod
    def affinity(cls) -> int:
        return 1  # A dry run renders scripts where there is no Slurm.

    def script(self) -> str:
        text: str = self._make_submission_file_text(self._commands(), self._order.ticket.token)
        return text

    def check(self) -> None:
        commands.run("sbatch", "--test-only", stdin=self.script(), environment=self._environment())

    def send(self) -> Receipt:
        output = commands.run("sbatch", stdin=self.script(), environment=self._environment())
        receipt = parse.receipt(output)
        if receipt is None:
            raise Unclear(f"sbatch gave no clear job id: {output.strip()[-200:]!r}")
        return receipt

    def _directives(self, after_failure_of: list[str]) -> dict[str, Any]:
        slurm, shape, ticket = self._slurm, self._order.shape, self._order.ticket
        size, extra = len(ticket.members), dict(slurm.additional_parameters)
        if taken := _RESERVED & extra.keys():
            raise XPError(f"additional_parameters cannot set {min(taken)}: xp sets it.")
        gpus = ":".join(filter(None, ["gpu", slurm.gpu_type, str(shape.gpus_per_node)]))
        gres = [gpus] if shape.gpus_per_node and not _GPU_FLAGS & extra.keys() else []
        if other := extra.pop("gres", None):
            gres = [other] if "gpu" in str(other) else [*gres, other]
        waits = [f"afternotok:{job_id}" for job_id in after_failure_of] or [
            # Slurm cannot wait for "any one of these" beside other parents. The child checks.
            ("afterok:" if len(job.ids) == 1 else "afterany:") + ":".join(job.ids)
            for job in self._order.after
        ]
        memory = None if _MEMORY_FLAGS & extra.keys() else shape.megabytes_per_node
        flags = {
            "job-name": ticket.name,
            "nodes": shape.nodes,
            "ntasks-per-node": shape.tasks_per_node,
            "cpus-per-task": shape.cpus_per_task,
            "gres": ",".join(gres),
            "mem": memory and f"{memory}M",
            "time": shape.minutes,
            "partition": slurm.partition,
            "account": slurm.account,
            "qos": slurm.qos,
            "constraint": slurm.constraint,
            "comment": slurm.comment,
            "exclude": slurm.exclude,
            "nodelist": ",".join(slurm.nodelist or []),
            "array": size > 1 and f"0-{size - 1}%{min(size, slurm.array_parallelism)}",
            "chdir": ticket.root,
            "output": self._log("0"),
            "signal": f"USR2@{signal_lead(slurm, shape.minutes)}",
            "requeue": not extra.get("no-requeue"),
            "kill-on-invalid-dep": bool(waits) and "yes",
            "dependency": ",".join(filter(None, [*waits, extra.pop("dependency", None)])),
            **extra,
        }
        return {flag: value for flag, value in flags.items() if value not in (None, "", False)}

    def _log(self, rank: str) -> str:
        ticket = self._order.ticket
        if "\\" in ticket.logs or not (ticket.logs + ticket.root).isprintable():
            raise XPError(f"Slurm cannot use {ticket.logs!r}. Give the folder a plainer name.")
        job = "%A_%a" if len(ticket.members) > 1 else "%j"
        return f"{ticket.logs.replace('%', '%%')}/{job}_{rank}_log.out"

    def _commands(self) -> str:
        slurm, ticket = self._slurm, self._order.ticket
        srun = ["srun", "--unbuffered", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL"]
        srun += ["--open-mode=append", f"--output={self._log('%t')}"]
        if cpus := self._flags.get("cpus-per-task"):
            srun.append(f"--cpus-per-task={cpus}")  # Slurm 22.05 to 23.02 do not pass it on.
        if slurm.container_chdir or slurm.force_chdir:
            srun.append(f"--container-workdir={ticket.code or ticket.root}")
        # The last step needs Slurm's commands, so it stays out of the job's container if it can.
        finish = shell.worker_command("finish", ticket)
        if slurm.python:
            ours = shlex.join([shlex.split(finish)[0], "-c", "import dora_like"])
            theirs = shell.worker_command("finish", ticket, slurm.python)
            finish = f'{ours} 2>/dev/null || exec {theirs} "$xp_status"\nexec {finish}'
        else:
            finish = f"exec {finish}"
        rank = shell.worker_command("rank", ticket, slurm.python)
        return "\n".join(
            [
                "set +e",
                "trap : TERM USR2",
                *self._roll_call(),
                f"{shlex.join([*srun, *slurm.srun_args])} {rank}",
                "xp_status=$?; trap '' TERM USR2",
                f'{finish} "$xp_status"',
            ]
        )

    def _roll_call(self) -> list[str]:
        """A rank that cannot open its log never starts, and srun lets the others wait for it."""
        nodes, ticket = self._order.shape.nodes, shlex.quote(self._order.ticket.path)
        if nodes == 1:
            return []
        say = f'echo "{shell.REFUSAL}$(uname -n) cannot see the output folder: no $0."'
        check = shlex.quote(f'[ -e "$0" ] || {{ {say}; exit {_UNSEEN}; }}')
        srun = f"srun --nodes={nodes} --ntasks={nodes} --ntasks-per-node=1"
        return [f"{srun} /bin/sh -c {check} {ticket} 2>/dev/null; [ $? != {_UNSEEN} ] || exit 1"]

    def _environment(self) -> dict[str, str]:
        kept = {f"SBATCH_{flag.upper()}" for flag in _SITE_DEFAULTS if flag not in self._flags}
        environment = shell.job_environment()
        if "SLURM_JOB_ID" in os.environ:
            environment.pop("CUDA_VISIBLE_DEVICES", None)
        return {k: v for k, v in environment.items() if k in kept or not k.startswith("SBATCH_")}
