"""An XP's metrics and checkpoints.

Each attempt appends to a log of its own, and no line is ever changed. One pure function, the fold,
decides from the logs which values are the history.
"""
