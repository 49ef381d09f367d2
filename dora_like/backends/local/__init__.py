"""This machine, as a backend: a detached queue over its GPUs or its cores."""

REQUEUE_STATUS = 75  # A job that exits with this goes back in the queue.
