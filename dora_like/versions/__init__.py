"""Copying the code at submission, and running in the copy."""
