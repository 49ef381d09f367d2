"""Each ticket gets a detached runner (runner.py), which outlives the terminal."""

import json
import os
import sys
import time
from collections.abc import Sequence

from dora_like.backends import shell
from dora_like.backends.protocol import DoesNotFit, Order, Seen, Shape, Unreachable
from dora_like.conf import SlurmConfig
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.registry import files, local_jobs, processes
from dora_like.registry.attempts import Start
from dora_like.registry.jobs import Job, Receipt, new_token
from dora_like.registry.states import State
from dora_like.registry.store import Registry

_CANCEL_TIMEOUT = 30


def base_id(token: str) -> str:
    return f"L{token[:6]}"


def job_id(token: str, index: int | None) -> str:
    return base_id(token) + ("" if index is None else f"_{index}")


class LocalBackend:
    name = "local"

    def __init__(self, registry: Registry) -> None:
        self._tickets = registry.tickets

    def cluster(self) -> str:
        return processes.hostname()

    def largest_array(self) -> int:
        return 1000

    def fit(self, slurm: SlurmConfig) -> Shape:
        from dora_like.distrib.devices import visible_gpus

        tasks = 1 if slurm.one_task_per_node else max(slurm.gpus, 1)
        shape = Shape(1, slurm.gpus, tasks, minutes=slurm.time)
        _, gpus = visible_gpus()
        if gpus and slurm.gpus > len(gpus):
            problem = f"{slurm.gpus} GPUs do not fit this machine, which shows {len(gpus)}."
            raise DoesNotFit(f"{problem}\nAsk for {plural(len(gpus), 'GPU')} or fewer.", shape)
        return shape

    def script(self, order: Order) -> str:
        slurm = SlurmConfig(**order.ticket.slurm)
        worker = shell.worker_command("local", order.ticket, slurm.python)
        lines = ["#!/bin/bash", "trap '' USR2", *shell.setup_lines(slurm)]
        return "\n".join([*lines, f"exec {worker} {order.shape.tasks_per_node}", ""])

    def check(self, order: Order) -> None:
        from dora_like.backends.local import slots

        slots.folder()

    def submit(self, order: Order) -> Receipt:
        import subprocess

        ticket = order.ticket
        files.write_whole(f"{ticket.folder}/job.sh", os.fsencode(self.script(order)))
        after = json.dumps([job.reference() for job in order.after])
        # The runner forks away from us, and its first process exits once the queue is on disk.
        started = subprocess.run(
            [sys.executable, "-m", "dora_like.backends.local.runner", ticket.path, after],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=ticket.root,
            env=shell.job_environment(),
            start_new_session=True,
        )
        if started.returncode:
            said = started.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise XPError(f"the local queue did not start: {said}")
        return Receipt([base_id(ticket.token)])

    def queue(self, jobs: Sequence[Job]) -> list[list[Seen]]:
        known = {token: self._progress(token) for token in {job.token for job in jobs}}
        return [self._seen(job, *known[job.token]) for job in jobs]

    def _progress(self, token: str) -> tuple[local_jobs.Progress | None, bool | None]:
        folder = f"{self._tickets}/{token}"
        try:
            progress = local_jobs.read_progress(folder)
            if progress is None:
                return None, False
            alive = processes.is_alive(self.cluster(), progress.pid, progress.process_started)
            # A runner that ended between the two looks has written its last word since.
            return (progress if alive else local_jobs.read_progress(folder)), alive
        except files.DamagedFile:
            return None, None

    def _seen(
        self, job: Job, progress: local_jobs.Progress | None, alive: bool | None
    ) -> list[Seen]:
        name, index = job_id(job.token, job.index), job.index or 0
        if progress and str(index) in progress.ended:
            return [Seen(name, State(progress.ended[str(index)]))]
        if not progress or not alive or job.cluster != self.cluster():
            return []
        if index in progress.running:
            return [Seen(name, State.RUNNING)]
        return [Seen(name, State.PENDING, "Dependency" if job.parents else "Resources")]

    def past(self, jobs: Sequence[Job]) -> list[list[Seen]]:
        return [[] for _ in jobs]

    def blind_to(self, job: Job) -> str:
        if job.cluster != self.cluster():
            return f"its job is in the local queue of {job.cluster}"
        if self._progress(job.token)[1] is None:
            return (
                f"{self._tickets}/{job.token}/local.json does not show whether its queue is alive"
            )
        return ""

    def cancel(self, jobs: Sequence[Job], only_pending: bool = False) -> None:
        members: dict[str, list[int]] = {}
        for job in jobs:
            members.setdefault(job.token, []).append(job.index or 0)
        deadline = time.monotonic() + _CANCEL_TIMEOUT
        for token, indices in members.items():
            folder = f"{self._tickets}/{token}"
            request = local_jobs.ask_to_cancel(folder, new_token(), indices, only_pending)
            while os.path.exists(request) and self._progress(token)[1]:
                if time.monotonic() > deadline:
                    raise Unreachable(f"the local queue of {folder} does not answer.")
                time.sleep(0.02)

    def is_running(self, start: Start) -> bool | None:
        return processes.is_alive(start.host, start.pid, start.process_started)
