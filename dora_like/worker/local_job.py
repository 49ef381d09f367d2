"""A whole job in one process, with its last step: a local one, or a pack that spans nodes."""

import os
import signal

from dora_like import env
from dora_like.process import children
from dora_like.worker.finish import finish_job
from dora_like.worker.forked_ranks import run_ranks
from dora_like.worker.job import RunningJob
from dora_like.worker.rank import run_rank


def run_local_job(job: RunningJob, world_size: int) -> int:
    runner = int(env.LOCAL_JOB.get().rpartition(",")[2] or 0)
    if os.getppid() == runner:  # A job whose queue has died could no longer be cancelled.
        children.die_with_parent(signal.SIGTERM)
    if job.ticket.pack:
        from dora_like.worker.pack import finish_pack, run_pack

        return finish_pack(job.ticket, run_pack(job.ticket))
    return finish_job(job, *run_ranks(job, world_size, lambda: run_rank(job)))
