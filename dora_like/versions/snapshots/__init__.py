"""Copying the code at submission, and reading it back from a snapshot or from git."""
