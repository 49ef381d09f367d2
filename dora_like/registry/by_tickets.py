"""Going by the tickets: for an XP whose job record is damaged, and for a bare job id."""

import os
from contextlib import suppress

from dora_like.errors import XPError
from dora_like.registry import files, jobs
from dora_like.registry.attempts import read_attempts
from dora_like.registry.store import Registry


def read_or_recover_job(registry: Registry, sig: str) -> jobs.Job | None:
    try:
        return jobs.read_job(registry, sig)
    except files.DamagedFile as error:
        return recover_job(registry, sig, error)


def recover_job(registry: Registry, sig: str, damage: files.DamagedFile) -> jobs.Job | None:
    """Raises `damage` again if the tickets cannot tell."""
    if isinstance(damage, files.NewerFormat | files.Unreadable):
        raise damage
    job = _newest_job(registry, sig)
    if job is None and any(attempt.start.token for attempt in read_attempts(registry, sig)):
        raise damage
    return job


def _newest_job(registry: Registry, sig: str) -> jobs.Job | None:
    """A ticket is written before the record, so the newest one that lists the XP is its job."""
    found = []
    for token in jobs.tokens(registry):
        ticket = jobs.read_ticket(registry, token)  # With another damaged file, we cannot know.
        for position, member in enumerate(ticket.members if ticket else []):
            if ticket and member["sig"] == sig:
                found.append(jobs.job_of(ticket, position))
    if not found:
        return None
    *earlier, job = sorted(found, key=lambda job: job.created)
    job.earlier = [old.reference() for old in earlier]
    # An attempt whose start is damaged has no time, and may be this job's.
    before = [a.number for a in read_attempts(registry, sig) if 0 < a.start.started < job.created]
    job.attempts_before = max(before, default=0)
    return job


def sig_of_job(registry: Registry, job_id: str) -> str:
    """The XP of the newest job that had this id."""
    base, _, index = job_id.partition("_")
    found = []
    for token in jobs.tokens(registry) if not index or index.isdecimal() else ():
        with suppress(files.DamagedFile):
            receipt = jobs.read_receipt(registry, token)
            ticket = jobs.read_ticket(registry, token) if receipt and base in receipt.ids else None
            if ticket and ticket.pack:
                raise XPError(
                    f"job {base} runs many XPs. `xp ls --where job_id={job_id}` lists them."
                )
            if ticket and len(ticket.members) > 1 and not index:
                raise XPError(f"job {base} is an array. Name one of its members, such as {base}_0.")
            if ticket and int(index or 0) < len(ticket.members):
                found.append((ticket.created, str(ticket.members[int(index or 0)]["sig"])))
    if found:
        return max(found)[1]
    link = registry.dir / registry.dora.shep.by_id / job_id
    if job_id.replace("_", "").isdecimal() and link.is_symlink():
        return os.path.basename(os.readlink(link).rstrip("/"))
    raise XPError(f"no XP in {registry.dir} has had the job {job_id}.")
