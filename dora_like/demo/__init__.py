"""A small real training project."""
