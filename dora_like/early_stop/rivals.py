"""The XPs with which one may be compared at a rung: those that ran what it runs."""

from collections.abc import Iterable
from contextlib import suppress

from dora_like.errors import XPError
from dora_like.registry import files
from dora_like.registry.attempts import read_attempts
from dora_like.versions.comparing.job_code import JobCode
from dora_like.versions.comparing.staleness import RunVersion
from dora_like.worker.job import RunningJob


def comparable(job: RunningJob, sigs: Iterable[str]) -> dict[str, RunVersion]:
    """Return the versions of those that count. A running one is judged by what it has used so far.

    One whose version is unknown never counts, since a wrong stop costs more than a missed one.
    """
    code = JobCode(job.registry, job.ticket.root, job.ticket.code)
    versions, sigs = code.versions, [job.sig, *sigs]

    def key_of(sig: str) -> list[str]:
        with suppress(XPError):
            return versions.key(sig, read_attempts(job.registry, sig))
        return []

    keys = files.overlapped(key_of, sigs)
    own, *others = (versions.of(sig, key) for sig, key in zip(sigs, keys, strict=True))
    used = own.used_names()

    def counts(other: RunVersion) -> bool:
        if not other.digests or other.is_unknown or versions.conflicts(own, other):
            return False
        # What only the rival used, such as another model's file, may have been fixed since.
        has_its_own = other.used_names() - used
        return not has_its_own or all(edit.name in used for edit in code.differences(other))

    return {other.sig: other for other in others if own.digests and counts(other)}
