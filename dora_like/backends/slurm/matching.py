"""Which of the lines that squeue or sacct printed are about which of our jobs."""

import re
from fnmatch import fnmatchcase
from itertools import takewhile

from dora_like.backends.protocol import (
    JobStatus,
)
from dora_like.backends.slurm import parse
from dora_like.registry.jobs import TOKEN, Job, SentBy

_WORD = re.compile(r"[0-9a-zA-Z]{16,}")


def rows_of(jobs: list[Job], output: str) -> list[list[JobStatus]]:
    """Each job's rows, oldest job first. Of a job's requeues, the last is kept."""
    ours: dict[tuple[str, int | None], dict[str, JobStatus]] = {}
    by_id: dict[str, dict[str, JobStatus]] = {}
    for name, index, seen in parse.job_rows(_lines_about(jobs, output)):
        for token in filter(TOKEN.fullmatch, _WORD.findall(name)):  # A site may add words.
            ours.setdefault((token, index), {})[seen.job_id] = seen
        by_id.setdefault(seen.job_id, {})[name] = seen

    def rows(job: Job) -> list[JobStatus]:
        if job.sent_by is SentBy.XP:
            found = ours.get((job.token, job.index), {}).values()
            return sorted(found, key=lambda seen: int(seen.job_id.partition("_")[0]))
        chain = (
            seen
            for job_id in job.ids
            for name, seen in by_id.get(job_id, {}).items()
            if any(fnmatchcase(name, pattern) for pattern in job.names)
        )
        # Once a job of Dora's succeeds, its follow-ups stay in the queue and can never start.
        return list(takewhile(lambda seen: seen.reason != "DependencyNeverSatisfied", chain))

    return [rows(job) for job in jobs]


def _lines_about(jobs: list[Job], output: str) -> str:
    """Leave out other members of arrays unparsed: `xp info` asks about one of thousands."""
    members = {str(job.index) for job in jobs}
    members.update(job_id.partition("_")[2] for job in jobs for job_id in job.ids)
    return "\n".join(
        line
        for line in output.splitlines()
        if (member := line.partition("|")[0].partition("_")[2]) in members or not member.isdecimal()
    )
