"""Judging what runs have used: against today's project, and against each other."""
