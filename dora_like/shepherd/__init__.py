"""Bringing the jobs in line with what is wanted: plan, send, cancel and clean up."""
