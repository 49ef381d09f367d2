"""Running many toy XPs at once, and interrupting them."""

import json
import os
import signal

from harness import wait_until

SLURM_KEYS = {
    "gpus", "placement", "time", "partition", "nodelist", "setup", "python", "dependents",
    "signal_delay_s", "max_num_timeout", "max_failures", "count_preemption_as_failure",
    "mem_per_gpu", "additional_parameters",
}  # fmt: skip
TWO_NODES = {"gpus": 2, "placement": "spread"}
ONCE = {"gate": "never", "gate_times": 1}  # The first attempt lasts until it is interrupted.
# Python's signal handlers cannot run during this call.
HANG = "if attempt == 1: note('looping'); import ctypes as c; m = c.create_string_buffer(64)\n"
HANG += "while attempt == 1: c.PyDLL(None).pthread_mutex_lock(m)"


class Flock:
    """A submitted grid. Each case has a name, and toy's arguments mixed with Slurm settings."""

    def __init__(self, project, common=None, **cases):
        self.project, lines = project, []
        project.env["XP_LOCAL_CORES"] = "32"
        self.cases = {name: {"gpus": 0, **(common or {}), **case} for name, case in cases.items()}
        for name, case in self.cases.items():
            slurm = {key: case[key] for key in case.keys() & SLURM_KEYS}
            arguments = {key: case[key] for key in case.keys() - SLURM_KEYS}
            slurm = {"cpus_per_task": 1, "mem_per_gpu": 4, **slurm}
            lines.append(f"launcher.slurm(**{slurm!r})(text={name!r}, **{arguments!r})")
        project.grid("\n".join(lines))
        rows = dict(zip(cases, project.submit(), strict=True))
        self.sigs = {name: row["sig"] for name, row in rows.items()}
        self.jobs = {name: row["job_id"] for name, row in rows.items()}

    def events(self, name, kind):
        return self.project.events(kind, self.sigs[name])

    def reach(self, kind, *names, times=1):
        """Wait until every rank of these XPs, or of all, has noted `kind`."""
        for name in names or self.cases:
            count = max(self.cases[name]["gpus"], 1) * times
            wait_until(
                lambda name=name, count=count: len(self.events(name, kind)) >= count,
                timeout=400,
                what=lambda name=name: (name, kind, self.project.logs()),
            )

    def signal(self, number, *names):
        """Signal running jobs as a user would."""
        for name in names or self.cases:
            if self.project.cluster:
                self.project.cluster.run("scancel", f"--signal={number.name}", self.jobs[name])
            else:
                starts = self.folder(name).glob("**/attempts/[0-9]*/start.json")
                os.kill(json.loads(max(starts).read_text())["pid"], number)

    def warn(self, *names):
        self.signal(signal.SIGUSR2, *names)

    def folder(self, name):
        return self.project.outputs / "xps" / self.sigs[name]

    def finish(self):
        """Follow the grid to its end. Returns each XP's state, then how its attempts ended."""
        self.project.finish()
        self.infos = {name: self.project.info(sig) for name, sig in self.sigs.items()}
        print(self.project.xp("grid", "g", "--no_monitoring").stdout, self.project.logs())
        return {
            name: " ".join([info["state"], *(str(one["end"]) for one in info["attempt_list"])])
            for name, info in self.infos.items()
        }

    def is_running(self, pid):
        listed = self.project.run("ps", "-o", "stat=", "-p", pid, code=None).stdout.strip()
        return listed[:1] not in ("", "Z")


def preempt(cluster):
    """Take every node of the partition `scavenge`, for a moment."""
    cluster.run("sbatch", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
