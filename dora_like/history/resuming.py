"""Whether a program resumes by itself. versions/startup/resuming.py watches for that."""

import os


def marker_of(attempt: str) -> str:
    """Return the file that tells all the attempt's processes that one has read earlier work."""
    return f"{attempt}/read-earlier-work"


def has_read_earlier_work(attempt: str) -> bool:
    return os.path.exists(marker_of(attempt))
