"""This process's rank, as its launcher put it in the environment."""

import os


def rank() -> int:
    return int(os.environ.get("RANK", 0))
