"""Adaptive search: the next trial, from the recorded ones."""
